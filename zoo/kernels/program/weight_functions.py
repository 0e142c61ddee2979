"""The kernel of a weight function: the MLP whose hidden features a layer's last weights mix."""

from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor, nn

from zoo.kernels.program.formulas import formula
from zoo.kernels.program.maps import PositionMap, on_both_sides
from zoo.kernels.program.plain import Interpreter
from zoo.kernels.program.registry import Call
from zoo.kernels.program.signal import Known, Signal
from zoo.kernels.program.steps import Context, Covariance, Side, Step

_ENTRIES = 2**18
_LANDMARKS_A_RANK = 6
_OFFSET_STD = 0.6  # of the landmarks, in units of a layer's length scale


@formula("feature_kernel")
class FeatureKernel:
    """kappa = the mean over features of phi(u) phi(u'), and theta, their NTK, at infinite width."""

    def __init__(self, call: Call, mlp: nn.Sequential) -> None:
        self.inputs = int(mlp[0].in_features)  # type: ignore[arg-type]
        x: Known | Signal = Known("u", torch.zeros(2, self.inputs))
        for layer in mlp:
            x = call.apply(layer, x)
        assert isinstance(x, Signal)
        self.program, self.rank = x.step, call.rank
        self._interpreter = Interpreter(self.program)

    def side(self, u: Tensor) -> Side:
        u = u.reshape(-1, self.inputs)
        return self._interpreter.prepare(Side({"u": u}, len(u), u.device))

    def between(self, u: Tensor, right: Side) -> Tensor:
        """[2, rows of u, rows of right]."""
        chunks = u.reshape(-1, self.inputs).split(max(_ENTRIES // right.samples, 1))
        tiles = (self._interpreter.plan.run(self.side(chunk), right) for chunk in chunks)
        return torch.cat([torch.stack(tile)[..., 0] for tile in tiles], 1)

    @property
    def gains(self) -> Tensor:
        """The g of `factors`, [2, rank]."""
        return self._nystrom[3]

    def factors(self, u: Tensor) -> Tensor:
        """The f, [..., rank], with which kappa is about f g[0] f'^T, and theta f g[1] f'^T."""
        landmarks, shares, projection = (part.to(u) for part in self._nystrom[:3])
        blend = torch.tensordot(shares, self.between(u, self.side(landmarks)), 1)
        return (blend @ projection).unflatten(0, u.shape[:-1])

    def landmarks(self, count: int) -> Tensor:
        """Draw the inputs from which `factors` are learnt. They suit a convolution's offsets."""
        seeded = torch.Generator().manual_seed(0)
        offsets = torch.randn(count, self.inputs, generator=seeded, dtype=torch.float64)
        offsets *= _OFFSET_STD
        offsets[:, -1] = 1
        return offsets

    @cached_property
    def _nystrom(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The leading eigenfunctions of a blend of both kernels, turned to diagonalise each.

        The landmarks are fixed offsets, so the approximation is one positive semi-definite kernel,
        whatever the data and the tiles.
        """
        if self.rank is None:
            raise ValueError("A weight function has finitely many features only at a `rank`")
        landmarks = self.landmarks(_LANDMARKS_A_RANK * self.rank)
        grams = self.between(landmarks, self.side(landmarks))
        shares = (1 / grams.diagonal(dim1=1, dim2=2).mean(1)).nan_to_num(posinf=0)
        spectrum, vectors = torch.linalg.eigh(torch.tensordot(shares, grams, 1))
        kept = min(self.rank, int((spectrum > 1e-10 * spectrum[-1]).sum()))
        whitening = vectors[:, -kept:] * spectrum[-kept:].rsqrt()
        projection = whitening @ torch.linalg.eigh(whitening.T @ grams[0] @ whitening)[1]
        gains = (projection * (grams @ projection)).sum(1).clamp(min=0)
        return landmarks, shares, projection, gains


class LearnedMap(PositionMap):
    """Maps that a trained MLP gives, one for each of its features.

    The MLP widens too, so its own gradients add a term: T' = sum_g L_g T L_g'^T + M_g K M_g'^T.
    `apply` gives the L_g and `tangent` the M_g. Both are approximations at the rank of `features`,
    whereas `__call__` can sum over all features in closed form.
    """

    features: FeatureKernel
    carries_terms = False

    @abstractmethod
    def moments(self, values: Tensor, side: Side) -> Tensor:
        """Integrate the values against each of `features.factors`, in the shapes of `apply`."""

    def apply(self, values: Tensor, side: Side, step: Step) -> Tensor:
        return self.moments(values, side) * self.features.gains[0, :, None].to(values).sqrt()

    def tangent(self, values: Tensor, side: Side, step: Step) -> Tensor:
        """Apply every M_g, as `apply` does every L_g."""
        return self.moments(values, side) * self.features.gains[1, :, None].to(values).sqrt()

    def derived(self, context: Context, k: Covariance) -> Covariance:
        nngp, ntk = super().derived(context, k)
        return Covariance(nngp, ntk + on_both_sides(self.tangent, self.tangent, k.nngp, context))
