import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import FunctionPairs
from zoo.data.functions.quadrature import axis_weights, even_axis, interval_of, scattered_weights
from zoo.data.functions.statistics import Moments

INTERVALS = [(0, 1), (-1, 1), (-2.5, 2.5), (0, 2 * math.pi), (10, 20), (0, 0.001)]


@given(
    st.sampled_from(INTERVALS),
    st.sampled_from(["open", "closed", "centred"]),
    st.integers(12, 1024),
)
def test_an_even_axis_in_float32_gives_back_its_interval(interval, spacing, count):
    axis = even_axis(count, interval, spacing).float().double()
    assert interval_of(axis) == pytest.approx(interval, abs=1e-12)
    weights = axis_weights(axis, interval)
    assert weights.sum().item() == pytest.approx(interval[1] - interval[0])
    assert (len(weights.unique()) == 1) == (spacing != "closed")


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_scattered_weights_integrate_over_the_box(dim):
    corners = torch.cartesian_prod(*[torch.linspace(0, 1, 6)] * dim).view(-1, dim)
    points = (
        torch.cat([corners, corners[:3], torch.rand(300, dim) ** 2])
        * torch.tensor([3, 1, 0.01])[:dim]
    )
    weights, volume = scattered_weights(points), [3, 3, 0.03][dim - 1]
    assert (weights > 0).all()
    assert weights.sum().item() == pytest.approx(volume, rel=0.005)
    assert (weights @ points[:, 0]).item() == pytest.approx(1.5 * volume, rel=0.005)


def test_scattered_weights_leave_out_a_hole():
    points = torch.rand(4000, 2) * 2 - 1
    ring = points[(points.norm(dim=1) - 0.8).abs() < 0.2]
    assert scattered_weights(ring).sum().item() == pytest.approx(math.pi * (1 - 0.36), rel=0.06)


def sphere(count):
    rank = np.arange(count) + 0.5
    z, angle = 1 - 2 * rank / count, math.pi * (3 - 5**0.5) * rank
    return np.stack([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z], 1)


def sheet(function, first, second):
    grids = np.meshgrid(first, second, indexing="ij")
    return np.stack(function(*grids), -1).reshape(len(first) * len(second), -1)


def turn(count):
    return 2 * math.pi * np.arange(count) / count


def unit(count):
    return np.linspace(0, 1, count)


RANDOM = np.random.default_rng(0)
NORMALS, ANGLES = RANDOM.normal(size=(1500, 3)), 2 * math.pi * RANDOM.random(300) ** 2
TORUS = lambda a, b: (*((2 + np.cos(b)) * [np.cos(a), np.sin(a)]), np.sin(b))  # noqa: E731
GLOBE = lambda a, b: (*(np.sin(b) * [np.cos(a), np.sin(a)]), np.cos(b))  # noqa: E731
# The points, their length or area, and the mean square of their last coordinate.
SHAPES = {
    "even sphere": (sphere(500), 4 * math.pi, 1 / 3),
    "coarse sphere": (sphere(80), 4 * math.pi, 1 / 3),
    "random sphere": (NORMALS / np.linalg.norm(NORMALS, axis=1)[:, None], 4 * math.pi, 1 / 3),
    "far sphere": (1e3 * sphere(300) + [5e6, 4e5, 0], 4e6 * math.pi, 1e6 / 3),
    "globe": (sheet(GLOBE, 2 * math.pi * unit(41), math.pi * unit(21)), 4 * math.pi, 1 / 3),
    "torus": (sheet(TORUS, turn(50), turn(24)), 8 * math.pi**2, 1 / 2),
    "tube": (sheet(lambda a, z: (np.cos(a), np.sin(a), z), turn(60), unit(12)), 2 * math.pi, 1 / 3),
    "slope": (sheet(lambda x, y: (x, y, y), unit(12), unit(15)), 2**0.5, 1 / 3),
    "circle": (np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1), 2 * math.pi, 1 / 2),
    "helix": (
        np.stack([np.cos(9 * unit(200)), np.sin(9 * unit(200)), unit(200)], 1),
        82**0.5,
        1 / 3,
    ),
    "line": (np.stack([unit(12), unit(12)], 1), 2**0.5, 1 / 3),
    "long cells": (sheet(lambda x, y: (x, y), unit(6), unit(150)), 1, 1 / 3),
    "boundary layer": (sheet(lambda x, y: (x, y**4), unit(20), unit(60)), 1, 1 / 3),
    "ring": (
        sheet(lambda a, r: (1 + r) * [np.cos(a), np.sin(a)], turn(200), unit(8)),
        3 * math.pi,
        5 / 4,
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_scattered_weights_integrate_over_curves_surfaces_and_stretched_meshes(shape):
    points, size, mean_square = SHAPES[shape]
    weights = scattered_weights(torch.from_numpy(points)).double().numpy()
    assert (weights > 0).all()
    assert weights.sum() == pytest.approx(size, rel=0.02)
    assert weights @ points[:, -1] ** 2 / weights.sum() == pytest.approx(mean_square, rel=0.02)


@pytest.mark.parametrize("radius", [0.01, 50])
def test_a_model_integrates_over_a_surface_alike_in_any_unit(save, random, radius):
    path = save({"a": random(5, 200), "u": random(5, 200), "points": radius * sphere(200)})
    data = FunctionPairs(path)
    weights = data.splits.train[0][0]["weights"].double()
    assert weights.numpy() @ sphere(200)[:, 2] ** 2 / weights.sum() == pytest.approx(1 / 3, 0.01)
    volume = np.ptp(data.description.sizes["domain"], axis=1).prod()
    assert weights.sum() * data.description.task_arguments["weight_scale"] == pytest.approx(volume)
    assert data.preparation().dimension == 2


def test_a_channel_that_varies_only_by_rounding_is_constant():
    values = torch.tensor(
        [[0.3, 0.1 + 0.2], [0.1, float(np.float32(0.1))], [1.7e9, 1.7e9 + 0.3]], dtype=torch.float64
    )
    moments = Moments()
    moments.add(values[None], torch.ones(1, 1, 2))
    assert moments.std.tolist() == [0, 0, pytest.approx(0.15, 1e-5)]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sampled_from([0, 1e4]))
def test_moments_do_not_depend_on_the_batches(sizes, offset):
    values, weights = torch.randn(sum(sizes), 2, 7) + offset, torch.rand(sum(sizes), 1, 7)
    moments = Moments()
    for batch in zip(values.split(sizes), weights.split(sizes), strict=True):
        moments.add(*batch)
    covariance = np.cov(values.transpose(0, 1).flatten(1), aweights=weights.flatten(), ddof=0)
    np.testing.assert_allclose(moments.std, np.sqrt(covariance.diagonal()), rtol=1e-6)
