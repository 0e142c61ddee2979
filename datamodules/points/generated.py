"""Simple surfaces, drawn from a seed."""

from typing import Any

import numpy as np

from zoo.data.points.shapes import ShapeDataModule, Shapes
from zoo.errors import require_counts


def _sphere(count: int, rng: np.random.Generator) -> np.ndarray:
    return _revolved(np.sqrt(1 - (z := rng.uniform(-1, 1, count)) ** 2), z, rng)


def _cube(count: int, rng: np.random.Generator) -> np.ndarray:
    pos = rng.uniform(-1, 1, (count, 3))
    pos[np.arange(count), rng.integers(3, size=count)] = rng.choice([-1, 1], count)
    return pos


def _cylinder(count: int, rng: np.random.Generator) -> np.ndarray:
    z = rng.uniform(-1.5, 1.5, count)  # the third beyond the ends becomes the two lids
    return _revolved(np.where(abs(z) > 1, np.sqrt(rng.random(count)), 1), z.clip(-1, 1), rng)


def _cone(count: int, rng: np.random.Generator) -> np.ndarray:
    radius, on_base = np.sqrt(rng.random(count)), rng.random(count) < 1 / (1 + np.sqrt(5))
    return _revolved(radius, np.where(on_base, -1, 1 - 2 * radius), rng)


def _torus(count: int, rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi, count)
    return _revolved(1 + 0.4 * np.cos(angle), 0.4 * np.sin(angle), rng)


def _revolved(radius: np.ndarray, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi, len(z))
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle), z])


_SURFACES = {
    "sphere": _sphere,
    "cube": _cube,
    "cylinder": _cylinder,
    "cone": _cone,
    "torus": _torus,
}


class GeneratedShapes(ShapeDataModule):
    """Spheres, cubes, cylinders, cones and tori, each stretched, turned and with noise.

    A batch is a PyG `Batch` with `pos` `[points, 3]` and a class `y` for each shape. The "grid" and
    "vector" views serve occupancy grids.

    Args:
        train_samples: The number of shapes for training and validation.
        test_samples: The number of shapes for testing.
        max_points: The number of points of each shape.
        tilt: A shape leans by up to this many degrees, after a turn by any angle about z.
        noise: Standard deviation of the noise on each coordinate, for shapes about 2 across.
    """

    def __init__(
        self,
        *,
        train_samples: int = 300,
        test_samples: int = 100,
        max_points: int = 128,
        tilt: float = 20.0,
        noise: float = 0.02,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_points=max_points, **kwargs)
        require_counts(train_samples=train_samples, test_samples=test_samples)
        self.counts = {"train": train_samples, "test": test_samples}
        self.stored_points, self.tilt, self.noise = max(2 * max_points, 256), tilt, noise

    def read(self) -> Shapes:
        clouds, labels, splits = [], [], []
        for part, (split, count) in enumerate(self.counts.items()):
            for index in range(count):
                labels.append(index % len(_SURFACES))
                clouds.append(self._draw(labels[-1], self._rng(part, index)))
                splits.append(split)
        return Shapes(clouds, np.array(labels), np.array(splits), tuple(_SURFACES), sources=[])

    def _draw(self, label: int, rng: np.random.Generator) -> np.ndarray:
        from scipy.spatial.transform import Rotation

        pos = list(_SURFACES.values())[label](self.stored_points, rng) * rng.uniform(0.75, 1.25, 3)
        angles = rng.random(3) * [360, self.tilt, 360]
        turned = Rotation.from_euler("zxz", angles, degrees=True).apply(pos)
        return turned + self.noise * rng.normal(size=pos.shape)
