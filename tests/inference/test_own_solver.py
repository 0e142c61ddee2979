"""A solver with features of its own needs nothing but its two classes."""

import pytest
import torch

import zoo
from tests.inference.problems import problem
from zoo.inference.predictor import TwinPredictor
from zoo.inference.solvers import Expansion, Fit, Solution, Solver, SolverOptions
from zoo.kernels import Kernels


class Sines(Expansion):
    def design(self, x):
        return Kernels(*2 * [sines(x, self.solution.state["directions"])])


class Streamed(Solver):
    name, is_approximate, expansion_type = "streamed", True, Sines

    def fit(self, problem):
        first = next(iter(problem.train))[0]
        directions = directions_for(first, self.options.landmarks)
        left = sum(sines(x, directions).T @ sines(x, directions) for x, _ in problem.train)
        right = sum(sines(x, directions).T @ y.double() for x, y in problem.train)
        weights = torch.linalg.solve(left, right)
        state, note = {"directions": directions}, "The {kind} is streamed."
        solution = Solution(0.0, 0.0, weights, 0 * weights[0], self.name, state=state, note=note)
        return Fit(
            {k: self.expansion(problem.kernel, k, solution, first[:2]) for k in problem.kinds}
        )


def directions_for(x, count):
    return torch.randn(x.shape[1], count, generator=torch.Generator().manual_seed(0)).double()


def sines(x, directions):
    return (x.double() @ directions).sin()


def test_it_fits_from_batches_and_is_saved_without_its_samples(kernel, tmp_path):
    (x, y), new = problem(40), problem(5)[0]
    directions = directions_for(x, 6)
    expected = sines(new, directions) @ torch.linalg.lstsq(sines(x, directions), y).solution
    twin = TwinPredictor(kernel, ["ntk"], 0, SolverOptions("streamed", landmarks=6))
    twin.fit(list(zip(x.split(8), y.split(8), strict=True)), [])
    zoo.save(twin.regressor("ntk"), tmp_path / "twin")
    loaded = zoo.load(tmp_path / "twin")
    direct = zoo.KernelRegressor(kernel, solver="streamed", landmarks=6).fit(x, y)
    for found in twin.predict("ntk", new), loaded.predict(new), direct.predict(new):
        torch.testing.assert_close(found, expected)
    assert (len(loaded.x_), loaded.solver_, loaded.approximate_) == (2, "streamed", True)
    assert twin.notes() == ["The NTK is streamed."]
    with pytest.raises(ValueError, match="'streamed' gives no deviation"):
        loaded.predict(new, return_std=True)
