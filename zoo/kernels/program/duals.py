"""Duals of activations: E[g(u) g(v)] and E[g'(u) g'(v)], for jointly Gaussian u and v of mean zero.

Each takes the covariance of u and v, and their two variances.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from zoo.kernels.program.formulas import formula
from zoo.kernels.program.steps import not_negative

Dual = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

# tanh(u) = sum of c erf(a u) to 3e-7, and its slope to 2e-6: a least-squares fit of (c, a).
TANH_AS_ERFS = (
    (0.0115639625, 0.3887934313),
    (0.1238250764, 0.5306779345),
    (0.3308197546, 0.7177844023),
    (0.3626655263, 0.9663544599),
    (0.1556956252, 1.2928392840),
    (0.0154299725, 1.7374363208),
)
# Variances t and weights w, for which the sums of w t^n are 1, 1, 1/3 and 1/15.
SIGN_AS_GAUSSIANS = (0, -1.8), (1 / 3, 2.4), (2 / 3, 0.6), (1, -0.2)
_SMALL_SHIFT = 0.2


@cache
def gauss_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


@formula("relu")
def relu(k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Fdot = (pi - theta) / 2 pi and F = s sin(theta) / 2 pi + Fdot K, where cos(theta) = K / s.

    Where s = 0 both are 0, as torch takes ReLU's slope at 0 to be.
    """
    left_live, right_live = left > 0, right > 0
    scale = left.where(left_live, 1).sqrt() * right.where(right_live, 1).sqrt()
    cosine = k / scale
    # A rounding error eps in the cosine of equal inputs would become sqrt(eps) in their angle.
    aligned = cosine.abs() > 1 - 64 * torch.finfo(k.dtype).eps
    angle = cosine.masked_fill(aligned, 0).acos()
    slope = torch.where(aligned, (k > 0) / 2, 0.5 - angle / math.tau)
    values = torch.addcmul(
        slope * k, angle.sin().masked_fill(aligned, 0), scale, value=1 / math.tau
    )
    if not (left_live.all() and right_live.all()):
        return values * left_live * right_live, slope * left_live * right_live
    return values, slope


@formula("tanh")
def tanh(k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """A mixture of erfs, which is as accurate at any variance, where quadrature is not.

    For erf(a u) and erf(b v), F = 2 asin(z K) / pi with z^-2 = (left + 1/2a^2) (right + 1/2b^2),
    and Fdot = dF/dK.
    """
    values, slopes = torch.zeros_like(k), torch.zeros_like(k)
    # 1/z^2 - K^2, written so that nothing cancels when the variances are large.
    determinant = not_negative(left * right - k * k)
    for c1, a in TANH_AS_ERFS:
        blur = 0.5 / a**2
        partial = determinant + blur * right
        for c2, b in TANH_AS_ERFS:
            slope = (partial + 0.5 / b**2 * (left + blur)).rsqrt()
            values.add_((k * slope).atan(), alpha=c1 * c2 * 2 / math.pi)
            slopes.add_(slope, alpha=c1 * c2 * 2 / math.pi)
    return values, slopes


@formula("gelu")
def gelu(k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """For g(u) = u Phi(u).

    With D = (1 + left) (1 + right) - K^2 and P = 1/4 + atan(K / sqrt D) / 2 pi,
    F = K P + (left right + K^2 (1 / (1 + left) + 1 / (1 + right) - 1)) / (2 pi sqrt D), and
    Fdot = dF/dK.
    """
    square, product = k * k, left * right
    inverse_root = (not_negative(product - square) + (1 + left) + right).rsqrt()
    both = 0.25 + (k * inverse_root).atan() / math.tau
    shares = 1 / (1 + left) + 1 / (1 + right)
    values = k * both + (product + square * (shares - 1)) * inverse_root / math.tau
    return values, both + k * (shares + inverse_root**2) * inverse_root / math.tau


@formula("leaky_relu")
@dataclass(frozen=True)
class LeakyReLU:
    """g(u) = a u + (1 - a) relu(u), and E[u relu(v)] = K / 2."""

    slope: float

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        a, (values, slopes) = self.slope, relu(k, left, right)
        on = ((left > 0).to(k) + (right > 0).to(k)) / 2  # how often each ReLU's slope is 1
        return a * k + (1 - a) ** 2 * values, a * a + a * (1 - a) * on + (1 - a) ** 2 * slopes


@formula("shifted_relu")
@dataclass(frozen=True)
class ShiftedReLU:
    """g(u) = relu(u + c), as after a constant bias.

    Let h = c / s and t = (h' - h cos(theta)) / sin(theta) for each side. By Owen (1956), Fdot is
    the sum over both sides of Phi(h) / 2 - T(h, t / h). Then F = (K + c^2) Fdot plus the sum of
    s phi(h) (c Phi(t) + s' sin(theta) phi(t) / 2).
    """

    constant: float

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        # A standard deviation far below the constant acts as one of zero does.
        c, normal = self.constant, torch.special.ndtr
        s1, s2 = (v.clamp(min=(1e-9 * c) ** 2).sqrt() for v in (left, right))
        cosine = k / (s1 * s2)
        aligned = cosine.abs() > 1 - 64 * torch.finfo(k.dtype).eps
        cosine = cosine.where(~aligned, cosine.sign())
        sine = (1 - cosine.square()).masked_fill(aligned, 1e-24).sqrt()
        values, slopes = torch.zeros_like(k), torch.zeros_like(k)
        for s, other in ((s1, s2), (s2, s1)):
            h = c / s
            t = (c / other - h * cosine) / sine
            slopes = slopes + normal(h) / 2 - _owens_t(h.abs(), t * math.copysign(1, c))
            values = values + s * _density(h) * (c * normal(t) + other * sine * _density(t) / 2)
        return values + (k + c * c) * slopes, slopes


@formula("shifted_leaky_relu")
@dataclass(frozen=True)
class ShiftedLeakyReLU:
    """g(u) = a (u + c) + (1 - a) relu(u + c).

    With h = c / s on v's side, E[(u + c) relu(v + c)] = (K + c^2) Phi(h) + c s phi(h).
    """

    slope: float
    constant: float

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        a, c = self.slope, self.constant
        values, slopes = ShiftedReLU(c)(k, left, right)
        deviations = [v.clamp(min=(1e-9 * c) ** 2).sqrt() for v in (left, right)]
        on = sum(torch.special.ndtr(c / s) for s in deviations)
        mixed = (k + c * c) * on + sum(c * s * _density(c / s) for s in deviations)
        return (
            a * a * (k + c * c) + a * (1 - a) * mixed + (1 - a) ** 2 * values,
            a * a + a * (1 - a) * on + (1 - a) ** 2 * slopes,
        )


@formula("shifted_odd")
@dataclass(frozen=True)
class ShiftedOdd:
    """g(u + c) for a smooth, odd g and a small c.

    The dual is even in c, so a bias of random sign has it too. That bias has the moments, up to
    the seventh, of a signed mixture of four Gaussian ones, and each of those adds its variance.
    """

    dual: Dual
    constant: float

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = torch.zeros_like(k), torch.zeros_like(k)
        for share, weight in SIGN_AS_GAUSSIANS:
            bias = share * self.constant**2
            value, slope = self.dual(k + bias, left + bias, right + bias)
            values, slopes = values + weight * value, slopes + weight * slope
        return values, slopes


@formula("averaged")
@dataclass(frozen=True)
class Averaged:
    """The dual of a weighted sum of g(u(s)) over nodes s, where u(s) has the covariance k(s, t) K.

    Each of the `terms` is a pair of nodes: its weight, k(s, t), k(s, s) and k(t, t).
    """

    dual: Dual
    terms: tuple[tuple[float, ...], ...]

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = torch.zeros_like(k), torch.zeros_like(k)
        for weight, between, first, second in self.terms:
            value, slope = self.dual(between * k, first * left, second * right)
            values.add_(value, alpha=weight)
            slopes.add_(slope, alpha=weight * between)
        return values, slopes


@formula("mean_product")
@dataclass(frozen=True)
class MeanProduct:
    """E[g(u)] E[g(v)] is the dual of independent u and v."""

    dual: Dual

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.dual(torch.zeros_like(k), left, right)[0], torch.zeros_like(k)


def shifted(dual: Dual | None, constant: float) -> Dual | None:
    """The dual of g(u + constant) from that of g, or None where only quadrature gives it."""
    if dual is relu:
        return ShiftedReLU(constant)
    if dual is absolute or isinstance(dual, LeakyReLU):
        return ShiftedLeakyReLU(getattr(dual, "slope", -1.0), constant)
    if dual in (tanh, erf, sine) and abs(constant) <= _SMALL_SHIFT:
        return ShiftedOdd(dual, constant)
    return None


def _density(z: Tensor) -> Tensor:
    return (-z * z / 2).exp() / math.tau**0.5


def _owens_t(h: Tensor, t: Tensor) -> Tensor:
    """T(h, t / h) for h > 0: an integral up to a slope of 1, and a reflection beyond that."""
    size = t.abs()
    is_steep = size > h
    near, far = h.where(is_steep, t), size.where(is_steep, h)
    slope, exponent, total = near / far, -far * far / 2, torch.zeros_like(t)
    for node, weight in zip(*gauss_rule(12), strict=True):
        square = 1 + (node * slope).square()
        total = total + weight * (exponent * square).exp() / square
    total = total * slope / math.tau
    a, b = torch.special.ndtr(h), torch.special.ndtr(size)
    return torch.where(is_steep, t.sign() * ((a + b) / 2 - a * b - total), total)


@formula("absolute")
def absolute(k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """A leaky ReLU of slope -1, except that its slope at 0 is 0."""
    values, slopes = LeakyReLU(-1.0)(k, left, right)
    return values, slopes * (left > 0) * (right > 0)


@formula("sign")
def sign(k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """F = 1 - 2 theta / pi, which is Fdot of the absolute value. No gradient passes a sign."""
    return absolute(k, left, right)[1], torch.zeros_like(k)


@formula("erf")
def erf(k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """F = 2 atan(K / sqrt D) / pi, with D = (left + 1/2) (right + 1/2) - K^2, and Fdot = dF/dK."""
    slope = (not_negative(left * right - k * k) + (left + right + 0.5) / 2).rsqrt()
    return (k * slope).atan() * (2 / math.pi), slope * (2 / math.pi)


@formula("sigmoid")
def sigmoid(k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """g(u) = (1 + tanh(u / 2)) / 2."""
    values, slopes = tanh(k / 4, left / 4, right / 4)
    return (1 + values) / 4, slopes / 16


@formula("sine")
def sine(k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """F = exp(-m) sinh K and Fdot = exp(-m) cosh K, with m the mean of the two variances."""
    mean = (left + right) / 2
    rising, falling = (k - mean).exp(), (-k - mean).exp()
    return (rising - falling) / 2, (rising + falling) / 2


@formula("sine_after_uniform")
@dataclass(frozen=True)
class SineAfterUniform:
    """g(u) = sin(u), where u holds a uniform bias of this variance s^2, as in a SIREN.

    F and Fdot are (E cos(u - v) -+ E cos(u + v)) / 2. The bias cancels in the first, and gives the
    second a factor of sinc(2 sqrt(3) s) in place of exp(-2 s^2).
    """

    variance: float

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        mean, reach = (left + right) / 2, (12 * self.variance) ** 0.5
        rising, rest = (k - mean).exp(), not_negative(k + mean - 2 * self.variance)
        falling = math.sin(reach) / reach * (-rest).exp()
        return (rising - falling) / 2, (rising + falling) / 2


@formula("normalised_gaussian")
@dataclass(frozen=True)
class NormalisedGaussian:
    """g(u) = r (sin + cos)(sqrt(gamma) u / r), where r^2 is the variance of u plus eps.

    With D the variance of u / r - v / r', F = r r' exp(-gamma D / 2) and Fdot = gamma F / (r r').
    Without eps, D is 2 - 2 cos(theta).
    """

    gamma: float
    eps: float

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        scale = (left + self.eps).sqrt() * (right + self.eps).sqrt()
        halves = left / (left + self.eps) / 2 + right / (right + self.eps) / 2
        decay = (self.gamma * (k / scale - halves)).exp()
        return scale * decay, self.gamma * decay
