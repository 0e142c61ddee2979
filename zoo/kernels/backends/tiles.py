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


@intrinsic
def multiply_tile(_: Any, c: Any, a: Any, b: Any, depth: Any, adds: Any) -> Any:
    """Set C to A B, or add that to it. C is [ROWS, COLUMNS], and A is [ROWS, depth].

    Each matrix is a tuple: a contiguous array, the flat index of its first entry, and the distance
    between its rows. All are float32, except that A and B may both be int32: pairs of bfloat16.
    """

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        def entries(index: int) -> Callable[..., Any]:
            kinds = signature.args[index]
            array, *rest = cgutils.unpack_tuple(builder, operands[index])
            data = context.make_array(kinds[0])(context, builder, array).data
            first, stride = (
                context.cast(builder, value, kind, types.intp)
                for value, kind in zip(rest, kinds[1:], strict=True)
            )

            def address(row: Any, column: Any, is_vector: bool = True) -> Any:
                row, column = (first.type(x) if isinstance(x, int) else x for x in (row, column))
                start = builder.gep(data, [builder.add(first, builder.mul(row, stride))])
                entry = builder.gep(start, [column])
                vector = ir.VectorType(data.type.pointee, LANES)
                return builder.bitcast(entry, vector.as_pointer()) if is_vector else entry

            return address

        c_at, a_at, b_at = map(entries, range(3))
        places = [(row, vector * LANES) for row in range(ROWS) for vector in range(VECTORS)]
        totals = {place: cgutils.alloca_once(builder, _FLOATS) for place in places}
        for total in totals.values():
            builder.store(_FLOATS(None), total)
        with cgutils.for_range(builder, operands[3]) as loop:
            right = {j: builder.load(b_at(loop.index, j), align=4) for _, j in places[:VECTORS]}
            for i in range(ROWS):
                left = _spread(builder, builder.load(a_at(i, loop.index, is_vector=False)))
                for j, vector in right.items():
                    total = _multiply_add(builder, builder.load(totals[i, j]), left, vector)
                    builder.store(total, totals[i, j])
        with builder.if_then(operands[4]):
            for place, total in totals.items():
                before = builder.load(c_at(*place), align=4)
                builder.store(builder.fadd(builder.load(total), before), total)
        for place, total in totals.items():
            builder.store(builder.load(total), c_at(*place), align=4)

    return types.void(c, a, b, types.intp, types.boolean), generate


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
