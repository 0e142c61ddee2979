"""The features of a traced model: fitted step by step, and computed batch by batch."""

import math
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median_high
from typing import Self

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.kernels.backends.features.blocks import Features
from zoo.kernels.backends.features.plan import FeaturePlan
from zoo.kernels.backends.features.points import Choice, without_repeats
from zoo.kernels.backends.features.rule import Given, Request, only
from zoo.kernels.feature_map import FeatureCost, FeatureMap, Kind
from zoo.kernels.ieee import ieee_float32
from zoo.kernels.inputs import as_input, dtype_of
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.tracing.compiled import Compiled
from zoo.kernels.tracing.trace import Trace
from zoo.runtime.progress import progress_bar

_BATCH_NUMBERS = {"cpu": 2**22, "cuda": 2**24}  # in the largest tensor of a batch
_BATCH_COPIES = 6  # of that tensor, in float64, that the work on a batch may hold
_CLOUDS = 64  # that are cut from a batch first, since each cut reads all its points


class ProgramFeatures(FeatureMap):
    """Runs a model's kernel program on features, as `docs/methods.md` describes."""

    def __init__(
        self, trace: Trace, kinds: Sequence[Kind], n_components: int, progress: bool = False
    ) -> None:
        super().__init__(kinds, n_components)
        self.trace, self.progress = trace, progress
        self._state: dict[str, Tensor] = {}
        self._plans: dict[Hashable, tuple[Compiled, FeaturePlan]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_plans": {}}

    def cost(self, x: Inputs) -> FeatureCost:
        x = as_input(_typical(x), "x")
        return self._cost(self._planned(x, None)[1], batches.values_of(x).device)

    @torch.no_grad()
    def fit(self, x: Inputs, seed: int = 0) -> Self:
        x, generator = as_input(x, "x"), torch.Generator().manual_seed(seed)
        device = batches.values_of(x).device
        compiled, plan = self._planned(x, None)
        # Clouds count by their points, of which later steps may keep a larger share than here.
        count = len(batches.values_of(x)) / len(batches.values_of(compiled.x))
        plan.limit(math.ceil(count * (1 + compiled.is_clouds)))
        cost = self._cost(plan, device, batches.count(x))
        self.require_room(cost.memory, device)
        x = _random_samples(x, cost.samples, generator)
        # A batch ends where a rule's samples do, so that no landmark depends on the batches' size.
        ends = sorted({0, batches.count(x)} | {min(n, batches.count(x)) for n in plan.samples})
        parts: list[Inputs] = []
        needed: dict[int, int] = {}
        for start, end in pairwise(ends):
            parts += _parts(batches.take(x, slice(start, end)), plan)
            needed[end] = len(parts)
        runs: list[_Run] = []
        steps = progress_bar("Landmarks", plan.rules, shown=self.progress, unit=" steps")
        with ieee_float32():
            for index, (rule, samples) in enumerate(zip(steps, plan.samples, strict=True)):
                if samples:  # only as many batches as it needs are brought up to it
                    wanted = parts[: needed.get(samples, len(parts))]
                    runs += [_Run(plan, side_of(compiled, part)) for part in wanted[len(runs) :]]
                    rule.fit([run.until(index) for run in runs[: len(wanted)]], generator)
            output = (runs or [_Run(plan, side_of(compiled, parts[0]))])[0].output()
        output = without_repeats(output)[0]
        state = {"positions": torch.tensor(plan.positions)}
        state |= {f"half.{only(kind, 'columns')}": _half(output, kind, plan) for kind in self.kinds}
        for index, rule in enumerate(plan.rules):
            state |= {f"{index}.{name}": value.contiguous() for name, value in rule.state.items()}
        return self.load(state)

    def __call__(self, x: Inputs) -> dict[Kind, Tensor]:
        found, places = self.distinct(x)
        return found if places is None else {kind: rows[places] for kind, rows in found.items()}

    @torch.no_grad()
    def distinct(self, x: Inputs) -> tuple[dict[Kind, Tensor], Tensor | None]:
        x = as_input(x, "x")
        compiled, plan = self._fitted(x)
        found: dict[Kind, list[Tensor]] = {kind: [] for kind in self.kinds}
        places, start = [], 0
        with ieee_float32():
            for part in _parts(x, plan):
                output, index = without_repeats(_Run(plan, side_of(compiled, part)).output())
                for kind, rows in found.items():
                    rows.append(_joined(_columns(output, kind), 1))
                if index is not None:
                    places.append(start + index)
                    start += output.variances.numel()
        features = {kind: _joined(rows, 0) for kind, rows in found.items()}
        return features, torch.cat(places) if places else None

    def half(self, kind: Kind) -> Tensor:
        return self._state[f"half.{only(kind, 'columns')}"]

    def state(self, kind: Kind | None = None) -> dict[str, Tensor]:
        state = dict(self._state)
        if kind is None:
            return state
        for path in self._state if kind == "nngp" else ():
            index, _, name = path.partition(".")
            if index.isdigit() and name == only(
                "ntk", "columns"
            ):  # the landmarks' columns that T alone reads
                state[f"{index}.landmarks"] = state[f"{index}.landmarks"][:, ~state[path]]
        other = only("nngp" if kind == "ntk" else "ntk", "")
        return {path: value for path, value in state.items() if f".{other}" not in path}

    def load(self, state: Mapping[str, Tensor]) -> Self:
        self._state, self._plans = dict(state), {}
        return self

    def _planned(self, x: Inputs, positions: list[int] | None) -> tuple[Compiled, FeaturePlan]:
        compiled = Compiled(self.trace, first := _typical(x))
        program, request = self._wanted(compiled.program)
        points = len(batches.values_of(first)) if compiled.is_clouds else 0
        return compiled, FeaturePlan(program, side_of(compiled, first), request, positions, points)

    def _wanted(self, program: Step) -> tuple[Step, Request]:
        """The step whose features are given, and what is asked of it."""
        return program, Request(self.kinds, self.n_components)

    def _fitted(self, x: Inputs) -> tuple[Compiled, FeaturePlan]:
        """The plan for samples of this shape, with the state on their device."""
        if not self._state:
            raise ValueError("The features are not fitted: call fit first")
        device, is_ragged = batches.values_of(x).device, batches.of(x).is_ragged
        shapes = () if is_ragged else batches.tensors_of(batches.take(x, slice(1)))
        key = device, is_ragged, *(tensor.shape for tensor in shapes)
        if key not in self._plans:
            compiled, plan = self._planned(x, self._state["positions"].tolist())
            for path, value in self._state.items():
                index, _, name = path.partition(".")
                if index.isdigit():
                    plan.rules[int(index)].state[name] = value.to(device)
            self._plans = {key: (compiled, plan)}
        return self._plans[key]

    def _cost(
        self, plan: FeaturePlan, device: torch.device, count: int | None = None
    ) -> FeatureCost:
        rules, copies = plan.rules, 1 + plan.request.has_ntk
        samples, wanted = max(*plan.samples, 1), dict(zip(rules, plan.samples, strict=True))
        later = [max(plan.samples[index:]) for index in range(len(rules))]
        fitting = sum(
            r.fit_work + r.work * (n + wanted[r]) for r, n in zip(rules, later, strict=True)
        )
        held = max(min(wanted[r], count or samples) * sum(s.held for s in r.inputs) for r in rules)
        batch = min(_batch_size(plan, device), count or samples) * max(
            rule.numbers for rule in rules
        )
        memory = sum(rule.fit_bytes for rule in rules) + 8 * (copies * held + _BATCH_COPIES * batch)
        work = sum(rule.work for rule in rules)
        last = rules[-1]
        distinct = last.inputs[0].positions / last.positions if isinstance(last, Choice) else 1.0
        return FeatureCost(plan.width, samples, round(work), round(fitting), memory, distinct)


class _Run:
    """A batch on its way through a plan."""

    def __init__(self, plan: FeaturePlan, side: Side) -> None:
        self._steps: Generator[Given, None, Features] = plan.run(side)
        self._index = -1

    def until(self, index: int) -> Given:
        """Go on to the inputs of a later rule."""
        for _ in range(index - self._index):
            given = next(self._steps)
        self._index = index
        return given

    def output(self) -> Features:
        while True:
            try:
                next(self._steps)
            except StopIteration as end:
                return end.value


def side_of(compiled: Compiled, x: Inputs) -> Side:
    dtype = torch.float64 if dtype_of(x) == torch.float64 else torch.float32
    count, device = batches.count(x), batches.values_of(x).device
    return Side(compiled.known(x), count, device, compiled.is_clouds, memos={"dtype": dtype})


def _batch_size(plan: FeaturePlan, device: torch.device) -> int:
    numbers = _BATCH_NUMBERS.get(device.type, _BATCH_NUMBERS["cpu"])
    return max(int(numbers / plan.growth / max(rule.numbers for rule in plan.rules)), 1)


def _typical(x: Inputs) -> Inputs:
    """The sample that a plan is made for: the first, or the cloud of the median size."""
    sizes = batches.cloud_sizes(x) if batches.of(x).is_ragged else [1]
    index = sizes.index(median_high(sizes))
    return batches.take(x, slice(index, index + 1))


def _parts(x: Inputs, plan: FeaturePlan) -> Iterator[Inputs]:
    size = _batch_size(plan, batches.values_of(x).device)
    if batches.of(x).is_ragged:  # clouds may be far larger than the plan's
        size = max(min(size * plan.rules[0].positions // max(batches.cloud_sizes(x)), size), 1)
    for large in batches.split(x, size * math.ceil(_CLOUDS / size)):
        yield from batches.split(large, size)


def _random_samples(x: Inputs, count: int, generator: torch.Generator) -> Inputs:
    chosen = torch.randperm(batches.count(x), generator=generator)[:count]
    if not batches.of(x).is_ragged:
        return batches.take(x, chosen.to(batches.values_of(x).device))  # type: ignore[arg-type]
    groups = list(batches.split(x, _CLOUDS))
    places = (divmod(index, _CLOUDS) for index in chosen.tolist())
    return batches.join([batches.take(groups[group], slice(i, i + 1)) for group, i in places])


def _half(output: Features, kind: Kind, plan: FeaturePlan) -> Tensor:
    """The leading columns of each block, which come from its leading landmarks."""
    widths = [columns.shape[1] for columns in _columns(output, kind)]
    share = min(plan.request.n_components / 2 / sum(widths), 1)
    return torch.cat([torch.arange(n) < share * n for n in widths]).nonzero()[:, 0]


def _columns(output: Features, kind: Kind) -> list[Tensor]:
    """The features of a kind, [rows, width] for each block that it has."""
    weighted = [block for block in output.blocks if getattr(block, kind)] or output.blocks[:1]
    dtype = max(weighted, key=lambda block: block.width).values.dtype
    return [b.dense().mT.flatten(0, 1).to(dtype) * getattr(b, kind) ** 0.5 for b in weighted]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
