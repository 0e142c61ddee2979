"""Epochs that wandb may have lost. Its process buffers them, and dies with a job that is killed."""

import json
from contextlib import suppress
from pathlib import Path

from zoo.runtime import atomic
from zoo.runtime.versions import Format
from zoo.training.metrics_file import MetricsFile

FORMAT = Format(1)
_RECEIPT = "checkpoints/wandb.json"


def backlog(folder: Path) -> list[dict[str, float]]:
    """The scores of each epoch in `metrics.csv` since wandb's run last ended in order."""
    delivered = 0
    with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
        file = folder / _RECEIPT
        delivered = FORMAT.read(json.loads(file.read_bytes()), file)["epochs"]
    return [{"epoch": n, **scores} for n, scores in _epochs(folder).items() if n > delivered]


def clear_backlog(folder: Path) -> None:
    receipt = {"version": FORMAT.version, "epochs": max(_epochs(folder), default=0)}
    atomic.replace(folder / _RECEIPT, json.dumps(receipt))


def _epochs(folder: Path) -> dict[int, dict[str, float]]:
    """Those that have ended, counted from 1."""
    epochs: dict[int, dict[str, float]] = {}
    for row in MetricsFile(folder / "metrics.csv").rows:
        scores = {k: float(v) for k, v in row.items() if v and k.startswith(("train_", "val_"))}
        if scores and row.get("epoch"):
            epochs.setdefault(int(float(row["epoch"])) + 1, {}).update(scores)
    return {number: scores for number, scores in epochs.items() if "train_loss" in scores}
