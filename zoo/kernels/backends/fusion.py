"""Chooses the compiled back end for a device, and puts its steps into a kernel program."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from zoo.kernels.backends import instructions
from zoo.kernels.backends.matching import Convolutions, convolutions_up_to
from zoo.kernels.backends.self_check import check
from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step

MAX_GPU_SIDE = 64  # a thread holds two numbers for each row, and has 255 registers
_FLOAT64_COST = 4


@formula("numba_convolutions")
@dataclass(frozen=True, eq=False)
class FusedConvolutions(Op):
    """`Convolutions` as one step, in Numba's loops."""

    input: ops.Input
    stack: Any
    backend: ClassVar[str] = "fused"

    @property
    def cores(self) -> int:
        """The cores that share a tile, and so decide its size."""
        return torch.get_num_threads()

    @property
    def work(self) -> int:
        """The cost of one pair of images, counted in activations in float32."""
        return self.stack.duals * (1 if self.stack.dtype == torch.float32 else _FLOAT64_COST)

    def __call__(self, context: Context) -> Covariance:
        k = self._kernels(context)
        if not k.isfinite().all():
            raise OverflowError(instructions.OVERFLOW)
        return Covariance(*k[..., *[None] * (1 + context.pairs)])

    def _kernels(self, context: Context) -> Tensor:
        threads = torch.get_num_threads()
        left, right = context.memos(self, self._records)
        n1, n2 = context.left.samples, context.right.samples
        if context.own:
            k = self.stack.own(left, threads)[:, :n1, None]
        else:
            k = self.stack.cross(left, n1, right, threads)[:, :, :n2]
            if left is right:
                k = np.triu(k) + np.triu(k, 1).swapaxes(1, 2)
        return torch.from_numpy(k)

    def _records(self, side: Side) -> np.ndarray:
        images = self.input.values(side).to(self.stack.dtype).numpy()
        return self.stack.records(images, torch.get_num_threads())


@formula("triton_convolutions")
class TritonConvolutions(FusedConvolutions):
    """`Convolutions` as one step, in Triton's kernels."""

    backend = "triton"
    cores = 128  # at least: a smaller tile would leave a GPU waiting for Python

    def _kernels(self, context: Context) -> Tensor:
        left, right = context.memos(self, lambda side: self.stack.records(self.input.values(side)))
        return self.stack.own(left)[..., None] if context.own else self.stack.cross(left, right)


def fuse(
    program: Step, device: torch.device, fits_float32: Callable[[Step], bool], insist: bool = False
) -> Step:
    """The same program, with each stack of convolutions that starts at an input as one step.

    Where Triton fails its self-check the steps stay plain, with a warning, unless one `insist`s.

    Args:
        program: Its last step.
        device: The inputs' device, which decides between Numba and Triton.
        fits_float32: Whether float32 holds the signal of a step. A stack runs in float64 if not.
        insist: Raise what fails the self-check.
    """
    rewritten: dict[Step, Step] = {}
    for step in program.in_order():
        fused = None
        if (found := convolutions_up_to(step)) is not None:
            fused = _checked(found, step, torch.float32, device, insist)
        if found and fused:
            # Pooling averages the roundings as it does the signal, so matching pixels decide.
            matching = _compiled(found._replace(pooled=False), torch.float32, device)
            if not fits_float32(Step(matching, (), 1)):
                fused = _checked(found, step, torch.float64, device, insist)
        inputs = () if fused else tuple(rewritten[source] for source in step.inputs)
        rewritten[step] = Step(fused or step.op, inputs, step.positions)
    return rewritten[program]


def backend_of(steps: list[Step]) -> str:
    return next((s.op.backend for s in steps if isinstance(s.op, FusedConvolutions)), "plain")


def _takes_numba(device: torch.device) -> bool:
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"


def _compiled(found: Convolutions, dtype: torch.dtype, device: torch.device) -> FusedConvolutions:
    source, stages, pooled = found
    if _takes_numba(device):
        from zoo.kernels.backends.numba.stack import Stack

        return FusedConvolutions(source, Stack(source.shape[0], stages, pooled, dtype))
    from zoo.kernels.backends.triton import stack

    return TritonConvolutions(source, stack.Stack(source.shape[0], stages, pooled, dtype, device))


def _checked(
    found: Convolutions, readout: Step, dtype: torch.dtype, device: torch.device, insist: bool
) -> FusedConvolutions | None:
    """The compiled step, if the device has one that can be trusted."""
    if _takes_numba(device):
        return _compiled(found, dtype, device)
    if device.type not in ("cpu", "cuda") or max(found.stages[0].shape) > MAX_GPU_SIDE:
        return None
    try:
        op = _compiled(found, dtype, device)
        layers = sum(len(stage.instructions) for stage in found.stages)
        fused = Step(op, (), readout.positions)
        check((repr(found), dtype, device), fused, readout, layers, dtype, device)
    except Exception as fault:
        if insist or isinstance(fault, torch.OutOfMemoryError):
            raise
        warnings.warn(
            "The Triton back end failed its self-check, so the far slower plain one runs. "
            f"{type(fault).__name__}: {fault}",
            stacklevel=2,
        )
        return None
    return op
