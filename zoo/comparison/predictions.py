"""A predictor's outputs for the test set, as a file that NumPy loads without pickle."""

import io
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.runtime import atomic

VERSION = 1


def tested(data: DataModule) -> Iterator[Any]:
    """The test set's batches, as they are scored."""
    return iter(data.rank_loader(data.splits.tests["test"], 0, 1))


def rebatched(predictions: list[Tensor], data: DataModule) -> list[Tensor]:
    """Return them for this data's batches, which may be of another size than theirs."""
    targets = (batches.unpack(batch).targets for batch in tested(data))
    if not predictions or len(first := next(targets)) == len(predictions[0]):
        return predictions
    whole, found, start = batches.join_padded(predictions), [], 0
    for y in chain([first], targets):
        if start + len(y) > len(whole):
            break
        positions = map(slice, y.shape[2:] if y.ndim == whole.ndim else ())
        found.append(whole[start : (start := start + len(y)), :, *positions])
    return found


def save_predictions(
    predictions: Sequence[Tensor],
    data: DataModule,
    file: Path,
    method: object = None,
    shares: Tensor | None = None,
) -> None:
    """Each array but `class_names`, `shares`, `method` and `version` has a row a prediction."""
    parts: dict[str, list[Tensor]] = {}
    samples: Any = data.splits.tests["test"]
    count, total = 0, len(samples)
    for prediction, batch in zip(predictions, tested(data), strict=False):
        x = batches.unpack(batch).inputs
        sample = torch.arange(count, count := count + batches.count(x))
        arrays = {"predictions": prediction, "targets": batches.unpack(batch).targets}
        if len(prediction) != len(sample):
            sample = sample.repeat_interleave(torch.tensor(batches.cloud_sizes(x)))
            arrays |= {name: batch[name] for name in ("pos", "known", "moving") if name in batch}
        elif data.description.task == "operator":
            weights = batches.unpack(batch).weights
            arrays["weights"] = weights.expand(len(sample), *weights.shape[1:])
        for name, array in (arrays | {"sample": sample}).items():
            parts.setdefault(name, []).append(array)
    whole = {name: batches.join_padded(arrays).numpy() for name, arrays in parts.items()}
    for name in ("rows", "samples"):  # what a split has picked from its tensors or its file
        if isinstance(picked := getattr(samples, name, None), Tensor) and picked.shape == (total,):
            whole["source_row"] = picked.numpy()[whole["sample"]]
    if names := data.description.class_names:
        whole["class_names"] = np.array(names, str)
    if shares is not None:
        whole["shares"] = shares.float().numpy()
    if method:
        whole["method"] = np.array(method, str)
    if count < total:
        warnings.warn(
            f"The predictions are too many to keep, so their files hold the first {count:,} test "
            "samples. `zoo predict` writes any number.",
            stacklevel=1,
        )
    np.savez(buffer := io.BytesIO(), version=VERSION, **whole)  # type: ignore[arg-type]
    atomic.replace(file, buffer.getbuffer())
