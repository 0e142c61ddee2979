"""A boundary value problem on domains of varying shape, with exact solutions."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from zoo.data.base import Splits
from zoo.data.functions.module import FunctionData
from zoo.data.functions.samples import Pairs, Sampling
from zoo.errors import require_counts

POWERS = np.array([3, 4, 5])
WAVES = 8
LARGEST_REACTION = 30.0


class Problem:
    """-Laplacian(u) + reaction u = f inside a random shape, with u = 0 on its edge.

    The shape is the unit disk under phi(z) = radius (z + sum_k a_k z^k), which is one to one
    because sum_k k |a_k| < 1. The solution is u(phi(z)) = (1 - |z|^2) q(z), with q a sum of random
    plane waves. A conformal map only divides the Laplacian by |phi'|^2, so f has a closed form.
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self.radius = generator.uniform(0.6, 0.8)
        bends = generator.dirichlet(np.ones(len(POWERS))) * 0.6 / POWERS
        self.bends = bends * np.exp(2j * np.pi * generator.random(len(POWERS)))
        self.wavevectors = generator.normal(0, 2.5, (WAVES, 2)) @ np.array([1, 1j])
        decay = 1 + abs(self.wavevectors) ** 2 / 8
        self.amplitudes = generator.standard_normal(WAVES) / decay
        self.phases = generator.uniform(0, 2 * np.pi, WAVES)
        self.reaction = generator.uniform(0, LARGEST_REACTION)
        self.density, self.turn = generator.uniform(0.75, 1.25), generator.uniform(0, 2 * np.pi)

    def disk_nodes(self, nodes: int) -> np.ndarray:
        """About so many points of the disk, on a sunflower's spiral: each has the same area."""
        rank = np.arange(max(1, round(nodes * self.density))) + 0.5
        golden_angle = math.pi * (3 - math.sqrt(5))
        return np.sqrt(rank / len(rank)) * np.exp(1j * (self.turn + golden_angle * rank))

    def position(self, z: np.ndarray) -> np.ndarray:
        return self.radius * (z + z[:, None] ** POWERS @ self.bends)

    def area_ratio(self, z: np.ndarray) -> np.ndarray:
        return abs(self.radius * (1 + z[:, None] ** (POWERS - 1) @ (POWERS * self.bends))) ** 2

    def source_and_solution(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        along = (z[:, None] * self.wavevectors.conj()).real
        cosines, sines = np.cos(along + self.phases), np.sin(along + self.phases)
        envelope = (1 - abs(z) ** 2)[:, None]
        laplacians = 4 * along * sines - (4 + envelope * abs(self.wavevectors) ** 2) * cosines
        u = (envelope * cosines) @ self.amplitudes
        return self.reaction * u - laplacians @ self.amplitudes / self.area_ratio(z), u


class GeneratedMeshes(FunctionData):
    """From a source f and a scalar c to the u with -Laplacian(u) + c u = f and u = 0 on the edge.

    Each sample has its own shape within [-1, 1]^2, its own nodes and its own number of them.
    A shape is a random conformal image of the disk, c lies in [0, 30], and each node is weighted by
    its area. The solution is drawn first, and its source follows in closed form.

    Batches are those of `FunctionPairs`, padded with points of weight zero.

    Args:
        nodes: Mean number of nodes. A sample has from 0.75 to 1.25 times as many.
        train_samples: The number of pairs for training and validation.
        test_samples: The number of pairs for testing.
        refinements: The test problems are also served with these multiples of the nodes, as the
            test sets `test_<nodes>`.
        max_points: Lower the mean number of nodes until no training sample has more than this.
    """

    roles: ClassVar = {"inputs": ["f:np"], "parameters": ["c"]}

    def __init__(
        self,
        nodes: int = 256,
        train_samples: int = 1000,
        test_samples: int = 200,
        refinements: Sequence[int] = (4,),
        max_points: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_counts(
            nodes=nodes,
            train_samples=train_samples,
            test_samples=test_samples,
            refinements=min(refinements, default=None),
            max_points=max_points,
        )
        self.nodes, self.refinements, self.max_points = nodes, refinements, max_points
        self.train_samples, self.test_samples = train_samples, test_samples

    def problems(self) -> tuple[list[Problem], list[Problem]]:
        train, test = np.random.default_rng(self.seed).spawn(2)
        return (
            [Problem(train) for _ in range(self.train_samples)],
            [Problem(test) for _ in range(self.test_samples)],
        )

    def load(self) -> Splits:
        train, test = self.problems()
        nodes = min(self.nodes, int(self.max_points / 1.25)) if self.max_points else self.nodes
        tests = {"test": meshed(test, nodes)}
        tests |= {f"test_{k * nodes}": meshed(test, k * nodes) for k in self.refinements}
        return self.splits_of(meshed(train, nodes), tests, "solution")


def meshed(problems: list[Problem], nodes: int) -> Pairs:
    disks = [problem.disk_nodes(nodes) for problem in problems]
    table = np.zeros((len(problems), 5, max(map(len, disks))), np.float32)
    for row, problem, z in zip(table, problems, disks, strict=True):
        position, area = problem.position(z), problem.area_ratio(z) * math.pi / len(z)
        row[:, : len(z)] = position.real, position.imag, area, *problem.source_and_solution(z)
    points, weights, source, solution = torch.from_numpy(table).split([2, 1, 1, 1], dim=1)
    reactions = torch.tensor([[problem.reaction] for problem in problems], dtype=torch.float32)
    sampling = Sampling(points, ((-1.0, 1.0),) * 2, weights)
    return Pairs([source, reactions], solution, sampling, sampling, torch.arange(len(problems)))
