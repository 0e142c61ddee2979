"""Takes a stored run apart into trials: one predictor, on one split, from one seed."""

import json
import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import variance

import numpy as np

from zoo.metric_specs import metric_spec
from zoo.recipes import plain_key
from zoo.report.folder import file_name, subfolders
from zoo.report.noise import Run
from zoo.report.results import BASELINE, FAMILIES, SPLITS, Columns, marked, method_of
from zoo.report.studies.held_out import HeldOut, Sums, definition_of
from zoo.report.studies.stored import StoredRun
from zoo.runtime.documents import Document
from zoo.saving.cards import with_baseline_rows

_NO_SETTING = re.compile(
    r"(twin\.network\.)?(version|seed_everything|predictors|verbose|weights_only)$|the content of "
)
_OBJECT = "an object from Python"
_SOLVED_WITH = {"n_components": "twin.n_components", "landmarks": "twin.landmarks"}
"""The settings that `run.json` leaves out, since a run may go on with others, by their columns."""
_OF_ANY_ROW = "metric", "test_samples", "matched", "seed"
_MANY = 10**9
"""Stands in for a number of samples that format 1 has not recorded."""
_LARGEST = 1e150
"""Of a score whose variance can be taken."""


@dataclass
class Trial:
    """What one predictor has scored, on one split and from one seed.

    Attributes:
        settings: Its recipe's, which many trials share.
        own: Those that it has instead, as at another width.
        asked: The keys that the user has set: with 2 those that a study varies, else with 1.
        samples: The numbers of training and of validation samples, where they are known.
        untested: How many samples other splits can test on.
        predictions: The file that may hold its shares.
        weights: The folder whose `final.ckpt` it has scored, if it is of `zoo test`.
    """

    run: Path
    recipe: str
    row: Columns
    settings: Document
    own: Document
    asked: dict[str, int]
    data: HeldOut
    samples: tuple[int | None, int | None]
    untested: float
    predictions: Path | None = None
    split: int = 1
    weights: Path | None = None

    @property
    def name(self) -> str:
        """Its predictor's label, without a twin's method."""
        return self.row["label"].partition(" (")[0]

    def as_run(self, split: str) -> Run:
        """Return its test or validation score, as `noise` takes it."""
        count = self.data.tested if split == "test" else self.samples[1]
        # Over several splits, their own spread tells more than unpaired errors would.
        stderr = self.row.get(f"{split}_stderr") if self.data.protocol[1] == 1 else None
        shares = self._shares() if split == "test" else None
        return Run(self.row[split], shares, count or _MANY, self.untested, stderr)

    def _shares(self) -> np.ndarray | None:
        if self.predictions is None:
            return None
        try:
            with self.predictions.open("rb") as stream, np.load(stream) as arrays:
                return arrays["shares"]
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            return None


def trials_of(run: StoredRun) -> list[Trial]:
    """Return those of a run of any command and format, as far as it has finished them."""
    if not run.record:
        return []
    settings, is_finished = run.record["settings"], run.record["finished"]
    if "command" in settings:
        if not is_finished:
            return []
        rows = run.results["rows"] if run.results else [run.logged_row(settings)]
        trials, file = list(_Recipe(run, "", "").trials(rows)), Path(settings["ckpt_path"] or "")
        is_final = settings["command"] == "test" and file.name == "final.ckpt"
        return [replace(trial, weights=file.parent if is_final else None) for trial in trials]
    if is_finished and not run.results.get("rows"):
        raise ValueError("results.json is missing, or has no rows")
    # A recipe that is named twice has its rows twice, in one list.
    rows, trials = with_baseline_rows(run.results.get("rows", [])), []
    for name in dict.fromkeys(row["recipe"] for row in rows):
        recipe = _Recipe(run, _subfolder(name, rows, settings["recipes"]), name)
        trials += recipe.trials([row for row in rows if row["recipe"] == name])
    return trials


def with_tests_joined(trials: list[Trial]) -> list[Trial]:
    """Move the scores of each `zoo test` to the run of `zoo fit` whose weights it has scored."""
    fits: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.settings["command"] == "fit" and trial.name == "network":
            fits.setdefault(trial.run.resolve().name, []).append(trial)
    kept = []
    for trial in trials:
        named = fits.get(trial.weights.name, []) if trial.weights else []
        if len(found := [fit for fit in named if _is_test_of(trial, fit)]) == 1:
            found[0].row = trial.row | found[0].row
        else:
            kept.append(trial)
    return kept


def _is_test_of(test: Trial, fit: Trial) -> bool:
    """The path was relative to a folder that we do not know, so all else must agree too."""
    assert test.weights is not None
    end = tuple(part for part in test.weights.parts if part != "..")
    keys = (key for key in fit.settings if key.startswith(("model.", "data.", "task.")))
    return (
        fit.run.resolve().parts[-len(end) :] == end
        and (test.row["seed"], test.data.kind) == (fit.row["seed"], fit.data.kind)
        and all(test.settings.get(key) == fit.settings[key] for key in keys)
        and test.data.is_same(fit.data)
    )


def _subfolder(recipe: str, rows: list[Columns], known: list[str]) -> str:
    names = list(dict.fromkeys(row["recipe"] for row in rows))
    own = dict(zip(names, subfolders(names), strict=True))[recipe]
    return known[0] if len(known) == 1 else known[known.index(own)]


class _Recipe:
    """One recipe of a run. That of `zoo fit` has neither a subfolder nor rows that name it."""

    def __init__(self, run: StoredRun, subfolder: str, name: str) -> None:
        self._run, self._folder, self._name = run, run.folder / subfolder, name
        record, prefix = run.record, subfolder and f"{subfolder}: "
        saved = {k[len(prefix) :]: v for k, v in record["settings"].items() if k.startswith(prefix)}
        self._contents = sorted(v for k, v in saved.items() if k.startswith("the content of "))
        self._seed = saved.get("seed_everything")
        self._fingerprints = record.get("data", {}).get(subfolder, {})
        self._stated = next(iter(self._table("data")), {})
        self._known: dict[tuple, HeldOut] = {}

        origin, study = record.get("origins", {}).get(subfolder, {}), run.variation.get("study")
        self._recipe = name or run.variation.get("recipe") or origin.get("recipe") or ""
        self._settings = {key: v for k, v in saved.items() if (key := _typed(k))}
        self._settings |= {"recipe": self._recipe, "command": saved.get("command", "compare")}
        self._owner = (study or record["id"]) if _OBJECT in saved else None
        if study:  # its runs have had the same objects
            self._settings.pop(_OBJECT, None)
        written = origin.get("written", ())
        if "trainer.barebones" in written:  # a run's saved config, which spells out every key
            written = ()
        self._asked = dict.fromkeys(written, 1)
        for key, value in run.variation.get("varied", {}).items():
            self._asked[key] = 2
            is_spelled_out = any(known.startswith(f"{key}.") for known in self._settings)
            if _typed(key) and self._settings.get(key) is None and not is_spelled_out:
                self._settings[key] = value

    def trials(self, rows: list[Columns]) -> Iterator[Trial]:
        """Yield those of its rows, and of its tables of splits, widths and subsets."""
        self._rows = rows
        splits = with_baseline_rows(self._table("splits"))
        for row in splits or rows:
            own = [other for other in splits if other["label"] == row["label"]] or [row]
            yield from self._seeds(row, own[0], len({other.get("split") for other in own}))
        firsts = [row for row in splits if row["split"] == 1] or rows
        for row in self._table("widths"):
            yield from self._at_width(row, firsts)
        for row in self._table("subsets"):
            like = next(one for one in firsts if self._is_curve_of(one, row))
            if splits or row["train_samples"] != like["train_samples"]:
                shared = {key: like[key] for key in _OF_ANY_ROW}
                subset = {"data.train_subset": row["train_samples"]}
                for trial in self._seeds(shared | row, like, 1):
                    samples = row["train_samples"], trial.samples[1]
                    yield replace(trial, own=subset, samples=samples, predictions=None)

    def _is_curve_of(self, row: Columns, point: Columns) -> bool:
        has_twin = any(other["matched"] for other in self._rows)
        is_beside = row["matched"] or not has_twin
        return is_beside and row["predictor"] == point["predictor"]

    def _at_width(self, row: Columns, firsts: list[Columns]) -> Iterator[Trial]:
        """The trials of a row of `--widths`, which are on the first split, as `firsts` are."""
        width, by_kind = {"model.width": row["width"]}, {one["predictor"]: one for one in firsts}
        like = by_kind["network"]  # the matched one, if there is any
        for kind in (kind for kind in ("ntk", "nngp") if kind in row and kind in by_kind):
            twin = by_kind[kind]
            if not math.isclose(row[kind], twin["test"]):  # of another kernel only that is kept
                twin = {key: twin[key] for key in (*_OF_ANY_ROW, "predictor", "label")}
                twin |= {"train_samples": like["train_samples"], "test": row[kind]}
            for trial in self._seeds(twin, like, 1):
                file = trial.predictions if "val" in twin else None
                yield replace(trial, own=trial.own | width, predictions=file)
        is_own = all(row.get(key) == like.get(key) for key in ("parameters", "train", "test"))
        scores = {k: v for k, v in row.items() if not k.startswith(("ntk", "nngp", "width"))}
        for trial in self._seeds(like if is_own else scores | {"label": like["label"]}, like, 1):
            stem = f"network, width {row['width']}, seed {trial.row['seed']}"
            file = self._folder / f"predictions/{file_name(stem)}.npz"
            file = trial.predictions if is_own else file
            yield replace(trial, own=trial.own | width, predictions=file)

    def _seeds(self, row: Columns, first: Columns, splits: int) -> Iterator[Trial]:
        """Undo `averaged`. `first` is the row of the first split, which the run has identified."""
        row = {key: value for key, value in row.items() if value is not None}
        if self._name and "test" not in row:
            raise ValueError(f"The {row['label']} has no test score")
        own = {key: row[column] for column, key in _SOLVED_WITH.items() if column in row}
        if row.get("devices", 1) > 1:
            own["trainer.devices"] = row["devices"]
        if "solver" in row:
            row["label"] = marked(row["predictor"].upper(), method_of(row))
        data, samples = self._data(first, splits)
        place = self._folder / f"split-{row['split']}" if row.get("split", 1) > 1 else self._folder
        untested = self._stated.get("untested_samples", sum(filter(None, samples))) or math.inf
        seeds = row.get("seeds") or [row.get("seed", self._seed)]
        for index, seed in enumerate(seeds):
            kind, label = str(row["predictor"]), str(row["label"])
            stems = {"network": label + f", seed {seed}" * (index > 0), BASELINE: f"{kind} {label}"}
            file = f"predictions/{file_name(stems.get(kind, kind))}.npz"
            scores = _checked(_of_seed(row, index) | {"seed": seed})
            parts = self._settings, own, self._asked, data, samples, untested, place / file
            yield Trial(self._run.folder, self._recipe, scores, *parts, row.get("split", 1))

    def _data(self, row: Columns, splits: int) -> tuple[HeldOut, tuple[int | None, int | None]]:
        """The held-out samples of a row, and its numbers of training and validation samples."""
        fitted = [other for other in self._rows if other["predictor"] != BASELINE]
        sizes = {(other.get("train_samples"), other.get("test_samples")) for other in fitted}
        is_shared = self._stated.get("twin_shares_samples", len(sizes) <= 1)
        is_alone = not self._name and "twin" in self._fingerprints
        is_capped = is_alone or bool(row.get("matched") and not is_shared)
        found = self._fingerprints.get("twin" if is_capped else "network")
        parts = found["splits"] if found else {}
        counts = {name: int(part["samples"]) for name, part in parts.items()}
        # A baseline may learn from fewer samples than it is given.
        side = [one for one in self._rows if is_shared or one["matched"] == row["matched"]]
        size = max(one.get("train_samples", 0) for one in side) or counts.get("train")
        if (key := (is_capped, splits)) not in self._known:
            metric, higher = metric_spec(row["metric"]), self._stated.get("higher_is_better")
            metric = metric if higher is None else replace(metric, higher_is_better=higher)
            content = [found["files"], found["classes"]] if found else self._owner or self._contents
            definition = definition_of(self._settings, is_capped, bool(found or self._contents))
            path = self._settings.get("data.path")
            source = Path(path).name if isinstance(path, str) else ""
            source = source or str(self._settings.get("data.class_path") or "Your data")
            self._known[key] = HeldOut(
                source,
                metric,
                json.dumps(content),
                counts.get("test", row.get("test_samples")),
                (int(self._run.record["settings"].get("folds", 0)), splits),
                definition,
                [Sums.of(parts[name]) for name in ("val", "test") if found],
                self._run.record["version"] == 1,
            )
        return self._known[key], (size, counts.get("val"))

    def _table(self, name: str) -> list[Columns]:
        return [row for row in self._run.results.get(name, ()) if row["recipe"] == self._name]


def _of_seed(row: Columns, index: int) -> Columns:
    """One seed's scores. Of the variances over test samples only the mean has been kept."""
    own = {k: v for k, v in row.items() if not (isinstance(v, list) or k.endswith("_spread"))}
    for key in "train", "val", "test":
        if values := row.get(f"{key}_by_seed"):
            own[key] = values[index]
            if error := row.get(f"{key}_stderr"):
                own[f"{key}_stderr"] = math.sqrt(max(error**2 - variance(values) / len(values), 0))
    return own


def _checked(row: Columns) -> Columns:
    """Refuse here what would spoil the whole report later. A further score may be undefined."""
    checked = {}
    for key, value in row.items():
        is_needed = key in (*SPLITS, "seed")
        if is_needed or key.startswith(("train_", "val_", "test_", "seconds", "ridge")):
            if isinstance(value, float) and math.isnan(value) and not is_needed:
                continue
            if not (isinstance(value, int | float) and abs(value) < _LARGEST):
                raise ValueError(f"The {row['label']} has the {key} {value!r}")
        checked[key] = float(value) if key in SPLITS else value
    if not (row["predictor"] in FAMILIES and row["label"].strip() and row["metric"].strip()):
        raise ValueError(f"There is no such predictor as {row['predictor']!r}")
    return checked


@cache
def _typed(key: str) -> str | None:
    """A setting's key as a command line has it, or None for what is no setting of a predictor."""
    if _NO_SETTING.match(key):
        return None
    return plain_key(key) + ".class_path" * key.endswith(".class_path")
