"""Duals of activations on vectors, with another pair of images in each lane.

Each pixel has two numbers in its image's record: for ReLU's family the deviation s and 1 / s, and
for the smooth activations the variance v and 1 / sqrt(v + blur).

`fits` are the `Polynomials`. They are an argument, since Numba reloads a constant from memory at
every use.
"""

import math
from typing import Any

import numba

from zoo.kernels.backends.instructions import ABSOLUTE, ALIGNED, ERF, GELU, LEAKY, RELU, SINE
from zoo.layers.simd import (
    by_precision,
    exp,
    fma,
    full_like,
    if_positive,
    load,
    magnitude,
    polynomial,
    sqrt,
)

Vector = Any

inlined = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


@inlined
def pixel_record(kind: int, variance: Vector) -> tuple[Vector, Vector]:
    if kind in (ERF, GELU, SINE):
        return variance, 1 / sqrt(variance + (0.5 if kind == ERF else 1.0))
    s = sqrt(variance)
    return s, if_positive(s, 1 / s, 0)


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
    u = if_positive(u - by_precision(k, 0.0, ALIGNED), u, 0)
    root = sqrt(u)
    turn = root * polynomial(fits.angle, u)
    slope = if_positive(k, 1 - turn, turn)
    excess = fma(load(left, p), load(right, q), minus_size) * polynomial(fits.excess, u)
    return fma(root, excess, if_positive(k, k, 0)), if_positive(inverse, t * slope, 0)


@inlined
def dual(
    kind: int, a: float, k: Vector, left: Any, p: int, right: Any, q: int, fits: Any
) -> tuple[Vector, Vector]:
    """F and Fdot, as `zoo.kernels.program.duals` has them. `a` is a leaky ReLU's slope."""
    first, second = load(left, p), load(right, q)
    if kind == SINE:
        mean = (first + second) * 0.5
        rising, falling = exp(k - mean), exp(k * -1 - mean)
        small = k * polynomial(fits.sinh, k * k) * exp(mean * -1)  # the difference would cancel
        return if_positive(magnitude(k) - 0.5, (rising - falling) * 0.5, small), (
            rising + falling
        ) * 0.5
    if kind in (ERF, GELU):
        r1, r2, blur = load(left, p + 1), load(right, q + 1), 0.5 if kind == ERF else 1.0
        gap = first * second - k * k
        determinant = if_positive(gap, gap, 0) + (first + second + blur) * blur
        z, inverse_root = k * r1 * r2, 1 / sqrt(determinant)
        u = determinant * (r1 * r1) * (r2 * r2) / (1 + magnitude(z))
        wide = 0.5 - sqrt(u) * polynomial(fits.angle, u)
        narrow = z * polynomial(fits.arcsine, z * z)
        turn = if_positive(
            magnitude(z) - 0.25, if_positive(z, wide, wide * -1), narrow
        )  # asin / pi
        if kind == ERF:
            return turn * 2, inverse_root * (2 / math.pi)
        both, shares, density = fma(turn, 0.5, 0.25), r1 * r1 + r2 * r2, inverse_root / math.tau
        value = fma(k, both, fma(k * k, shares, if_positive(gap, gap, 0)) * density)
        return value, fma(k * fma(inverse_root, inverse_root, shares), density, both)

    value, slope = relu(k, full_like(k, 1), left, p, right, q, fits)
    if kind == RELU:
        return value, slope
    on = if_positive(first, 0.5, 0) + if_positive(second, 0.5, 0)
    value = fma(value, (1 - a) ** 2 / 2, k * a)
    slope = fma(slope, (1 - a) ** 2 / 2, fma(on, a * (1 - a), a * a))
    if kind == LEAKY:
        return value, slope
    slope = if_positive(on - 0.75, slope, 0)
    return (value, slope) if kind == ABSOLUTE else (slope, full_like(k, 0))
