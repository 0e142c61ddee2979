"""Duals of activations on vectors, with another pair of images in each lane.

Each pixel has two numbers in its image's record. For ReLU's family and the normalised Gaussian they
are the standard deviation s and 1 / s. The smooth activations have the variance first, and a norm
its factor.

`fits` are the `Polynomials`. They are an argument, since Numba reloads a constant from memory at
every use.
"""

import math
from typing import Any

import numba

from zoo.kernels.backends import instructions as kinds
from zoo.kernels.backends.polynomials import ERF_MIXTURE, TANH_MIXTURE
from zoo.layers.simd import (
    by_precision,
    exp,
    fma,
    full_like,
    if_positive,
    kept_if_positive,
    load,
    magnitude,
    polynomial,
    sqrt,
)

Vector = Any
Moments = tuple[Vector, Vector, Vector]
"""F, Fdot, and the E[u g'(u) v g'(v)] that a trained gain needs."""

inlined = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


@inlined
def pixel_record(kind: int, eps: float, variance: Vector, mean: Vector) -> tuple[Vector, Vector]:
    """`mean` is that over the image of the variances, or for CENTRE of their roots."""
    if kinds.ERF <= kind <= kinds.SINE:
        return variance, 1 / (variance + 1)
    s = sqrt((mean if kind == kinds.SAMPLE_NORM else if_positive(variance * -1, 0, variance)) + eps)
    inverse = if_positive(s, 1 / s, 0)
    if kind == kinds.CENTRE:
        return s - mean, inverse
    return inverse if kind >= kinds.NORM else s, inverse


@inlined
def relu(
    k: Vector, t: Vector, left: Any, p: int, right: Any, q: int, fits: Any
) -> tuple[Vector, Vector]:
    """Twice F, which is max(K, 0) + s (sin a - a cos a) / pi for the acute angle a; twice Fdot T.

    The next gains take the half, which spares a product.
    """
    inverse, minus_size = load(left, p + 1) * load(right, q + 1), magnitude(k) * -1
    # K / s1 / s2 is within four roundings of 1 for equal patches, and in float32 each would add
    # 4e-4 to the angle. Float64 takes a cosine for 1 where the plain back end does.
    u = fma(minus_size, inverse, by_precision(k, 1 - 2.0**-22, 1.0))
    u = kept_if_positive(by_precision(k, u, u - kinds.ALIGNED), u)
    root = sqrt(u)
    # 1 - a / pi for a positive K, and a / pi otherwise.
    slope = magnitude(fma(root * -1, polynomial(fits.angle, u), kept_if_positive(k, 1)))
    excess = fma(load(left, p), load(right, q), minus_size) * polynomial(fits.excess, u)
    return fma(root, excess, kept_if_positive(k, k)), kept_if_positive(inverse, t) * slope


@inlined
def _arcsine(k: Vector, inverse_k: Vector, determinant: Vector, fits: Any) -> tuple[Vector, Vector]:
    """atan(K / sqrt D) / pi, and 1 / sqrt D."""
    root = sqrt(determinant)
    inverse_root, steepness = 1 / root, magnitude(k) - root
    z = if_positive(steepness, root * inverse_k, k * inverse_root)
    turn = z * polynomial(fits.arctangent, z * z)
    return if_positive(steepness, if_positive(k, 0.5, -0.5) - turn, turn), inverse_root


@inlined
def _gap(k: Vector, first: Vector, second: Vector) -> Vector:
    """The determinant of the covariance, or NaN if that overflows."""
    gap = first * second - k * k
    return fma(gap, 0, if_positive(gap, gap, 0))


@inlined
def _erfs(k: Vector, first: Vector, second: Vector, mixture: Any, fits: Any) -> Moments:
    """For the blurs b and b', the third moment of two erfs is 2 b b' K / (pi D^1.5)."""
    gap, inverse_k = _gap(k, first, second), 1 / k
    value = slope = gained = full_like(k, 0)
    for share, blur in mixture:
        partial, widened = fma(second, blur, gap), first + blur
        values = slopes = cubes = full_like(k, 0)
        for other_share, other_blur in mixture:
            turn, inverse_root = _arcsine(k, inverse_k, fma(widened, other_blur, partial), fits)
            term = inverse_root * other_share
            values, slopes = fma(turn, other_share, values), slopes + term
            cubes = fma(inverse_root * inverse_root, term * other_blur, cubes)
        value, slope = fma(values, share, value), fma(slopes, share, slope)
        gained = fma(cubes, share * blur, gained)
    return value * 2, slope * (2 / math.pi), gained * k * (2 / math.pi)


@inlined
def _gelu(k: Vector, first: Vector, second: Vector, a: Vector, b: Vector, fits: Any) -> Moments:
    """`a` and `b` are 1 / (1 + variance)."""
    gap, square = _gap(k, first, second), k * k
    turn, inverse_root = _arcsine(k, 1 / k, gap + (first + second + 1), fits)
    both, density, inverse = (
        fma(turn, 0.5, 0.25),
        inverse_root / math.tau,
        inverse_root * inverse_root,
    )
    numerator = fma(square, a + b, gap)
    value = fma(k, both, numerator * density)
    # u g'(u) = g(u) + u^2 phi(u), and a factor phi only narrows the Gaussian.
    mixed = square * ((1 - first) * a * a + (1 - second) * b * b)
    mixed = fma(numerator * inverse, first + second + 2, mixed)
    narrowed = (first + gap) * inverse * ((second + gap) * inverse) + square * inverse * inverse * 2
    return value, fma(k * (inverse + a + b), density, both), fma(mixed + narrowed, density, value)


@inlined
def _sine(k: Vector, first: Vector, second: Vector, fits: Any) -> Moments:
    mean = (first + second) * 0.5
    rising, falling = exp(k - mean), exp(k * -1 - mean)
    small = k * polynomial(fits.sinh, k * k) * exp(mean * -1)  # the difference would cancel
    value = if_positive(magnitude(k) - 0.5, (rising - falling) * 0.5, small)
    slope = (rising + falling) * 0.5
    rest = (first - k) * (second - k) * rising - (first + k) * (second + k) * falling
    near = fma(fma(first, second, k * k), value, k * (first + second) * slope * -1)
    return value, slope, fma(k, slope, if_positive(magnitude(k) - 0.5, rest * 0.5, near))


@inlined
def dual(
    kind: int, a: float, eps: float, k: Vector, left: Any, p: int, right: Any, q: int, fits: Any
) -> Moments:
    """The moments of `Activation`, but twice ReLU's. The NORMs have none. `a` is the `slope`."""
    first, second = load(left, p), load(right, q)
    if kind == kinds.GAUSSIAN:
        one, two = load(left, p + 1), load(right, q + 1)
        decay = exp(fma(fma(one, one, two * two), eps / 2, fma(k * one, two, -1)) * a)
        value = first * second * decay
        return value, decay * a, value
    if kind == kinds.ERF:
        return _erfs(k, first, second, ERF_MIXTURE, fits)
    if kind == kinds.TANH:
        return _erfs(k, first, second, TANH_MIXTURE, fits)
    if kind == kinds.GELU:
        return _gelu(k, first, second, load(left, p + 1), load(right, q + 1), fits)
    if kind == kinds.SINE:
        return _sine(k, first, second, fits)
    zero = full_like(k, 0)
    if kind == kinds.CENTRE:
        return first * second, zero, zero
    value, slope = relu(k, full_like(k, 1), left, p, right, q, fits)
    if kind == kinds.RELU:
        return value, slope, value
    on = if_positive(first, 0.5, 0) + if_positive(second, 0.5, 0)
    value = fma(value, (1 - a) ** 2 / 2, k * a)
    slope = fma(slope, (1 - a) ** 2 / 2, fma(on, a * (1 - a), a * a))
    if kind == kinds.LEAKY:
        return value, slope, value
    slope = if_positive(on - 0.75, slope, 0)
    return (value, slope, value) if kind == kinds.ABSOLUTE else (slope, zero, zero)
