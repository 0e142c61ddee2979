"""Duals of activations, on one row of a slab.

Each pixel has one number in its image's record: the deviation for ReLU's family, and the variance
for the smooth activations.
"""

import math

import triton
import triton.language as tl

from zoo.kernels.backends import instructions, polynomials

# Each is a pair: for float32, and for float64.
_ANGLE, _EXCESS, _ARCSINE, _SINH = map(
    tl.constexpr, zip(polynomials.FLOAT32, polynomials.FLOAT64, strict=True)
)


@triton.jit
def pixel_record(variance: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == instructions.ERF or kind == instructions.GELU or kind == instructions.SINE:
        return variance
    elif variance.dtype == tl.float32:
        # Rounded down, so equal patches have no gap: a rounding would add 4e-4 to the angle.
        return tl.sqrt_rn(variance) * (1 - 2.0**-23)
    else:
        return tl.sqrt(variance)


@triton.jit
def dual(
    k: tl.tensor, left: tl.tensor, right: tl.tensor, a: tl.tensor, kind: tl.constexpr
) -> tl.tuple:
    """F and Fdot as `program.duals` has them, but twice ReLU's. `a` is a leaky ReLU's slope."""
    if kind == instructions.SINE:
        value, slope = _sine(k, left, right)
    elif kind == instructions.ERF or kind == instructions.GELU:
        value, slope = _erf_or_gelu(k, left, right, kind)
    else:
        value, slope = _twice_relu(k, left, right)
        if kind != instructions.RELU:
            on = tl.where(left > 0, 0.5, 0.0) + tl.where(right > 0, 0.5, 0.0)
            share = (1 - a) * (1 - a) * 0.5
            value = tl.fma(value, share, k * a)
            slope = tl.fma(slope, share, tl.fma(on, a * (1 - a), a * a))
        if kind == instructions.ABSOLUTE or kind == instructions.SIGN:
            slope = tl.where(on > 0.75, slope, 0.0)
        if kind == instructions.SIGN:
            value, slope = slope, tl.zeros_like(k)
    return value, slope


@triton.constexpr_function
def _count(pair: tuple[tuple[float, ...], ...], dtype: tl.dtype) -> int:
    return len(pair[dtype.is_fp64()])  # which the interpreter cannot take of a constexpr


@triton.constexpr_function
def _coefficient(pair: tuple[tuple[float, ...], ...], dtype: tl.dtype, index: int) -> float:
    return pair[dtype.is_fp64()][index]


@triton.jit
def _polynomial(pair: tl.constexpr, u: tl.tensor) -> tl.tensor:
    """`tl.fma` would round a bare constant to float32."""
    value = tl.full(u.shape, _coefficient(pair, u.dtype, 0), u.dtype)
    for index in tl.static_range(1, _count(pair, u.dtype)):
        value = tl.fma(value, u, tl.full(u.shape, _coefficient(pair, u.dtype, index), u.dtype))
    return value


@triton.jit
def _twice_relu(k: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tuple:
    """2 F = max(K, 0) + s (sin a - a cos a) / pi, for the acute angle a and s = s1 s2.

    The gap s - |K| comes first, so the error of the approximate roots stays relative to the angle.
    A blank patch has K = 0 and no gap, and so gives zeros.
    """
    gap = tl.maximum(tl.fma(left, right, -tl.abs(k)), 0.0)
    if k.dtype == tl.float64:
        gap = tl.where(gap > left * right * instructions.ALIGNED, gap, 0.0)
    tiny = tl.full((), 2.0**-125 if k.dtype == tl.float32 else 2.0**-1021, k.dtype)
    root = tl.sqrt(gap) * tl.rsqrt(tl.fma(left, right, tiny))
    u = root * root
    turn = root * _polynomial(_ANGLE, u)
    value = tl.fma(root * gap, _polynomial(_EXCESS, u), tl.maximum(k, 0.0))
    return value, tl.where(k > 0, 1 - turn, turn)


@triton.jit
def _erf_or_gelu(k: tl.tensor, left: tl.tensor, right: tl.tensor, kind: tl.constexpr) -> tl.tuple:
    blur = 0.5 if kind == instructions.ERF else 1.0
    r1, r2 = tl.rsqrt(left + blur), tl.rsqrt(right + blur)
    gap = tl.maximum(left * right - k * k, 0.0, propagate_nan=tl.PropagateNan.ALL)
    determinant = gap + (left + right + blur) * blur
    z, inverse_root = k * r1 * r2, tl.rsqrt(determinant)
    u = determinant * (r1 * r1) * (r2 * r2) / (1 + tl.abs(z))
    wide = 0.5 - tl.sqrt(u) * _polynomial(_ANGLE, u)
    narrow = z * _polynomial(_ARCSINE, z * z)
    turn = tl.where(tl.abs(z) > 0.25, tl.where(z > 0, wide, -wide), narrow)  # asin(z) / pi
    if kind == instructions.ERF:
        return turn * 2, inverse_root * (2 / math.pi)
    else:
        both, shares = tl.fma(turn, 0.5, 0.25), r1 * r1 + r2 * r2
        density = inverse_root * (1 / math.tau)
        value = tl.fma(k, both, tl.fma(k * k, shares, gap) * density)
        return value, tl.fma(k * tl.fma(inverse_root, inverse_root, shares), density, both)


@triton.jit
def _sine(k: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tuple:
    mean = (left + right) * 0.5
    rising, falling = tl.exp(k - mean), tl.exp(-k - mean)
    small = k * _polynomial(_SINH, k * k) * tl.exp(-mean)  # the difference would cancel
    return tl.where(tl.abs(k) > 0.5, (rising - falling) * 0.5, small), (rising + falling) * 0.5
