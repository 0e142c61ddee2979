"""A comparison in wandb: one group, with a run for each predictor and one for the table."""

from zoo.comparison.setups import Setup
from zoo.report.results import Columns, Outcome, Results, method_of
from zoo.training.run_folder import RunFolder
from zoo.training.tracking.previews import Previews
from zoo.training.tracking.runs import Run, Tracker
from zoo.training.tracking.studies import log_report

_LEADING = (
    *("recipe", "label", "method", "approximate", "metric", "train", "val", "test"),
    *("train_samples", "test_samples", "seconds"),
)


class Group:
    """A run has its folder's id, so a comparison that is resumed continues its runs."""

    def __init__(self, tracker: Tracker | None, folder: RunFolder) -> None:
        self.tracker, self.id = tracker, folder.id
        self.name = f"{folder.path.resolve().name[:40]}-{folder.id[:6]}"

    def network(
        self, recipe: str, label: str, setup: Setup, folder: RunFolder, is_new: bool
    ) -> Run:
        """A network that has its row already is not logged again."""
        row = {"recipe": recipe, "label": label, "predictor": "network"}
        return self._run(self.tracker if is_new else None, row, setup, folder, "network")

    def log_twins(
        self, twins: list[Outcome], networks: list[Outcome], setup: Setup, folder: RunFolder
    ) -> None:
        """Scores are levels over the networks' epochs and under their keys, so in their plots.

        As in the report, the test score stands in where there is no validation split.
        """
        last = max((max(curve) for o in networks for curve in o.curves.values()), default=1)
        for twin in twins:
            row = twin.row.columns()
            splits = "train", "val" if "val" in row else "test"
            levels = {f"{split}_{row['metric']}": row[split] for split in splits}
            with self._run(self.tracker, row, setup, folder.part(row["predictor"]), "twin") as run:
                for epoch in sorted({round(last * part / 50) for part in range(51)}):
                    run.log({"epoch": epoch, **levels})
                log_outcome(run, twin)

    def log_results(self, results: Results) -> None:
        if not results.rows:
            return
        rows = [
            dict.fromkeys(_LEADING) | r | {"approximate": _is_approximate(r)} for r in results.rows
        ]
        notes = [(section.recipe, note) for section in results.sections for note in section.notes]
        notes += [(failure.subject, f"Failed: {failure.message}") for failure in results.failures]
        tables: dict[str, list[Columns]] = {"comparison": rows}
        tables["notes"] = [{"recipe": recipe, "note": note} for recipe, note in notes]
        pictures = [(s.recipe, picture) for s in results.sections for picture in s.pictures]
        with Run(self.tracker, self.id, "comparison", "report", {}, self.name) as run:
            log_report(run, tables | results.studies, pictures)

    def _run(
        self, tracker: Tracker | None, row: dict, setup: Setup, folder: RunFolder, job_type: str
    ) -> Run:
        name = f"{row['recipe']} {row['label']}"
        tags = ("approximate", method_of(row)) if _is_approximate(row) else ()
        config = setup.config.resolved(setup.data_changes) if tracker else {}
        config |= {"recipe": row["recipe"], "predictor": row["predictor"]}
        return Run(tracker, folder.id, name, job_type, config, self.name, tags)


def log_outcome(run: Run, outcome: Outcome) -> None:
    """A predictor's row as its run's summary, and its predictions for the first test samples."""
    if run.is_open:
        row = outcome.row.columns()
        with run.attempt("draw the predictions"):
            if media := Previews(outcome.data, "test").of(outcome.predictions[0]):
                run.log(media)
        score = {f"test_{row['metric']}": row["test"]}
        run.summarise({**row, **score, "approximate": _is_approximate(row)})


def _is_approximate(row: Columns) -> bool:
    return bool(row.get("approximate"))
