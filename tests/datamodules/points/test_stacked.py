"""Clouds that are served a batch at a time are those that would be served one by one."""

import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch

from datamodules import Digits, GeneratedShapes
from zoo.data.points import shapes, stacked
from zoo.data.points.shapes import ShapeDataModule, Shapes
from zoo.layers.points.pyramid import FarthestPoints

BUILDER = FarthestPoints(4, ("",), (8, 3), (True, False), True)


class Planes(ShapeDataModule):
    """Squares in the plane z = x, with their normal and each point's number as features."""

    def read(self):
        self._normals = [0, 1, 2]
        x, y = np.random.default_rng(0).normal(size=(2, 12, 30))
        columns = np.broadcast_arrays(x, y, x, 0.5**0.5, 0, -(0.5**0.5), np.arange(30))
        splits = np.array(["train"] * 10 + ["test"] * 2)
        names = ("nx", "ny", "nz", "number")
        return Shapes(np.stack(columns, 2), np.arange(12) % 2, splits, ("a", "b"), names)


def served(data, transform=BUILDER):
    data.serve("points", transform)
    return data


def one_by_one(cloud):
    return BUILDER(cloud)


def assert_same(found, expected):
    found, expected = found.to_dict(), expected.to_dict()
    assert found.pop("pyramid_builder") == expected.pop("pyramid_builder")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*cannot be learnt")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Planes(max_points=20, batch_size=4),
        lambda: Digits(max_train_samples=9, batch_size=4),
        lambda: Digits(max_train_samples=9, batch_size=4, max_points=20),
    ],
    ids=["shapes", "pixels", "sampled pixels"],
)
def test_a_batch_is_what_pyg_joins_and_comes_apart_again(make):
    fast, slow = served(make()), served(make(), one_by_one)
    assert isinstance(fast.splits.train, stacked.StackedClouds)
    assert not isinstance(slow.splits.train, stacked.StackedClouds)
    for _ in range(2):  # made, then kept
        loaders = (data.loader(data.splits.train) for data in (fast, slow))
        for found, expected in zip(*loaders, strict=True):
            assert_same(found, expected)
            assert_same(Batch.from_data_list(found.to_data_list()), expected)
            found.pos.zero_(), found.x.zero_(), found.pyramid["down 1"].zero_()
    assert_same(pickle.loads(pickle.dumps(fast.splits.train))[-1], slow.splits.train[-1])


def test_occupancy_is_the_same_either_way():
    fast, slow = (
        GeneratedShapes(view="vector", train_samples=5, test_samples=3, transform=transform)
        for transform in (None, lambda cloud: cloud)
    )
    torch.testing.assert_close(*(list(data.test_dataloader()) for data in (fast, slow)))


@pytest.mark.parametrize(
    ("options", "room", "builds"), [({}, 1e9, 2), ({}, 0, 6), ({"yaw": 10}, 1e9, 6)]
)
def test_neighbours_are_built_once_a_batch_and_kept_if_fixed(options, room, builds, monkeypatch):
    sizes, build = [], FarthestPoints._build_each
    monkeypatch.setattr(stacked, "room_to_keep", lambda: room)
    monkeypatch.setattr(
        FarthestPoints, "_build_each", lambda self, pos: sizes.append(len(pos)) or build(self, pos)
    )
    data = served(Planes(batch_size=5, val_fraction=0, **options))
    for _ in range(3):
        list(data.train_dataloader())
    assert sizes == [5] * builds


def test_each_cloud_of_a_batch_has_its_own_augmentation_and_sample():
    options = {"yaw": 180, "stretch": 0.5, "mirror": "xy", "resample": True, "max_points": 20}
    data = served(Planes(**options))
    batch = data.splits.augmented.__getitems__([0] * 6)
    pos, x = batch.pos.view(6, 20, 3), batch.x.view(6, 20, 4)
    assert (pos * x[..., :3]).sum(2).abs().max() < 1e-5
    assert len(x[:, 0, :3].unique(dim=0)) == len(x[..., 3].sort().values.unique(dim=0)) == 6
    assert all(len(numbers.unique()) == 20 for numbers in x[..., 3])
    assert torch.equal(batch.pyramid["source"], batch.pos)


def test_augmentation_draws_from_the_generator_of_torch_alone():
    def draw(seed):
        data = Planes(yaw=180, scale=0.1, mirror="x", jitter=0.1, resample=True)
        samples = served(data).splits.augmented
        torch.manual_seed(seed)
        return samples.__getitems__([1, 2]).pos

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))


def test_a_large_data_set_is_not_held(monkeypatch):
    monkeypatch.setattr(shapes, "MAX_HELD", 12 * 30 * 7 - 1)
    assert not isinstance(Planes().splits.train, stacked.StackedClouds)
