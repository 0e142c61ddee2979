"""A SIMD vector of floats for Numba, whose auto-vectoriser does not find these lanes.

Only LLVM's portable operations are used. It maps a vector of float32 to one register of AVX-512 or
AVX, or to two of SSE or NEON. One of float64 has as many lanes, and takes twice the registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

# These features are in the key of Numba's cache, so no cached loop has another number of lanes.
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
LANES = 16 if "+avx512f" in _FEATURES else 8
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES
"""Whether the processor multiplies bfloat16 itself. Elsewhere that is slower than float32."""

_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class VectorType(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(name=f"{dtype}x{LANES}")


_vector = VectorType(types.float32)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        element = manager.lookup(numba_type.dtype).get_value_type()
        super().__init__(manager, numba_type, ir.VectorType(element, LANES))


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any, vector: VectorType) -> Any:
    if numba_type == vector:
        return value
    scalar = context.cast(builder, value, numba_type, vector.dtype)
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), LANES)(None))


def _lanewise(emit: Callable[..., Any], *operand_types: Any) -> tuple[Any, Any]:
    """An intrinsic's signature and code. Scalars take the vectors' precision, or else float32."""
    vector = next((kind for kind in operand_types if isinstance(kind, VectorType)), _vector)

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        typed = zip(operands, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *operand, vector) for operand in typed))

    return vector(*operand_types), generate


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        vector = operands[0].type
        kind = ir.FunctionType(vector, [vector] * len(operands))
        full_name = f"llvm.{name}.v{LANES}{vector.element.intrinsic_name}"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, full_name), operands
        )

    return emit


@intrinsic
def broadcast(_: Any, a: Any) -> Any:
    return _lanewise(lambda builder, a: a, a)


@intrinsic
def full_like(_: Any, like: Any, a: Any) -> Any:
    """`a` in every lane, in the precision of a vector or an array."""
    vector = VectorType(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return _as_vector(context, builder, operands[1], a, vector)

    return vector(like, a), generate


@intrinsic
def by_precision(_: Any, like: Any, single: Any, double: Any) -> Any:
    """`single` in every lane if the vector `like` is float32, and else `double`."""
    is_single = like == _vector
    return _lanewise(lambda builder, like, a, b: a if is_single else b, like, single, double)


@intrinsic
def polynomial(_: Any, coefficients: Any, u: Any) -> Any:
    """By Horner's rule, for a tuple that starts at the highest power."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        value, *others = (
            _as_vector(context, builder, coefficient, coefficients.dtype, u)
            for coefficient in cgutils.unpack_tuple(builder, operands[0])
        )
        for coefficient in others:
            value = _llvm("fmuladd")(builder, value, operands[1], coefficient)
        return value

    return u(coefficients, u), generate


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _lanewise(_llvm("fmuladd"), a, b, c)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _lanewise(_llvm("sqrt"), a)


@intrinsic
def magnitude(_: Any, a: Any) -> Any:
    return _lanewise(_llvm("fabs"), a)


@intrinsic
def if_positive(_: Any, test: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, test: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", test, test.type(None)), then, otherwise)

    return _lanewise(emit, test, then, otherwise)


@intrinsic
def kept_if_positive(_: Any, test: Any, value: Any) -> Any:
    """`if_positive(test, value, 0)`, for a test that is no NaN.

    Without AVX-512's masks it compares the bits as integers, which have the floats' sign: floats
    are compared by the units that multiply, and those bound the loops.
    """

    def emit(builder: Any, test: Any, value: Any) -> Any:
        if LANES == 16:
            zero = test.type(None)
            return builder.select(builder.fcmp_ordered(">", test, zero), value, zero)
        integers = ir.VectorType(ir.IntType(32 if test.type == _IR_VECTOR else 64), LANES)
        bits, zero = builder.bitcast(test, integers), integers(None)
        is_positive = builder.icmp_signed(">", bits, zero)
        kept = builder.select(is_positive, builder.bitcast(value, integers), zero)
        return builder.bitcast(kept, value.type)

    return _lanewise(emit, test, value)


@intrinsic
def exp(_: Any, a: Any) -> Any:
    """For a <= 0, to 2e-7: 2^n, from its bits, times a polynomial. LLVM's own goes lane by lane.

    Float64 takes LLVM's own nonetheless, for its accuracy.
    """
    if a == VectorType(types.float64):
        return _lanewise(_llvm("exp"), a)

    def emit(builder: Any, a: Any) -> Any:
        def constant(value: float) -> Any:
            return _IR_VECTOR([value] * LANES)

        integers = ir.VectorType(ir.IntType(32), LANES)
        a = builder.select(builder.fcmp_ordered("<", a, constant(-80)), constant(-80), a)
        n = builder.fptosi(
            builder.fsub(builder.fmul(a, constant(1 / math.log(2))), constant(0.5)), integers
        )
        rest = _llvm("fmuladd")(builder, builder.sitofp(n, _IR_VECTOR), constant(-math.log(2)), a)
        value = constant(1 / 720)
        for order in range(5, -1, -1):
            value = _llvm("fmuladd")(builder, value, rest, constant(1 / math.factorial(order)))
        bits = builder.shl(builder.add(n, integers([127] * LANES)), integers([23] * LANES))
        return builder.fmul(value, builder.bitcast(bits, _IR_VECTOR))

    return _lanewise(emit, a)


@intrinsic
def gate(_: Any, by: Any, value: Any) -> Any:
    """Zero where `by` is at most zero, and `value` elsewhere: a NaN gets through, as in ReLU."""

    def emit(builder: Any, by: Any, value: Any) -> Any:
        zero = _IR_VECTOR(None)
        return builder.select(builder.fcmp_ordered("<=", by, zero), zero, value)

    return _lanewise(emit, by, value)


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        scalar, name = ir.FloatType(), f"llvm.vector.reduce.fadd.v{LANES}f32"
        kind = ir.FunctionType(scalar, [scalar, _IR_VECTOR])
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [scalar(-0.0), operands[0]], fastmath=["reassoc"])

    return types.float32(_vector), generate


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b), a, b)

    def implementation(a: Any, b: Any) -> Any:
        return apply(a, b)

    @overload(python_operator)
    def _(a: Any, b: Any) -> Any:
        return implementation if isinstance(a, VectorType) or isinstance(b, VectorType) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    if array_type.ndim == 2:
        data = builder.bitcast(data, ir.VectorType(data.type.pointee, LANES).as_pointer())
    return builder.gep(data, [index], inbounds=True)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Row `index` of a contiguous [n, LANES] array, or one entry of an [n] array in every lane."""
    vector = VectorType(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        value = builder.load(_address(context, builder, array, *operands), align=4)
        return (
            value if array.ndim == 2 else _as_vector(context, builder, value, array.dtype, vector)
        )

    return vector(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Set row `index` of a contiguous [n, LANES] array."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        row = _as_vector(context, builder, operands[2], value, VectorType(array.dtype))
        builder.store(row, _address(context, builder, array, *operands[:2]), align=4)

    return types.void(array, types.intp, value), generate


def _flat_address(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), _IR_VECTOR.as_pointer())


@intrinsic
def load_flat(_: Any, array: Any, at: Any) -> Any:
    """LANES entries of any contiguous array, from the flat index `at`."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.load(_flat_address(context, builder, array, *operands), align=4)

    return _vector(array, types.intp), generate


@intrinsic
def store_flat(_: Any, array: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        builder.store(operands[2], _flat_address(context, builder, array, *operands[:2]), align=4)

    return types.void(array, types.intp, _vector), generate


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start to bring an entry of an array of any type into the second-level cache."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        address, flag = _flat_address(context, builder, array, *operands), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *map(flag, (0, 2, 1))])

    return types.void(array, types.intp), generate
