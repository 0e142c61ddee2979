"""Averages trials into the lines of a table, and lets validation choose among those."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from zoo.metric_specs import MetricSpec
from zoo.recipes import plain_key
from zoo.report.noise import Run, Runs, averaged, difference, over_splits
from zoo.report.results import BASELINE, FAMILIES, Columns
from zoo.report.studies.held_out import LOCATIONS, SIZES, HeldOut, firsts_of
from zoo.report.studies.trials import Trial
from zoo.runtime.documents import Settings

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Value = str | int | float | bool | None
Values = dict[str, Value]
"""Settings by their keys. A list is its JSON."""

REPEAT = "repeat"
"""The setting that parts trials whose scores differ, though their settings and seeds do not."""

_TRAINING = (
    r"(twin\.network\.)?(trainer\.(?!precision)|task\.(optimizer|schedule|warmup|compile)"
    r"|optimizer|lr_scheduler|ckpt_path|pretrained|freeze_body|the pretrained weights)"
)
_UNTOUCHED = {
    "network": re.compile(r"twin\."),
    "matched network": re.compile(r"twin\.(?!network\.|max_|train_subset)"),
    "twin": re.compile(_TRAINING),
    BASELINE: re.compile(
        rf"{_TRAINING}|recipe$|command$|model\.(?!class_path)|twin\.(?!network\.data\.|max_|train_subset)"
    ),
}
"""The keys that cannot change a predictor."""
_WIDENING = re.compile(r"(width|channels|hidden)\w*$|batch_size$")
_ORDER = "network", "matched network", "NTK", "NNGP"
_FEW_KEYS = 5


class Entry:
    """One predictor at one setting, with the means over its seeds and splits.

    Attributes:
        settings: Those that differ among the runs, and that touch this predictor.
        trials: By split and by seed, with each fit once.
        runs: The folders that hold those, or copies of them.
        split: The one whose score is reported.
        rivals: The entries of its predictor on the same samples, with itself.
        chosen: Whether validation prefers it to those.
    """

    def __init__(self, settings: Values, trials: list[Trial]) -> None:
        by_split = grouped(sorted(trials, key=lambda trial: trial.split), lambda trial: trial.split)
        self.settings, self.trials = settings, list(map(_fits, by_split.values()))
        self.runs = list(dict.fromkeys(str(trial.run) for trial in trials))
        self.recipes = list(dict.fromkeys(trial.recipe for trial in trials if trial.recipe))
        self.first, self.seeds = self.trials[0][0], len(self.trials[0])
        self.name, self.data, self.samples = self.first.name, self.first.data, self.first.samples[0]
        self.family = FAMILIES[self.first.row["predictor"]]
        rows = [averaged(_common([trial.row for trial in split])) for split in self.trials]
        runs = [Run(0, None, self.data.tested or 1, split[0].untested) for split in self.trials]
        self.row = over_splits(rows, runs)
        self.split = self.shared_split(self)
        self.rivals, self.chosen = [self], False
        self._runs: dict[str, Runs] = {}

    def shared_split(self, other: "Entry") -> str:
        """Return the split on which two are compared: the test set, if both have scored it."""
        return next(
            (name for name in ("test", "val") if name in self.row and name in other.row), "train"
        )

    def runs_on(self, split: str) -> Runs:
        """Return its trials as `noise` takes them."""
        if split not in self._runs:
            self._runs[split] = [[trial.as_run(split) for trial in own] for own in self.trials]
        return self._runs[split]

    def lead(self, other: "Entry") -> Columns | None:
        """Return by how much it is better, with the interval, if that can be told."""
        metric, split = self.data.metric, self.shared_split(other)
        if split == "train" or metric.higher_is_better is None:
            return None
        first, second = (self, other) if metric.higher_is_better else (other, self)
        runs = first.runs_on(split), second.runs_on(split)
        if not (found := difference(*runs, metric.counts_samples)):
            return None
        return found.columns(1.0 if metric.is_share else math.inf) | {"metric": metric.name}

    @cached_property
    def behind(self) -> Columns | None:
        """The lead over it of the rival that validation has chosen."""
        best = next((rival for rival in self.rivals if rival.chosen), self)
        return None if best is self else best.lead(self)


Contest = list[Entry]
"""Entries with the same training, validation and test samples. Only these are ranked."""


@dataclass
class Group:
    """The entries of one data set and split.

    Attributes:
        contests: From the fewest training samples to the most.
        keys: The settings that tell the entries of a predictor apart, but for the samples.
    """

    data: HeldOut
    contests: list[Contest]
    keys: list[str]

    @property
    def entries(self) -> list[Entry]:
        return [entry for contest in self.contests for entry in contest]


def tabulate(trials: Sequence[Trial]) -> tuple[list[Group], list[str]]:
    """Return a group for each data set and split, and the keys of all settings that differ."""
    trials = _on_shared_data(trials)
    keys = _differing(trials)
    groups = [_group(own, keys) for own in grouped(trials, lambda trial: trial.data).values()]
    _name([group.data for group in groups], keys)
    groups.sort(key=lambda group: [_natural(p) for p in re.split(r"(\d+)", group.data.name)])
    has_repeats = any(REPEAT in entry.settings for group in groups for entry in group.entries)
    return groups, keys + [REPEAT] * has_repeats


def by_validation(entries: Iterable[Entry], metric: MetricSpec) -> list[Entry]:
    """Return those that validation can rank, from the best on. Equals keep their order."""
    if metric.higher_is_better is None:
        return []
    sign = -1 if metric.higher_is_better else 1
    known = [entry for entry in entries if "val" in entry.row]
    return sorted(known, key=lambda entry: sign * rounded(entry.row["val"]))


def choice(entries: Sequence[Entry]) -> Entry | None:
    """Return the one that validation prefers, or the only one."""
    ranked = by_validation(entries, entries[0].data.metric) if len(entries) > 1 else entries
    return ranked[0] if ranked else None


def rounded(score: float) -> float:
    """Return a score without the digits that depend on the order of a sum."""
    return float(f"{score:.6e}")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return the items by their keys, in the order in which those appear."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def in_order(value: Value) -> tuple[int, float, str]:
    """Sort numbers by size, and before all else."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return (0, float(value), "") if is_number else (1, 0.0, text_of(value))  # type: ignore[arg-type]


def text_of(value: Value) -> str:
    """Return a value as a command line has it."""
    return value if isinstance(value, str) else json.dumps(value)


def short_names(keys: Collection[str]) -> dict[str, str]:
    """Return for each key its shortest end that no other has, such as "lr"."""
    parts = {key: plain_key(key).split(".") for key in keys}
    names = {}
    for key, own in parts.items():
        others = [theirs for other, theirs in parts.items() if other != key]
        ends = (own[-count:] for count in range(1, len(own) + 1))
        distinct = (end for end in ends if all(theirs[-len(end) :] != end for theirs in others))
        names[key] = ".".join(next(distinct, [key]))
    return names


def _common(rows: list[Columns]) -> list[Columns]:
    """A score that some seeds lack has no mean."""
    keys = set(rows[0]).intersection(*rows)
    return [{key: value for key, value in row.items() if key in keys} for row in rows]


def _natural(part: str) -> tuple[int, float, str]:
    return in_order(int(part) if part.isdecimal() else part)


def _plain(value: object) -> Value:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "nan" if value != value else value  # type: ignore[return-value]


def _plain_values(settings: Settings) -> Values:
    return {key: _plain(value) for key, value in settings.items()}


def _on_shared_data(trials: Sequence[Trial]) -> list[Trial]:
    """Give the trials of the same samples one `HeldOut`, and one place where those lie."""
    by_data, shared = grouped(trials, lambda trial: trial.data), []
    for data, same in firsts_of(list(by_data)).items():
        own, first = by_data[data], by_data[same][0]
        if any(first.settings.get(key) != own[0].settings.get(key) for key in LOCATIONS):
            settings = own[0].settings | {key: first.settings.get(key) for key in LOCATIONS}
            own = [replace(trial, settings=settings) for trial in own]
        shared += [replace(trial, data=first.data) for trial in own]
    return shared


def _differing(trials: Sequence[Trial]) -> list[str]:
    """First what a study varies, then the recipe, what the user has set, classes and the rest."""
    keys, asked, first = dict[str, None](), dict[str, int](), trials[0].settings
    for trial in {id(trial.settings): trial for trial in trials}.values():
        own = trial.settings
        keys |= {key: None for key in first | own if own.get(key) != first.get(key)}
        asked |= {key: rank for key, rank in trial.asked.items() if rank > asked.get(key, 0)}
    if len({trial.recipe for trial in trials} - {""}) < 2:  # that of a saved config is not known
        keys.pop("recipe", None)
    for key in dict.fromkeys(key for trial in trials for key in trial.own):
        having = {trial.row["predictor"] for trial in trials if key in trial.own}
        values = {_value(trial, key) for trial in trials if trial.row["predictor"] in having}
        keys |= {key: None} if len(values) > 1 else {}

    def rank(key: str) -> tuple[bool, bool, int, bool, str]:
        own = asked.get(plain_key(key), 0)
        return own < 2, key != "recipe", -own, not key.endswith("class_path"), key

    return sorted(keys, key=rank)


def _value(trial: Trial, key: str) -> Value:
    return _plain(trial.own[key] if key in trial.own else trial.settings.get(key))


def _group(trials: list[Trial], keys: list[str]) -> Group:
    entries, shown = list[Entry](), set[str]()
    for own in grouped(trials, lambda trial: trial.name).values():
        found = _entries(own, keys)
        shown.update(_telling([entry.settings for entry in found], [*keys, REPEAT]))
        entries += found
    entries.sort(key=lambda entry: (*_ORDER, entry.name).index(entry.name))
    contests = list(grouped(entries, _samples_of).values())
    contests.sort(key=lambda contest: contest[0].samples or _cap(contest[0]))
    for contest in contests:
        for rivals in grouped(contest, lambda entry: entry.name).values():
            best = choice(rivals)
            for entry in rivals:
                entry.rivals, entry.chosen = rivals, entry is best
    return Group(trials[0].data, contests, [key for key in (*keys, REPEAT) if key in shown])


def _samples_of(entry: Entry) -> Hashable:
    return entry.first.samples if entry.samples else _cap(entry)


def _cap(entry: Entry) -> float:
    """`zoo fit` of format 1 has not counted its samples."""
    caps = (value for key, value in entry.settings.items() if SIZES.match(key))
    return min((cap for cap in caps if isinstance(cap, int)), default=math.inf)


def _entries(trials: list[Trial], keys: list[str]) -> list[Entry]:
    """Those of one predictor on one data set."""
    family = FAMILIES[trials[0].row["predictor"]]
    untouched = _UNTOUCHED[trials[0].name if family == "network" else family]
    keys = [key for key in keys if not untouched.match(key)]
    pairs = [({key: _value(trial, key) for key in keys}, trial) for trial in trials]
    # Neither a recipe's name nor the key that has set a size changes what is fitted.
    names = [k for k in keys if k == "recipe" or (SIZES.match(k) and trials[0].samples[0])]
    counted = [key for key in keys if key not in names]
    if family != "network":
        counted = _touching(pairs, counted, is_twin=family == "twin")

    entries = []
    for own in grouped(pairs, lambda p: (p[1].samples, *(p[0][k] for k in counted))).values():
        settings = {key: own[0][0][key] for key in keys if key in counted or key in names}
        repeats = _repeats([trial for _, trial in own])
        for number, kept in enumerate(repeats, 1):
            repeat: Values = {REPEAT: number} if len(repeats) > 1 else {}
            entries.append(Entry(settings | repeat, kept))
    return sorted(entries, key=lambda entry: list(map(in_order, entry.settings.values())))


def _touching(pairs: list[tuple[Values, Trial]], keys: list[str], is_twin: bool) -> list[str]:
    """Leave out each key whose values are seen to give the same fit.

    A study names its shared fits. Elsewhere only the scores tell, and two kernels may well have
    the same accuracy. So they decide only for a key that is likely to leave a kernel as it is.
    """
    likely = [key for key in keys if _WIDENING.search(key) or not is_twin]
    proofs: list[tuple[list[str], list[Hashable]]] = [(likely, [_scores(t) for _, t in pairs])]
    if all("fit" in trial.row for _, trial in pairs):
        proofs.append((keys, [str(trial.row["fit"]) for _, trial in pairs]))

    def places(some: list[str]) -> list[Hashable]:
        return [(t.samples, t.split, t.row["seed"], *map(own.get, some)) for own, t in pairs]

    for free, fits in proofs:
        for tried in [free, *([key] for key in free)]:
            merged = places(rest := [key for key in keys if key not in tried or SIZES.match(key)])
            is_same_fit = len(set(zip(merged, fits, strict=True))) == len(set(merged))
            if is_same_fit and len(set(merged)) < len(set(places(keys))):
                keys = rest
    return keys


def _scores(trial: Trial) -> tuple[float, ...]:
    row, keys = trial.row, ("train", "val", "test", "test_mean_class_accuracy", "ridge")
    return tuple(float(f"{row[key]:.4e}") for key in keys if key in row)


def _repeats(trials: list[Trial]) -> list[list[Trial]]:
    """Part the trials of one setting where a seed has given other scores the second time.

    Those have had settings that we do not know of, or else are no independent draws.
    """
    repeats: dict[int, list[Trial]] = {}
    firsts = (trial for trial in trials if trial.split == 1)
    for seed, own in grouped(firsts, lambda trial: str(trial.row["seed"])).items():
        for number, copies in enumerate(grouped(own, _scores).values()):
            repeats.setdefault(0 if seed == "False" else number, []).extend(copies)
    for own in repeats.values():
        runs = {trial.run for trial in own}
        own += [trial for trial in trials if trial.split > 1 and trial.run in runs]
    return list(repeats.values())


def _fits(trials: list[Trial]) -> list[Trial]:
    """Count each fit of one split once. A twin that is the same at all seeds has had no seed."""
    trials = sorted(trials, key=lambda trial: trial.row["seed"])
    if trials[0].row["predictor"] != "network" and len(set(map(_scores, trials))) == 1:
        return trials[:1]
    return [own[0] for own in grouped(trials, lambda t: (t.row["seed"], _scores(t))).values()]


def _telling(settings: Sequence[Values], keys: Sequence[str]) -> list[str]:
    """The keys that differ. Of many, such as two recipes have, those that tell any more apart."""
    keys = [k for k in keys if not SIZES.match(k) and len({own.get(k) for own in settings}) > 1]
    if len(keys) <= _FEW_KEYS:
        return keys
    telling, count = list[str](), 1
    for key in keys:
        if (finer := len({tuple(map(own.get, [*telling, key])) for own in settings})) > count:
            telling, count = [*telling, key], finer
    return telling


def _name(data: list[HeldOut], keys: list[str]) -> None:
    for source, own in grouped(data, lambda one: one.source).items():
        definitions = [_plain_values(one.definition) for one in own]
        named = dict.fromkeys([*keys, *(key for one in definitions for key in one)])
        telling, seen = _telling(definitions, list(named)), Counter[str]()
        by_values = grouped(own, lambda one: json.dumps(_plain_values(one.definition)))
        has_both = len({one.is_of_format_1 for one in own}) > 1
        for one, values in zip(own, definitions, strict=True):
            folds, splits = one.protocol
            parts = [source, *(f"{key}={text_of(values[key])}" for key in telling if key in values)]
            alike = (other for other in by_values[json.dumps(values)] if other.tested != one.tested)
            parts += [f"{one.tested:,} test samples"] if one.tested and any(alike) else []
            parts += [f"{splits} splits"] * (splits > 1) + [f"{folds} folds"] * bool(folds)
            parts += ["format 1"] * (has_both and one.is_of_format_1)
            seen[name := ", ".join(parts)] += 1
            one.name = name + f" ({seen[name]})" * (seen[name] > 1)
