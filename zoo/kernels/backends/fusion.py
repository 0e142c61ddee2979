"""Chooses the compiled back end for a device, and puts its steps into a kernel program."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from zoo.kernels.backends import instructions
from zoo.kernels.backends.matching import Segment, is_convolution, segment_up_to
from zoo.kernels.backends.self_check import check
from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.non_gaussian import NonGaussianActivation, NonGaussianMeans
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step
from zoo.kernels.program.terms import NonGaussianAffine, has_weights

MAX_GPU_SIDE = 64  # a thread holds two numbers for each row, and has 255 registers
_FLOAT64_COST = 4


@formula("numba_convolutions")
@dataclass(frozen=True, eq=False)
class FusedConvolutions(Op):
    """A segment as one step, in Numba's loops."""

    input: ops.Input | None
    """Its images. Without them it starts from the covariance of a `Recording` step."""
    stacks: tuple[Any, Any]
    """For a result between matching positions, and for one between all their pairs."""
    backend: ClassVar[str] = "fused"
    fixed_shape = True

    @property
    def cores(self) -> int:
        """The cores that share a tile, and so decide its size."""
        return torch.get_num_threads()

    @property
    def dtype(self) -> torch.dtype:
        return self.stacks[0].dtype

    @property
    def record_size(self) -> int:
        """The numbers that a side holds for each sample."""
        return self.stacks[0].record_size

    def work(self, pairs: bool) -> int:
        """The cost of one pair of images, counted in activations in float32."""
        return self.stacks[pairs].duals * (1 if self.dtype == torch.float32 else _FLOAT64_COST)

    def reads_pairs(self, pairs: bool) -> bool:
        return self.stacks[pairs].convolutions.is_quadratic

    def __call__(self, context: Context, *inputs: Covariance) -> Covariance:
        stack, given = self.stacks[context.pairs], _packed(inputs[0]) if inputs else None
        left, right = context.memos(self, self._records)
        k = stack.own(left, given) if context.own else stack.cross(left, right, given)
        if not k.isfinite().all():
            raise OverflowError(instructions.OVERFLOW)
        samples = context.left.samples, 1 if context.own else context.right.samples
        return Covariance(*k.view(2, *samples, *[context.step.positions] * (1 + context.pairs)))

    def _records(self, side: Side) -> object:
        assert self.input is not None
        return self.stacks[0].records(self.input.values(side))


@formula("triton_convolutions")
class TritonConvolutions(FusedConvolutions):
    """A segment as one step, in Triton's kernels."""

    backend = "triton"
    cores = 128  # at least: a smaller tile would leave a GPU waiting for Python


@formula("recording")
@dataclass(frozen=True, eq=False)
class Recording(Op):
    """Hands a covariance on to a fused step, which needs each sample's with itself beforehand."""

    fused: FusedConvolutions
    needs_variances = True

    def reads_pairs(self, pairs: bool) -> bool:
        return pairs or self._pools

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        if context.own:
            own = _packed(k if self._pools else k.matching())
            context.left.memo(self.fused, lambda _: self.fused.stacks[0].records(own))
        return k

    @property
    def _pools(self) -> bool:
        return len(self.fused.stacks[0].stages) > 1


def _packed(k: Covariance) -> Tensor:
    return torch.stack(k).flatten(3).flatten(1, 2).contiguous()


def fuse(
    program: Step, device: torch.device, fits_float32: Callable[[Step], bool], insist: bool = False
) -> Step:
    """The same program, with each segment that compiled code can run as one step.

    Where Triton fails its self-check the steps stay plain, with a warning, unless one `insist`s.

    Args:
        program: Its last step.
        device: The inputs' device, which decides between Numba and Triton.
        fits_float32: Whether float32 holds the signal of a step. A segment runs in float64 if not,
            and always if it follows plain steps.
        insist: Raise what fails the self-check.
    """
    order = program.in_order()
    if not any(map(is_convolution, order)):
        return program
    kept, needed, segments = _followed(order), {program}, {}
    for step in reversed(order):
        if step in needed:
            found = segments[step] = segment_up_to(step, kept)
            needed.update([found.first] if found else step.inputs)

    def compiled(found: Segment, first: Step) -> Step | None:
        dtype = torch.float64
        if found.convolutions.channels:  # after plain steps, a probe would cost more than it saves
            if not _is_sound(found, torch.float32, device, insist):
                return None
            # Pooling averages the roundings as it does the signal, so matching pixels decide.
            matching = found.convolutions._replace(pairs=False, summed=True)
            if fits_float32(_fused(matching, first, 1, torch.float32, device)):
                dtype = torch.float32
        if not _is_sound(found, dtype, device, insist):
            return None
        return _fused(found.convolutions, first, found.last.positions, dtype, device)

    rewritten: dict[Step, Step] = {}
    for step in order:
        found = segments.get(step)
        fused = compiled(found, rewritten[found.first]) if found else None
        inputs = tuple(rewritten[source] for source in step.inputs)
        rewritten[step] = fused or Step(step.op, inputs, step.positions)
    return rewritten[program]


def backend_of(steps: list[Step]) -> str:
    return next((s.op.backend for s in steps if isinstance(s.op, FusedConvolutions)), "plain")


def _takes_numba(device: torch.device) -> bool:
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"


def _followed(order: list[Step]) -> set[Step]:
    """The steps through which an activation follows the terms of uniform weights, to the data."""
    steps: set[Step] = set()
    for step in order:
        if isinstance(step.op, NonGaussianActivation | NonGaussianMeans):
            for each in step.inputs[0].in_order(stop=lambda step: has_weights(step.op)):
                steps.update(each.in_order() if isinstance(each.op, NonGaussianAffine) else [each])
    return steps


def _fused(
    convolutions: instructions.Convolutions,
    first: Step,
    positions: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Step:
    """The step that runs `convolutions` on the result of `first`."""
    build: Callable[[instructions.Convolutions], object]
    if _takes_numba(device):
        from zoo.kernels.backends.numba.stack import Stack

        kind, build = FusedConvolutions, partial(Stack, dtype=dtype)
    else:
        from zoo.kernels.backends.triton import stack

        kind, build = TritonConvolutions, partial(stack.Stack, dtype=dtype, device=device)
    matching = build(convolutions)
    stacks = matching, matching if convolutions.summed else build(convolutions._replace(pairs=True))
    if convolutions.channels:
        assert isinstance(first.op, ops.Input)
        return Step(kind(first.op, stacks), (), positions)
    op = kind(None, stacks)
    return Step(op, (Step(Recording(op), (first,), first.positions),), positions)


def _is_sound(found: Segment, dtype: torch.dtype, device: torch.device, insist: bool) -> bool:
    """Whether the device has compiled code for the segment that can be trusted."""
    if _takes_numba(device):
        return True
    convolutions, shape = found.convolutions, found.convolutions.stages[0].shape
    if device.type not in ("cpu", "cuda") or max(shape) > MAX_GPU_SIDE:
        return False
    images = ops.Input("images", 1, (convolutions.channels or 2, *shape))
    first = Step(images, (), found.first.positions)
    if not convolutions.channels:  # a covariance with an NTK
        first = Step(ops.Affine(1, 0, 1), (first,), first.positions)
    try:
        fused = _fused(convolutions, first, found.last.positions, dtype, device)
        layers = sum(len(stage.instructions) for stage in convolutions.stages)
        check((repr(convolutions), dtype, device), fused, found.on(first), layers, dtype, device)
    except Exception as fault:
        if insist or isinstance(fault, torch.OutOfMemoryError):
            raise
        warnings.warn(
            "The Triton back end failed its self-check, so the far slower plain one runs. "
            f"{type(fault).__name__}: {fault}",
            stacklevel=2,
        )
        return False
    return True
