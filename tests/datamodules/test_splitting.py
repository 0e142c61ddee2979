import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, Digits, Tensors
from zoo.data.splitting import equal_rows, find_copies


def permutation(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=40)
@given(st.integers(2, 200), st.floats(0.01, 0.99), st.integers(0, 9))
def test_without_copies_and_classes_the_split_is_the_random_one(count, fraction, seed):
    held = min(math.ceil(round(count * fraction, 6)), count - 1)
    order, every = permutation(count, seed).tolist(), torch.arange(count)
    for split, ids in ("stratified", [every]), ("random", [every // 3, every % 2]):
        data = Digits(split=split, seed=seed, val_fraction=fraction)
        rest, test = data.split_off_test(count, fraction, *ids)
        assert (rest.tolist(), test.tolist()) == (order[held:], order[:held])
        train, val = data.hold_out(count, *ids)
        assert (train.tolist(), val.tolist()) == (sorted(order[held:]), sorted(order[:held]))


@settings(max_examples=40)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=99), st.floats(0, 0.9), st.integers(1, 50))
def test_groups_stay_whole_and_every_class_is_trained_on(groups, fraction, cap):
    groups = torch.tensor(groups)
    data, classes = Digits(split="stratified", val_fraction=fraction), groups % 4
    train, val = data.hold_out(len(groups), groups, classes)
    assert sorted([*train, *val]) == list(range(len(groups)))
    assert not torch.isin(groups[train], groups[val]).any()
    few, few_val = data.capped(max_train_samples=cap).hold_out(len(groups), groups, classes)
    assert len(few) == min(cap, len(train))
    assert torch.isin(few, train).all()
    assert torch.isin(few_val, val).all()
    assert len(classes[few].unique()) == min(cap, len(classes.unique()))


@pytest.mark.parametrize("seed", range(3))
def test_classes_keep_their_shares_and_a_rare_one_outlasts_the_caps(seed):
    y = torch.tensor([0] * 700 + [1] * 297 + [2] * 3)
    data = Tensors((torch.arange(1000) / 7, y), seed=seed)

    def counts(splits):
        parts = splits.train, splits.val, splits.tests["test"]
        return [part.y[part.rows].bincount().tolist() for part in parts]

    np.testing.assert_allclose(
        counts(data.splits), [[504, 215, 1], [56, 23, 1], [140, 59, 1]], atol=1
    )
    capped = data.capped(max_train_samples=30, max_test_samples=4).splits
    assert [part[2] for part in counts(capped)] == [1, 1, 1]


def test_one_sample_a_class_leaves_none_to_test_on():
    with pytest.raises(DataError, match="none to test on"):
        Tensors((torch.eye(4), torch.arange(4))).load()


@given(st.lists(st.tuples(*[st.sampled_from([0.0, -0.0, 1.0, -1.0])] * 3), min_size=1))
@settings(max_examples=30)
def test_equal_rows_are_those_of_a_plain_search(rows):
    assert equal_rows(rows).tolist() == list(map(rows.index, rows))


def test_rows_whose_hashes_collide_are_still_told_apart(monkeypatch):
    rows = np.random.default_rng(0).integers(3, size=(60, 3)).tolist()
    alike = SimpleNamespace(integers=lambda high, size: np.ones(size, np.int64))
    monkeypatch.setattr(np.random, "default_rng", lambda seed: alike)
    assert equal_rows(rows).tolist() == list(map(rows.index, rows))


@pytest.mark.parametrize("seed", range(5))
def test_codes_have_the_copies_of_their_one_hot_columns(seed):
    rng = np.random.default_rng(seed)
    shares = [0.7, 0.2, 0.1], [0.5, 0.5], [0.1] * 10, [0.9, 0.05, 0.05], [0.04] * 25
    codes = np.stack([rng.choice(len(p), 300, p=p) for p in shares], axis=1)
    one_hot = np.hstack([np.eye(len(p))[column] for p, column in zip(shares, codes.T, strict=True)])
    groups = find_copies(codes.astype(float), is_label=[True] * 5)
    assert groups.tolist() == find_copies(one_hot).tolist()
    assert len(equal_rows(codes).unique()) < len(groups.unique()) < 300


def test_digests_are_rows():
    assert equal_rows([b"ab", b"c\0", b"ab"]).tolist() == [0, 1, 0]


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "x",
    [
        RNG.random((50, 1)),
        RNG.random((8, 5)),
        RNG.integers(9, size=(50, 6)),
        RNG.random((50, 40)) < 0.5,
    ],
    ids=["one measurement", "few rows", "tokens", "bits"],
)
def test_repeated_inputs_are_copies_whatever_their_targets(x):
    groups = find_copies(np.tile(x, (3, 1)), np.arange(3 * len(x)))
    assert groups.tolist() == 3 * list(range(len(x)))


@pytest.mark.parametrize(
    "x",
    [
        RNG.integers(50, size=(400, 1)),
        RNG.integers(3, size=(400, 3)).astype(float),
        np.eye(7)[RNG.integers(7, size=(400, 2))],
        RNG.random((400, 30)) * (RNG.random((400, 30)) < 0.03),
    ],
    ids=["one token", "few levels", "one-hot", "often blank"],
)
def test_repeats_by_chance_are_no_copies_unless_they_share_a_measured_target(x):
    assert len(equal_rows(x).unique()) < 300
    assert find_copies(x, x.reshape(400, -1).sum(1)).tolist() == list(range(400))
    twice = find_copies(np.concatenate([x, x]), np.tile(np.arange(400) / 7, 2))
    assert twice.tolist() == 2 * list(range(400))
