"""The innermost loop of a matrix product, for compiled loops that go on while a tile is in cache.

A library's product writes all of its result to memory, and torch's in bfloat16 also rounds it to 8
bits. A tile here is summed in float32, in registers.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from zoo.layers.simd import HAS_BFLOAT16, LANES

ROWS = 6
VECTORS = 4 if LANES == 16 else 2  # so a tile takes three quarters of the registers
COLUMNS = VECTORS * LANES

_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _multiply_add(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """total + a b, where a lane of integers is two bfloat16, and both products are added."""
    if a.type == _FLOATS or HAS_BFLOAT16:
        name, operands = f"llvm.fmuladd.v{LANES}f32", [a, b, total]
        if a.type != _FLOATS:
            name, operands = "llvm.x86.avx512bf16.dpbf16ps.512", [total, a, b]
        kind = ir.FunctionType(_FLOATS, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)
    # The same sum, slowly: the loops are then tested on any processor.
    for move, by in ((builder.and_, -(2**16)), (builder.shl, 16)):
        halves = (builder.bitcast(move(x, x.type([by] * LANES)), _FLOATS) for x in (a, b))
        total = _multiply_add(builder, total, *halves)
    return total


class _Matrix:
    """A tuple of a contiguous array, the flat index of an entry, and the distance between rows."""

    def __init__(self, context: Any, builder: Any, kinds: Any, value: Any) -> None:
        array, *rest = cgutils.unpack_tuple(builder, value)
        self._builder = builder
        self._data = context.make_array(kinds[0])(context, builder, array).data
        self._first, self._stride = (
            context.cast(builder, number, kind, types.intp)
            for number, kind in zip(rest, kinds[1:], strict=True)
        )

    def entry(self, row: Any, column: Any) -> Any:
        """The address of an entry."""
        builder = self._builder
        row, column = (self._first.type(x) if isinstance(x, int) else x for x in (row, column))
        start = builder.gep(self._data, [builder.add(self._first, builder.mul(row, self._stride))])
        return builder.gep(start, [column])

    def vector(self, row: Any, column: Any) -> Any:
        """The address of the vector that starts there."""
        kind = ir.VectorType(self._data.type.pointee, LANES)
        return self._builder.bitcast(self.entry(row, column), kind.as_pointer())

    def load(self, row: Any, column: Any) -> Any:
        """Numba has no float16, so an array of int16 stands for one."""
        vector = self._builder.load(self.vector(row, column), align=2)
        if vector.type.element != ir.IntType(16):
            return vector
        halves = self._builder.bitcast(vector, ir.VectorType(ir.HalfType(), LANES))
        return self._builder.fpext(halves, _FLOATS)


def tile_loop(rows: int, by_lanes: bool = False) -> Any:
    """Make the function `(c, a, b, depth, adds)`, which sets C to A B, or adds that to it.

    Each matrix is a tuple: a contiguous array, the flat index of its first entry, and the distance
    between its rows. C is float32. A and B are so too, or both pairs of bfloat16 as int32, or B is
    float16 as int16.

    Args:
        rows: C is [rows, COLUMNS], and A is [rows, depth].
        by_lanes: Take A B^T, for [rows, depth LANES] and [VECTORS, depth LANES]. Each of its
            entries is left as a vector of C, whose lanes are still to be summed.
    """

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        c, a, b = (_Matrix(context, builder, signature.args[i], operands[i]) for i in range(3))
        places = [(i, j) for i in range(rows) for j in range(VECTORS)]
        totals = {place: cgutils.alloca_once_value(builder, _FLOATS(None)) for place in places}
        with cgutils.for_range(builder, operands[3]) as loop:
            k = builder.mul(loop.index, loop.index.type(LANES)) if by_lanes else loop.index
            right = [b.load(j, k) if by_lanes else b.load(k, j * LANES) for j in range(VECTORS)]
            for i in range(rows):
                left = a.load(i, k) if by_lanes else _spread(builder, builder.load(a.entry(i, k)))
                for j, vector in enumerate(right):
                    total = _multiply_add(builder, builder.load(totals[i, j]), left, vector)
                    builder.store(total, totals[i, j])
        with builder.if_then(operands[4]):
            for (i, j), total in totals.items():
                builder.store(builder.fadd(builder.load(total), c.load(i, j * LANES)), total)
        for (i, j), total in totals.items():
            builder.store(builder.load(total), c.vector(i, j * LANES), align=4)

    @intrinsic
    def multiply(_: Any, c: Any, a: Any, b: Any, depth: Any, adds: Any) -> Any:
        return types.void(c, a, b, types.intp, types.boolean), generate

    return multiply


multiply_tile = tile_loop(ROWS)


def _spread(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), LANES)(None))


def in_panels(rows: Tensor) -> Tensor:
    """Lay `[n, depth]` out as the B of tiles: `[panels, depth, COLUMNS]`, filled up with zeros."""
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % COLUMNS))
    return padded.unflatten(0, (-1, COLUMNS)).mT.contiguous()


def in_threads(work: Callable[[int, int], object], count: int) -> None:
    """Call `work(start, stop)` on a part of `range(count)` in each of torch's threads."""
    threads = max(min(torch.get_num_threads(), count), 1)
    ends = [count * part // threads for part in range(threads + 1)]
    if threads == 1:
        work(*ends)
        return
    # Numba's own thread pool would clash with torch's OpenMP and with forked loader workers.
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, ends, ends[1:]))


def whole(count: int, multiple: int) -> int:
    """Round up to a multiple."""
    return count + -count % multiple


def zeros(*shape: int) -> np.ndarray:
    """Float32 that starts on a cache line, as torch's memory does and NumPy's does not."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()
