"""Duals of activations, on one row of a slab.

Each pixel has one number in its image's record: the standard deviation for ReLU's family and the
normalised Gaussian, the variance for the smooth activations, and a norm's factor.
"""

import math

import triton
import triton.language as tl

from zoo.kernels.backends import instructions, polynomials

# Each is a pair: for float32, and for float64.
_ANGLE, _EXCESS, _ARCTANGENT, _SINH = map(
    tl.constexpr, zip(polynomials.FLOAT32, polynomials.FLOAT64, strict=True)
)
_SHARES, _BLURS = map(tl.constexpr, zip(*polynomials.TANH_MIXTURE, strict=True))
_TERMS = tl.constexpr(len(polynomials.TANH_MIXTURE))


@triton.jit
def pixel_record(
    variance: tl.tensor, mean: tl.tensor, eps: tl.tensor, kind: tl.constexpr
) -> tl.tensor:
    """`mean` is that over the image of the variances, or for CENTRE of their roots."""
    variance = tl.maximum(variance, 0.0, propagate_nan=tl.PropagateNan.ALL)
    if kind >= instructions.ERF and kind <= instructions.SINE:
        return variance
    elif kind == instructions.GAUSSIAN:
        return tl.sqrt(variance + eps)
    elif kind == instructions.CENTRE:
        return tl.sqrt(variance) - mean
    elif kind >= instructions.NORM:
        blurred = (variance if kind == instructions.NORM else mean) + eps
        return tl.where(blurred == 0, 0.0, tl.rsqrt(blurred))
    elif variance.dtype == tl.float32:
        # Rounded down, so equal patches have no gap: a rounding would add 4e-4 to the angle.
        return tl.sqrt_rn(variance) * (1 - 2.0**-23)
    else:
        return tl.sqrt(variance)


@triton.jit
def dual(
    k: tl.tensor, left: tl.tensor, right: tl.tensor, a: tl.tensor, eps: tl.tensor,
    kind: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The three moments of `Activation`, but twice ReLU's. `a` is the instruction's `slope`."""
    if kind >= instructions.NORM:
        slope = left * right
        value = k * slope
        if kind == instructions.CENTRE:
            value, slope = slope, tl.zeros_like(k)
        gained = value
    elif kind == instructions.GAUSSIAN:
        one, two = 1 / left, 1 / right
        decay = tl.exp(a * (k * one * two - 1 + (one * one + two * two) * eps * 0.5))
        value, slope = left * right * decay, a * decay
        gained = value
    elif kind == instructions.SINE:
        value, slope, gained = _sine(k, left, right)
    elif kind == instructions.ERF:
        value, slope, gained = _erfs(k, left, right, 0.5, 0.5)
    elif kind == instructions.TANH:
        value, slope, gained = _tanh(k, left, right)
    elif kind == instructions.GELU:
        value, slope, gained = _gelu(k, left, right)
    else:
        value, slope = _twice_relu(k, left, right)
        if kind != instructions.RELU:
            on = tl.where(left > 0, 0.5, 0.0) + tl.where(right > 0, 0.5, 0.0)
            share = (1 - a) * (1 - a) * 0.5
            value = tl.fma(value, share, k * a)
            slope = tl.fma(slope, share, tl.fma(on, a * (1 - a), a * a))
        if kind == instructions.ABSOLUTE or kind == instructions.SIGN:
            slope = tl.where(on > 0.75, slope, 0.0)
        gained = value
        if kind == instructions.SIGN:
            value, slope, gained = slope, tl.zeros_like(k), tl.zeros_like(k)
    return value, slope, gained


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
def _gap(k: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left * right - k * k, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _arcsine(k: tl.tensor, determinant: tl.tensor) -> tl.tuple:
    """atan(K / sqrt D) / pi, and 1 / sqrt D. An infinite D gives NaN."""
    inverse_root = tl.rsqrt(determinant)
    root = determinant * inverse_root
    is_flat = tl.abs(k) <= root
    z = tl.where(is_flat, k * inverse_root, root * (1 / tl.where(k == 0, 1.0, k)))
    turn = z * _polynomial(_ARCTANGENT, z * z)
    return tl.where(is_flat, turn, tl.where(k > 0, 0.5, -0.5) - turn), inverse_root


@triton.jit
def _erfs(k: tl.tensor, left: tl.tensor, right: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Between two erfs, with the blurs a and b."""
    turn, inverse_root = _arcsine(k, _gap(k, left, right) + right * a + (left + a) * b)
    slope = inverse_root * (2 / math.pi)
    return turn * 2, slope, k * slope * inverse_root * inverse_root * (a * b)


@triton.jit
def _term(table: tl.constexpr, index: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    value = tl.full((), 0, dtype)
    for each in tl.static_range(_TERMS):
        value = tl.where(index == each, tl.full((), _entry(table, each), dtype), value)
    return value


@triton.constexpr_function
def _entry(table: tuple[float, ...], index: int) -> float:
    return table[index]


@triton.jit
def _tanh(k: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tuple:
    """The outer loop is not unrolled, or a layer's code would outgrow the instruction cache."""
    value, slope, gained = tl.zeros_like(k), tl.zeros_like(k), tl.zeros_like(k)
    for i in range(_TERMS):
        share, a = _term(_SHARES, i, k.dtype), _term(_BLURS, i, k.dtype)
        for j in tl.static_range(_TERMS):
            both = share * tl.full((), _entry(_SHARES, j), k.dtype)
            one, two, three = _erfs(k, left, right, a, tl.full((), _entry(_BLURS, j), k.dtype))
            value, slope, gained = value + one * both, slope + two * both, gained + three * both
    return value, slope, gained


@triton.jit
def _gelu(k: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tuple:
    r1, r2 = tl.rsqrt(left + 1), tl.rsqrt(right + 1)  # cheaper than a division
    gap, square, a, b = _gap(k, left, right), k * k, r1 * r1, r2 * r2
    turn, inverse_root = _arcsine(k, gap + (left + right + 1))
    both, density = tl.fma(turn, 0.5, 0.25), inverse_root * (1 / math.tau)
    inverse, numerator = inverse_root * inverse_root, tl.fma(square, a + b, gap)
    value = tl.fma(k, both, numerator * density)
    # u g'(u) = g(u) + u^2 phi(u), and a factor phi only narrows the Gaussian.
    mixed = square * ((1 - left) * a * a + (1 - right) * b * b)
    mixed = tl.fma(numerator * inverse, left + right + 2, mixed)
    narrowed = (left + gap) * inverse * ((right + gap) * inverse) + square * inverse * inverse * 2
    gained = tl.fma(mixed + narrowed, density, value)
    return value, tl.fma(k * (inverse + (a + b)), density, both), gained


@triton.jit
def _sine(k: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tuple:
    mean, is_large = (left + right) * 0.5, tl.abs(k) > 0.5
    rising, falling = tl.exp(k - mean), tl.exp(-k - mean)
    small = k * _polynomial(_SINH, k * k) * tl.exp(-mean)  # the difference would cancel
    value, slope = tl.where(is_large, (rising - falling) * 0.5, small), (rising + falling) * 0.5
    rest = (left - k) * (right - k) * rising - (left + k) * (right + k) * falling
    near = (left * right + k * k) * value - k * (left + right) * slope
    return value, slope, k * slope + tl.where(is_large, rest * 0.5, near)
