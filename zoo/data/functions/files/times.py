"""The times of a file's frames: one list for all samples, or a row for each."""

import math

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.files.archive import Entry
from zoo.data.functions.files.coordinates import shared_vector
from zoo.data.functions.quadrature import TOLERANCE


def frame_times(entry: Entry, samples: int) -> Tensor | None:
    """The times [frames], or None if the array holds no list of them.

    Samples that begin at different times count from their own first frame.
    """
    if (shared := shared_vector(entry)) is not None:
        return shared
    shape = [size for size in entry.array.shape if size > 1]
    if len(shape) != 2 or samples not in shape:
        return None
    rows = torch.from_numpy(entry.read().astype(np.float64)).reshape(shape)
    rows = rows if shape[0] == samples else rows.T
    elapsed = rows - rows[:, :1]
    step = math.fabs(elapsed[0, -1]) / (rows.shape[1] - 1)
    is_alike = ((elapsed - elapsed[0]).abs() <= TOLERANCE * step).all(1)
    if not is_alike.all():
        raise entry.error(
            f"has other steps in sample {int((~is_alike).nonzero()[0])} than in the first. "
            "A model takes one size of step: save all samples alike."
        )
    return rows[0] if (rows[:, 0] == rows[0, 0]).all() else elapsed[0]
