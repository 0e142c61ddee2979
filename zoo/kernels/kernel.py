"""The twin of a model: its NNGP and NTK at infinite width."""

import logging
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from zoo.data import batches
from zoo.kernels.backends.fusion import backend_of, fuse
from zoo.kernels.gram import precision
from zoo.kernels.gram.sparse_tiling import SparseTiling
from zoo.kernels.gram.structured import DenseGram, ModalGram
from zoo.kernels.gram.tiling import CloudTiling, Samples, Tiling, narrowed
from zoo.kernels.inputs import as_input, as_inputs, dtype_of
from zoo.kernels.program import ops
from zoo.kernels.program.non_gaussian import for_dense_samples, large_filters
from zoo.kernels.program.steps import Step
from zoo.kernels.tracing.compiled import Compiled
from zoo.kernels.tracing.trace import Trace
from zoo.kernels.transforms import looped_under_vmap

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
    reference: Samples
    """The samples that the precision is chosen on."""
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
        signal = precision.signal(self.tiling, self.reference)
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

    @looped_under_vmap
    def __call__(
        self, x1: Any, x2: Any = None, *, dtype: torch.dtype | None = None, against: Any = None
    ) -> Kernels:
        """Return the NNGP and the NTK, each `[len(x1), len(x2)]`, on the device of x1.

        The precision is chosen on the columns, so that `kernel(train)` and `kernel(test, train)`
        fit together.

        Args:
            x1: The samples of the rows.
            x2: The samples of the columns. By default they are x1.
            dtype: That of the result. By default it is that of x1, or float64 where float32 would
                round away the differences between samples.
            against: Samples to choose the precision on, in place of the columns.
        """
        job = self._job(x1, x2, against)
        is_small = job.tiling.matrix_count * sum(job.rows.rows) ** 2 <= _SMALL_ENTRIES
        if dtype is None and job.reference is job.rows and is_small:  # it shows its own signal
            both = job.tiling.matrices(job.rows, None, torch.float64, self._progress)
            return job.shaped(narrowed(both, _result_dtype(job.tiling, job.rows.x, job.rows, both)))
        dtype = dtype or _result_dtype(job.tiling, job.rows.x, job.reference)
        return job.shaped(job.tiling.matrices(job.rows, job.columns, dtype, self._progress))

    @looped_under_vmap
    def diagonal(self, x: Any, *, dtype: torch.dtype | None = None, against: Any = None) -> Kernels:
        """Both kernels of each output with itself, as vectors.

        With `against`, they fit together with `kernel(x, against)`.
        """
        compiled = Compiled(self._trace, as_input(x, "x"))
        reference = self._reference(compiled, against)
        tiling = self._tiling(compiled, compiled, reference, by_position=True)
        dtype = dtype or _result_dtype(tiling, compiled.x, reference.samples(by_mode=True))
        return Kernels(*tiling.diagonals(compiled.x, dtype))

    def backend(self, x: Any) -> str:
        """The back end that inputs like x take: "plain", "fused" (Numba) or "triton".

        Raises if x does not fit.
        """
        compiled = Compiled(self._trace, as_input(x, "x"))
        return backend_of(self._tiling(compiled, compiled, None).plan.steps)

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

    def _resolves_angles(self, x: Any) -> bool:
        """Whether float64 tells the samples apart at the last activation.

        ReLU's slope adds the root of that signal to the NTK. So an NTK can vary well above its own
        rounding, and yet by nothing but the root of the NNGP's.
        """
        compiled = Compiled(self._trace, as_input(x, "x"))
        activations = [step for step in compiled.steps if isinstance(step.op, ops.Activation)]
        if compiled.is_clouds or not activations:
            return True
        tiling = Tiling(activations[-1].inputs[0], compiled.known, pairs=False)
        return precision.signal(tiling, compiled.samples(by_mode=True)) >= precision.LEAST_IN_ANGLES

    def _job(self, x1: Any, x2: Any, against: Any = None) -> Job:
        x1, x2 = as_inputs(x1, x2)
        left = Compiled(self._trace, x1)
        right = left if x2 is None else Compiled(self._trace, x2)
        reference = self._reference(right, against)
        bases = None if left.basis is None or right.basis is None else (left.basis, right.basis)
        by_mode, program = bases is not None, left.program_against(right)
        samples = {side: side.samples(by_mode) for side in {left, right, reference}}
        return Job(
            program.inputs[0] if by_mode else program,
            self._tiling(left, right, reference, by_mode),
            samples[left],
            None if x2 is None else samples[right],
            samples[reference],
            bases,
            left.positions != (),
        )

    def _reference(self, columns: Compiled, against: Any) -> Compiled:
        """The samples that decide the precision, which the columns' program must be able to run."""
        if against is None:
            return columns
        against = as_inputs(columns.x, against)[1]
        is_alike = against is not None and _shapes(against) == _shapes(columns.x)
        return Compiled(self._trace, against) if is_alike else columns

    def _tiling(
        self,
        left: Compiled,
        right: Compiled,
        reference: Compiled | None,
        by_mode: bool = False,
        by_position: bool = False,
    ) -> Tiling:
        """Without a `reference` to choose the precision on, it only tells the back end."""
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
            whole, has_large_filters = program, bool(large_filters(program))
            if has_large_filters:
                program = for_dense_samples(program)
            if fusable:
                device, fits = batches.values_of(left.x).device, partial(_fits_float32, reference)
                program = fuse(program, device, fits, insist=self._backend == "fused")
            if has_large_filters:
                tiling = SparseTiling(program, whole, left.known, pairs)
            else:
                tiling = Tiling(program, left.known, pairs)
        if self._backend == "fused" and not tiling.is_fused:
            raise ValueError(
                "The fused back end takes float32 inputs without gradients, and "
                "stride-1 2-D convolutions with closed-form activations, sums and average "
                "pooling, up to a flatten or a global pooling readout. On CUDA, an image has "
                "at most 64 rows and columns. A first filter of under 9 inputs needs Gaussian "
                "weights, which parameterization='standard' gives it."
            )
        _log.info("Using the %s back end, in %s", backend_of(tiling.plan.steps), tiling.dtype)
        return tiling


def _fits_float32(reference: Compiled | None, step: Step) -> bool:
    if reference is None:
        return True
    tiling = Tiling(step, reference.known, pairs=False)
    return precision.signal(tiling, reference.samples(by_mode=True)) >= precision.LEAST_IN_LOOPS


def _result_dtype(
    tiling: Tiling, x: Any, reference: Samples, matrices: Tensor | None = None
) -> torch.dtype:
    """That of x, unless it is float32 and would round the signal away."""
    if (dtype := dtype_of(x)) != torch.float32:
        return dtype
    is_faint = precision.signal(tiling, reference, matrices) < precision.LEAST_IN_RESULTS
    return torch.float64 if is_faint else dtype


def _shapes(x: Any) -> list[torch.Size]:
    """Those of the first sample's tensors."""
    return [tensor.shape for tensor in batches.tensors_of(batches.take(x, slice(1)))]
