"""Function pairs for models of vectors and of clouds, and shapes for function machines."""

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from datamodules import DataError, FunctionPairs, GeneratedMeshes, GeneratedShapes
from zoo.models import ContinuousMLP, PCCNSegmentation
from zoo.tasks import OperatorRegression
from zoo.training.linking import link

CLOUDS = {"width": 16, "voxels": (0.1, 0.5), "k": 4, "descriptors": False}


def pairs(folder, view, **arrays):
    x = np.random.default_rng(0).normal(size=(12, 2, 5, 3)).astype("f4")
    np.savez(folder / "pairs.npz", **{"x": x, "y": x, **arrays})
    masks = {name: f"{name}:nxy" for name in arrays if "mask" in name}
    axes = {"inputs": "x:ncxy", "targets": "y:ncxy", "domain": [(0, 1), (2, 5)]}
    return FunctionPairs(folder / "pairs.npz", view=view, **axes, **masks)


def task_and_batch(model, data, **arguments):
    task = OperatorRegression(link(model, arguments, data), **data.description.task_arguments)
    return task, next(iter(data.loader(data.splits.train)))


class Channels(nn.Module):
    def forward(self, data):
        self.seen = data
        return data.x[:, :-2]


@pytest.mark.parametrize(("view", "model"), [("vector", nn.Identity()), ("points", Channels())])
def test_the_identity_has_no_error_and_is_the_twins_target(view, model, tmp_path):
    task, batch = task_and_batch(model, pairs(tmp_path, view))
    torch.testing.assert_close(task.predict(batch), batch[1])
    torch.testing.assert_close(task(batch[0]["values"]), batch[1])
    given, target = task.twin_example(batch)
    torch.testing.assert_close(model(given), target)


def test_a_cloud_has_the_unmasked_nodes_and_their_places(tmp_path):
    mask = np.random.default_rng(1).random((12, 5, 3)) < 0.7
    task, batch = task_and_batch(Channels(), pairs(tmp_path, "points", mask=mask))
    assert task.errors(task.predict(batch), batch)[0].max() < 1e-6
    nodes = torch.cartesian_prod(torch.arange(5) / 5, 2 + torch.arange(3.0))
    cloud, kept = task.model.seen[1], batch[2][1].flatten() > 0
    assert not kept.all()
    torch.testing.assert_close(cloud.pos, nodes[kept])
    torch.testing.assert_close(
        cloud.x[:, 2:], (cloud.pos - torch.tensor([0.5, 3.5])) / torch.tensor([0.5, 1.5])
    )


def test_one_pyramid_for_a_batch_gives_what_each_clouds_own_does(tmp_path):
    task, batch = task_and_batch(PCCNSegmentation, pairs(tmp_path, "points"), **CLOUDS)
    clouds, _ = task.twin_example(batch)
    shared = task.model(clouds)
    del clouds.pyramid
    torch.testing.assert_close(task.model(clouds), shared)


def test_other_points_are_refused(tmp_path):
    for model, arguments in (ContinuousMLP, {}), (PCCNSegmentation, CLOUDS):
        task, (x, _, _) = task_and_batch(model, pairs(tmp_path, None), **arguments)
        shifted = tuple(axis + 0.05 for axis in x["points"])
        with pytest.raises(ValueError, match=r"no other points|input's points only"):
            task(x["values"], x["points"], shifted)
    with pytest.raises(DataError, match="inputs' own points"):
        pairs(tmp_path, "points", y=np.ones((12, 2, 4, 4), "f4")).load()
    with pytest.raises(DataError, match="no 'vector' view"):
        GeneratedMeshes(view="vector", train_samples=4, test_samples=2).load()


def test_a_twin_of_clouds_interpolates_meshes_that_differ():
    data = GeneratedMeshes(train_samples=3, test_samples=2, max_points=20, val_fraction=0)
    model = PCCNSegmentation(
        data.description.sizes["in_channels"] + 2, 1, 2, **CLOUDS | {"voxels": (0.001, 0.5)}
    )
    rows = zoo.compare(model, data, predictors=["ntk"], twin={"ridge": 1e-9})
    assert rows["train"].item() < 1e-3 < rows["test"].item()


@pytest.mark.parametrize("transform", [None, lambda cloud: cloud], ids=["stacked", "one by one"])
def test_a_shapes_grid_is_the_histogram_of_its_points(transform):
    def first_batch(view):
        data = GeneratedShapes(
            view=view, voxels=5, train_samples=5, test_samples=2, transform=transform
        )
        return next(iter(data.loader(data.splits.train)))

    counts, _ = np.histogramdd(first_batch("points")[1].pos.numpy(), 5, [(-1.0001, 1.0001)] * 3)
    assert first_batch("grid")[0][1].tolist() == [(counts > 0).tolist()]
