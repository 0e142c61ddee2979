"""The dual of an activation whose input is a sum of a few weights that are not Gaussian.

Let u = sum_i a_i w_i + z, with z Gaussian. For a function f, expand f(u) in products of the
orthonormal polynomials of the w_i. If c holds its leading coefficients, and h those that Gaussian
w_i would give it, then

    E[f(u) f(u')] = c . c' + s s' (dual - h . h').

The bracket is the Gaussian kernel's remainder, which keeps the full rank and any cusp. Each
sample's factor s makes its own second moment exact. Both parts are positive semi-definite, and c,
h and s belong to one sample, so the result is one kernel however it is tiled. A sample whose
terms are many and alike has c = h and s = 1: between two such the dual stands as it is.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.kernels.program.duals import gauss_rule
from zoo.kernels.program.schemes import BOUNDS
from zoo.kernels.program.terms import BOUNDED, Terms, smooth_step

Functions = Callable[[Tensor], Tensor]
"""Gives several pointwise functions of its argument, stacked."""
Powers = tuple[tuple[int, ...], ...]
"""For each product of polynomials, the degree in each weight."""

_MANY, _FEW = 7, 4  # effective numbers of terms: Gaussian from the first, exact up to the second
_LARGEST = 12  # terms of a sample whose distribution is used; its smaller ones count as Gaussian
_DEGREE, _PATCH_DEGREE = 8, 4  # in one weight; every position of a sample has a patch to expand
_FREQUENCIES = 0.27 * np.arange(64)  # of a cosine series, in standard deviations of u
_REACH = math.pi / (2 * _FREQUENCIES[1])
_CHEBYSHEV = 64  # coefficients of the polynomials' Fourier transforms
_MARGIN = 1e-4  # is left in the remainder, so that no error of quadrature makes it indefinite
_NEAR_ZERO = 0.05  # stands in for a standard deviation of zero, where only derivatives count
_ROWS, _COLUMNS = 1024, 64  # at a time
_CACHED = 2**18  # numbers in a temporary, so that it stays near the cache


def needs_expansion(terms: list[Terms], variances: Tensor) -> bool:
    """Whether any sample has few terms. Dense inputs mostly show that in one pass over them."""
    extremes = [(part.scale, part.values.detach().aminmax(dim=1)) for part in terms]
    if not any(
        (_MANY * (s * high.maximum(-low)) ** 2 > variances).any() for s, (low, high) in extremes
    ):
        return False
    fourth = sum(part.scale**4 * part.values.detach().square().square().sum(1) for part in terms)
    return bool((_MANY * fourth > variances.square()).any())


@dataclass(frozen=True)
class Expansion:
    """The coefficients of some functions. Every tensor starts with [samples, positions]."""

    shares: Tensor
    """[..., terms]: the a_i over the standard deviation of u."""
    tokens: Tensor
    """[..., embeddings], for the first of the terms."""
    is_exact: Tensor
    """The sample and position has other coefficients than the Gaussian ones."""
    squares: Tensor
    """[..., functions]: the second moments."""
    scales: Tensor
    """[..., functions]: s."""
    joint: Tensor
    """[..., 2, functions, products]: c and s h, for the constant and for products of weights."""
    small: Tensor
    """[..., 2, functions, degrees]: c and s h in one weight, over that power of its share."""
    large: Tensor
    """[..., largest terms + 1, functions, degrees]: what is added to c for each, and then 0."""
    ranks: Tensor
    """[..., terms]: each term's index in `large`."""

    @classmethod
    def of(
        cls,
        terms: list[Terms],
        variances: Tensor,
        functions: Functions,
        squares: Tensor,
        degree: int = _DEGREE,
    ) -> "Expansion":
        """`squares` are the functions' Gaussian second moments, [samples, positions, functions]."""
        terms = sorted(terms, key=lambda part: part.tokens is None)
        degree = min(degree, _PATCH_DEGREE) if any(part.are_patches for part in terms) else degree
        is_live = variances > 0
        std = variances.where(is_live, _NEAR_ZERO**2).sqrt()
        shares = torch.cat([part.scale * part.values for part in terms], 1).mT / std[..., None]
        tokens = [part.tokens.mT for part in terms if part.tokens is not None]
        families = [part.family for part in terms for _ in range(part.values.shape[1])]
        # Products of weights go by their columns, which neither tokens nor sorted terms keep.
        powers = _powers(len(families), degree, has_products=not tokens)
        blend = _blend(terms, shares) * is_live
        rows = (part.flatten(0, 1).split(_ROWS) for part in (shares, variances, blend, squares))
        chunks = [_expand(families, powers, functions, *chunk) for chunk in zip(*rows, strict=True)]
        parts = (torch.cat(part).unflatten(0, std.shape) for part in zip(*chunks, strict=True))
        return cls(shares, torch.cat(tokens or [shares[..., :0]], 2), blend > 0, *parts)

    def __getitem__(self, index: Tensor | tuple[slice, slice]) -> "Expansion":
        return replace(self, **{f.name: getattr(self, f.name)[index] for f in fields(self)})

    def in_one_weight(self, columns: Tensor) -> Tensor:
        """c and s h for these terms: [samples, positions, 2, functions, terms x degrees]."""
        shares = self.shares[..., columns]
        found = _monomials(shares, self.small.shape[-1])[:, :, None, None, :, 1:]
        found = found * self.small[..., None, :]
        index = self.ranks[..., columns, None, None].expand(-1, -1, -1, *self.large.shape[3:])
        found[:, :, 0] += self.large.gather(2, index).transpose(2, 3)
        return found.flatten(4)


def corrected(duals: Tensor, left: Expansion, right: Expansion, own: bool) -> Tensor:
    """From the Gaussian moments, [functions, n1, n2, positions...], the real ones."""
    if own:
        return _corrected(duals, left, right, own)
    is_exact = left.is_exact.any(1)
    rows, others = is_exact.nonzero()[:, 0], (~is_exact).nonzero()[:, 0]
    columns, result = right.is_exact.any(1).nonzero()[:, 0], duals.clone()
    if len(rows):
        result[:, rows] = _corrected(duals[:, rows], left[rows], right, own)
    if len(others) and len(columns):
        block = slice(None), others[:, None], columns
        result[block] = _corrected(duals[block], left[others], right[columns], own)
    return result


def products(left: Tensor, right: Tensor, own: bool, pairs: bool) -> Tensor:
    """c . c' - h . h' of two tensors [samples, positions, 2, functions, coefficients]."""
    right = right * right.new_tensor([1, -1])[:, None, None]
    second = ("a" if own else "b") + ("q" if pairs else "p")
    result = "fa" + ("" if own else "b") + ("pq" if pairs else "p")
    k = torch.einsum(f"apsfc,{second}sfc->{result}", left, right)
    return k[:, :, None] if own else k


def _corrected(duals: Tensor, left: Expansion, right: Expansion, own: bool) -> Tensor:
    pairs = duals.ndim == 5

    def across(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        a, b = a.movedim(2, 0)[:, :, None], b.movedim(2, 0).unsqueeze(2 if own else 1)
        return (a[..., None], b[..., None, :]) if pairs else (a, b)

    k = duals * torch.mul(*across(left.scales, right.scales))
    k = k + products(left.joint, right.joint, own, pairs)
    for columns in _shared_columns(left, right):
        part = products(left.in_one_weight(columns), right.in_one_weight(columns), own, pairs)
        if columns[0] < left.tokens.shape[2]:
            part = part * torch.eq(*across(left.tokens[..., columns], right.tokens[..., columns]))
        k = k + part
    return k


def _shared_columns(left: Expansion, right: Expansion) -> Iterator[Tensor]:
    """Each embedding's term, and the others in groups. One-hot inputs use few of those."""
    embeddings = left.tokens.shape[2]
    columns = torch.arange(left.shares.shape[2], device=left.shares.device)
    yield from columns[:embeddings, None]
    is_used = columns >= embeddings
    for shares in (left.shares, right.shares):
        if len(columns) > _COLUMNS and not shares.requires_grad:
            is_used &= shares.flatten(0, 1).any(0)
    yield from filter(len, columns[is_used].split(_COLUMNS))


def _blend(terms: list[Terms], shares: Tensor) -> Tensor:
    """From 0 for many terms to 1 for few."""
    blend = smooth_step(shares.square().square().sum(-1), 1 / _MANY, 1 / _FEW)
    sparsities = [part.sparsity for part in terms if part.sparsity is not None]
    if len(sparsities) < len(terms):
        return blend
    return blend * torch.stack(sparsities).amax(0)[:, None]


def _expand(
    families: list[str],
    powers: Powers,
    functions: Functions,
    shares: Tensor,
    variances: Tensor,
    blend: Tensor,
    gaussian_squares: Tensor,
) -> tuple[Tensor, ...]:
    """The fields of an `Expansion` from `squares` on, for some rows."""
    nodes, to_hermite, to_cosines = map(shares.new_tensor, _quadrature())
    exponents, terms = torch.tensor(powers, device=shares.device), len(powers[0])
    degrees, degree = exponents.sum(1), max(map(max, powers))
    is_live = variances > 0
    values = functions((variances.where(is_live, 1).sqrt() * is_live)[:, None] * nodes).transpose(
        0, 1
    )
    order = torch.arange(terms, device=shares.device).expand(len(shares), -1)
    if terms < len(families):
        order = shares.detach().abs().sort(descending=True, stable=True).indices[:, :terms]
    largest = shares.gather(1, order)
    monomials = _product(_monomials(largest, degree).permute(1, 2, 0), powers).T[:, None]

    margins = torch.full_like(to_hermite[: values.shape[1]], 1 - _MARGIN)
    margins[0, 0] = 1  # a LayerNorm takes off exactly the mean
    hermite = values @ to_hermite * margins
    kinds = torch.tensor([family == "uniform" for family in families], device=shares.device)[order]
    # An input of zero, with no bias, has no direction. Its derivatives are those of a polynomial.
    zeros = (~is_live & shares.requires_grad).nonzero()[:, 0]
    if len(zeros):
        series = (functions(_NEAR_ZERO * nodes) @ to_cosines).expand(len(zeros), -1, -1)
        given = kinds[zeros], powers, variances[zeros] / _NEAR_ZERO**2
        at_zero = _real_coefficients(series, largest[zeros], *given)[0]
        normal = _real_coefficients(series, torch.zeros_like(largest[zeros]), *given)[1]
        hermite = hermite.index_add(
            0, zeros, normal - F.pad(normal[..., :1].detach(), (0, _DEGREE))
        )
    gaussian = hermite[..., degrees] * monomials
    moments, exact, squares = hermite, gaussian, gaussian_squares
    if len(zeros):
        exact = exact.index_copy(0, zeros, gaussian[zeros].detach() + at_zero - at_zero.detach())
    if len(rows := blend.nonzero()[:, 0]):
        series = torch.cat([values[rows], values[rows].square()], 1) @ to_cosines
        real = _real_coefficients(series, largest[rows], kinds[rows], powers)

        def blended(ours: Tensor, theirs: Tensor) -> Tensor:
            share = blend[rows].view(-1, *[1] * (ours.ndim - 1))
            return ours.index_add(0, rows, share * (theirs - ours[rows]))

        count = values.shape[1]
        exact = blended(exact, real[0][:, :count] * margins[:, degrees])
        squares = blended(gaussian_squares, real[0][:, count:, 0])
        if terms < len(families):
            moments = blended(hermite, real[1][:, :count] * margins)

    # The smaller terms' part of each sum of squares.
    rest = shares.scatter(1, order, 0) if terms < len(families) else shares[:, :0]
    rest = _monomials(rest, degree).square().sum(1)[:, None, 1:]
    ours, theirs = (
        total - leading.square().sum(2) - (other[..., 1 : degree + 1].square() * rest).sum(2)
        for total, leading, other in (
            (squares, exact, moments),
            (gaussian_squares, gaussian, hermite),
        )
    )
    has_remainder = (theirs > 1e-10 * gaussian_squares) & (blend > 0)[:, None]
    scales = (ours / theirs.where(has_remainder, 1)).where(has_remainder, 1).clamp(min=1e-12).sqrt()

    singles = slice(1, 1 + terms * degree)
    large = (exact - moments[..., degrees] * monomials)[..., singles].unflatten(2, (terms, degree))
    large = F.pad(large.transpose(1, 2), (0, 0, 0, 0, 0, 1))
    joint, small = (
        torch.stack([c, scales[..., None] * h], 1)
        for c, h in ((exact, gaussian), (moments, hermite))
    )
    joint = torch.cat([joint[..., :1], joint[..., singles.stop :]], 3)
    ranks = torch.full_like(shares, terms, dtype=torch.long)
    ranks.scatter_(1, order, torch.arange(terms, device=shares.device).expand_as(order))
    return squares, scales, joint, small[..., 1 : degree + 1], large, ranks


def _real_coefficients(
    series: Tensor,
    shares: Tensor,
    is_uniform: Tensor,
    powers: Powers,
    variances: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    """E[f(u) P(w)] for each product P, and the mean of f's k-th derivative for small terms.

    With f a series of cosines, both are sums over its frequencies of the Fourier transform of u,
    which is a product over the terms.
    """
    frequencies = shares.new_tensor(_FREQUENCIES)
    degree, chebyshev = max(map(max, powers)), [torch.ones_like(shares), shares]
    while len(chebyshev) < _CHEBYSHEV:
        chebyshev.append(2 * shares * chebyshev[-1] - chebyshev[-2])
    # A transform has the parity of its degree, which halves the work.
    bases = [torch.stack(chebyshev[parity::2], 2).transpose(0, 1) for parity in (0, 1)]
    tables = {
        family: [shares.new_tensor(_transforms(family)[k, k % 2 :: 2]) for k in range(degree + 1)]
        for family in BOUNDED
    }

    def transforms_of(family: str, rows: slice) -> Tensor:
        """[terms, degrees, rows, frequencies]."""
        parts = [basis[:, rows].contiguous() for basis in bases]
        return torch.stack([parts[k % 2] @ table for k, table in enumerate(tables[family])], 1)

    rest = (variances - shares.square().sum(1))[:, None, None]
    series = series * (-rest * frequencies.square() / 2).exp()

    # The transform of a product of degree k has the factor i^k, and the n-th cosine has i^n.
    turns = torch.arange(len(frequencies), device=shares.device)
    phases = shares.new_tensor([1, 0, -1, 0])[(turns[: _DEGREE + 1, None] + turns) % 4]
    step = max(_CACHED // (len(powers) * len(frequencies)), 1)
    by_parity, sums, densities = (series[:, None] * phases[:2, None]).flatten(1, 2), [], []
    for start in range(0, len(shares), step):
        rows = slice(start, start + step)
        transforms = transforms_of("uniform", rows)
        if not is_uniform[rows].all():
            other = transforms_of("truncated", rows)
            transforms = transforms.where(is_uniform[rows].T[:, None, :, None], other)
        spectra = _product(transforms, powers)
        sums.append(by_parity[rows] @ spectra.permute(1, 2, 0))
        densities.append(spectra[0].clone())
    even, odd = torch.cat(sums).chunk(2, 1)
    degrees = torch.tensor(powers, device=shares.device).sum(1)
    coefficients = even.where(degrees % 2 == 0, odd) * (1 - 2 * (degrees // 2 % 2))
    small = frequencies[:, None] ** turns[: _DEGREE + 1] * phases.T
    return coefficients, (series * torch.cat(densities)[:, None]) @ small


def _monomials(x: Tensor, degree: int) -> Tensor:
    """x^k / sqrt(k!) for k from 0 on, along a new last axis."""
    found = [torch.ones_like(x)]
    for k in range(1, degree + 1):
        found.append(found[-1] * x / k**0.5)
    return torch.stack(found, -1)


def _product(factors: Tensor, powers: Powers) -> Tensor:
    """Of factors [terms, degrees, ...], as [products, ...]. Each half's are computed once."""
    if len(factors) == 1:
        return factors[0, : len(powers)]
    middle = len(factors) // 2
    first, second = (
        _product(half, own).index_select(0, index.to(factors.device))
        for half, (own, index) in zip(
            (factors[:middle], factors[middle:]), _halves(powers), strict=True
        )
    )
    return first * second


@cache
def _halves(powers: Powers) -> list[tuple[Powers, Tensor]]:
    """For each half of the terms, its distinct powers in order and the index of each product's."""
    middle = len(powers[0]) // 2
    halves = [[power[half] for power in powers] for half in (slice(middle), slice(middle, None))]
    with torch.inference_mode(False):
        return [(own := tuple(sorted(set(h))), torch.tensor([*map(own.index, h)])) for h in halves]


@cache
def _powers(terms: int, degree: int, has_products: bool) -> Powers:
    """The constant, each weight's own polynomials, and as many degrees of products as are cheap."""
    count = min(terms, _LARGEST)
    found = [(), *((term,) * k for term in range(count) for k in range(1, degree + 1))]
    limit = len(found) + 2 * degree**2
    for k in range(2, degree + 1) if has_products and terms == count else ():
        chosen = itertools.combinations_with_replacement(range(count), k)
        mixed = [factors for factors in chosen if factors[0] != factors[-1]]
        if len(found) + len(mixed) > limit:
            break
        found += mixed
    return tuple(tuple(map(factors.count, range(count))) for factors in found)


@cache
def _quadrature() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes z, and the matrices from f(z) to E[f(z) He_k(z)] and to its cosine series."""
    pieces = (0, 0.1, 16), (0.1, _REACH, 64), (_REACH, 9, 12)
    rules = [np.multiply(gauss_rule(n), high - low) + [[low], [0]] for low, high, n in pieces]  # noqa: RUF005
    half = np.concatenate(rules, 1)
    z, weights = np.concatenate([half * [[-1], [1]], half], 1)
    hermite = np.polynomial.hermite_e.hermevander(z, _DEGREE)
    hermite *= (weights * np.exp(-z * z / 2))[:, None] / math.tau**0.5
    cosines = np.cos((z[:, None] + _REACH) * _FREQUENCIES)
    cosines *= (weights * (abs(z) < _REACH) / _REACH)[:, None]
    cosines[:, 0] /= 2
    # A smooth cut-off keeps the error of a kink near that kink.
    return z, hermite, cosines * np.exp(-12 * (_FREQUENCIES / _FREQUENCIES[-1]) ** 8)


@cache
def _transforms(family: str) -> np.ndarray:
    """E[P_k(w) exp(i t w omega)] / i^k as a Chebyshev series in t: [degrees, series, omega]."""
    nodes, weights = gauss_rule(64)
    w = BOUNDS[family] * (2 * nodes - 1)
    if family == "truncated":
        weights = weights * np.exp(-2 * (2 * nodes - 1) ** 2)
    roots = np.sqrt(weights / weights.sum())[:, None]
    q, r = np.linalg.qr(roots * np.polynomial.legendre.legvander(2 * nodes - 1, _DEGREE))
    weighted = roots * q * np.sign(r.diagonal()) / 1j ** np.arange(_DEGREE + 1)
    t = np.polynomial.chebyshev.chebpts1(_CHEBYSHEV)
    values = (np.exp(1j * t[:, None, None] * _FREQUENCIES[:, None] * w) @ weighted).real
    to_series = np.linalg.inv(np.polynomial.chebyshev.chebvander(t, _CHEBYSHEV - 1))
    return np.einsum("ct,tnk->kcn", to_series, values)
