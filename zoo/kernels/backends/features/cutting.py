"""Cuts a kernel program into stages and the linear steps between them."""

from collections import defaultdict

from zoo.kernels.backends.features import multiplied  # noqa: F401 (registers its rule)
from zoo.kernels.backends.features.fused import FusedNystrom
from zoo.kernels.backends.features.linear import Stacked, Weights, is_identity
from zoo.kernels.backends.features.nystrom import Nystrom
from zoo.kernels.backends.features.rule import Request, Rule, refusal, rule_of
from zoo.kernels.program import maps, ops
from zoo.kernels.program.non_gaussian import NonGaussianActivation, NonGaussianMeans
from zoo.kernels.program.steps import Step
from zoo.kernels.program.terms import NonGaussianAffine, has_weights
from zoo.kernels.rules.dropout import Dropped
from zoo.kernels.rules.embedding import Tokens


def staged(program: Step, request: Request) -> list[Rule]:
    """Return the rules of a program in order, with one `Nystrom` for each stage."""
    _require_own_covariances(program)
    cut = _Cut(program, request)
    needed = {cut.program: cut.inputs(cut.program)}
    for step in reversed(order := cut.program.in_order()):
        for source in needed.get(step, ()):
            needed[source] = cut.inputs(source)
    rules: dict[Step, Rule] = {}
    for step in (step for step in order if step in needed):
        rule = FusedNystrom if cut.ends_stage(step) else rule_of(step, request)
        rules[step] = rule(step, [rules[source] for source in needed[step]], request)
    return list(rules.values())


def _require_own_covariances(program: Step) -> None:
    """A pooled variance is read from the features, which know nothing of a sample's own mask."""
    dropped: set[Step] = set()
    pooled: set[Step] = set()
    for step in program.in_order():
        if isinstance(step.op, Dropped) or dropped.intersection(step.inputs):
            dropped.add(step)
        if (step in dropped and step.op.reads_pairs(False)) or pooled.intersection(step.inputs):
            pooled.add(step)
        if step in pooled and step.op.needs_variances:
            raise refusal(
                Dropped,
                "pooling and then an activation follow it, which need each sample's own mask. "
                "Call model.eval() first",
            )


class _Cut:
    """A program, rewritten so that its pointwise parts are as large as they can be.

    A step's origin is the furthest step from which it follows by pointwise steps alone.
    """

    def __init__(self, program: Step, request: Request) -> None:
        self._request = request
        self._origins: dict[Step, Step] = {}
        self._curved: set[Step] = set()  # with an activation since their origin
        self._exact_terms: set[Step] = set()  # with small uniform weights since then, on the data
        self._data: set[Step] = set()
        rewritten: dict[Step, Step] = {}
        order = program.in_order()
        # The correction for a small filter's uniform weights must know that it reads patches.
        filters = {
            step.inputs[0]
            for step in order
            if isinstance(step.op, NonGaussianAffine) and not step.op.is_large
        }
        for step in order:
            rule_of(step, request)
            inputs = tuple(rewritten[source] for source in step.inputs)
            is_skipped = is_identity(step) and step not in filters
            rewritten[step] = inputs[0] if is_skipped else self._rewritten(step, inputs)
        self.program = rewritten[program]
        self._readers: dict[Step, list[Step]] = defaultdict(list)
        for step in self.program.in_order():
            for source in step.inputs:
                self._readers[source].append(step)

    def ends_stage(self, step: Step) -> bool:
        """Weights after its last activation are left out of a stage, unless pooling follows."""
        if step not in self._curved:
            return False
        first, *others = self._readers[step] or [step]
        is_map = issubclass(rule_of(first, self._request), Stacked)
        is_pooled = is_map and not others and first.op.reads_pairs(False)
        return is_pooled or not issubclass(rule_of(step, self._request), Weights)

    def inputs(self, step: Step) -> tuple[Step, ...]:
        """The steps whose features its own are made from."""
        if not self.ends_stage(step):
            return step.inputs
        source = self._origins[step]
        body = step.in_order(stop=lambda each: each is source)
        if any(isinstance(each.op, NonGaussianActivation) for each in body):
            return (source,)
        while True:  # linear steps at its start are exact on features
            readers = [each for each in body if source in each.inputs]
            if len(readers) > 1 or readers[0] in self._curved:
                return (source,)
            source = readers[0]

    def _rewritten(self, step: Step, inputs: tuple[Step, ...]) -> Step:
        op = step.op
        if isinstance(op, NonGaussianActivation | NonGaussianMeans):
            op = op if inputs[0] in self._exact_terms else op.gaussian
        if isinstance(op, NonGaussianAffine) and (op.is_large or inputs[0] not in self._data):
            op = ops.Affine(op.w_var, op.b_var, op.w_rate, op.b_rate)
        if isinstance(op, ops.Sum) and min(op.weights) < 0 and len(inputs) > 2:
            # What centring takes off belongs in one stage with its activation.
            first = self._added(Step(ops.Sum(op.weights[:2]), inputs[:2], step.positions))
            op, inputs = ops.Sum((1, *op.weights[2:])), (first, *inputs[2:])
        return self._added(Step(op, inputs, step.positions))

    def _added(self, step: Step) -> Step:
        rule, op = rule_of(step, self._request), step.op
        origins = {self._origins[source] for source in step.inputs}
        is_pointwise = rule.is_pointwise(step) and len(origins) == 1
        self._origins[step] = origins.pop() if is_pointwise else step
        if is_pointwise and (issubclass(rule, Nystrom) or self._curved.intersection(step.inputs)):
            self._curved.add(step)
        is_moved = isinstance(op, maps.PositionMap) and not is_pointwise
        if (is_moved and step.inputs[0] in self._data) or (
            isinstance(op, ops.Input) and not isinstance(op, Tokens)
        ):
            self._data.add(step)
        passes_terms = is_pointwise and not has_weights(op)
        if isinstance(op, NonGaussianAffine) or (
            passes_terms and self._exact_terms.intersection(step.inputs)
        ):
            self._exact_terms.add(step)
        return step
