"""Predictions from raw input: files, folders and data in memory."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from zoo.data.folders import BESIDE_INPUT
from zoo.serving.batch_model import BatchModel
from zoo.serving.predicting.handler import Predictions, handler_for
from zoo.serving.predicting.job import Job

__all__ = ["predict", "write_predictions"]


def predict(model: BatchModel, raw: object, **options: object) -> Predictions:
    """What `TrainedModel.predict` gives."""
    if isinstance(raw, dict):
        raw = {key: _unmasked(value) for key, value in raw.items()}
    return handler_for(model, options).predict(_unmasked(raw))


def write_predictions(
    model: BatchModel,
    paths: Iterable[str | Path],
    out: Path,
    picture: bool = False,
    **options: object,
) -> Job:
    """What `zoo predict` does. A file that fails is reported, and listed in the job's failures."""
    handler = handler_for(model, options, lambda name: f"--{name.replace('_', '-')}")
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, and {out} is a file")
    with closing(Job(paths, handler.suffixes, out)) as job:
        if job.files:
            out.mkdir(parents=True, exist_ok=True)
            handler.is_sketching = picture
            handler.write(job)
        if handler.sketches:
            from zoo.report.pictures import sketches  # matplotlib is slow to import

            path = job.named(f"picture{BESIDE_INPUT}.png")  # so never taken for an input
            with job.reporting(path):
                with job.writing(path) as scratch:
                    sketches.save(handler.sketches, scratch)
                job.picture = job.written.pop()
    return job


def _unmasked(raw: object) -> object:
    """With NaN for what is masked, as netCDF's gaps are: NumPy would hand on the hidden values."""
    if isinstance(raw, np.ma.MaskedArray) and np.ma.is_masked(raw):
        return np.ma.filled(raw.astype(float), np.nan)
    return raw
