"""The dual of any pointwise function, by quadrature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from zoo.errors import NoTwinError
from zoo.internals.functorch import forward_derivatives
from zoo.kernels.program.duals import gauss_rule
from zoo.kernels.program.formulas import formula

Function = Callable[[Tensor], Tensor]
Functions = Callable[[Tensor], Sequence[Tensor]]

_REACH = 7.5  # deviations
_SMOOTH, _KINKED = (12, 28), (32, 16)  # nodes on an arc, and on a piece of a ray
_REFINEMENTS = 1, 2, 4, 8  # of both, for a large variance
_MOST_KINKS = 4
_NODES = 2**18  # at a time
_TOLERANCE = 0.002


def with_slope(function: Function, u: Tensor) -> tuple[Tensor, Tensor]:
    """A pointwise function's values and its derivative's."""
    with torch.inference_mode(False):
        values, pull_back = torch.func.vjp(lambda u: function(u.clone()), u.clone())[:2]
        return values, pull_back(torch.ones_like(values))[0]


@formula("quadrature")
@dataclass(frozen=True)
class ByQuadrature:
    """In polar form u = s1 r sin(phi) and v = s2 r sin(phi + theta), for the angle theta of K.

    The arcs of phi end where u or v is zero, so a kink at zero costs no accuracy. The rays are
    cut where u or v meets any other kink. An entry has as many nodes as its larger variance needs.
    """

    function: Function

    def __call__(self, k: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        given = k, left, right
        k, left, right = torch.broadcast_tensors(*given)
        g, slope = self._factor, self._factor.derivative
        if forward_derivatives() > 1:
            raise NotImplementedError(  # torch drops the outer one of an autograd.Function
                "This activation's kernel takes one derivative in forward mode: use reverse mode "
                "for the others, as torch.func.hessian does"
            )
        found = self.integrals(k, left, right, self._with_slope, self._with_slope)
        if not any(x.requires_grad or unpack_dual(x).tangent is not None for x in given):
            return found[0], found[1]
        return (
            self.differentiable(found[0], k, left, right, g, g),
            self.differentiable(found[1], k, left, right, slope, slope),
        )

    def integrals(
        self, k: Tensor, left: Tensor, right: Tensor, f: Functions, h: Functions
    ) -> Tensor:
        """E[f(u) h(v)] for each of the functions that both give, stacked."""
        entries = torch.stack([k, left, right]).flatten(1)
        octaves = entries[1:].detach().amax(0).nan_to_num(1, 1).log2().ceil().clamp(-20, 1000)
        octaves, index = octaves.unique(return_inverse=True)
        needs = [self._refinement(octaves[-1].item())] * len(octaves)
        if needs[-1] > 1:
            needs = list(map(self._refinement, octaves.tolist()))
        refinements, parts = index.new_tensor(needs)[index], []
        for refinement in sorted(set(needs)):
            nodes = 4 * math.prod(self._counts) * refinement**2 * (1 + len(self._kinks))
            chunks = entries[:, refinements == refinement].split(max(_NODES // nodes, 1), 1)
            parts += [self._in_polar_form(chunk, f, h, refinement) for chunk in chunks]
        order = refinements.argsort(stable=True).argsort()
        return torch.cat(parts, 1)[:, order].view(-1, *k.shape)

    def differentiable(
        self, value: Tensor, k: Tensor, left: Tensor, right: Tensor, f: "_Factor", h: "_Factor"
    ) -> Tensor:
        """E[f(u) h(v)], given its value. Only where f or h jumps do gradients pass the nodes."""
        if f.is_continuous and h.is_continuous:
            return _Price.apply(value.detach(), k, left, right, self, f, h)
        return value

    def _in_polar_form(
        self, entries: Tensor, f: Functions, h: Functions, refinement: int
    ) -> Tensor:
        k, left, right = entries
        s1, s2 = (v.where(v > 0, 1).sqrt() * (v > 0) for v in (left, right))
        cosine = k / (s1 * s2).where(s1 * s2 > 0, 1)
        aligned = cosine.abs() > 1 - 64 * torch.finfo(k.dtype).eps
        angle = cosine.masked_fill(aligned, 0).acos().where(~aligned, math.pi * (cosine < 0).to(k))
        (t, dt), (r, dr) = (map(k.new_tensor, gauss_rule(n * refinement)) for n in self._counts)
        before, after = math.pi - angle[:, None], angle[:, None]
        phi = torch.cat([before * t, before + after * t], 1)
        weights = torch.cat([before * dt, after * dt], 1) / math.tau
        u, v = (s1[:, None] * phi.sin())[..., None], (s2[:, None] * (phi + after).sin())[..., None]
        # The other half turn is the same rays, with r negative.
        cuts = k.new_tensor([-_REACH, 0, _REACH])
        if self._kinks:
            kinks = k.new_tensor(self._kinks)
            met = [(kinks / w.where(w.abs() > 1e-12, 1e-12)).clamp(-_REACH, _REACH) for w in (u, v)]
            cuts = torch.cat([cuts.expand(*phi.shape, -1), *met], -1).sort().values
        lengths = cuts.diff()[..., None]
        radii = (cuts[..., :-1, None] + lengths * r).flatten(-2)
        masses = (lengths * dr).flatten(-2) * radii.abs() * (-radii * radii / 2).exp()
        pairs = zip(f(u * radii), h(v * radii), strict=True)
        return torch.stack(
            [(torch.linalg.vecdot(a * b, masses) * weights).sum(1) for a, b in pairs]
        )

    @property
    def _counts(self) -> tuple[int, int]:
        return _KINKED if self._kinks else _SMOOTH

    @cached_property
    def _factor(self) -> "_Factor":
        return _Factor(self.function)

    @cached_property
    def _kinks(self) -> list[float]:
        """Where the function or its slope jumps, away from 0."""
        kinks = [place for place in _jumps(self._with_slope) if abs(place) > 1e-4]
        return kinks if len(kinks) <= _MOST_KINKS else []

    @cached_property
    def _refinements(self) -> dict[float, int]:
        return {}

    def _with_slope(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return with_slope(self.function, u)

    def _refinement(self, octave: float) -> int:
        """For variances up to 2^octave, by a fine rule at equal inputs, which has one dimension."""
        if octave not in self._refinements:
            variance = torch.tensor([2**octave], dtype=torch.float64)
            t = torch.linspace(-1, 1, 60_000, dtype=torch.float64)
            z = _REACH * t**3  # a large variance puts every bend near 0
            density = (-z * z / 2 + (t * t).log()).softmax(0)
            fine = torch.stack(self._with_slope(variance.sqrt() * z)).square() @ density
            given = variance.expand(3, 1), self._with_slope, self._with_slope
            for refinement in _REFINEMENTS:
                errors = (self._in_polar_form(*given, refinement)[:, 0] - fine).abs()
                if not (errors > _TOLERANCE * fine + 1e-8).any():
                    break
            else:
                raise NoTwinError(
                    f"The model has no twin on these inputs: at a variance of {2**octave:.0g}, an "
                    "activation bends too sharply or too often for quadrature. Standardise the "
                    "inputs, or use method='monte_carlo'."
                )
            self._refinements[octave] = refinement
        return self._refinements[octave]


def _jumps(functions: Functions) -> list[float]:
    """The places of the changes that bisection does not shrink."""
    grid = torch.linspace(-9, 9.01, 500, dtype=torch.float64).exp()
    grid = torch.cat([-grid.flip(0), grid * 1.001])
    low, high, changes = grid[:-1], grid[1:], []
    for _ in range(24):
        middle = (low + high) / 2
        values = torch.stack([*functions(torch.stack([low, middle, high]))])
        first, second = values.diff(dim=1).abs().sum(0)
        low, high = low.where(first > second, middle), middle.where(first > second, high)
        changes.append(first + second)
    return low[changes[-1] > 1e-2 * changes[0] + 1e-7 * (1 + values[0, 1].abs())].tolist()


class _Factor:
    """An activation, or what its derivatives make of it."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, u: Tensor) -> list[Tensor]:
        return [self.function(u.clone())]

    @cached_property
    def is_continuous(self) -> bool:
        return not _jumps(self)

    @cached_property
    def derivative(self) -> "_Factor":
        return _Factor(lambda u: with_slope(self.function, u)[1])

    @cached_property
    def stretched(self) -> "_Factor":
        """u f'(u)."""
        return _Factor(lambda u: u * with_slope(self.function, u)[1])


class _Price(torch.autograd.Function):
    """The derivatives of E[f(u) h(v)] by Price's theorem.

    They are E[f' h'] in K, and E[f'' h] / 2 in the variance of u. Unlike those of the polar form,
    they are not singular at equal inputs, or at a variance of zero.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, *_: object) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(*inputs[1:4])
        context.save_for_forward(*inputs[1:4])
        context.integrand = inputs[4:]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        partials = _partials(*context.saved_tensors, *context.integrand)
        return None, *(gradient * partial for partial in partials), None, None, None

    @staticmethod
    def jvp(context: Any, _: Tensor, *tangents: Tensor) -> Tensor:
        partials = _partials(*context.saved_tensors, *context.integrand)
        return torch.stack([p * t for p, t in zip(partials, tangents, strict=False)]).sum(0)


def _partials(
    k: Tensor, left: Tensor, right: Tensor, rule: ByQuadrature, f: _Factor, h: _Factor
) -> list[Tensor]:
    def mean(f: _Factor, h: _Factor, left: Tensor, right: Tensor) -> Tensor:
        (value,) = rule.integrals(k, left, right, f, h)
        return rule.differentiable(value, k, left, right, f, h)

    in_covariance = mean(f.derivative, h.derivative, left, right)

    def in_variance(f: _Factor, h: _Factor, own: Tensor, other: Tensor) -> Tensor:
        if f.derivative.is_continuous:
            return mean(f.derivative.derivative, h, own, other) / 2
        # By Stein's lemma, which needs no second derivative of a kink.
        scaled = mean(f.stretched, h, own, other) - k * in_covariance
        return scaled / (2 * own).where(own > 0, math.inf)

    return [in_covariance, in_variance(f, h, left, right), in_variance(h, f, right, left)]
