"""Numba loops for an activation's mean along affine pieces, on `[samples, knots]` in float32.

Each also gives the mean's slopes in a piece's left and right knot. The arithmetic is simple enough
for the auto-vectoriser, which is why the elementary functions are polynomials here.
"""

import math

import numpy as np
from numpy import float32, ndarray
from scipy.special import erfcx

from zoo.layers.activations import DILOGARITHM
from zoo.layers.gaussian_loops import compiled_loop, inlined, sine_and_cosine

Jet = tuple[float32, float32, float32, float32, float32]
"""An activation's integral, its value, and its first three derivatives."""

_ZERO, _HALF, _ONE, _TWO = float32(0), float32(0.5), float32(1), float32(2)
_TINY, _CLOSE = np.finfo(float32).tiny, float32(0.35)
_SMOOTH = "tanh", "silu", "gelu", "erf", "sine"

# Polynomials, the highest power first: 2^x up to 1/2, atanh(x) / x in x^2 up to 1/9, and so on.
_POWER = tuple(float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))
_ATANH = tuple(float32(1 / n) for n in range(13, 0, -2))
_DILOGARITHM = tuple(map(float32, DILOGARITHM[-4:]))
_NODES = np.polynomial.chebyshev.chebpts1(12)
_ERFCX = tuple(map(float32, np.polyfit(_NODES, erfcx(2 * (1 + _NODES) / (1 - _NODES)), 11)))


def means(activation: str, u: ndarray, mean: ndarray, left: ndarray, right: ndarray) -> None:
    if activation == "relu":
        _relu_means(u, mean, left, right)
    else:
        _smooth_means(_SMOOTH.index(activation), u, mean, left, right)


@compiled_loop
def gradient(d_mean: ndarray, left: ndarray, right: ndarray, d_u: ndarray) -> None:
    n = d_mean.shape[1]
    for p in range(len(d_u)):
        d_u[p, 0], d_u[p, n] = d_mean[p, 0] * left[p, 0], d_mean[p, n - 1] * right[p, n - 1]
        for i in range(n - 1):
            d_u[p, i + 1] = d_mean[p, i] * right[p, i] + d_mean[p, i + 1] * left[p, i + 1]


@compiled_loop
def _relu_means(u: ndarray, mean: ndarray, left: ndarray, right: ndarray) -> None:
    for p in range(len(u)):
        for i in range(mean.shape[1]):
            a, b = u[p, i], u[p, i + 1]
            positive = _HALF * ((a + abs(a)) + (b + abs(b)))
            share = positive / (abs(a) + abs(b) + _TINY)  # of the piece that is above zero
            corner = _HALF * share * share
            mean[p, i] = _HALF * positive * share
            left[p, i] = share - corner if a > 0 else corner
            right[p, i] = share - corner if b > 0 else corner


@inlined
def _horner(coefficients: tuple[float32, ...], x: float32) -> float32:
    value = _ZERO
    for coefficient in coefficients:
        value = value * x + coefficient
    return value


@inlined
def _decay(x: float32) -> float32:
    """exp(-x) for x >= 0. It stops at 2^-40, whose powers would be slow subnormal numbers."""
    exponent = -min(x, float32(27.7)) * float32(1 / math.log(2))
    whole = np.rint(exponent)
    scale = np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)).view(float32)
    return scale * _horner(_POWER, exponent - whole)


@inlined
def _log1p(x: float32) -> float32:
    """For x in [0, 1]."""
    y = x / (_TWO + x)
    return _TWO * y * _horner(_ATANH, y * y)


@inlined
def _erf_and_bell(u: float32) -> tuple[float32, float32]:
    size = min(abs(u), float32(6))
    bell = _decay(size * size) if size < float32(6) else _ZERO
    value = _ONE - bell * _horner(_ERFCX, (size - _TWO) / (size + _TWO))
    return -value if u < 0 else value, bell


@inlined
def _tanh(u: float32) -> Jet:
    e = _decay(_TWO * abs(u))
    g = (e - _ONE if u < 0 else _ONE - e) / (_ONE + e)
    slope = _ONE - g * g
    return abs(u) + _log1p(e), g, slope, -_TWO * g * slope, slope * (float32(6) * g * g - _TWO)


@inlined
def _silu(u: float32) -> Jet:
    e = _decay(abs(u)) if abs(u) < float32(27) else _ZERO
    w, s = _log1p(e), (e if u < 0 else _ONE) / (_ONE + e)
    left = -w * (abs(u) + _horner(_DILOGARITHM, w * w) + float32(0.25) * w)
    integral = left if u < 0 else _HALF * u * u - float32(math.pi**2 / 6) - left
    d, tilt = s * (_ONE - s), _ONE - _TWO * s
    third = d * (float32(3) * tilt + u * (_ONE - float32(6) * d))
    return integral, u * s, s + u * d, d * (_TWO + u * tilt), third


@inlined
def _gelu(u: float32) -> Jet:
    erf, bell = _erf_and_bell(u * float32(0.5**0.5))
    below, d, square = _HALF + _HALF * erf, bell * float32(math.tau**-0.5), u * u
    integral = _HALF * ((square - _ONE) * below + u * d)
    return integral, u * below, below + u * d, d * (_TWO - square), d * u * (square - float32(4))


@inlined
def _erf(u: float32) -> Jet:
    g, bell = _erf_and_bell(u)
    slope = bell * float32(2 / math.pi**0.5)
    return u * g + _HALF * slope, g, slope, -_TWO * u * slope, slope * (float32(4) * u * u - _TWO)


@inlined
def _sine(u: float32) -> Jet:
    sine, cosine = sine_and_cosine(u * float32(1 / math.pi))
    return -cosine, sine, cosine, -sine, -cosine


@inlined
def _hermite(gap: float32, total: float32, rise: float32, bend: float32) -> float32:
    """A function's mean, to gap^6, from its sum, its slope's rise and its curvature's sum."""
    return _HALF * total + gap * (float32(1 / 120) * gap * bend - float32(0.1) * rise)


@compiled_loop
def _smooth_means(kind: int, u: ndarray, mean: ndarray, left: ndarray, right: ndarray) -> None:
    """The quotient (G(b) - G(a)) / (b - a), or Hermite's rule where that would lose precision."""
    n = u.shape[1]
    integral, g, g1 = np.empty(n, float32), np.empty(n, float32), np.empty(n, float32)
    g2, g3 = np.empty(n, float32), np.empty(n, float32)
    straightens = _ZERO if kind == 4 else float32(0.125)
    for p in range(len(u)):
        if kind == 0:
            for i in range(n):
                integral[i], g[i], g1[i], g2[i], g3[i] = _tanh(u[p, i])
        elif kind == 1:
            for i in range(n):
                integral[i], g[i], g1[i], g2[i], g3[i] = _silu(u[p, i])
        elif kind == 2:
            for i in range(n):
                integral[i], g[i], g1[i], g2[i], g3[i] = _gelu(u[p, i])
        elif kind == 3:
            for i in range(n):
                integral[i], g[i], g1[i], g2[i], g3[i] = _erf(u[p, i])
        else:
            for i in range(n):
                integral[i], g[i], g1[i], g2[i], g3[i] = _sine(u[p, i])
        for i in range(n - 1):
            gap, rise, bend = u[p, i + 1] - u[p, i], g1[i + 1] - g1[i], g2[i] + g2[i + 1]
            near = _hermite(gap, g[i] + g[i + 1], rise, bend)
            slope = _HALF * _hermite(gap, g1[i] + g1[i + 1], g2[i + 1] - g2[i], g3[i] + g3[i + 1])
            skew = float32(0.1) * rise - float32(1 / 120) * gap * bend
            is_close = abs(gap) < _CLOSE * (_ONE + straightens * abs(u[p, i] + u[p, i + 1]))
            inverse = _ONE / gap
            far = (integral[i + 1] - integral[i]) * inverse
            from_left, to_right = (far - g[i]) * inverse, (g[i + 1] - far) * inverse
            mean[p, i] = near if is_close else far
            left[p, i] = slope - skew if is_close else from_left
            right[p, i] = slope + skew if is_close else to_right
