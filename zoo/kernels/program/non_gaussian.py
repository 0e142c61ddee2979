"""An activation after uniform or truncated weights on the data, whose sums are not Gaussian."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.kernels.program import duals, ops
from zoo.kernels.program.expansions import Expansion, corrected, needs_expansion, products
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.quadrature import with_slope
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step
from zoo.kernels.program.terms import NonGaussianAffine, Terms, has_weights, terms_of

_MOST_SINES = 12  # terms, up to which a sine's closed form is cheap


@formula("non_gaussian_activation")
@dataclass(frozen=True, eq=False)
class NonGaussianActivation(Op):
    """`gaussian`, with its moments taken over the weights' real distribution."""

    gaussian: ops.Activation
    function: Callable[[Tensor], Tensor]
    needs_variances = True

    @property
    def side_numbers(self) -> int:
        return 400  # about, in an expansion

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        variances, step = context.variances(k), context.step
        terms = [terms_of(step.inputs[0], side) for side in (context.left, context.right)]
        if self._has_closed_form(terms[0]):
            return self.gaussian.combined(k, _sines(context, k, variances, *terms))
        moments = self.gaussian.moments(k.nngp, *variances)
        if expansions := self.expansions(context):
            moments = [*corrected(torch.stack(moments), *expansions, context.own)]
        return self.gaussian.combined(k, moments)

    def expansions(
        self, context: Context, given: Callable[[Side], tuple[list[Terms], Tensor]] | None = None
    ) -> tuple[Expansion, Expansion] | None:
        """Of both sides, unless all their samples are as good as Gaussian.

        `given` gives a side's terms and variances, which are otherwise those of the step's input.
        """
        step = context.step
        given = given or (lambda side: (terms_of(step.inputs[0], side), side.variances[step]))
        if not any(context.memos((self, "needed"), lambda side: needs_expansion(*given(side)))):
            return None
        return context.memos(self, lambda side: self.expansion(*given(side)))

    def expansion(self, terms: list[Terms], variances: Tensor, **options: int) -> Expansion:
        squares = torch.stack(self.gaussian.moments(variances, variances, variances), -1)
        return Expansion.of(terms, variances, self._functions, squares, **options)

    def _functions(self, u: Tensor) -> Tensor:
        """Those whose products `ops.Activation.moments` gives the means of."""
        values, slopes = with_slope(self.function, u)
        return torch.stack([values, slopes, u * slopes] if self.gaussian.gain else [values, slopes])

    def _has_closed_form(self, terms: list[Terms]) -> bool:
        return (
            self.gaussian == ops.Activation(duals.sine)
            and sum(part.values.shape[1] for part in terms) <= _MOST_SINES
            and all(part.family == "uniform" and part.tokens is None for part in terms)
            and all(part.sparsity is None for part in terms)
        )


@formula("non_gaussian_means")
@dataclass(frozen=True, eq=False)
class NonGaussianMeans(Op):
    """E[g(u)] E[g(v)] for an activation, from `gaussian`, which gives that for Gaussian inputs."""

    gaussian: ops.Activation
    activation: NonGaussianActivation
    needs_variances = True

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        means = self.gaussian(context, k)
        if not (expansions := self.activation.expansions(context)):
            return means
        left, right = (
            e.joint[..., :1, :1] / torch.stack([e.scales**0, e.scales], 2)[..., :1, None]
            for e in expansions
        )
        return means._replace(nngp=means.nngp + products(left, right, context.own, k.has_pairs)[0])


def large_filters(program: Step) -> list[Step]:
    """Its steps whose weights count as Gaussian on all but sparse samples."""
    return [s for s in program.in_order() if isinstance(s.op, NonGaussianAffine) and s.op.is_large]


def for_dense_samples(program: Step) -> Step:
    """The same kernel between samples that are not sparse, without large filters' expansions."""
    with_terms: set[Step] = set()
    rewritten: dict[Step, Step] = {}
    for step in program.in_order():
        op, passes_terms = step.op, not (has_weights(step.op) or with_terms.isdisjoint(step.inputs))
        if passes_terms or (isinstance(op, NonGaussianAffine) and not op.is_large):
            with_terms.add(step)
        elif isinstance(op, NonGaussianActivation | NonGaussianMeans):
            op = op.gaussian
        inputs = tuple(rewritten[source] for source in step.inputs)
        rewritten[step] = Step(op, inputs, step.positions)
    return rewritten[program]


def _sines(
    context: Context,
    k: Covariance,
    variances: tuple[Tensor, Tensor],
    left: list[Terms],
    right: list[Terms],
) -> list[Tensor]:
    """The sines' and cosines' products, from E[cos(u -+ v)], which is a product of sincs.

    A large scale, as a SIREN has, is then as exact as a small one.
    """
    waves = []
    for sign in (-1, 1):
        wave, rest = torch.ones_like(k.nngp), variances[0] + variances[1] + 2 * sign * k.nngp
        for ours, theirs in zip(left, right, strict=True):
            for a, b in zip(ours.values.unbind(1), theirs.values.unbind(1), strict=True):
                a, b = context.across(ours.scale * a, theirs.scale * b)
                term = a[..., None] + sign * b[..., None, :] if k.has_pairs else a + sign * b
                wave, rest = wave * _sinc(3**0.5 * term), rest - term * term
        waves.append(wave * (-rest / 2).exp())
    return [(waves[0] - waves[1]) / 2, (waves[0] + waves[1]) / 2]


def _sinc(z: Tensor) -> Tensor:
    """sin(z) / z, by its series near 0, where torch's has no right higher derivatives."""
    is_small, square, series = z.abs() < 0.25, z * z, torch.ones_like(z)
    for n in range(12, 0, -2):
        series = 1 - series * square / (n * (n + 1))
    return series.where(is_small, z.sin() / z.where(~is_small, 1))
