"""Windows that slide over a recording. Neighbours share frames, so a split must not part them."""

from collections import Counter

import numpy as np

_PROBED_PAIRS, _PROBED_SHIFTS = 16, 64
_BLOCKS = 10
"""A long recording is cut into so many, if each can be `_LEAST_BLOCK` times a window's length."""
_LEAST_BLOCK = 3
_ENOUGH_RECORDINGS = 5
"""With so many for each class, none needs to be cut."""


def blocks_of_windows(x: np.ndarray, classes: int = 1) -> np.ndarray | None:
    """Number the samples so that those with different numbers share no frame.

    A window between two blocks gets -1. The result is None unless most samples of `x` are the one
    before, moved on by a fixed step along one axis.
    """
    for axis in range(1, x.ndim):
        frames = np.moveaxis(x, axis, 1)
        if step := _step(frames):
            follows = (frames[:-1, step:] == frames[1:, :-step]).reshape(len(x) - 1, -1).all(1)
            # The gap is a whole window, since a target is often the frame that follows one.
            return _blocks(np.r_[0, (~follows).cumsum()], -(-frames.shape[1] // step), classes)
    return None


def _step(frames: np.ndarray) -> int | None:
    """The frames by which most of the probed samples have moved on in the next."""
    probed = np.unique(np.linspace(0, len(frames) - 2, _PROBED_PAIRS).astype(int))
    found: Counter[int] = Counter()
    for row in probed if len(frames) > 2 else ():
        this, after = frames[row], frames[row + 1]
        starts = (this[1:] == after[0]).all(tuple(range(1, this.ndim)))
        for step in (np.flatnonzero(starts)[:_PROBED_SHIFTS] + 1).tolist():
            # What is blank or binary is often equal by chance.
            if np.array_equal(this[step:], after[:-step]) and len(np.unique(this[step:])) > 2:
                found[step] += 1
                break
    return next((step for step, count in found.items() if 2 * count > len(probed)), None)


def _blocks(recordings: np.ndarray, gap: int, classes: int) -> np.ndarray:
    sizes = np.bincount(recordings)
    if len(sizes) >= _ENOUGH_RECORDINGS * classes and 4 * sizes.max() <= len(recordings):
        return recordings
    places = np.arange(len(recordings)) - (sizes.cumsum() - sizes)[recordings]
    lengths = np.maximum(sizes // _BLOCKS, _LEAST_BLOCK * gap)[recordings]
    places %= lengths + gap
    return np.where(places < lengths, (places == 0).cumsum() - 1, -1)
