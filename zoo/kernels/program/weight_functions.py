"""The kernel of a weight function: the MLP whose hidden features a layer's last weights mix."""

from functools import cached_property

import torch
from torch import Tensor, nn

from zoo.kernels.program.formulas import formula
from zoo.kernels.program.plain import Interpreter
from zoo.kernels.program.registry import Call
from zoo.kernels.program.signal import Known, Signal
from zoo.kernels.program.steps import Side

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
        self._interpreter, self.rank = Interpreter(x.step), call.rank

    def side(self, u: Tensor) -> Side:
        u = u.reshape(-1, self.inputs)
        return self._interpreter.prepare(Side({"u": u}, len(u), u.device))

    def between(self, u: Tensor, right: Side) -> Tensor:
        """[2, rows of u, rows of right]."""
        chunks = u.reshape(-1, self.inputs).split(max(_ENTRIES // right.samples, 1))
        tiles = (self._interpreter.plan.run(self.side(chunk), right) for chunk in chunks)
        return torch.cat([torch.stack(tile)[..., 0] for tile in tiles], 1)

    def factors(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """f, [..., rank], and g, [2, rank]: kappa is about f g[0] f'^T, and theta f g[1] f'^T."""
        landmarks, shares, projection, gains = (part.to(u) for part in self._nystrom)
        blend = torch.tensordot(shares, self.between(u, self.side(landmarks)), 1)
        return (blend @ projection).unflatten(0, u.shape[:-1]), gains

    @cached_property
    def _nystrom(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The leading eigenfunctions of a blend of both kernels, turned to diagonalise each.

        The landmarks are fixed offsets, so the approximation is one positive semi-definite kernel,
        whatever the data and the tiles.
        """
        assert self.rank is not None
        shape, seeded = (
            (_LANDMARKS_A_RANK * self.rank, self.inputs),
            torch.Generator().manual_seed(0),
        )
        landmarks = _OFFSET_STD * torch.randn(shape, generator=seeded, dtype=torch.float64)
        landmarks[:, -1] = 1
        grams = self.between(landmarks, self.side(landmarks))
        shares = (1 / grams.diagonal(dim1=1, dim2=2).mean(1)).nan_to_num(posinf=0)
        spectrum, vectors = torch.linalg.eigh(torch.tensordot(shares, grams, 1))
        kept = min(self.rank, int((spectrum > 1e-10 * spectrum[-1]).sum()))
        whitening = vectors[:, -kept:] * spectrum[-kept:].rsqrt()
        projection = whitening @ torch.linalg.eigh(whitening.T @ grams[0] @ whitening)[1]
        gains = (projection * (grams @ projection)).sum(1).clamp(min=0)
        return landmarks, shares, projection, gains
