"""Layers on images, `[samples, channels, ..., rows, columns]`.

Axes between the channels and the rows, such as a `Mirror`'s, hold planes that are treated apart.
Outputs have their channels last in memory, where the CPU's convolutions are fastest.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import require_positive
from zoo.layers.fitted import FittedLayer
from zoo.layers.gaussian import GaussianWeights, Prior
from zoo.layers.precision import full_precision, widened

_FITTED_AT_ONCE = 2**16  # patches


class Mirror(nn.Module):
    """Put each image beside its mirror image, on a new axis 2, for a `MirrorMean` to average over.

    The layers between the two then compute (f(x) + f(mirrored x)) / 2, whose kernels are means over
    four pairs of images. Like dropout, it depends on the mode: in training the axis holds the image
    alone, which halves the cost, and random flips of the data take the mirror's place.

    Example:
        >>> zoo.layers.Mirror().eval()(torch.rand(5, 3, 8, 8)).shape
        torch.Size([5, 3, 2, 8, 8])
    """

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(2) if self.training else torch.stack([x, x.flip(-1)], 2)


class MirrorMean(nn.Module):
    """Average over the axis that a `Mirror` has made, and so remove it."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(2)


class PatchWhitening(FittedLayer):
    """Replace each pixel by its whitened patch, (C + regularisation I)^-1/2 D^-1 u.

    Here u is the patch less each channel's mean over it, with the image reflected at its edges.
    D holds each channel's root mean square of u, and C is the mean of D^-1 u u^T D^-1, both over
    the training patches. So the output does not depend on any channel's unit or offset.
    `fit_layers` fits it.

    Args:
        channels: Of the input. The output has `channels * size**2`.
        size: Side of a patch, an odd number above 1.
        regularisation: Added to the eigenvalues of C, whose mean is 1.
    """

    filters: Tensor

    def __init__(self, channels: int, size: int = 3, regularisation: float = 0.15) -> None:
        super().__init__()
        require_positive(channels=channels)
        _require_odd(size, least=3)
        _require_finite(regularisation=regularisation)
        self.size, self.regularisation = size, regularisation
        self.out_channels = channels * size**2
        shape = self.out_channels, channels, size, size
        self.register_buffer("filters", torch.full(shape, math.nan))

    def fit(self, x: Tensor) -> None:
        area, planes = self.size**2, self._padded(x).double()
        if not (len(planes) and planes.isfinite().all()):
            raise ValueError("PatchWhitening needs at least one image, and finite pixels")
        moments = planes.new_zeros(self.out_channels, self.out_channels)
        for some in planes.split(math.ceil(_FITTED_AT_ONCE / planes[0, 0].numel())):
            patches = F.unfold(some, self.size).mT.reshape(-1, area)
            patches = (patches - patches.mean(1, keepdim=True)).view(-1, self.out_channels)
            moments += patches.T @ patches
        moments /= x.numel() / x.shape[1]
        variances = moments.diagonal().view(-1, area).mean(1).repeat_interleave(area)
        scales = variances.rsqrt().where(variances > 0, 0)  # a channel may be flat in every image
        spectrum, vectors = torch.linalg.eigh(scales[:, None] * moments * scales)
        root = vectors * (spectrum.clamp(min=0) + self.regularisation).rsqrt() @ vectors.T
        filters = (root * scales).view(self.filters.shape)
        self.filters.copy_(filters - filters.mean((2, 3), keepdim=True))

    def transform(self, x: Tensor) -> Tensor:
        planes = self._padded(widened(x))
        with full_precision(x):  # the filters take small differences of large pixels
            return _unfolded(F.conv2d(planes, self.filters.to(planes)), x)

    def _padded(self, x: Tensor) -> Tensor:
        if x.ndim < 4 or x.shape[1] != self.filters.shape[1]:
            raise ValueError(
                f"PatchWhitening takes [samples, {self.filters.shape[1]}, ..., rows, columns], "
                f"and is given {list(x.shape)}"
            )
        # The filters ignore a constant. Without it, a blank image gives exactly zero.
        return F.pad(_planes(x - x[..., :1, :1]), [self.size // 2] * 4, "reflect")


class PlanarConv(GaussianWeights):
    """A zero-padded convolution of each plane, without a bias.

    Its weight is a matrix, `[out_channels, size * size * in_channels]`, which `torch.optim.Muon`
    takes.

    Args:
        in_channels: Of the input.
        out_channels: Of the output, which has the input's rows and columns.
        size: Side of the filters, an odd number.
        dilation: Distance between a filter's taps.
        prior: The distribution of the initial weights.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int = 3,
        dilation: int = 1,
        prior: Prior = Prior(),
    ) -> None:
        require_positive(in_channels=in_channels, out_channels=out_channels, dilation=dilation)
        _require_odd(size, least=1)
        fan_in = in_channels * size**2
        super().__init__((out_channels, fan_in), fan_in, None, prior)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.size, self.dilation, self.padding = size, dilation, dilation * (size // 2)

    def forward(self, x: Tensor) -> Tensor:
        filters = self.scaled()[0].unflatten(1, (self.size, self.size, -1)).permute(0, 3, 1, 2)
        return _unfolded(F.conv2d(_planes(x), filters, None, 1, self.padding, self.dilation), x)


class GaussianBlur(nn.Module):
    """Pool each plane onto a grid of cells, with Gaussian weights around each cell's centre.

    The weights of each cell sum to 1, at the edges too. They are a product over the two axes, so
    the layer is two small matrix products.

    Args:
        cells: Rows and columns of the output, or one number for both.
        std: Standard deviation of the Gaussian, in cells of the output.

    Example:
        >>> zoo.layers.GaussianBlur(3)(torch.rand(5, 4, 16, 16)).shape
        torch.Size([5, 4, 3, 3])
    """

    def __init__(self, cells: int | tuple[int, int], std: float = 0.7) -> None:
        super().__init__()
        rows, columns = (cells, cells) if isinstance(cells, int) else cells
        require_positive(cells=min(rows, columns))
        _require_finite(std=std)
        self.cells, self.std = (rows, columns), std

    def weights(self, axis: int, pixels: int) -> Tensor:
        """Return the matrix `[cells, pixels]` of the rows (axis 0) or the columns, in float64."""
        cells = self.cells[axis]
        centres, places = (torch.arange(n, dtype=torch.float64) + 0.5 for n in (cells, pixels))
        return (-(((places * cells / pixels - centres[:, None]) / self.std) ** 2) / 2).softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        planes = _planes(x).permute(0, 2, 3, 1)
        _, rows, columns, channels = planes.shape
        down, across = (self._weights_like(x, axis, n) for axis, n in enumerate((rows, columns)))
        planes = _each(down, planes.flatten(2)).reshape(-1, columns, channels)
        planes = _each(across, planes).reshape(-1, *self.cells, channels)
        return _unfolded(planes.permute(0, 3, 1, 2), x)

    def _weights_like(self, x: Tensor, axis: int, pixels: int) -> Tensor:
        weights = self.weights(axis, pixels)
        return weights.masked_fill(weights < 1e-20, 0).to(x)  # subnormal products are slow


def _each(matrix: Tensor, batch: Tensor) -> Tensor:
    """`matrix @ batch`, which would copy the batch to make one product of it."""
    return torch.bmm(matrix.expand(batch.shape[0], -1, -1), batch)


def _planes(x: Tensor) -> Tensor:
    """All planes of all samples, as `[planes, channels, rows, columns]`."""
    return x.movedim(1, -1).flatten(0, -4).permute(0, 3, 1, 2)


def _unfolded(planes: Tensor, x: Tensor) -> Tensor:
    """The inverse of `_planes`, for planes that were computed from those of `x`."""
    return planes.permute(0, 2, 3, 1).unflatten(0, (x.shape[0], *x.shape[2:-2])).movedim(-1, 1)


def _require_odd(size: int, least: int) -> None:
    if size < least or size % 2 != 1:
        raise ValueError(f"size must be odd and at least {least}, not {size}")


def _require_finite(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")
