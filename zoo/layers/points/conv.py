"""Parametric continuous convolution (Wang et al. 2018)."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import require_positive
from zoo.layers.gaussian import GaussianLinear, GaussianWeights, Prior
from zoo.layers.points import contraction
from zoo.layers.points.search import check_points, check_shape, check_window, find_neighbours

RELU_PRIOR = Prior(w_std=math.sqrt(2))


class ContinuousConv(nn.Module):
    """A convolution whose kernel `g` is an MLP of the offset between two points.

        h[i, k] = bias[k] + mean_j sum_d g[d, k]((out_pos[i] - pos[j]) / scale) x[j, d]

    `j` runs over the window of output point `i`; an empty window gives the bias. The MLP is
    `basis`, then the linear map `mix`: g[d, k] = sum_b mix[b, d, k] basis_b. So the mean over the
    window is taken first, and `mix` acts once a point: no edge ever has a weight matrix.
    The separable form is g[d, k] = pointwise[k, d] sum_b mix[b, k] basis_b.

    `basis` sees the offset with a 1 appended, in place of a first bias. A small bias would start
    every kink of the kernel at the window's centre, and a point would not see itself.

    The output ignores the points' order, except where several tie for a window's last place. So on
    a grid use a radius: 1.5 pixels gives the nine taps of a 3x3 `Conv2d`.

    Args:
        in_channels: Features of a support point.
        out_channels: Features of an output point.
        dim: Coordinates of a point.
        k: The window is the k nearest points: 16, if there is no radius either.
        radius: The window is every point within this distance, or the k nearest of them.
        scale: Length that divides the offsets. Make it about a window's radius. By default it is
            `radius`, or else 1.
        hidden: Widths of the kernel MLP's hidden layers. The cost is proportional to the last.
        activation: The kernel MLP's activation.
        separable: Use the separable form, which is cheaper and has no infinite-width twin.
        bias: Add a trained bias.
        prior: Distribution of the weights.
        fused: Use compiled loops that store nothing for an edge, where they apply: for one hidden
            ReLU layer, in float32 on the CPU, at positions that need no gradient. They give the
            same values and gradients as plain torch.
        radial: For a scan about its sensor. The first two coordinates of an offset are taken away
            from the origin and around it, as seen from the output point. So the kernel knows where
            shadows fall, and no turn about the sensor changes the output, though a shift does.

    Example:
        >>> layer = zoo.layers.ContinuousConv(4, 16, radius=0.3)
        >>> layer(torch.randn(200, 4), torch.rand(200, 3)).shape
        torch.Size([200, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dim: int = 3,
        *,
        k: int | None = None,
        radius: float | None = None,
        scale: float | None = None,
        hidden: int | Sequence[int] = 16,
        activation: Callable[[], nn.Module] = nn.ReLU,
        separable: bool = False,
        bias: bool = True,
        prior: Prior = RELU_PRIOR,
        fused: bool = True,
        radial: bool = False,
    ) -> None:
        super().__init__()
        widths = [hidden] if isinstance(hidden, int) else list(hidden)
        require_positive(in_channels=in_channels, out_channels=out_channels, dim=dim)
        require_positive(hidden=min(widths, default=0))
        self.k, self.radius = 16 if k is None and radius is None else k, radius
        check_window(self.k, radius)
        self.scale = (radius or 1.0) if scale is None else scale
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive and finite, not {scale}")
        if radial and dim < 2:
            raise ValueError("radial turns the first two coordinates, and dim is 1")
        self.in_channels, self.out_channels, self.dim = in_channels, out_channels, dim
        self.separable, self.fused, self.radial = separable, fused, radial

        self.basis = nn.Sequential()
        for fan_in, width in pairwise([dim + 1, *widths]):
            first = not self.basis
            linear = GaussianLinear(fan_in, width, prior=prior, precise=first, bias=not first)
            self.basis.extend([linear, activation()])
        if separable:
            self.pointwise = GaussianLinear(in_channels, out_channels, prior=prior, bias=False)
        # Stored as a matrix, so that optimisers such as Muon take it.
        fan_in = widths[-1] * (1 if separable else in_channels)
        self.mix = GaussianWeights(
            (fan_in, out_channels), fan_in, (out_channels,) if bias else None, prior
        )

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, GaussianLinear | GaussianWeights):
                module.reset_parameters()

    def forward(
        self,
        x: Tensor,
        pos: Tensor,
        batch: Tensor | None = None,
        out_pos: Tensor | None = None,
        out_batch: Tensor | None = None,
        neighbours: Tensor | None = None,
    ) -> Tensor:
        """Convolve `x`, known at `pos`, onto `out_pos`: [outputs, out_channels].

        Args:
            x: Features, [points, in_channels].
            pos: Support points, [points, dim]. Offsets are taken in this precision, so float64
                map coordinates go with float32 features.
            batch: The cloud of each support point, as in PyG. By default there is one cloud.
            out_pos: Output points, [outputs, dim]. By default the support points.
            out_batch: The cloud of each output point.
            neighbours: Windows from `find_neighbours`, in place of the layer's own search.
        """
        if neighbours is None:
            neighbours = self.windows(pos, batch, out_pos, out_batch)
        out_pos = pos if out_pos is None else out_pos
        self._check(x, pos, out_pos, neighbours)
        if self.separable:
            x = self.pointwise(x)
        mix, bias = self.mixing()
        geometry = pos, out_pos, neighbours, self._heading(out_pos)
        if self.fused and contraction.can_fuse(self.basis, x, pos, out_pos, mix):
            out = contraction.fused(self.basis, x, *geometry, mix, self.scale)
        else:
            out = contraction.plain(self.basis, x, *geometry, mix, self.scale)
        return out if bias is None else out + bias

    def windows(
        self,
        pos: Tensor,
        batch: Tensor | None = None,
        out_pos: Tensor | None = None,
        out_batch: Tensor | None = None,
    ) -> Tensor:
        """Search for the windows: rows of `pos`, [outputs, largest window], padded with -1."""
        return find_neighbours(pos, batch, out_pos, out_batch, k=self.k, radius=self.radius)

    def offsets(self, pos: Tensor, out_pos: Tensor, neighbours: Tensor) -> Tensor:
        """What `basis` is applied to: offsets over `scale`, then a 1. [outputs, window, dim + 1]"""
        return contraction.offsets(pos, out_pos, neighbours, self._heading(out_pos), self.scale)

    def mixing(self) -> tuple[Tensor, Tensor | None]:
        """`mix` as it acts, [basis, in, out] or if separable [basis, out], and the bias."""
        mix, bias = self.mix.scaled()
        return mix if self.separable else mix.unflatten(0, (-1, self.in_channels)), bias

    def kernel(self, offsets: Tensor) -> Tensor:
        """`g` at offsets in the units of `pos`, for plots: [..., in_channels, out_channels]."""
        mix, _ = self.mixing()
        basis = self.basis(F.pad(offsets / self.scale, (0, 1), value=1).to(mix.dtype))
        g = torch.tensordot(basis, mix, dims=1)
        return g[..., None, :] * self.pointwise.scaled()[0].T if self.separable else g

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, dim={self.dim}, k={self.k}, "
            f"radius={self.radius}, scale={self.scale:.3g}, separable={self.separable}, "
            f"radial={self.radial}"
        )

    def _heading(self, out_pos: Tensor) -> Tensor:
        if not self.radial:
            return out_pos[:, :0]
        wide = torch.promote_types(out_pos.dtype, torch.float32)  # squares overflow a half
        return contraction.outwards(out_pos.to(wide))

    def _check(self, x: Tensor, pos: Tensor, out_pos: Tensor, neighbours: Tensor) -> None:
        # A look at the values would stall a GPU. The search has checked the positions, and there
        # torch checks the rows.
        check = check_points if pos.is_cpu else check_shape
        check("pos", pos, None, self.dim)
        check("out_pos", out_pos, None, self.dim)
        if x is None or x.shape != (pos.shape[0], self.in_channels):
            raise ValueError(
                f"x must be [{len(pos)} points, {self.in_channels} channels], not "
                + ("None. For bare points, pass ones." if x is None else f"{list(x.shape)}")
            )
        if neighbours.ndim != 2 or neighbours.shape[0] != out_pos.shape[0]:
            raise ValueError(
                f"neighbours must be [{len(out_pos)} outputs, window], as find_neighbours gives "
                f"it, not {list(neighbours.shape)}"
            )
        if neighbours.is_floating_point():
            raise ValueError(f"neighbours must hold integers, not {neighbours.dtype}")
        if pos.is_cpu and not torch.compiler.is_compiling():
            contraction.check_rows(neighbours, pos)
