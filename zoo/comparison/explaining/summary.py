"""The steps of all seeds as the report's rows and notes."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from zoo.comparison.explaining.scores import summary
from zoo.report.table import number

LABELS = (
    "infinite NTK",
    "NTK at initialisation",
    "plain training",
    "NTK after training",
    "recipe's training",
)
_SHARED = "model", "train_samples", "test_samples", "metric"


def step_rows(seeds: Sequence[dict], twin: dict[str, Any]) -> list[dict[str, Any]]:
    """`change` is from the step before, and `gap` from the first. Both are paired."""
    steps = list(zip(*(seed["steps"] for seed in seeds), strict=True))
    tests, rows = [[run["test"] for run in runs] for runs in steps], []
    for index, (label, runs) in enumerate(zip(LABELS, steps, strict=True)):
        trains = [run["train"] for run in runs]
        label += " (approximate)" * (index == 0 and twin["approximate"])
        row = {"step": index + 1, "label": label, **{key: twin[key] for key in _SHARED}}
        row["train"] = fmean(trains)
        row["train_spread"] = stdev(trains) if len(runs) > 1 else None
        against = {"test": None} | ({"change": tests[index - 1], "gap": tests[0]} if index else {})
        for name, others in against.items():
            row |= {name + key: value for key, value in summary(tests[index], others).items()}
        row["converged"] = all(run.get("converged", True) for run in runs)
        row["seeds"] = [seed["seed"] for seed in seeds]
        for key in runs[0]:
            row[f"{key}_by_seed"] = [r[key]["value"] if key == "test" else r[key] for r in runs]
        rows.append(row)
    return rows


def drift_rows(seeds: Sequence[dict]) -> list[dict[str, Any]]:
    return [{"seed": seed["seed"], **row} for seed in seeds for row in seed["drift"]]


def step_notes(rows: Sequence[dict[str, Any]], iterations: int) -> list[str]:
    notes, metric, seeds = [], rows[0]["metric"], len(rows[0]["seeds"])
    for row in rows:
        if row["converged"]:
            continue
        failed = seeds - sum(row["converged_by_seed"])
        note = f"Step {row['step']}, {row['label']}, has not converged in {iterations:,} iterations"
        note += f" for {failed} of {seeds} seeds." if seeds > 1 else "."
        if rows[1]["converged"] and (linear := row.get("linear_test_by_seed")):
            note += (
                f" The NTK of step 2 scores {number(fmean(linear), metric)} after the same steps, "
                f"and {number(rows[1]['test'], metric)} when solved. Unfinished training alone "
                "makes that difference."
            )
        notes.append(f"{note} Raise --iterations.")
    # A search that the iterations have cut short has chosen nothing.
    ridges = {r["step"]: r["ridge_by_seed"] for r in (rows[0], rows[1], rows[3]) if r["converged"]}
    if len({ridge for each in ridges.values() for ridge in each}) > 1:
        chosen = (
            f"{', '.join(f'{ridge:g}' for ridge in dict.fromkeys(each))} in step {step}"
            for step, each in ridges.items()
        )
        notes.append(
            f"Validation chose different ridges: {'; '.join(chosen)}. On few samples that choice "
            "is noisy, and its noise is part of the changes. --twin.ridge sets one for all."
        )
    if seeds == 1:
        notes.append(
            "The steps' errors are for one seed. Pass --seeds 3 for the spread over seeds."
        )
    return notes
