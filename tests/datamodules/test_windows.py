"""Sliding windows among a user's tensors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from datamodules import DataError, Tensors
from zoo.data.windows import blocks_of_windows


def windows(seed, frames, length, step=1, channels=()):
    recording = np.random.default_rng(seed).normal(size=(frames, *channels)).astype("f4")
    return sliding_window_view(recording, length, axis=0)[::step]


@settings(max_examples=20)
@given(st.integers(1, 5), st.sampled_from([(), (3,)]), st.sampled_from([1, 2, 12]), st.booleans())
def test_no_frame_is_in_two_splits(step, channels, recordings, has_classes):
    parts = [windows(seed, 3000 // recordings, 8, step, channels) for seed in range(recordings)]
    x = np.concatenate(parts)
    y = np.arange(len(x)) * 2 // len(x) if has_classes else np.linspace(0, 1, len(x))
    splits = Tensors((x, y)).splits
    sides = splits.train, splits.val, splits.tests["test"]
    firsts = [side.x[side.rows].flatten(1)[:, :8].flatten().tolist() for side in sides]
    train, val, test = map(set, firsts)
    assert max(len(train & val), len(train & test), len(val & test)) <= 1  # equal by chance
    assert sum(map(len, sides)) > 0.85 * len(x)
    assert 0.1 < len(sides[2]) / len(x) < 0.3


def test_other_samples_are_no_windows():
    rng = np.random.default_rng(0)
    sparse = rng.random((50, 1, 8, 8)) * (rng.random((50, 1, 8, 8)) < 0.05)
    for x in sparse, rng.integers(2, size=(50, 3)), windows(0, 400, 8, step=8), np.ones((2, 1)):
        assert blocks_of_windows(x) is None


def test_a_recording_that_is_too_short_to_split_is_refused():
    x = windows(0, 60, 20)
    with pytest.raises(DataError, match="windows of one short recording"):
        _ = Tensors((x, x[:, 0])).splits
    assert len(Tensors((x, x[:, 0]), split="random").source.test) == 9
    assert len(Tensors((x, x[:, 0]), test=(x[:3] + 1, x[:3, 0])).source.train) == 41
