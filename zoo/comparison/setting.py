"""What a report says of the data, and of how it was split."""

from collections.abc import Sized
from pathlib import Path
from typing import cast

from zoo.comparison.planning import Plan
from zoo.data.base import DataModule
from zoo.data.in_memory import InMemory
from zoo.data.tables.preparation import TablePreparation
from zoo.data.tensors import Tensors
from zoo.report.results import Columns
from zoo.tasks.hooks import unhooked


def setting_of(plan: Plan, wants_twin: bool) -> Columns:
    """Return the columns of `data` in `results.json`, for the first split."""
    data, (train, test) = unhooked(plan.full.data), plan.full.samples
    description = data.description
    return {
        **_source(data),
        **{"task": description.task, "target": description.target_name},
        "classes": len(description.class_names),
        **({"samples": len(data.source.x)} if isinstance(data, InMemory) else {}),
        "is_capped": bool(data.max_train_samples or data.max_test_samples or data.train_subset),
        "train_samples": train,
        "val_samples": len(cast(Sized, data.splits.val or ())),
        "test_samples": test,
        "untested_samples": None if data.test_origin == "generated" else data.untested_samples,
        **{"test_origin": data.test_origin, "folds": data.test_folds},
        **{
            key: str(v)
            for key in ("group", "time")
            if data.is_table and (v := vars(data).get(key)) is not None
        },
        **_imputed(data),
        "higher_is_better": plan.full.task.metric_spec.higher_is_better,
        "twin_shares_samples": plan.shares_samples,
        "lacks_twin": wants_twin and plan.twin is None,
    }


def _imputed(data: DataModule) -> Columns:
    known = data.preparation() if data.is_table else None
    inputs = known.inputs if isinstance(known, TablePreparation) else []
    return {"imputed": names} if (names := [name for name, label in inputs if label == ""]) else {}


def _source(data: DataModule) -> Columns:
    files = [source for source in type(data).sources(data) or () if isinstance(source, Path)]
    if 0 < len(files) <= 2:
        size = sum(file.stat().st_size for file in files)
        return {"source": " and ".join(file.name for file in files), "bytes": size}
    return {"source": "Your data" if isinstance(data, Tensors) else type(data).__name__}
