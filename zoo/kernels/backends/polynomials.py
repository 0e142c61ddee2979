"""The polynomials of the compiled duals, each as accurate as the precision that it serves."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from zoo.kernels.program.duals import TANH_AS_ERFS

# Mixtures of erf(a u), as each one's share and its blur 1 / (2 a^2).
ERF_MIXTURE = ((1.0, 0.5),)
TANH_MIXTURE = tuple((share, 0.5 / a**2) for share, a in TANH_AS_ERFS)

Coefficients = tuple[float, ...]
"""The highest power's first."""


class Polynomials(NamedTuple):
    """With u = 1 - cos(a) the first two are smooth, so one square root serves both.

    Attributes:
        angle: a / (pi u^0.5), for u from 0 to 1.
        excess: (sin a - a cos a) / (pi u^1.5), likewise.
        arctangent: atan(z) / (pi z), in z^2, for |z| up to 1.
        sinh: sinh(z) / z, in z^2, for |z| up to 1/2.
    """

    angle: Coefficients
    excess: Coefficients
    arctangent: Coefficients
    sinh: Coefficients


def _arcsine(terms: int) -> np.ndarray:
    """The series of asin(z) / z in z^2."""
    return np.array([math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(terms)])


def _arctangent(terms: int) -> np.ndarray:
    """atan(z) / z in z^2, from the Chebyshev series of atan, whose terms are known."""
    series = np.zeros(2 * terms)
    series[1::2] = [2 * (-1) ** n * (2**0.5 - 1) ** (2 * n + 1) / (2 * n + 1) for n in range(terms)]
    return Chebyshev(series).convert(kind=Polynomial).coef[1::2]


def _interpolated(function: Callable[..., np.ndarray], degree: int) -> np.ndarray:
    fit = Chebyshev.interpolate(lambda u: function(u, np.arccos(1 - u)), degree, domain=[0, 1])
    return fit.convert(kind=Polynomial).coef


def _economised(series: np.ndarray, degree: int) -> np.ndarray:
    """Cut a power series in Chebyshev's basis on [0, 1]. Interpolation would lose two digits."""
    fit = Polynomial(series).convert(kind=Chebyshev, domain=[0, 1]).cutdeg(degree)
    return fit.convert(kind=Polynomial).coef


def _polynomials(angle: np.ndarray, excess: np.ndarray, arctangent: int, sinh: int) -> Polynomials:
    over_pi = (series / math.pi for series in (angle, excess, _arctangent(arctangent)))
    sinh_series = np.array([1 / math.factorial(2 * n + 1) for n in range(sinh)])
    return Polynomials(*(tuple(series[::-1].tolist()) for series in (*over_pi, sinh_series)))


FLOAT32 = _polynomials(
    _interpolated(lambda u, angle: angle / u**0.5, 5),
    _interpolated(lambda u, angle: (np.sin(angle) - angle * (1 - u)) / u**1.5, 4),
    arctangent=10,
    sinh=4,
)

# The angle is 2 asin(sqrt(u / 2)), and sin a - a cos a is its integral over u.
_POWERS = np.arange(48)
_ANGLE = 2**0.5 * _arcsine(len(_POWERS)) / 2.0**_POWERS
FLOAT64 = _polynomials(
    _economised(_ANGLE, 18), _economised(_ANGLE / (_POWERS + 1.5), 16), arctangent=22, sinh=7
)
