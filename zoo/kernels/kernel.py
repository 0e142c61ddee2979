"""The twin of a model: its NNGP and NTK at infinite width."""

import logging
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from zoo import batches
from zoo.kernels import precision
from zoo.kernels.compiled import Compiled
from zoo.kernels.fused.fusion import backend_of, fuse
from zoo.kernels.grams import DenseGram, ModalGram
from zoo.kernels.inputs import as_input, as_inputs, dtype_of
from zoo.kernels.program import Step
from zoo.kernels.tiling import CloudTiling, Samples, Tiling, narrowed
from zoo.kernels.tracing import Trace

Backend = Literal["auto", "plain", "fused"]

_SMALL_ENTRIES = 2**22  # of a matrix that may as well be held in float64 for a moment

_log = logging.getLogger(__name__)


class Kernels(NamedTuple):
    """Tensors, or `Gram` objects where the model's outputs have positions."""

    nngp: Any
    ntk: Any


class Job(NamedTuple):
    """The two Gram matrices of some samples, before any of their work is done."""

    program: Step
    tiling: Tiling
    rows: Samples
    columns: Samples | None
    """None for a symmetric matrix."""
    bases: tuple[Tensor, Tensor] | None
    has_positions: bool

    @property
    def backend(self) -> str:
        return backend_of(self.tiling.plan.steps)

    @property
    def dtype(self) -> torch.dtype:
        """The precision that a stored tile must have. `tiling.dtype` is the arithmetic's."""
        if self.tiling.dtype == torch.float64:
            return torch.float64
        signal = precision.signal(self.tiling, self.columns or self.rows)
        return torch.float32 if signal >= precision.LEAST_IN_TILES else torch.float64

    def shaped(self, both: Tensor) -> Kernels:
        """From [2, matrices, rows, columns]."""
        if self.bases:
            return Kernels(*(ModalGram(k, *(basis.to(k) for basis in self.bases)) for k in both))
        if not self.has_positions:
            return Kernels(*both[:, 0])
        sides = self.rows.rows, (self.columns or self.rows).rows
        return Kernels(*(DenseGram(k, *sides) for k in both[:, 0]))


class Kernel:
    """What `infinite_width` returns. Later changes to the model do not reach it."""

    def __init__(self, trace: Trace, backend: Backend, progress: bool) -> None:
        if backend not in ("auto", "plain", "fused"):
            raise ValueError(f"backend must be 'auto', 'plain' or 'fused', not {backend!r}")
        self._trace, self._backend, self._progress = trace, backend, progress

    def __call__(self, x1: Any, x2: Any = None, *, dtype: torch.dtype | None = None) -> Kernels:
        """Both kernels, [len(x1), len(x2)], on the device of x1.

        By default they have the dtype of x1, or float64 where float32 would round away the
        differences between samples. That is judged on x2, as is the precision of the compiled
        loops, so that `kernel(train)` and `kernel(test, train)` fit together.
        """
        job = self._job(x1, x2)
        is_small = job.tiling.matrix_count * sum(job.rows.rows) ** 2 <= _SMALL_ENTRIES
        if dtype is None and job.columns is None and is_small:  # it shows its own signal
            both = job.tiling.matrices(job.rows, None, torch.float64, self._progress)
            return job.shaped(narrowed(both, _result_dtype(job.tiling, job.rows.x, job.rows, both)))
        dtype = dtype or _result_dtype(job.tiling, job.rows.x, job.columns or job.rows)
        return job.shaped(job.tiling.matrices(job.rows, job.columns, dtype, self._progress))

    def diagonal(self, x: Any, *, dtype: torch.dtype | None = None, against: Any = None) -> Kernels:
        """Both kernels of each output with itself, as vectors.

        With `against`, they fit together with `kernel(x, against)`.
        """
        x, against = as_inputs(x, against)
        compiled = Compiled(self._trace, x)
        is_alike = against is not None and _sample_shape(against) == _sample_shape(x)
        columns = Compiled(self._trace, against) if is_alike else compiled
        tiling = self._tiling(compiled, columns, by_position=True)
        dtype = dtype or _result_dtype(tiling, x, columns.samples(by_mode=True))
        return Kernels(*tiling.diagonals(x, dtype))

    def backend(self, x: Any) -> str:
        """The back end that inputs like x take: "plain", "fused" (Numba) or "triton".

        Raises if x does not fit.
        """
        compiled = Compiled(self._trace, as_input(x, "x"))
        return backend_of(self._tiling(compiled, compiled, is_run=False).plan.steps)

    def approximation_error(self, x: Any) -> float:
        """The largest error that `rank` makes on the first two samples, over the largest entry."""
        trace = Trace(self._trace.recording.model, self._trace.priors, None)
        exact = Kernel(trace, self._backend, False)
        pair = batches.take(as_input(x, "x"), slice(2))
        errors = []
        for ours, truth in zip(
            *(kernel(pair, dtype=torch.float64) for kernel in (self, exact)), strict=True
        ):
            ours, truth = (k if isinstance(k, Tensor) else k.dense() for k in (ours, truth))
            errors.append(((ours - truth).abs().max() / truth.abs().max()).item())
        return max(errors)

    def output_positions(self, x: Any) -> tuple[int, ...] | None:
        """The shape of a sample's output channel: () for a vector, None for a cloud's points."""
        return Compiled(self._trace, as_input(x, "x")).positions

    def _job(self, x1: Any, x2: Any) -> Job:
        x1, x2 = as_inputs(x1, x2)
        left = Compiled(self._trace, x1)
        right = left if x2 is None else Compiled(self._trace, x2)
        bases = None if left.basis is None or right.basis is None else (left.basis, right.basis)
        by_mode, program = bases is not None, left.program_against(right)
        return Job(
            program.inputs[0] if by_mode else program,
            self._tiling(left, right, by_mode),
            left.samples(by_mode),
            None if x2 is None else right.samples(by_mode),
            bases,
            left.positions != (),
        )

    def _tiling(
        self,
        left: Compiled,
        right: Compiled,
        by_mode: bool = False,
        by_position: bool = False,
        is_run: bool = True,
    ) -> Tiling:
        """One that is not to be run spares the choice of its precision."""
        needs_gradients = self._trace.priors.is_differentiable or (
            torch.is_grad_enabled()
            and any(batches.values_of(s.x).requires_grad for s in (left, right))
        )
        fusable = not (self._backend == "plain" or needs_gradients) and all(
            batches.values_of(side.x).dtype != torch.float64 for side in (left, right)
        )
        program = left.program_against(right)
        program = program.inputs[0] if by_mode else program
        if left.is_clouds:
            tiling: Tiling = CloudTiling(program, left.known, pairs=True)
        else:
            pairs = left.positions != () and not (by_mode or by_position)
            if fusable:
                device, columns = batches.values_of(left.x).device, right.samples(by_mode=True)

                def fits_float32(step: Step) -> bool:
                    trial = Tiling(step, right.known, pairs=False)
                    return (
                        not is_run or precision.signal(trial, columns) >= precision.LEAST_IN_LOOPS
                    )

                program = fuse(program, device, fits_float32, insist=self._backend == "fused")
            tiling = Tiling(program, left.known, pairs)
        if self._backend == "fused" and not tiling.is_fused:
            raise ValueError(
                "The fused back end takes float32 inputs without gradients, and "
                "stride-1 2-D convolutions with closed-form activations, sums and average "
                "pooling, up to a flatten or a global pooling readout. On CUDA, an image has "
                "at most 64 rows and columns."
            )
        _log.info("Using the %s back end, in %s", backend_of(tiling.plan.steps), tiling.dtype)
        return tiling


def _result_dtype(
    tiling: Tiling, x: Any, columns: Samples, matrices: Tensor | None = None
) -> torch.dtype:
    """That of x, unless it is float32 and would round the signal away."""
    if (dtype := dtype_of(x)) != torch.float32:
        return dtype
    is_faint = precision.signal(tiling, columns, matrices) < precision.LEAST_IN_RESULTS
    return torch.float64 if is_faint else dtype


def _sample_shape(x: Any) -> torch.Size:
    return batches.values_of(x).shape[1:]
