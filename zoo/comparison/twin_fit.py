"""`zoo fit` of a recipe that has only a twin. As for a network, no test sample is scored."""

import json
import logging

import yaml
from torch.utils.data import Dataset

from zoo.comparison.options import Options
from zoo.comparison.planning import Planner
from zoo.comparison.predictors.twin import Twin
from zoo.comparison.scoring import evaluate
from zoo.comparison.variations import Subject
from zoo.metric_specs import metric_spec
from zoo.report.figures import measured
from zoo.report.folder import VERSION
from zoo.report.results import Columns
from zoo.runtime import atomic, ranks
from zoo.runtime.documents import Settings
from zoo.training.config import RunConfig
from zoo.training.quiet import quiet_lightning
from zoo.training.run_folder import RunFolder
from zoo.training.tracking.runs import Run, Tracker, name_of

_log = logging.getLogger(__name__)


class _ValidatedTwin(Twin):
    """Its scores may choose settings, so it has none on a test set."""

    def scored_splits(self) -> dict[str, Dataset]:
        splits = super().scored_splits()
        return {name: splits[name] for name in ("train", "val")}


@quiet_lightning()
def fit_twin(run: RunFolder, config: RunConfig, tracker: Tracker | None) -> None:
    """Leave a model file for each kernel in the run's folder, and their rows in `results.json`."""
    for flag in config.flags:
        if flag.startswith(("--model", "--data", "--task", "--twin", "--predictors")):
            raise ValueError(f"A twin takes no {flag}: give the whole list instead")
    planner, resolved = Planner(Subject(config.recipe), Options()), config.resolved({})
    if not planner.kinds:
        raise ValueError("`zoo fit` needs network, ntk or nngp among the predictors")
    planner.read(run, is_kept=True)
    ranks.from_first(run.require_data, "", planner.fingerprints)
    _log.info("Run folder: %s", run.path)
    shown = resolved | {"recipe": planner.name, "predictor": "twin"}
    with Run(tracker, run.id, name_of(tracker, planner.name, run.path), "twin", shown) as tracked:
        if not (rows := ranks.from_first(_stored_rows, run, resolved)):
            twin = _ValidatedTwin(planner.matched, config.values.twin, planner.kinds, run.path)
            _log.info("Solving the twin: %s", twin.forecast)
            rows = [outcome.row.columns() for outcome in evaluate(twin, run.path, matched=True)]
            notes = [{"recipe": planner.name, "note": note} for note in twin.notes()]
            text = json.dumps({"version": VERSION, "rows": rows, "notes": notes}, indent=1)
            ranks.from_first(atomic.replace, run.path / "results.json", text)
            run.save_config(resolved)
        tracked.log({"epoch": 1, **_scores(rows)})
    for row in rows if ranks.is_first() else ():
        split, label = "val" if "val" in row else "train", metric_spec(row["metric"]).label
        score = measured(row[split], row.get(f"{split}_stderr"), row["metric"])
        print(
            f"{row['label']}: {split} {label} {score}, in {run.path / row['predictor']}.safetensors"
        )
    run.finish()


def _stored_rows(run: RunFolder, config: Settings) -> list[Columns]:
    """Those of a finished run, unless a key that may change, such as the solver, has changed."""
    try:
        saved = yaml.safe_load((run.path / "config.yaml").read_bytes())
        rows = json.loads((run.path / "results.json").read_bytes())["rows"]
    except (FileNotFoundError, ValueError, yaml.YAMLError):
        return []
    return rows if run.record["finished"] and saved["twin"] == config["twin"] else []


def _scores(rows: list[Columns]) -> dict[str, float]:
    """Each kernel's, and under a network's keys those of the kernel that validates best."""
    metric = rows[0]["metric"]
    sign = -1 if metric_spec(metric).higher_is_better is False else 1
    best = max(rows, key=lambda row: sign * row.get("val", 0))
    return {
        f"{prefix}{split}_{metric}": row[split]
        for prefix, row in [("", best), *((f"{row['predictor']}_", row) for row in rows)]
        for split in ("train", "val")
        if split in row
    }
