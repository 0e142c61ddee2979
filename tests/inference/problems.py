"""Small regression problems, and the dense formulas for them."""

import torch

import zoo
from zoo.models import MLP, OperatorNetwork

SOLVERS = {
    "cholesky": {},
    "cg": {"solver": "cg", "tolerance": 1e-9},
    "stored cholesky": {"store": "grams"},
    "stored cg": {"store": "grams", "solver": "cg", "tolerance": 1e-9},
    "nystrom": {"solver": "nystrom"},
}


def twin(**priors):
    return zoo.infinite_width(MLP(3, 1, 16, parameterization="ntk", b_std=0.5), **priors)


def operator_twin(mixing="diagonal"):
    model = OperatorNetwork(2, 1, depth=0, decoder=False, modes=4, out_mixing=mixing)
    return zoo.infinite_width(model)


def problem(count, noise=0.1):
    x = torch.randn(count, 3, dtype=torch.float64)
    return x, x[:, :2].sin() + noise * torch.randn(count, 2)


def weights_with_intercept(gram, cross, penalty):
    """Of the targets in each prediction, from the system with a border of ones."""
    count = len(gram)
    bordered = torch.ones(count + 1, count + 1, dtype=torch.float64)
    bordered[:count, :count], bordered[count, count] = gram + penalty * torch.eye(count).double(), 0
    sides = torch.cat([cross.T, torch.ones_like(cross.T[:1])])
    return torch.linalg.solve(bordered, sides)[:count].T


def error_covariance(weights, nngp, penalty):
    """Of f(new) - weights (f(training) + noise), where `nngp` has the training rows first."""
    difference = torch.cat([-weights, torch.eye(len(weights))], 1)
    return difference @ nngp @ difference.T + penalty * weights @ weights.T
