"""Random changes to a training cloud. The z axis points up."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from zoo.data.points.clouds import training_rng
from zoo.errors import DataError

if TYPE_CHECKING:
    from torch_geometric.data import Data


@dataclass(frozen=True)
class Augmentation:
    """One random linear map for everything in a sample that has a direction, then jitter."""

    scale: float
    stretch: float
    mirror: str
    yaw: float
    jitter: float

    def __post_init__(self) -> None:
        for name, value in {"scale": self.scale, "stretch": self.stretch}.items():
            if not 0 <= value < 1:
                raise DataError(f"{name} must be at least 0 and below 1, not {value}")
        if not set(self.mirror) <= set("xyz"):
            raise DataError(f"mirror names axes, such as 'x' or 'xy', not {self.mirror!r}")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __call__(self, cloud: "Data", normals: list[int] | None = None) -> "Data":
        """Change a cloud, or each of a stack. `normals` are the columns of `x` that hold one."""
        matrix = torch.from_numpy(self._draw(training_rng(), cloud["pos"].shape[:-2])).float()
        for name in ("pos", "next_pos"):
            if name in cloud:
                cloud[name] = cloud[name] @ matrix.mT
                if self.jitter:
                    cloud[name] += self.jitter * torch.randn_like(cloud[name])
        if "next_pos" in cloud:
            cloud["y"] = cloud["y"] @ matrix.mT
        if normals:
            turned = cloud["x"][..., normals] @ matrix.inverse()
            cloud["x"][..., normals] = torch.nn.functional.normalize(turned, dim=-1)
        return cloud

    def _draw(self, rng: np.random.Generator, clouds: tuple[int, ...]) -> np.ndarray:
        """[*clouds, 3, 3]"""
        factors = 1 + self.scale * rng.uniform(-1, 1, (*clouds, 1, 1))
        factors = factors * (1 + self.stretch * rng.uniform(-1, 1, (*clouds, 1, 3)))
        for axis in sorted(set(map("xyz".index, self.mirror))):
            factors[..., 0, axis] *= rng.choice([-1, 1], clouds)
        angle = np.radians(self.yaw * rng.uniform(-1, 1, clouds))
        cos, sin, zero = np.cos(angle), np.sin(angle), np.zeros(clouds)
        turn = np.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], -1)
        return turn.reshape(*clouds, 3, 3) * factors
