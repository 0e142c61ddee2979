"""Operator, functional and basis layers: fixed maps over positions, then weights over channels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.function_ops import (
    Computed,
    Integral,
    Mapped,
    MixedModes,
    OfSide,
    Synthesis,
    Trace,
    Transform,
)
from zoo.kernels.program.registry import Call, kernel_rule, without_rule
from zoo.kernels.program.signal import Argument, Known, Signal, require_channels, resolved
from zoo.kernels.program.steps import Op, Side, Step
from zoo.kernels.program.weight_functions import FeatureKernel
from zoo.layers.functions import BasisLayer, FunctionalLayer, OperatorLayer
from zoo.layers.functions.bases import Basis, Expansion, LearnedBasis
from zoo.layers.functions.mixing import Dense, Diagonal
from zoo.layers.functions.operator import MLPIntegral
from zoo.layers.functions.pointwise import (
    InputFunction,
    OutputPoints,
    OwnPoints,
    Pointwise,
    Resampled,
)
from zoo.layers.functions.quadrature import mean_terms
from zoo.layers.functions.sampling import Box, Points

without_rule(InputFunction, OutputPoints, OwnPoints, Resampled)


@kernel_rule(Pointwise)
def pointwise(call: Call, values: Signal | Known) -> Signal:
    layer, x = call.target.linear, values.along(1)
    require_channels(x, layer.in_features)
    return call.weighted(x, layer, layer.out_features)


@kernel_rule(FunctionalLayer)
def functional(
    call: Call, values: Signal | Known, points: Argument = None, weights: Argument = None
) -> Signal:
    layer, basis = call.target, call.target.source
    if _is_unchecked(values):
        return values.along(1).mixed(ops.Affine(1), layer, layer.out_features)
    f = _Function.of(values, basis.box, layer.in_channels, points, weights)
    if isinstance(basis, LearnedBasis):
        features = FeatureKernel(call, basis.features.hidden)

        def edges(side: Side) -> tuple[Tensor, Tensor]:
            return basis.features.inputs(f.centred(side))[:, None], f.shares(side, basis.degree)

        step = Step(Integral(features, edges), (f.step,), 1)
    else:
        step = Step(Trace(), (f.analysed(basis),), 1)
    step = _then(step, call.priors.affine(layer.weights))
    return _output(step, layer, (f.samples, layer.out_features))


@kernel_rule(BasisLayer)
def basis_layer(call: Call, values: Signal | Known, queries: Argument) -> Signal:
    layer, x = call.target, values.along(1)
    if x.shape is None:
        return x.mixed(ops.Affine(1), layer, layer.out_channels)
    if len(x.shape) != 2:
        raise ValueError(f"it takes [batch, {layer.in_features}]")
    require_channels(x, layer.in_features)
    # The fan-in counts the modes, which the synthesis sums over.
    affine = _scaled(call.priors.affine(layer.weights), *[1 / layer.target.synthesis_gain] * 2)
    shape = layer.target.box.locate(resolved(queries)).shape
    step, is_fixed = _then(x.step, affine), _is_constant(queries)
    step = _synthesised(call, step, layer.target, lambda s: resolved(queries, s), shape, is_fixed)
    return _output(step, layer, (x.shape[0], layer.out_channels, *shape))


@kernel_rule(OperatorLayer)
def operator(
    call: Call,
    values: Signal | Known,
    points: Argument = None,
    queries: Argument = None,
    weights: Argument = None,
) -> Signal:
    layer, integral = call.target, call.target.integral
    if _is_unchecked(values):
        return values.along(1).mixed(ops.Affine(1), layer, layer.out_channels)
    f = _Function.of(values, layer.box, layer.in_channels, points, weights)

    def output_points(side: Side | None) -> Points:
        given = resolved(queries, side)
        return layer.box.output_points(layer.out_box, f.like, f.points(side), given)

    shape, is_fixed = layer.out_box.locate(output_points(None)).shape, _is_constant(queries)
    bias_basis: Basis | None
    if isinstance(integral, MLPIntegral):
        parameters, bias_basis = integral.weights, integral.bias_basis
        affine, bias_gain = call.priors.affine(parameters), 1 / integral.width
        step = Step(_mlp_integral(call, f, output_points), (f.step,), math.prod(shape))
    else:
        mixing, bias_basis = integral.mixing, integral.target
        parameters, bias_gain = mixing.weights, mixing.bias_scale**2
        step = f.analysed(integral.source)
        affine = _scaled(call.priors.affine(parameters), layer.in_channels / parameters.fan_in, 1)
        if type(mixing) in (Dense, Diagonal):  # the output's coefficients are independent
            step = Step(Trace(), (step,), 1) if type(mixing) is Dense else step
            step = _then(step, _scaled(affine, 1, bias_gain))
            step = _synthesised(call, step, integral.target, output_points, shape, is_fixed)
            return _output(step, layer, (f.samples, layer.out_channels, *shape))
        step = Step(MixedModes(mixing.covariance, mixing.terms), (step,), integral.target.size)
        transform = _synthesis(integral.target, output_points)
        mapped = Mapped(_at(integral.target, output_points), _transform=transform)
        step = Step(mapped, (step,), math.prod(shape))
    step = _then(step, _scaled(affine, 1, 0))
    if parameters.bias is not None and bias_basis is not None:
        bias = _then(f.constant(), _bias_of(_scaled(affine, 1, bias_gain)))
        step = _sum(step, _synthesised(call, bias, bias_basis, output_points, shape, is_fixed))
    return _output(step, layer, (f.samples, layer.out_channels, *shape))


@formula("sampled_function")
@dataclass(frozen=True)
class _Function:
    """A layer's input, and where each side has it sampled."""

    step: Step
    box: Box
    like: Tensor
    """Has the example's shape, [samples, channels, *positions], and its device."""
    given_points: Argument
    given_weights: Argument

    @classmethod
    def of(
        cls, x: Signal | Known, box: Box, channels: int, points: Argument, weights: Argument
    ) -> "_Function":
        example = (
            x.example if isinstance(x, Known) else torch.zeros(()).expand(x.along(1).shape or ())
        )
        like, _ = box.read(example, resolved(points), resolved(weights))
        if like.shape[1] != channels:
            raise ValueError(f"it takes {channels} channels, and is given {like.shape[1]}")
        if isinstance(x, Signal):
            if example.ndim != like.ndim:
                raise NoTwinError("its input has no axis of channels to widen")
            return cls(x.along(1).step, box, like, points, weights)

        def values(side: Side) -> Tensor:
            return box.read(*resolved((x, points, weights), side))[0].flatten(2)

        step = Step(Computed(x.name, 1, like.shape[1:], values), (), like[0, 0].numel())
        return cls(step, box, like, points, weights)

    @property
    def samples(self) -> int:
        return len(self.like)

    def points(self, side: Side | None) -> Points:
        given = resolved(self.given_points, side)
        return self.box.uniform_grid(self.like) if given is None else given

    def centred(self, side: Side) -> Tensor:
        return self.box.locate(self.points(side), resolved(self.given_weights, side)).centred()

    def shares(self, side: Side, degree: int) -> Tensor:
        """Each point's share of the mean over the domain: [1 or samples, points]."""
        ones, weights = self._ones(side), resolved(self.given_weights, side)
        sampling = self.box.locate(self.points(side), weights)
        return mean_terms(ones, sampling, weights, self.box, degree)[:, 0]

    def constant(self) -> Step:
        """K = 1 and T = 0, at one position."""
        return Step(Computed("", 1, (1,), _one_for_each), (), 1)

    def analysed(self, basis: Expansion, step: Step | None = None) -> Step:
        """The covariance of the basis's coefficients.

        A function that is linear in the input is analysed first, which spares its pairs of points.
        """
        step, source = step or self.step, step or self.step
        while isinstance(source.op, ops.Affine):
            source = source.inputs[0]

        def coefficients(values: OfSide) -> Step:
            def compute(side: Side) -> Tensor:
                return self._analyse(basis, values(side), side)

            return Step(Computed("", 1, self.like.shape[1:], compute), (), basis.size)

        if not isinstance(source.op, ops.Input):
            mapped = Mapped(
                lambda side: self._matrix(basis, side),
                _transform=partial(self._analyse, basis),
                _is_fixed=_is_constant(self.given_points)
                and (self.given_weights is None or _is_constant(self.given_weights)),
            )
            return Step(mapped, (step,), basis.size)
        if isinstance(step.op, ops.Input):
            return coefficients(step.op.values)
        assert isinstance(step.op, ops.Affine)
        linear = _then(self.analysed(basis, step.inputs[0]), _scaled(step.op, 1, 0))
        ones = coefficients(lambda side: self._ones(side).flatten(2).expand(side.samples, -1, -1))
        return _sum(linear, _then(ones, _bias_of(step.op)))

    def _analyse(self, basis: Expansion, values: Tensor, side: Side) -> Tensor:
        values = values.unflatten(2, self._ones(side).shape[2:])
        return basis.analyze(values, self.points(side), resolved(self.given_weights, side))

    def _matrix(self, basis: Expansion, side: Side) -> Tensor:
        ones = self._ones(side).flatten(1)
        return self._analyse(basis, ones.diag_embed(), side).mT

    def _ones(self, side: Side) -> Tensor:
        """[1 or samples, 1, *positions]: one sample where all are sampled alike."""
        weights = resolved(self.given_weights, side)
        sampling = self.box.locate(self.points(side), weights)
        own_weights = isinstance(weights, Tensor) and weights.ndim > len(sampling.shape)
        samples = side.samples if own_weights or not sampling.is_shared else 1
        return torch.ones(samples, 1, *sampling.shape, dtype=torch.float64, device=side.device)


def _mlp_integral(call: Call, f: _Function, queries: Callable[[Side], Points]) -> Op:
    integral = call.target.integral

    def edges(side: Side) -> tuple[Tensor, Tensor]:
        t, s = integral.out_box.locate(queries(side)).centred(), f.centred(side)
        shape = max(len(s), len(t)), t.shape[1], s.shape[1], -1
        pairs = torch.cat([t[:, :, None].expand(shape), s[:, None].expand(shape)], -1)
        return integral.features.inputs(pairs), f.shares(side, integral.degree)

    return Integral(FeatureKernel(call, integral.features.hidden), edges)


def _synthesised(
    call: Call,
    step: Step,
    basis: Basis,
    queries: Callable[[Side], Points],
    shape: tuple[int, ...],
    is_fixed: bool,
) -> Step:
    """The function whose coefficients are independent, with the variances of `step`."""
    if not isinstance(basis, LearnedBasis):
        op = Synthesis(
            _at(basis, queries),
            lambda side: basis.box.locate(queries(side)).is_shared,
            _transform=_synthesis(basis, queries),
            _is_fixed=is_fixed,
        )
        return Step(op, (step,), math.prod(shape))

    def edges(side: Side) -> tuple[Tensor, Tensor]:
        u = basis.features.inputs(basis.box.locate(queries(side)).centred())
        return u[:, :, None], u.new_ones(1, 1)

    integral = Integral(FeatureKernel(call, basis.features.hidden), edges)
    # kappa is a mean over the features, and a synthesis their sum.
    return _then(Step(integral, (step,), math.prod(shape)), ops.Affine(basis.size))


def _at(basis: Basis, queries: Callable[[Side], Points]) -> OfSide:
    @formula("basis_at_points")
    def matrix(side: Side) -> Tensor:
        points = queries(side)
        samples = 1 if basis.box.locate(points).is_shared else side.samples
        identity = torch.eye(basis.size, dtype=torch.float64, device=side.device)
        return basis.synthesize(identity.expand(samples, -1, -1), points).flatten(2).mT

    return matrix


def _synthesis(basis: Basis, queries: Callable[[Side], Points]) -> Transform:
    return lambda coefficients, side: basis.synthesize(coefficients, queries(side)).flatten(2)


def _is_constant(argument: Argument) -> bool:
    if isinstance(argument, Sequence):
        return all(map(_is_constant, argument))
    return argument.is_constant if isinstance(argument, Known) else argument is not None


@formula("ones")
def _one_for_each(side: Side) -> Tensor:
    return torch.ones(side.samples, 1, 1, dtype=torch.float64, device=side.device)


def _is_unchecked(x: Signal | Known) -> bool:
    return (x.example if isinstance(x, Known) else x.layout) is None


def _then(step: Step, op: Op) -> Step:
    return Step(op, (step,), step.positions)


def _sum(a: Step, b: Step) -> Step:
    return Step(ops.Sum((1, 1)), (a, b), a.positions)


def _scaled(affine: ops.Affine, weights: float, bias: float) -> ops.Affine:
    w, b = (affine.w_var, affine.w_rate), (affine.b_var, affine.b_rate)
    return ops.Affine(w[0] * weights, b[0] * bias, w[1] * weights, b[1] * bias)


def _bias_of(affine: ops.Affine) -> ops.Affine:
    """A bias is a weight on a constant input."""
    return ops.Affine(w_var=affine.b_var, w_rate=affine.b_rate)


def _output(step: Step, layer: object, shape: tuple[int, ...]) -> Signal:
    return Signal.of_weights(step, layer, shape[1], shape)
