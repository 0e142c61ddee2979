"""A fast path for an activation on the CPU: from a stage's input to its features in one loop.

The plain path holds every position's response to every landmark, and passes over them once for
each operation of the dual. Here they exist for one panel of landmarks at a time, in the cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from zoo.kernels.backends import polynomials
from zoo.kernels.backends.features import loops
from zoo.kernels.backends.features.blocks import Block, Features
from zoo.kernels.backends.features.linear import Stacked
from zoo.kernels.backends.features.stage import Stage
from zoo.kernels.backends.matching import activation_kind
from zoo.kernels.backends.tiles import COLUMNS, ROWS, in_panels, in_threads, whole, zeros
from zoo.kernels.program import maps
from zoo.kernels.program.steps import Side
from zoo.layers.simd import LANES

_ROWS = 512  # of a job, unless a pooled sample has more
_POOLED = 4096  # positions, whose responses to one panel fill the second-level cache
_NEGLIGIBLE = 2.0**-24  # of a cell's largest weight, as in the tails of a blur
_FITS = polynomials.Polynomials(*(tuple(np.array(fit, np.float32)) for fit in polynomials.FLOAT32))


def formula_of(stage: Stage, rate: float) -> loops.Formula | None:
    """The loops' form of a stage whose NTK's head is T + rate K, if they have one."""
    if (op := stage.activation) is None or (found := activation_kind(op.dual)) is None:
        return None
    kind, parameter, eps = found
    if op.gain and not stage.is_homogeneous(1.0, 1e-12):
        return None
    gain = op.gain_size**-2 if op.gain else 0.0  # its term of T is (F - Fdot K) / size^2
    return loops.Formula(kind, *np.array([parameter, eps, -gain, rate + gain], np.float32))


def takes_pooling(rule: Stacked) -> bool:
    """Whether a map on grids is one matrix for all samples, and small enough for the loops."""
    is_shared = rule.step.op.fixed_shape or isinstance(rule.step.op, maps.GlobalMean)
    return is_shared and rule.step.inputs[0].positions <= _POOLED


class CompiledActivation:
    """An activation's responses to its landmarks, pooled and projected.

    Args:
        formula: Its dual.
        heads: Which of "nngp" and "ntk" to give.
        landmarks: [landmarks, width].
        variances: Theirs.
        projections: For each head, [landmarks, kept], or none.
        pooling: Maps that follow, for all of which `takes_pooling` holds.
        example: An input, for its blocks' weights and windows.
        side: That input's.
        in_bfloat16: Whether the products with the landmarks take that precision.
    """

    def __init__(
        self,
        formula: loops.Formula,
        heads: Sequence[str],
        landmarks: Tensor,
        variances: Tensor,
        projections: Sequence[Tensor],
        pooling: Sequence[Stacked],
        example: Features,
        side: Side,
        in_bfloat16: bool,
    ) -> None:
        k_rate, rest = example.ntk_beside_nngp()
        self._formula = formula._replace(k_rate=np.float32(formula.k_rate + k_rate))
        self._heads = np.array([("nngp", "ntk").index(head) for head in heads])
        weights = [block.nngp for block in example.blocks], [w * ("ntk" in heads) for w in rest]
        self._operands = [_Operand(landmarks, example, each, in_bfloat16) for each in weights]
        self._right = self._records(variances, COLUMNS).reshape(-1, LANES)
        self._width = projections[0].shape[1] if projections else len(landmarks)
        stacked = torch.stack([*projections] or [landmarks[:, :0]] * len(heads))
        padding = 0, -stacked.shape[2] % COLUMNS, 0, -len(landmarks) % COLUMNS
        self._projections = F.pad(stacked.float(), padding).contiguous().numpy()
        factors: list[sparse.csr_array] = []
        for rule in pooling:
            positions = factors[-1].shape[0] if factors else example.variances.shape[1]
            factors += _factors(rule, positions, side)
        self._pooling = _as_one(factors)

    def __call__(self, x: Features) -> list[Tensor]:
        """Each head's result, [samples, kept or landmarks, positions]."""
        pooling, count = self._pooling, x.variances.numel()
        jobs, rows = math.ceil(count / pooling.rows), whole(pooling.rows, ROWS)
        left = self._records(F.pad(x.variances.flatten(), (0, rows)), LANES)
        left = np.ascontiguousarray(left.transpose(0, 2, 1)).reshape(-1)
        sources = [operand.sources(x) for operand in self._operands]
        shape = len(self._heads), whole(pooling.cells, ROWS), whole(self._width, COLUMNS)
        out = torch.empty(jobs, *shape, dtype=torch.float32, device="cpu")

        def work(start: int, stop: int) -> None:
            values = zeros(2, rows + len(pooling.starts) + ROWS, COLUMNS)
            spaces = [operand.space(rows) for operand in self._operands]
            for job in range(start, stop):
                first = job * pooling.rows
                for operand, blocks, space in zip(self._operands, sources, spaces, strict=True):
                    operand.fill(blocks, first, *space)
                loops.respond(
                    *(product for _, product in spaces),
                    *(self._formula, _FITS, left[2 * first :], self._right, pooling),
                    *(self._heads, self._projections, values, out[job].numpy()),
                )

        in_threads(work, jobs)
        heads = out[:, :, : pooling.cells, : self._width].transpose(0, 1).flatten(1, 2)
        heads = heads[:, : count * pooling.cells // pooling.rows]
        return list(heads.unflatten(1, (len(x.variances), -1)).mT)

    def _records(self, variances: Tensor, multiple: int) -> np.ndarray:
        """[vectors, 2, LANES]."""
        padded = F.pad(variances, (0, -len(variances) % multiple))
        vectors = padded.float().view(-1, LANES).numpy()
        records = zeros(len(vectors), 2, LANES)
        loops.fill_records(
            self._formula.kind, self._formula.eps, vectors, records.reshape(-1, LANES)
        )
        return records


class _Source(NamedTuple):
    """A block, as `loops.stack_rows` reads it."""

    values: np.ndarray
    taps: np.ndarray
    factors: np.ndarray


class _Operand:
    """The landmarks' side of a weighted sum over blocks of inner products."""

    def __init__(
        self, landmarks: Tensor, example: Features, weights: Sequence[float], in_bfloat16: bool
    ) -> None:
        self._weights = {index: weight for index, weight in enumerate(weights) if weight}
        blocks = [_plain(block) for block in example.blocks]
        self._windows = {i: _taps(block.window) for i, block in enumerate(blocks) if block.window}
        parts, columns = landmarks.split([b.width for b in blocks], 1), [landmarks[:, :0]]
        for index, weight in self._weights.items():  # a tap's channels come to lie together
            part = parts[index].unflatten(1, (blocks[index].values.shape[1], -1))
            columns.append(part.mT.flatten(1) * math.copysign(abs(weight) ** 0.5, weight))
        matrix, self._direction = torch.cat(columns, 1).float(), None
        means = zeros(whole(len(matrix), COLUMNS))
        if in_bfloat16:
            matrix = F.pad(matrix, (0, matrix.shape[1] % 2)).contiguous()
            self._direction = F.normalize(matrix.mean(0), dim=0, eps=1e-30).numpy()
            pairs = np.empty((len(matrix), matrix.shape[1] // 2), np.int32)
            loops.narrow(matrix.numpy(), self._direction, means, pairs)
            matrix = torch.from_numpy(pairs)
        self._panels, self._means = in_panels(matrix).numpy(), means.reshape(-1, LANES)

    def sources(self, x: Features) -> list[_Source]:
        return [self._source(x, _plain(x.blocks[index]), index) for index in self._weights]

    def space(self, rows: int) -> tuple[np.ndarray, loops.Product]:
        """A thread's scratch: the stacked rows in float32, and what the loops read of them."""
        depth, is_narrow = self._panels.shape[1], self._direction is not None
        stack = zeros(rows, depth * (1 + is_narrow))
        left = np.zeros((rows, depth), np.int32) if is_narrow else stack
        return stack, loops.Product(left, self._panels, zeros(rows), self._means)

    def fill(
        self, sources: list[_Source], first: int, stack: np.ndarray, product: loops.Product
    ) -> None:
        at = 0
        for source in sources:
            loops.stack_rows(*source, first, stack, at)
            at += source.values.shape[2] * source.taps.shape[1]
        if self._direction is not None:
            loops.narrow(stack, self._direction, product.row_means, product.rows)

    def _source(self, x: Features, block: Block, index: int) -> _Source:
        taps = self._windows[index] if block.window else np.arange(x.variances.shape[1])[:, None]
        factors = torch.ones_like(x.variances) if block.factors is None else block.factors
        factors = (
            factors.expand_as(x.variances) * (abs(self._weights[index]) / taps.shape[1]) ** 0.5
        )
        values = block.values.mT.to(torch.float32, memory_format=torch.contiguous_format)
        return _Source(values.contiguous().numpy(), taps, factors.float().flatten().numpy())


def _plain(block: Block) -> Block:
    """The loops know no map that a subclass has put off."""
    return block if type(block) is Block else block.holding(block.dense())


def _taps(window: maps.Window) -> np.ndarray:
    """The position that each tap of each output reads, or -1: [new positions, window]."""
    numbers = torch.arange(1, math.prod(window.shape) + 1, dtype=torch.float64, device="cpu")
    shifted = window.shifts(numbers[None, None])[0, 0] * math.prod(window.size) ** 0.5
    return (shifted.round().long() - 1).T.contiguous().numpy()


def _factors(rule: Stacked, positions: int, side: Side) -> list[sparse.csr_array]:
    """Sparse matrices which, applied in turn, are a rule's map."""
    if not isinstance(op := rule.step.op, maps.Separable):
        identity = torch.eye(positions, dtype=torch.float32, device="cpu")
        return [_sparse(rule.apply(identity[None], side)[0].T)]
    planes, (rows, columns) = math.prod(op.shape[:-2]), map(_sparse, (op.rows, op.columns))
    along_columns = sparse.kron(sparse.eye(planes * op.shape[-2]), columns)
    along_rows = sparse.kron(sparse.kron(sparse.eye(planes), rows), sparse.eye(len(op.columns)))
    return [sparse.csr_array(along_columns), sparse.csr_array(along_rows)]


def _sparse(matrix: Tensor) -> sparse.csr_array:
    matrix = matrix.detach().cpu()
    counts = matrix.abs() > _NEGLIGIBLE * matrix.abs().amax(1, keepdim=True)
    return sparse.csr_array((matrix * counts).numpy())


def _as_one(factors: Sequence[sparse.csr_array]) -> loops.Pooling:
    """The factors in turn, for as many samples as make a job."""
    if not factors:
        matrix, rows, cells = sparse.csr_array((0, 0)), _ROWS - _ROWS % ROWS, _ROWS - _ROWS % ROWS
    else:
        samples = sparse.eye(max(_ROWS // factors[0].shape[1], 1))
        blocks = [sparse.kron(samples, factor, format="csr") for factor in factors]
        matrix = sparse.csr_array(sparse.block_diag(blocks))
        matrix.eliminate_zeros()
        rows, cells = blocks[0].shape[1], blocks[-1].shape[0]
    starts, sources = (part.astype(np.int32) for part in (matrix.indptr, matrix.indices))
    return loops.Pooling(starts, sources, matrix.data.astype(np.float32), rows, cells)
