"""From a kernel program to its rules on features, and from one rank to the widths of all steps."""

import math
from collections import defaultdict
from collections.abc import Generator

from zoo.kernels.backends.features import functions, points  # noqa: F401
from zoo.kernels.backends.features.blocks import Features
from zoo.kernels.backends.features.cutting import staged
from zoo.kernels.backends.features.hidden_functions import without_hidden_functions
from zoo.kernels.backends.features.linear import Joined, Stacked, Weights
from zoo.kernels.backends.features.nystrom import Nystrom, Principal
from zoo.kernels.backends.features.rule import Given, Request, Rule
from zoo.kernels.program.steps import Side, Step


def landmarks_for(base: int, positions: int) -> int:
    """Of a hidden stage with so many positions in a sample, where the last stage has `base`."""
    return min(_rounded(base / positions**0.3), base)


def components_for(base: int, groups: int, positions: int) -> int:
    """What a step passes on to a stage with so many positions, which stacks `groups` of it."""
    return _rounded(27 * (base / groups) ** 0.5 / positions ** (1 / 3))


def widest(rank: int) -> int:
    """The most features that are given without taking their principal components."""
    return rank + rank // 4 + 16


class FeaturePlan:
    """The rules of a program in order, with their widths.

    Args:
        program: Its last step.
        side: One sample, for its numbers of positions.
        request: The kinds and the rank.
        positions: Each rule's, from the plan that was fitted, where samples of another size follow.
    """

    def __init__(
        self, program: Step, side: Side, request: Request, positions: list[int] | None = None
    ) -> None:
        self.request, self.rules = request, staged(without_hidden_functions(program, side), request)
        for rule in self.rules:
            rule.survey(side)
        self.positions = [rule.positions for rule in self.rules]
        if positions is not None:
            if len(positions) != len(self.rules):
                raise ValueError("The features were fitted on samples of another shape")
            for rule, count in zip(self.rules, positions, strict=True):
                rule.positions = count
        self._pool_first()
        self._choose_widths()
        self._merge_kinds()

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
        base = max(last.values(), default=rank)

        def components(rule: Rule) -> int:
            return max(
                components_for(base, groups, (stage.inputs[0] if stage else output).positions)
                for stage, groups in stacks[rule].items()
            )

        for rule in list(self.rules):
            if isinstance(rule, Nystrom):
                rule.landmarks = last.get(rule) or landmarks_for(base, rule.inputs[0].positions)
                is_whole = rule in last or 1.5 * components(rule) > rule.landmarks
                rule.kept = rule.landmarks if is_whole else components(rule)
            rule.width = rule.planned_width()
            if any(reader.groups > 1 for reader in readers[rule]) and rule not in last:
                kept = components(rule)
            elif isinstance(rule, Joined) and any(stacks[rule]):
                kept = 4 * components(rule)
            else:
                continue
            if rule.width > 2 * kept and any(
                isinstance(r, Nystrom | Joined) for r in self._before(rule)
            ):
                self._insert(Principal(rule, kept))
        output = self.rules[-1]
        is_merged = len(last) == 1 and self._rate(*last) is not None
        widths = {"nngp": output.width, "ntk": output.width * (1 if is_merged else 2)}
        if wide := [kind for kind in self.request.kinds if widths[kind] > widest(rank)]:
            self._insert(Principal(output, rank, wide))

    def _before(self, rule: Rule) -> list[Rule]:
        return self.rules[: self.rules.index(rule) + 1]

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
        for rule in self.rules:
            if isinstance(rule, Nystrom):
                rule.rate = self._rate(rule)

    def _rate(self, stage: Nystrom) -> float | None:
        """The share of K beside T in the output's NTK, if one linear path leads there."""
        readers, rule = self._readers(), stage
        scale, rate = 1.0, 0.0
        while len(readers[rule]) == 1:
            (rule,) = readers[rule]  # type: ignore[assignment]
            if isinstance(rule, Weights):
                scale, rate = rule.weights(scale, rate)
            elif isinstance(rule, Principal) and rule is self.rules[-1]:
                break
            elif not isinstance(rule, Stacked) or rule.step.op.needs_variances:
                return None
        return rate / scale if rule is self.rules[-1] and scale else None


def _rounded(count: float) -> int:
    """To whole vectors of a processor."""
    return 16 * max(math.floor(count / 16 + 0.5), 1)
