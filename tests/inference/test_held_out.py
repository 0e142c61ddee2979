"""The samples that are held out of a system, to choose its ridge."""

import pytest
import torch

from zoo.inference.ridge import solve
from zoo.inference.solvers import Solver, SolverOptions
from zoo.kernels.gram.structured import DenseGram

POSITIONS = 2


def gram_of(x):
    sizes = [POSITIONS] * len(x)
    samples = (-torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist").square()).exp()
    return DenseGram(torch.kron(samples, torch.eye(POSITIONS).double()), sizes, sizes)


@pytest.mark.parametrize("copies", [1, 3])
def test_the_last_fifth_is_held_out_with_its_copies(copies):
    x = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)).double().repeat(copies, 1)
    gram = gram_of(x)
    gram.matrix.mul_(1 + 1e-7 * torch.rand_like(gram.matrix))  # as tiles of float32 are rounded
    system = Solver.of(SolverOptions()).system(
        gram, torch.ones(POSITIONS * len(x), dtype=torch.bool), True
    )
    expected = (torch.arange(len(x)) % 50 >= 40).repeat_interleave(POSITIONS)
    assert torch.equal(system.last_samples(gram.rows), expected)


def test_copies_of_noise_do_not_choose_a_ridge_that_interpolates_it():
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(n, k, generator=generator).double() for n, k in ((100, 3), (200, 1)))
    gram, y = gram_of(x.repeat(3, 1)), y.repeat(3, 1)
    system = Solver.of(SolverOptions()).system(gram, torch.ones(len(y), dtype=torch.bool), True)
    assert solve(system, y, None).ridge >= 1
