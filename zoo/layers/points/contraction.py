"""The sums of a continuous convolution, in plain torch and fused for the CPU.

Both take the moments m[i, b, d] = mean_j basis_b(offset_ij) x[j, d], and then mix them once a
point. `mix` is [basis, in, out] for the full form, and [basis, channels] for the separable one.
`heading` is the first axis of each output's frame, [outputs, 2], or has no columns for no turn.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.internals.functorch import is_transformed
from zoo.layers.gaussian import GaussianLinear

_PLAIN_CHUNK = 2**24  # numbers in the largest temporary, where no gradient is kept
_PADDING_ROWS = 1024
_FUSED_CHUNK = 2**18  # moments at a time: few enough to stay in the cache


def outwards(pos: Tensor) -> Tensor:
    """Unit vectors from the origin to each point's first two coordinates, or else the x axis."""
    is_central = pos[:, :2].square().sum(1, keepdim=True) == 0
    x, y = pos[:, :1] + is_central, pos[:, 1:2]
    return torch.cat([x, y], 1) / (x * x + y * y).sqrt()


def turned(vectors: Tensor, heading: Tensor) -> Tensor:
    """The first two coordinates of the vectors, along the heading and to the left of it."""
    x, y, cos, sin = vectors[..., :1], vectors[..., 1:2], heading[..., :1], heading[..., 1:]
    return torch.cat([cos * x + sin * y, cos * y - sin * x, vectors[..., 2:]], -1)


def offsets(
    pos: Tensor, out_pos: Tensor, neighbours: Tensor, heading: Tensor, scale: float
) -> Tensor:
    differences = out_pos[:, None] - _gather(pos, neighbours)
    if heading.shape[1]:
        differences = turned(differences, heading[:, None])
    return F.pad(differences.masked_fill(neighbours[..., None] < 0, 0) / scale, (0, 1), value=1)


def check_rows(neighbours: Tensor, pos: Tensor) -> None:
    if neighbours.numel() and (last := int(neighbours.max())) >= len(pos):
        raise ValueError(f"neighbours names row {last}, but pos has {len(pos)} points")


def plain(
    basis: Callable[[Tensor], Tensor],
    x: Tensor,
    pos: Tensor,
    out_pos: Tensor,
    neighbours: Tensor,
    heading: Tensor,
    mix: Tensor,
    scale: float,
) -> Tensor:
    """The reference: any device, precision and kernel MLP, and differentiable in everything."""

    def convolve(out_pos: Tensor, neighbours: Tensor, heading: Tensor) -> Tensor:
        inside = neighbours[..., None] >= 0
        values = basis(offsets(pos, out_pos, neighbours, heading, scale).to(mix.dtype))
        values = values * inside / inside.sum(1, keepdim=True).clamp(min=1)
        return _mixed(values.mT @ _gather(x, neighbours), mix)

    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return convolve(out_pos, neighbours, heading)
    rows = max(_PLAIN_CHUNK // (max(neighbours.shape[1], len(mix)) * x.shape[1]), 1)
    parts = (table.split(rows) for table in (out_pos, neighbours, heading))
    return torch.cat(list(map(convolve, *parts)))


def window_sums(x: Tensor, neighbours: Tensor, basis: Tensor) -> Tensor:
    """Compute m[i, b, d] = sum_j basis[i, j, b] x[neighbours[i, j], d], without gradients."""
    if not (x.is_cpu and x.dtype == torch.float32):
        rows = max(_PLAIN_CHUNK // (neighbours.shape[1] * x.shape[1]), 1)
        parts = zip(basis.split(rows), neighbours.split(rows), strict=True)
        return torch.cat([values.mT @ x[table] for values, table in parts])
    from zoo.layers.points import loops

    functions, channels = basis.shape[2], x.shape[1]
    x, basis = _whole(x, loops.LANES), _whole(basis, loops.BLOCK)
    moments = x.new_empty(len(basis), basis.shape[2], x.shape[1])
    loops.window_sums(*_arrays(x, neighbours.contiguous(), basis, moments))
    return moments[:, :functions, :channels]


def can_fuse(basis: nn.Sequential, x: Tensor, pos: Tensor, out_pos: Tensor, mix: Tensor) -> bool:
    """Fused code is for one hidden ReLU layer, in float32 on the CPU, at fixed positions."""
    return (
        not (is_transformed() or torch.compiler.is_exporting())
        and [type(layer) for layer in basis] == [GaussianLinear, nn.ReLU]
        and x.is_cpu
        and mix.dtype == torch.float32
        and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and not (pos.requires_grad or out_pos.requires_grad)
    )


def fused(
    basis: nn.Sequential,
    x: Tensor,
    pos: Tensor,
    out_pos: Tensor,
    neighbours: Tensor,
    heading: Tensor,
    mix: Tensor,
    scale: float,
) -> Tensor:
    """The same as `plain`, with nothing stored for an edge and no moments kept for backward."""
    from zoo.layers.points.loops import BLOCK, LANES

    linear = basis[0]
    assert isinstance(linear, GaussianLinear)
    weight = linear.scaled()[0].T
    affine = torch.cat([weight[:-1] / scale, weight[-1:]])
    channels, separable = x.shape[1], mix.ndim == 2
    # Zeros fill the loops' last blocks.
    more_channels, more_basis = -channels % LANES, -len(mix) % BLOCK
    if more_channels or more_basis:
        x = F.pad(x, (0, more_channels))
        mix = F.pad(mix, (0, 0) * (not separable) + (0, more_channels, 0, more_basis))
    affine = _whole(affine, LANES)
    geometry = pos.double(), out_pos.double(), neighbours.long(), heading.double()
    convolve = _forward_op if torch.compiler.is_compiling() else _Fused.apply
    out = convolve(*(part.contiguous() for part in (x.float(), affine, mix, *geometry)))
    return out[:, :channels] if separable else out


class _Fused(torch.autograd.Function):
    """Arguments: x, the kernel's hidden layer as [dim + 1, basis], mix, and the geometry."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _forward(*inputs)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, mix, pos, out_pos, neighbours, heading = ctx.saved_tensors
        geometry = pos, out_pos, neighbours, heading
        fixed = [None] * len(geometry)
        if torch.is_grad_enabled():  # the gradient is itself to be differentiated

            def reference(x: Tensor, affine: Tensor, mix: Tensor) -> Tensor:
                return plain(lambda u: (u @ affine[:, : len(mix)]).relu(), x, *geometry, mix, 1.0)

            return *torch.func.vjp(reference, x, affine, mix)[1](d_out), *fixed
        return *_backward(d_out, *ctx.saved_tensors), *fixed


@torch.autocast("cpu", enabled=False)
def _forward(x: Tensor, affine: Tensor, mix: Tensor, pos: Tensor, *by_output: Tensor) -> Tensor:
    out = x.new_empty(len(by_output[0]), mix.shape[-1])
    for rows, _, moments in _moments(x, affine, mix, pos, *by_output):
        out[rows] = _mixed(moments, mix)
    return out


@torch.autocast("cpu", enabled=False)
def _backward(
    d_out: Tensor,
    x: Tensor,
    affine: Tensor,
    mix: Tensor,
    pos: Tensor,
    out_pos: Tensor,
    neighbours: Tensor,
    heading: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    from zoo.layers.points import loops

    d_x, d_affine, d_mix = map(torch.zeros_like, (x, affine, mix))
    d_out = d_out.contiguous()
    for rows, geometry, moments in _moments(x, affine, mix, pos, out_pos, neighbours, heading):
        # The moments' buffer is reused for their gradient.
        if mix.ndim == 2:
            d_mix += (moments * d_out[rows, None]).sum(0)
            torch.mul(d_out[rows, None], mix, out=moments)
        else:
            d_mix.flatten(0, 1).addmm_(moments.flatten(1).T, d_out[rows])
            torch.mm(d_out[rows], mix.flatten(0, 1).T, out=moments.flatten(1))
        loops.backward(*_arrays(x, affine, *geometry, moments, d_x, d_affine))
    return d_x, d_affine, d_mix


# The same two as operators, so that a compiled model keeps the fused loops.
@torch.library.custom_op("zoo::convolve", mutates_args=())
def _forward_op(
    x: Tensor,
    affine: Tensor,
    mix: Tensor,
    pos: Tensor,
    out_pos: Tensor,
    neighbours: Tensor,
    heading: Tensor,
) -> Tensor:
    check_rows(neighbours, pos)  # the loops check no bounds
    return _forward(x, affine, mix, pos, out_pos, neighbours, heading)


_backward_op = torch.library.custom_op("zoo::convolve_backward", _backward, mutates_args=())
_backward_op.register_fake(lambda d_out, *inputs: tuple(map(torch.empty_like, inputs[:3])))
_forward_op.register_fake(
    lambda x, affine, mix, pos, out_pos, *_: x.new_empty(out_pos.shape[0], mix.shape[-1])
)
_forward_op.register_autograd(
    lambda ctx, d_out: (*_backward_op(d_out, *ctx.saved_tensors), None, None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _moments(
    x: Tensor, affine: Tensor, mix: Tensor, pos: Tensor, *by_output: Tensor
) -> Iterator[tuple[slice, list[Tensor], Tensor]]:
    """Each chunk's rows, geometry and moments. `by_output` is out_pos, neighbours and heading."""
    from zoo.layers.points import loops

    outputs, step = len(by_output[0]), max(_FUSED_CHUNK // (len(mix) * x.shape[1]), 128)
    buffer = x.new_empty(min(step, outputs), len(mix), x.shape[1])
    for start in range(0, outputs, step):
        rows, moments = slice(start, start + step), buffer[: outputs - start]
        geometry = [pos, *(table[rows] for table in by_output)]
        loops.forward(*_arrays(x, affine, *geometry, moments))
        yield rows, geometry, moments


def _whole(values: Tensor, block: int) -> Tensor:
    """Contiguous, and with zeros up to a whole block on the last axis."""
    lacking = -values.shape[-1] % block
    return (F.pad(values, (0, lacking)) if lacking else values).contiguous()


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().numpy() for tensor in tensors]


def _mixed(moments: Tensor, mix: Tensor) -> Tensor:
    return (moments * mix).sum(1) if mix.ndim == 2 else moments.flatten(1) @ mix.flatten(0, 1)


def _gather(values: Tensor, neighbours: Tensor) -> Tensor:
    # Padding reads a row of zeros, so that not even a NaN can cross from one cloud to another.
    if values.is_cpu:
        zeros, rows = 1, (neighbours + 1).clamp(min=0)
    else:  # the threads that add gradients to one row would queue
        zeros, own = _PADDING_ROWS, torch.arange(neighbours.shape[0], device=values.device)
        rows = torch.where(neighbours < 0, own[:, None] % zeros, neighbours + zeros)
    padded = F.pad(values, (0, 0, zeros, 0))
    return padded.index_select(0, rows.flatten()).unflatten(0, neighbours.shape)
