"""Which part of a file's first function, and of its prediction, `zoo predict` draws."""

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.files.input_file import InputFile
from zoo.data.functions.samples import Sampling
from zoo.report.pictures.fields import Cut, note_of, own_points
from zoo.report.pictures.sketches import Function


def sketch_of(
    file: InputFile, queries: Sampling, frames: Tensor, times: np.ndarray | None
) -> Function:
    """The first channel of each. `frames` is the prediction, `[steps, channels, *queries]`."""
    values = file.pairs(queries, (1,))[0][0]["values"][0]
    source, target = _cut(file.points), _cut(queries)
    notes, field = ["channel 0"] * (frames.shape[1] > 1), frames[:, 0]
    if len(frames) > 1 and target.is_curve:
        axis = (np.arange(len(frames)) + 1, "frame") if times is None else (times, "t")
        target = target.in_time(*axis)
    else:
        field, notes = field[-1], notes + ["last frame"] * (len(frames) > 1)
    return Function(
        file.archive.path.name,
        source,
        source(values[0]),
        target,
        target(field),
        (note_of(*["channel 0"] * (len(values) > 1), source.note), note_of(*notes, target.note)),
    )


def _cut(sampling: Sampling) -> Cut:
    nodes = sampling.nodes(torch.zeros(1, dtype=torch.long))
    return Cut.of(own_points(nodes.points), (nodes.weights[0, 0] > 0).numpy())
