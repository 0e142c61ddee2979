import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from datamodules import FunctionPairs
from zoo.data.functions.copies import digests


def sides(data):
    splits = data.splits
    return [part.samples.numpy() for part in (splits.train, splits.val, splits.tests["test"])]


def assert_apart(parts):
    sets = [set(np.ravel(part).tolist()) for part in parts]
    assert all(sets)
    assert sum(map(len, sets)) == len(set().union(*sets))


def windows(recordings, frames, length, step=1):
    """Each window's frames by their numbers, shuffled."""
    numbers = np.arange(recordings * frames).reshape(recordings, frames)
    cut = sliding_window_view(numbers, length, 1)[:, ::step].reshape(-1, length)
    return np.random.default_rng(0).permutation(cut)


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize("functions", [10, 40])
def test_copies_of_a_function_stay_on_one_side(save, random, functions, memory_gb):
    origin = np.tile(np.arange(functions), 5)
    path = save({"a": random(functions, 16)[origin], "u": random(functions, 16)[origin]})
    parts = sides(FunctionPairs(path, memory_gb=memory_gb))
    assert_apart(origin[part] for part in parts)
    assert list(map(len, parts))[2] == functions


def test_one_input_with_other_targets_is_a_copy_and_with_other_parameters_is_none(save, random):
    origin = np.tile(np.arange(30), 4)
    arrays = {"a": random(30, 16)[origin], "u": random(120, 16)}
    assert_apart(origin[part] for part in sides(FunctionPairs(save(arrays))))
    path = save(arrays | {"params": random(120)})
    drawn = sides(FunctionPairs(path, split="random"))
    assert all(map(np.array_equal, sides(FunctionPairs(path)), drawn))


@pytest.mark.parametrize("recordings", [1, 2, 12])
@pytest.mark.parametrize("layout", ["steps", "frames at once", "trajectories", "skipped frames"])
def test_windows_that_share_frames_stay_on_one_side(save, random, recordings, layout):
    numbers = windows(recordings, 240 // recordings, 2 if layout == "steps" else 5)
    u = random(240, 8)[numbers]
    arrays, options = {
        "steps": ({"a": u[:, 0], "u": u[:, 1]}, {}),
        "frames at once": ({"a": u[:, :2], "u": u[:, 2:]}, {"inputs": "a:ntx", "targets": "u:ntx"}),
        "trajectories": ({"u": u}, {"trajectories": "u:ntx"}),
        "skipped frames": ({"u": u}, {"trajectories": "u:ntx", "time_stride": 2}),
    }[layout]
    parts = sides(FunctionPairs(save(arrays), **options))
    assert_apart(numbers[part] for part in parts)
    assert len(parts[0]) > 0.6 * len(u)
    assert len(parts[2]) == pytest.approx(0.2 * len(u), rel=0.25)


def test_a_common_start_or_end_links_no_trajectories(save, random):
    u = random(30, 6, 8)
    u[:, 0], u[:10, 3:], u[10:, 5:] = u[0, 0], 0, 0
    path = save({"u": u})
    drawn = sides(FunctionPairs(path, trajectories="u:ntx", split="random"))
    assert all(map(np.array_equal, sides(FunctionPairs(path, trajectories="u:ntx")), drawn))


def test_training_leaves_out_what_a_test_file_holds(save, random):
    numbers, frames = sliding_window_view(np.arange(60), 4), random(60, 8)
    paths = [save({"u": frames[numbers[part]]}, prefix=f"{part.stop}") for part in np.s_[:45, 45:]]
    train, val, test = sides(FunctionPairs(*paths, trajectories="u:ntx"))
    assert_apart([numbers[train], numbers[val], numbers[45:][test]])
    assert (len(test), max(*train, *val)) == (12, 41)


@given(st.integers(0, 2**31), st.sampled_from([torch.float32, torch.float64]))
def test_digests_tell_signs_and_order_but_not_padding(seed, dtype):
    x = torch.rand(6, generator=torch.Generator().manual_seed(seed), dtype=dtype) + 1
    rows = torch.stack([x, -x, x.flip(0), x.nextafter(x + 1)])[:, None]
    assert len(set(digests(rows).ravel())) == 4
    assert np.array_equal(digests(rows), digests(torch.nn.functional.pad(rows, (0, 3), value=-0.0)))
