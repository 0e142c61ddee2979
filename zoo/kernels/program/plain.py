"""The plain back end: runs any kernel program in torch, on any device."""

from zoo.kernels.program.formulas import formula
from zoo.kernels.program.steps import Context, Covariance, Side, Step


@formula("plan")
class Plan:
    """The steps that lead to some outputs, and which of them must hold all pairs of positions."""

    def __init__(self, order: list[Step], outputs: list[Step], pairs: bool = False) -> None:
        self.pairs = dict.fromkeys(outputs, pairs)
        self.last_reader: dict[Step, Step] = {}
        for step in reversed(order):
            if step in self.pairs:
                for source in step.inputs:
                    self.pairs[source] = self.pairs.get(source, False) or self._reads_pairs(step)
                    self.last_reader.setdefault(source, step)
        self.steps = [step for step in order if step in self.pairs]

    @property
    def entries(self) -> int:
        """The size of the largest covariance, for one pair of samples."""
        return max((step.positions ** (1 + self.pairs[step]) for step in self.steps), default=1)

    def run(self, left: Side, right: Side, own: bool = False) -> Covariance:
        """The last step's result, between two sides or for each sample of one with itself."""
        values: dict[Step, Covariance] = {}
        for step in self.steps:
            inputs = [values[source] for source in step.inputs]
            if not self._reads_pairs(step):
                inputs = [k.matching() for k in inputs]
            k = step.op(Context(left, right, own, self.pairs[step], step), *inputs)
            values[step] = k if self.pairs[step] else k.matching()
            for source in set(step.inputs):
                if self.last_reader[source] is step:
                    del values[source]
        return values[self.steps[-1]]

    def _reads_pairs(self, step: Step) -> bool:
        return step.op.reads_pairs(self.pairs[step])


@formula("interpreter")
class Interpreter:
    """Runs a program on tiles, once each side's variances are known."""

    def __init__(self, program: Step, pairs: bool = False) -> None:
        order = program.in_order()
        self.plan = Plan(order, [program], pairs)
        self._variances = Plan(order, [step for step in order if step.op.needs_variances])

    def prepare(self, side: Side) -> Side:
        if self._variances.steps:
            self._variances.run(side, side, own=True)
        return side
