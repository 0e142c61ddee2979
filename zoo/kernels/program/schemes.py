"""Tells from parameters' values by which schemes they were drawn."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp, ndtr
from torch import Tensor

Family = Literal["normal", "uniform", "truncated", "orthogonal", "constant"]

TRUNCATED_VARIANCE = 0.7737413035499232
"""Of a standard normal that is cut off at two standard deviations."""
BOUNDS = {"normal": math.inf, "uniform": 3**0.5, "truncated": 2 / TRUNCATED_VARIANCE**0.5}
"""The largest value of each family of independent entries, in its own standard deviations."""

# Squared gains and fixed scales, each with how usual it is.
_GAINS = {2: 1, 1: 1, 25 / 9: 0.1, 1 / 3: 0.1, 9 / 16: 0.02, 2 / 1.04: 0.01, 2 / 1.01: 0.01}
_GAINS |= {2 / 30**2: 0.01, 1 / 9: 0.01}  # a SIREN's hidden layers, and its first on three inputs
_SCALES = {1: 0.3, 0.1: 0.3, 0.02: 0.3, 0.01: 0.3, 0.5: 0.1, 0.2: 0.1, 0.05: 0.1, 0.001: 0.1}
_NO_FAN, _FAN_IN, _FAN_OUT, _MEAN_FAN = range(4)
_DEFAULT, _NAMED, _OTHER = 0.9, 0.08, 0.02  # prior probabilities of a model's scheme
_SHARED = 0.9  # the probability that a parameter follows its model's scheme
_DECISIVE = math.log(1e6)  # a likelihood ratio that chance reaches once in a million models
_LARGEST_SCORE = 6.2  # in standard errors: chance passes it once in a billion
_READ, _TESTED = 2**20, 2**16  # entries of a parameter


class Distribution(NamedTuple):
    """Of each entry of a parameter."""

    family: Family
    variance: float
    mean: float = 0.0


class Draw:
    """A parameter's values, with the distribution that its layer would have drawn them from.

    Args:
        values: The parameter.
        default: Its layer's own distribution.
        fans: The fan-in and the fan-out of its layer's weight, as `torch.nn.init` counts them.
    """

    def __init__(self, values: Tensor, default: Distribution, fans: tuple[int, int]) -> None:
        self.default, self.fans = default, np.array([1, *fans, sum(fans) / 2])
        self.is_trained, self.is_matrix = values.requires_grad, values.ndim > 1
        self.matrix = values.detach().reshape(len(values), -1)
        rows = self.matrix[:: math.ceil(values.numel() / _READ)].cpu().double()
        self.values = rows.numpy().ravel()
        self.mean_square = float(np.mean(self.values**2))
        self.largest = float(np.abs(self.values).max())
        # Weights that have been in half precision may be rounded to beyond their bound.
        halves = (d for d in (torch.bfloat16, torch.float16) if rows.to(d).double().equal(rows))
        self._rounding = torch.finfo(next(halves, torch.float32)).eps

    @property
    def size(self) -> int:
        return len(self.values)

    def looks_default(self) -> bool:
        """A quick test, which a default draw nearly always passes."""
        _, variance, mean = self.default
        if not (variance and self.mean_square):
            return bool((self.values == mean).all()) and not variance
        score = math.log(self.mean_square / variance) * math.sqrt(self.size / 2)
        return abs(score) < 3 and self.fits(self.default)

    def evident(self) -> Distribution | None:
        """The distribution of a constant or an orthogonal matrix, which needs no statistics."""
        first = float(self.values[0])
        if (self.values == first).all() and (self.size > 1 or first == 0):
            return Distribution("constant", 0.0, first)
        if not self.is_matrix:
            return None
        wide = self.matrix if len(self.matrix) <= self.matrix.shape[1] else self.matrix.T
        rows, length = wide[:8].cpu().double().numpy(), wide.shape[1]
        # In half precision, a few rows may pass for orthogonal by chance.
        gram, tolerance = rows @ rows.T, 1e-5 + 4 * self._rounding / length**0.5 * (len(rows) > 3)
        gain = float(gram.diagonal().mean())
        named = [g for g in (1, 2, 25 / 9, 1e-4) if abs(gain / g - 1) < tolerance]
        is_orthogonal = np.abs(gram - gain * np.eye(len(gram))).max() < tolerance * gain
        if is_orthogonal and (len(rows) > 1 or (named and length > 1)):
            return Distribution("orthogonal", (*named, gain)[0] / length)
        return None

    def fits(self, distribution: Distribution) -> bool:
        """By Neyman's smooth test of the entries, and by the matrix's largest singular value."""
        family, variance, _ = distribution
        if family == "constant":
            return True
        family = "normal" if family == "orthogonal" else family
        if not np.isfinite(self.log_likelihood(family, variance)):
            return False
        z = self.values[:: math.ceil(self.size / _TESTED)] / variance**0.5
        if np.count_nonzero(z == 0) > 1 + len(z) / 100:
            return False
        if family == "uniform":
            ranks = z / BOUNDS[family]
        elif family == "truncated":
            ranks = (ndtr(z * TRUNCATED_VARIANCE**0.5) - 0.5) / (ndtr(2) - 0.5)
        else:
            ranks = 2 * ndtr(z) - 1
        sums = np.polynomial.legendre.legvander(ranks, 4)[:, 1:].sum(0)
        scores = sums * np.sqrt(np.array([3, 5, 7, 9]) / len(z))
        return bool(np.abs(scores).max() < _LARGEST_SCORE) and not self._has_structure()

    def log_likelihood(self, family: str, variance: float | np.ndarray) -> np.ndarray:
        if family == "uniform":
            density = -np.log(12 * variance) / 2
        else:
            share, mass = (1, 1) if family == "normal" else (TRUNCATED_VARIANCE, 2 * ndtr(2) - 1)
            uncut = variance / share
            density = -(np.log(math.tau * uncut * mass**2) + self.mean_square / uncut) / 2
        is_within = self.largest <= BOUNDS[family] * np.sqrt(variance) * (1 + 2 * self._rounding)
        return np.where(is_within, self.size * density, -np.inf)

    def _has_structure(self) -> bool:
        """Independent entries have no singular value far above sqrt(rows) + sqrt(columns)."""
        rows, columns = self.matrix.shape
        block = self.matrix[:: math.ceil(rows / 128), :: math.ceil(columns / 256)]
        matrix = block.cpu().double().numpy()
        edge = sum(np.sqrt(matrix.shape)) + 3
        return bool(np.linalg.eigvalsh(matrix @ matrix.T)[-1] > edge**2 * np.mean(matrix**2))


class _Schemes(NamedTuple):
    """A scheme draws from a family, with a variance of its gain over a fan. Each is an entry."""

    families: np.ndarray
    gains: np.ndarray
    fans: np.ndarray
    priors: np.ndarray
    is_named: np.ndarray


@cache
def _schemes() -> _Schemes:
    """The usual ones, and for any other scale a grid of variances that are 0.2% apart."""
    by_fan = {_FAN_IN: 1, _MEAN_FAN: 0.7, _FAN_OUT: 0.3}
    usual = [(g, fan, p * q) for g, p in _GAINS.items() for fan, q in by_fan.items()]
    fixed = [(scale**2, _NO_FAN, p) for scale, p in _SCALES.items()]
    named = [(0, *scheme) for scheme in usual + fixed]
    named += [(1, *scheme) for scheme in usual] + [(1, g / 3, fan, p) for g, fan, p in fixed]
    # A truncated normal is given by its variance after the cut, or before it.
    named += [
        (2, g * cut, f, p / 10) for g, f, p in usual + fixed for cut in (1, TRUNCATED_VARIANCE)
    ]
    grid = np.meshgrid(range(3), np.exp(np.arange(-28, 10, 0.002)), [_NO_FAN, _FAN_IN], 1)
    tables = np.array(named).T, np.reshape(grid, (4, -1))
    for table, mass in zip(tables, (_NAMED, _OTHER), strict=True):
        table[3] *= mass / table[3].sum()
    families, gains, fans, priors = np.concatenate(tables, 1)
    is_named = np.arange(len(gains)) < len(named)
    return _Schemes(families.astype(int), gains, fans.astype(int), priors, is_named)


class Pool:
    """Parameters of one role, such as a model's biases, which tend to share a scheme.

    A small one says little by itself. So the model has one scheme, which each parameter follows
    with a high probability, and otherwise has one of its own. The layers' default is scheme -1.

    Attributes:
        evidence: The log likelihood of all the values, over every choice of schemes.
        trained_evidence: The same if each parameter has drifted to a scale of its own.
    """

    def __init__(self, draws: Sequence[Draw]) -> None:
        self._draws, self._prior = draws, _log_priors(draws[0].is_matrix)
        self._shared, self._default_evidence = self._prior.copy(), 0.0
        self.trained_evidence = 0.0
        for draw in draws:
            likelihoods = _log_likelihoods(draw)
            self._shared += self._vote(likelihoods)
            self._default_evidence += likelihoods[-1]
            self.trained_evidence += _drifted(draw, likelihoods)
        self.evidence = float(logsumexp(self._shared))

    def distributions(self) -> list[Distribution]:
        if self.evidence < self._default_evidence + _DECISIVE:
            return [draw.default for draw in self._draws]
        return list(map(self._likeliest, self._draws))

    def _vote(self, likelihoods: np.ndarray) -> np.ndarray:
        """A parameter's log likelihood under each scheme as the model's."""
        alone = logsumexp(self._prior + likelihoods)
        return np.logaddexp(math.log(_SHARED) + likelihoods, math.log(1 - _SHARED) + alone)

    def _likeliest(self, draw: Draw) -> Distribution:
        schemes, likelihoods = _schemes(), _log_likelihoods(draw)
        others = self._shared - self._vote(likelihoods)
        others += math.log(_SHARED) - logsumexp(others)
        posterior = likelihoods + np.logaddexp(others, math.log(1 - _SHARED) + self._prior)
        # A scale without a name is spread over many points of the grid, which count together.
        is_named = np.append(schemes.is_named, True)
        named_wins = logsumexp(posterior[is_named]) > logsumexp(posterior[~is_named])
        best = int(np.where(is_named == named_wins, posterior, -np.inf).argmax())
        if best == len(schemes.gains):
            return draw.default
        variance = float(schemes.gains[best] / draw.fans[schemes.fans[best]])
        return Distribution(list(BOUNDS)[schemes.families[best]], variance)


def _log_priors(is_matrix: bool) -> np.ndarray:
    """Of each scheme, and last of the default. A bias hardly ever has a weight's scheme."""
    schemes = _schemes()
    is_plain = (schemes.fans == _NO_FAN) | ((schemes.fans == _FAN_IN) & (schemes.gains <= 1))
    priors = schemes.priors * np.where(is_plain | is_matrix, 1, 0.01)
    priors[schemes.is_named] *= _NAMED / priors[schemes.is_named].sum()
    return np.log(np.append(priors, _DEFAULT))


def _log_likelihoods(draw: Draw) -> np.ndarray:
    """Under each scheme, and last under the default."""
    schemes, (family, variance, _) = _schemes(), draw.default
    variances = schemes.gains / draw.fans[schemes.fans]
    found = np.full(len(variances) + 1, -np.inf)
    for index, name in enumerate(BOUNDS):
        (chosen,) = np.nonzero(schemes.families == index)
        found[chosen] = draw.log_likelihood(name, variances[chosen])
    if variance:
        found[-1] = draw.log_likelihood(family if family in BOUNDS else "normal", variance)
    return found


def evidence_of_training(draws: Sequence[Draw]) -> float:
    """A log likelihood ratio. Training grows a unit's weights in and out together.

    The rank correlation of their norms, in standard errors, is taken to be N(4, 2^2) after
    training. Before, it is N(0, 1).
    """
    matrices, scores = [draw.matrix for draw in draws if draw.is_matrix], []
    for first, second in pairwise(matrices):
        if len(first) == second.shape[1] > 7:
            norms = first.float().square().sum(1), second.float().square().sum(0)
            ranks = [norm.argsort().argsort().cpu().numpy() for norm in norms]
            scores.append(np.corrcoef(ranks)[0, 1] * (len(first) - 1) ** 0.5)
    if not scores:
        return 0.0
    score = max(sum(scores) / len(scores) ** 0.5, 0)
    return score**2 / 2 - (score - 4) ** 2 / 8 - math.log(2)


def _drifted(draw: Draw, likelihoods: np.ndarray) -> float:
    """Training leaves a weight at about its first scale or above, and a bias at any."""
    schemes = _schemes()
    if not draw.is_trained:
        return float(logsumexp(likelihoods + _log_priors(draw.is_matrix)))
    growth = schemes.gains / (draw.default.variance or 1e-2)
    is_near = (growth > (0.5 if draw.is_matrix else 1e-4)) & (growth < 100)
    (near,) = np.nonzero(is_near & ~schemes.is_named & (schemes.fans == _NO_FAN))
    return float(logsumexp(likelihoods[near]) - math.log(max(len(near), 1)))
