"""Tries a compiled step against the plain back end, once in a process, before it is trusted."""

from collections.abc import Hashable

import torch
from torch import Tensor

from zoo.kernels.program import maps, ops
from zoo.kernels.program.plain import Interpreter
from zoo.kernels.program.steps import Side, Step

# Of the NNGP's and the NTK's largest entry. ReLU's slope has the root of a cosine's rounding,
# and the plain back end takes a gain's term by differences.
_TOLERANCES_A_LAYER = {torch.float32: (2e-5, 2e-5), torch.float64: (1e-13, 5e-8)}
_faults: dict[Hashable, Exception | None] = {}


def check(
    key: Hashable, fused: Step, plain: Step, layers: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Raises what stopped `fused`, or that it differs from `plain`. One key has one outcome."""
    if key not in _faults:
        try:
            tolerances = torch.tensor(_TOLERANCES_A_LAYER[dtype], device=device) * max(layers, 5)
            _compare(fused, plain, tolerances, device)
            _faults[key] = None
        except torch.OutOfMemoryError:
            raise  # no fault of the code, and the plain back end needs more
        except Exception as fault:  # compilers and drivers raise all kinds
            _faults[key] = fault
            raise
    if (known := _faults[key]) is not None:
        raise known.with_traceback(None)


@torch.no_grad()
def _compare(fused: Step, plain: Step, tolerances: Tensor, device: torch.device) -> None:
    """On images of its own, so that the outcome does not depend on a rank's share of the data."""
    if plain.positions > 1:  # so that all pairs of pixels count
        fused, plain = (Step(maps.GlobalMean(), (step,), 1) for step in (fused, plain))
    source = next(step.op for step in plain.in_order() if isinstance(step.op, ops.Input))
    seeded = torch.Generator().manual_seed(0)
    images = torch.randn(2, *source.shape, generator=seeded, dtype=torch.float32, device="cpu")
    images[1, :, : source.shape[1] // 2] = 0

    def side(x: Tensor) -> Side:
        return Side({source.name: x.to(device)}, len(x), device)

    compiled, reference = Interpreter(fused), Interpreter(plain)
    both = compiled.prepare(side(images))
    ours = torch.stack(compiled.plan.run(both, both)).flatten(1)
    sides = [reference.prepare(side(x)) for x in images.split(1)]  # a pair can take a gigabyte
    entries = [torch.stack(reference.plan.run(a, b)).flatten(1) for a in sides for b in sides]
    truth = torch.cat(entries, 1)
    errors, sizes = (ours - truth).abs().amax(1), truth.abs().amax(1)
    if not (errors <= tolerances * sizes).all():
        worst = (errors / sizes).nan_to_num().max()
        raise RuntimeError(f"A trial tile differs from the plain back end's by {worst:.1e}.")
