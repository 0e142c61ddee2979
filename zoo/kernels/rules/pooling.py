"""Fixed linear maps over positions: means, average pooling, upsampling and padding."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.internals.pytree import tree_leaves
from zoo.kernels.program import maps, ops
from zoo.kernels.program.registry import NARROW, Call, kernel_rule, without_rule
from zoo.kernels.program.signal import Function, Known, Signal
from zoo.kernels.program.steps import Op, Step

Axes = int | Sequence[int] | None

without_rule(
    *(getattr(nn, f"{kind}MaxPool{rank}d") for kind in ("", "Adaptive") for rank in (1, 2, 3)),
    reason="the maximum of several Gaussians has no exact rule",
)


@kernel_rule(torch.mean, Tensor.mean)
def mean(
    call: Call, input: Signal, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None
) -> Signal:
    if (layout := input.layout) is None:
        x = input.then(ops.Affine(1))
        at_best = replace(x, gaussians=((1.0, x.step),), normalised=False)
        return at_best if _is_product(input) else x
    dim = axis if dim is None else dim
    dims = [dim] if isinstance(dim, int) else list(dim or range(layout.ids.ndim))
    ids = layout.ids.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    channels, positions = layout.fibres(ids)
    if len(dims) == 1 and _is_product(input) and (channels != channels[..., :1]).any():
        return _over_channels(call, input, dims[0], keepdim)
    if ids.ndim < 2 or (channels != channels[..., :1]).any():
        raise NoTwinError(
            "a mean over samples has no rule, and one over channels only for a product of layers"
        )
    groups, group = positions.reshape(-1, ids.shape[-1]).unique(dim=0, return_inverse=True)
    pooled = ids[..., 0] // layout.positions * len(groups) + group.view(ids.shape[1:-1])
    pooled = pooled.view(layout.ids.amin(dims, keepdim).shape)
    after = replace(layout, ids=pooled, positions=len(groups), is_plain=False)
    if layout.positions == 1:
        return replace(input, layout=after)
    input, constant = input.unshifted()
    matrix = torch.zeros(len(groups), layout.positions, dtype=torch.float64)
    matrix.scatter_add_(
        1, groups, torch.full(groups.shape, 1 / groups.shape[1], dtype=matrix.dtype)
    )
    if isinstance(before := input.step.op, maps.Matrix) and len(input.gaussians) < 2:
        # Means in a row become one, so that x.mean(3).mean(2) is global pooling, and is fused.
        matrix, source = matrix @ before.matrix, input.step.inputs[0]
        input = replace(input, step=source, gaussians=((1.0, source),) * len(input.gaussians))
    return input.then(_simplest(matrix), layout=after).shifted(constant)


def _is_product(x: Signal) -> bool:
    step = x.step
    while isinstance(step.op, ops.Scale):
        step = step.inputs[0]
    return isinstance(step.op, ops.Product)


def _over_channels(call: Call, x: Signal, axis: int, keepdim: bool) -> Signal:
    """The mean of n independent products with random signs is Gaussian, with K / n and T / n."""
    x = x.along(axis)
    assert x.shape is not None
    samples, channels, *positions = x.shape
    if channels < NARROW and not call.assume_wide:
        raise NoTwinError(
            f"it sums {channels} channels, a bottleneck that does not widen. If it does, pass "
            "assume_wide=True"
        )
    if not (x.centred and x.alike) or x.normalised:
        raise NoTwinError(
            "its terms are not independent with mean zero: one factor must come straight from "
            "weights or from an odd activation, and neither from a normalisation or a gain"
        )
    step = Step(ops.Affine(1 / channels), (x.step,), x.step.positions)
    y = Signal.of_weights(step, None, 1, (samples, 1, *positions))
    y = replace(y, sources=x.sources, width=None, is_final=True)
    return y.rearranged(lambda ids: ids.movedim(1, axis) if keepdim else ids[:, 0])


@kernel_rule(torch.sum, Tensor.sum)
def total(
    call: Call, input: Signal, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None
) -> Signal:
    x = mean(call, input, dim, keepdim, axis=axis)
    terms = input.layout.ids.numel() // x.layout.ids.numel() if input.layout and x.layout else 1
    if terms == 1 and input.layout:
        return x
    if x.is_final and not input.is_final:
        return x.scaled(terms)
    # Unlike a plain gain, a Gather ties the program to this number of positions.
    same = torch.arange(x.step.positions)[None]
    x, constant = x.unshifted()
    x = x.then(maps.Gather(same, torch.tensor([terms**2], dtype=torch.float64)))
    return x.shifted(terms * constant)


@kernel_rule(
    *(getattr(nn, f"{kind}AvgPool{rank}d") for kind in ("", "Adaptive") for rank in (1, 2, 3)),
    *(getattr(F, f"{kind}avg_pool{rank}d") for kind in ("", "adaptive_") for rank in (1, 2, 3)),
)
def average_pool(call: Call, input: Signal, *args: object, **kwargs: object) -> Signal:
    if (shape := input.along(1).shape) is None:
        return input.then(ops.Affine(1))
    pool = _with_options(call, args, kwargs)
    # Means over whole blocks need no matrix, and are fused.
    pooled = pool(probe := input.along(1).probe())
    keeps_channels = len(shape) > 2 and pooled.shape[:2] == probe.shape[:2]
    if keeps_channels and not any(map(int.__mod__, shape[2:], pooled.shape[2:])):
        blocks = maps.BlockMean(shape[2:], pooled.shape[2:])
        if torch.allclose(blocks.means(probe.flatten(2), images=1), pooled.flatten(2)):
            op = maps.GlobalMean() if pooled[0, 0].numel() == 1 else blocks
            return input.along(1).then(op, (*shape[:2], *pooled.shape[2:]))
    return input.mapped(pool)


@kernel_rule(
    *(nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d, F.interpolate, F.pad),
    *(
        getattr(nn, f"{kind}Pad{rank}d")
        for kind in ("Zero", "Constant", "Circular", "Reflection", "Replication")
        for rank in (1, 2, 3)
    ),
)
def resample(call: Call, input: Signal, *args: object, **kwargs: object) -> Signal:
    return input.mapped(_with_options(call, args, kwargs))


def _with_options(call: Call, args: tuple[object, ...], kwargs: dict[str, object]) -> Function:
    def function(x: Tensor) -> Tensor:
        if any(isinstance(option, Signal | Known) for option in tree_leaves((args, kwargs))):
            raise NoTwinError("one of its options is a tensor, or depends on the data")
        return call.target(x, *args, **kwargs)

    return function


def _simplest(matrix: Tensor) -> Op:
    is_global = len(matrix) == 1 and torch.allclose(
        matrix, torch.tensor(1 / matrix.shape[1]).double()
    )
    return maps.GlobalMean() if is_global else maps.Matrix(matrix)
