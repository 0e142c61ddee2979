"""From a kernel program to its rules on features, and from one rank to the widths of all steps."""

import math
from collections import defaultdict
from collections.abc import Generator

from zoo.kernels.backends.features import functions  # noqa: F401
from zoo.kernels.backends.features.blocks import Features
from zoo.kernels.backends.features.cutting import staged
from zoo.kernels.backends.features.hidden_functions import without_hidden_functions
from zoo.kernels.backends.features.linear import Joined, Stacked, Weights
from zoo.kernels.backends.features.nystrom import Nystrom, Principal
from zoo.kernels.backends.features.points import Choice
from zoo.kernels.backends.features.rule import Given, Request, Rule
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.program.weight_functions import LearnedMap

_VECTOR = 16  # numbers in a processor's, of which hidden widths are multiples
_FITTED_POINTS = 2**19  # of the clouds that a fit holds at once, before they are pooled
_LARGE_CLOUD = 2048  # points, beyond which a step's widths do not shrink


def landmarks_for(base: int, positions: int) -> int:
    """Of a hidden stage with so many positions in a sample, where the last stage has `base`."""
    return min(_rounded(base / positions**0.3), base)


def components_for(base: int, groups: int, positions: int) -> int:
    """What a step passes on to a stage with so many positions, which stacks `groups` of it."""
    return _rounded(27 * (base / groups) ** 0.5 / positions ** (1 / 3))


class FeaturePlan:
    """The rules of a program in order, with their widths.

    Args:
        program: Its last step.
        side: One sample, for its numbers of positions.
        request: The kinds and the rank.
        positions: Each rule's, from the plan that was fitted, where samples of another size follow.
        points: Of that sample, if it is a cloud.

    Attributes:
        width: The most features of one kind that it gives.
        growth: The size of this sample, over that of those that were fitted.
    """

    def __init__(
        self,
        program: Step,
        side: Side,
        request: Request,
        positions: list[int] | None = None,
        points: int = 0,
    ) -> None:
        self.request, self.rules = request, staged(without_hidden_functions(program, side), request)
        for rule in self.rules:
            rule.survey(side)
        self._points = points
        self.positions = [rule.positions for rule in self.rules]
        self.growth = max(self.positions) / max(positions or self.positions)
        if positions is not None:
            if len(positions) != len(self.rules):
                raise ValueError("The features were fitted on samples of another shape")
            for rule, count in zip(self.rules, positions, strict=True):
                rule.positions = count
        self._pool_first()
        self._merge_kinds()
        self._choose_widths()

    @property
    def samples(self) -> list[int]:
        """How many samples each rule is fitted on. A few large clouds have points enough."""
        most = math.ceil(_FITTED_POINTS / self._points) if self._points else math.inf
        return [
            int(min(rule.samples, most if _largest_input(rule) > 1 else math.inf))
            for rule in self.rules
        ]

    def limit(self, samples: int) -> None:
        """Lower the widths to what so many samples can fill, which fitting them would too."""
        for rule in self.rules:
            rule.limit(samples)
            rule.width = rule.planned_width()

    def run(self, side: Side) -> Generator[Given, None, Features]:
        """Yield each rule's inputs before it is called, and return the output's features."""
        values: dict[Rule, Features] = {}
        readers = self._readers()
        for rule in self.rules:
            given = Given(side, [values[source] for source in rule.inputs])
            for source in set(rule.inputs):
                if readers[source][-1] is rule:
                    del values[source]
            yield given
            x = rule(side, *given.inputs)
            values[rule] = x if self.request.has_ntk else x.without_tangents()
        return values[self.rules[-1]]

    def _readers(self) -> dict[Rule, list[Rule]]:
        readers = defaultdict(list)
        for rule in self.rules:
            for source in rule.inputs:
                readers[source].append(rule)
        return readers

    def _redirect(self, old: Rule, new: Rule) -> None:
        for rule in self.rules:
            if rule is not new:
                rule.inputs = [new if source is old else source for source in rule.inputs]

    def _pool_first(self) -> None:
        """Hand each stage the maps after it that lower the number of positions."""
        for stage in [rule for rule in self.rules if isinstance(rule, Nystrom)]:
            while len(readers := self._readers()[stage]) == 1:
                (rule,) = readers
                is_plain = isinstance(rule, Stacked) and not rule.step.op.needs_variances
                if not (is_plain and rule.groups == 1 and rule.positions < stage.positions):
                    break
                assert isinstance(rule, Stacked)
                stage.pooling.append(rule)
                stage.positions = rule.positions
                self.rules.remove(rule)
                self._redirect(rule, stage)

    def _choose_widths(self) -> None:
        """The last stages share the rank among their groups, and earlier steps follow from that."""
        rank, output = self.request.n_components, self.rules[-1]
        stacks, readers = self._stacks(), self._readers()
        stages = [rule for rule in self.rules if isinstance(rule, Nystrom)]
        # A readout of so many groups that each would have few features gets principal components.
        last = {
            stage: rank // stacks[stage][None]
            for stage in stages
            if set(stacks[stage]) == {None}
            and rank // stacks[stage][None] >= min(2 * rank**0.5, rank)
        }
        base = max(*last.values() or [rank], self.request.least_base)

        resolution = max(rule.resolution for rule in self.rules)

        def places(rule: Rule) -> int:
            most = _LARGE_CLOUD if self._points else resolution
            return min(rule.positions, most or rule.positions)

        def components(rule: Rule) -> int:
            return max(
                components_for(base, groups, places(stage.inputs[0]))
                if stage
                else components_for(min(base, rank), groups, places(output))
                for stage, groups in stacks[rule].items()
            )

        planned: set[Rule] = set(last)  # whose widths already give the rank
        for rule in list(self.rules):
            if isinstance(rule, Nystrom):
                rule.landmarks = last.get(rule) or landmarks_for(base, places(rule.inputs[0]))
                rule.is_precise = resolution > 0
                is_whole = rule in last or 1.5 * components(rule) > rule.landmarks
                rule.kept = rule.landmarks if is_whole else components(rule)
            rule.width = rule.planned_width()
            if rule in planned or (len(rule.inputs) == 1 and rule.inputs[0] in planned):
                planned.add(rule)
                continue
            is_stacked = rule.inputs and any(reader.groups > 1 for reader in readers[rule])
            if is_stacked or (isinstance(rule, Joined) and any(stacks[rule])):
                most = max(min(base, rank), _VECTOR)
                kept = min(components(rule) * (1 if is_stacked else 4), most)
                if rule.width > 2 * kept:
                    self._insert(Principal(rule, kept))
        output = self.rules[-1]
        is_merged = any(stage.rate is not None for stage in last)
        widths = {"nngp": output.width, "ntk": output.width * (1 if is_merged else 2)}
        if wide := [kind for kind in self.request.kinds if widths[kind] > 1.25 * rank + 16]:
            distinct = output.inputs[0] if isinstance(output, Choice) else output
            self._insert(Principal(distinct, rank, wide))
        self.width = max(rank if kind in wide else widths[kind] for kind in self.request.kinds)

    def _insert(self, rule: Principal) -> None:
        self.rules.insert(self.rules.index(rule.inputs[0]) + 1, rule)
        self._redirect(rule.inputs[0], rule)

    def _stacks(self) -> dict[Rule, dict[Nystrom | None, int]]:
        """For each rule, the stages that read it (None is the output), and how many copies each."""
        stacks: dict[Rule, dict[Nystrom | None, int]] = {rule: {} for rule in self.rules}
        stacks[self.rules[-1]][None] = 1
        for rule in reversed(self.rules):
            passed = {rule: 1} if isinstance(rule, Nystrom) else stacks[rule]
            for source in rule.inputs:
                for reader, groups in passed.items():
                    stacks[source][reader] = stacks[source].get(reader, 0) + groups * rule.groups
        return stacks

    def _merge_kinds(self) -> None:
        """Find the share of K beside T in the output's NTK, where one linear path leads there."""
        readers = self._readers()
        for stage in (rule for rule in self.rules if isinstance(rule, Nystrom)):
            path: list[Rule] = [stage]
            while len(after := readers[path[-1]]) == 1 and _is_alike_on_both_kinds(after[0]):
                path += after
            scale, rate = 1.0, 0.0
            for rule in path:
                scale, rate = (
                    rule.weights(scale, rate) if isinstance(rule, Weights) else (scale, rate)
                )
            if path[-1] is self.rules[-1] and scale:
                stage.rate = rate / scale
                stage.is_normalised = any(rule.step.op.needs_variances for rule in path[1:])


def _is_alike_on_both_kinds(rule: Rule) -> bool:
    return isinstance(rule, Weights | Stacked | Choice) and not isinstance(rule.step.op, LearnedMap)


def _largest_input(rule: Rule) -> int:
    return max((source.positions for source in rule.inputs), default=1)


def _rounded(count: float) -> int:
    return _VECTOR * max(math.floor(count / _VECTOR + 0.5), 1)
