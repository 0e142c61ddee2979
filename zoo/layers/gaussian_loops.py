"""Numba loops for `NormalisedGaussian` and its gradient, on `[positions, channels]`.

Arrays are float32, or uint16 for the bits of bfloat16. The arithmetic is in float32, and simple
enough for the auto-vectoriser. With t = sqrt(gamma) z / r + pi / 4, the output is sqrt(2) r sin t.
"""

import math
from collections.abc import Callable

import numpy as np
from numba import njit, types
from numba.extending import overload
from numpy import float32, ndarray

from zoo.layers.jit import cached_njit

_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
compiled_loop = cached_njit(nogil=True, **_OPTIONS)
inlined = njit(inline="always", **_OPTIONS)

# Taylor's series in x, highest power first: of sin(pi x) / x and of cos(pi x), to 6e-8 up to 1/2.
_SINE, _COSINE = (
    tuple(float32((-1) ** (n // 2) * math.pi**n / math.factorial(n)) for n in range(last, -1, -2))
    for last in (11, 12)
)


def _read(row: ndarray, i: int) -> float32:
    return np.uint32(np.uint32(row[i]) << np.uint32(16)).view(float32)


def _write(row: ndarray, i: int, value: float32) -> None:
    row[i] = np.uint32(float32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)


# Those two are for bfloat16, and compiled code chooses by the array's type.
@overload(_read, strict=False)
def _reader(row: types.Array, i: types.Integer) -> Callable:
    return (lambda row, i: row[i]) if row.dtype == types.float32 else _read


@overload(_write, strict=False)
def _writer(row: types.Array, i: types.Integer, value: types.Float) -> Callable:
    def write(row: ndarray, i: int, value: float32) -> None:
        row[i] = value

    return write if row.dtype == types.float32 else _write


@inlined
def _root_mean_square(row: ndarray, eps: float) -> float32:
    total = float32(0)
    for i in range(len(row)):
        total += _read(row, i) * _read(row, i)
    return np.sqrt(total / float32(len(row)) + float32(eps))


@inlined
def sine_and_cosine(half_turns: float32) -> tuple[float32, float32]:
    whole = np.rint(half_turns)
    x = half_turns - whole
    sign = float32(1) - float32(4) * abs(float32(0.5) * whole - np.rint(float32(0.5) * whole))
    square, sine, cosine = x * x, float32(0), float32(0)
    for coefficient in _SINE:
        sine = sine * square + coefficient
    for coefficient in _COSINE:
        cosine = cosine * square + coefficient
    return sign * x * sine, sign * cosine


@compiled_loop
def forward(z: ndarray, gamma: float, eps: float, out: ndarray) -> None:
    for p in range(len(z)):
        row, result = z[p], out[p]
        r = _root_mean_square(row, eps)
        rate, size = float32(gamma**0.5 / math.pi) / r, float32(2**0.5) * r
        for i in range(len(row)):
            _write(result, i, size * sine_and_cosine(_read(row, i) * rate + float32(0.25))[0])


@compiled_loop
def backward(z: ndarray, d_out: ndarray, gamma: float, eps: float, d_z: ndarray) -> None:
    """d_z = g + z (sqrt(2) d_out . sin t - g . z / r) / (channels r), where g is for a fixed r."""
    channels, slope = z.shape[1], float32((2 * gamma) ** 0.5)
    direct = np.empty(channels, float32)
    for p in range(len(z)):
        row, d_row, result = z[p], d_out[p], d_z[p]
        inverse = float32(1) / _root_mean_square(row, eps)
        rate, d_r = float32(gamma**0.5 / math.pi) * inverse, float32(0)
        for i in range(channels):
            value, d_value = _read(row, i), _read(d_row, i)
            sine, cosine = sine_and_cosine(value * rate + float32(0.25))
            g = slope * cosine * d_value
            direct[i] = g
            d_r += float32(2**0.5) * sine * d_value - g * value * inverse
        d_r *= inverse / float32(channels)
        for i in range(channels):
            _write(result, i, direct[i] + d_r * _read(row, i))
