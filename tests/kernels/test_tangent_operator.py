"""`zoo.TangentOperator` against J J^T from plain autograd."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric.data import Batch, Data

import zoo
from zoo.kernels.finite import tangent_operator
from zoo.kernels.gram.krylov import top_eigenpairs


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_opaque):
        ctx.save_for_backward(x)
        ctx.is_opaque = is_opaque
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.detach() if ctx.is_opaque else gradient
        return 3 * ctx.saved_tensors[0] ** 2 * gradient, None


class Custom(nn.Module):
    def __init__(self, is_opaque=False):
        super().__init__()
        self.a, self.b, self.is_opaque = nn.Linear(3, 5), nn.Linear(5, 1), is_opaque

    def forward(self, x):
        return self.b(Cube.apply(self.a(x), self.is_opaque)).squeeze()


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, dtype=torch.complex128))
        self.lstm = nn.LSTM(4, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(torch.fft.irfft(torch.fft.rfft(x) * self.weight))[0]


def normalised():
    return nn.Sequential(
        *(nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.MaxPool1d(2)),
        *(nn.Flatten(), nn.Linear(8, 3)),
    )


def clouds():
    return Batch.from_data_list([Data(pos=torch.randn(n, 3).double()) for n in (9, 12, 10)])


CASES = {
    "repeated eigenvalues": (lambda: nn.Linear(3, 4), lambda: torch.randn(7, 3)),
    "BatchNorm in training mode": (normalised, lambda: torch.randn(7, 2, 5)),
    "BatchNorm in eval mode": (lambda: normalised().eval(), lambda: torch.randn(7, 2, 5)),
    "no forward mode, and a squeeze": (Custom, lambda: torch.randn(7, 3)),
    "complex weights and an LSTM": (Spectral, lambda: torch.randn(5, 2, 4)),
    "clouds": (
        lambda: zoo.models.PCCN(0, 2, width=4, points=(4,), k=3).eval(),
        clouds,
    ),
}


def by_autograd(model, x):
    model = copy.deepcopy(model)
    rows = [
        torch.autograd.grad(y, model.parameters(), retain_graph=True, materialize_grads=True)
        for y in model(x).flatten()
    ]
    jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
    return (jacobian @ jacobian.mH).real


@pytest.mark.parametrize("name", CASES)
def test_products_eigenpairs_and_solves_are_the_matrix_s(name, monkeypatch):
    monkeypatch.setattr(tangent_operator, "_BATCH_BYTES", 1500)
    model, x = CASES[name][0]().double(), CASES[name][1]()
    x = x.double() if isinstance(x, torch.Tensor) else x
    matrix, ntk = by_autograd(model, x), zoo.TangentOperator(model, x)
    y = torch.randn_like(model(x))
    torch.testing.assert_close(ntk @ y, (matrix @ y.flatten()).view_as(y))
    columns = torch.randn(len(matrix), 2).double()
    torch.testing.assert_close(ntk @ columns, matrix @ columns)
    torch.testing.assert_close(ntk.dense(), matrix)
    torch.testing.assert_close(ntk.diagonal(), matrix.diagonal())
    values, vectors = ntk.eigh(5, tolerance=1e-9)
    torch.testing.assert_close(values, torch.linalg.eigvalsh(matrix).flip(0)[:5])
    torch.testing.assert_close(matrix @ vectors, vectors * values)
    solution = ntk.solve(y, 0.1, tolerance=1e-10).flatten()
    torch.testing.assert_close(matrix @ solution + 0.1 * solution, y.flatten())


@settings(max_examples=25)
@given(st.integers(1, 150), st.integers(0, 150), st.integers(1, 6), st.integers(0, 99))
def test_top_eigenpairs_of_any_rank(rows, rank, k, seed):
    factor = torch.randn(rows, rank, generator=torch.Generator().manual_seed(seed))
    matrix, k = factor @ factor.T, min(k, rows)
    values, vectors = top_eigenpairs(matrix.__matmul__, k, matrix[0], 1e-4)
    truth = torch.linalg.eigvalsh(matrix.double()).flip(0)[:k].float()
    torch.testing.assert_close(values, truth, rtol=1e-4, atol=1e-5 * truth[0].item())
    torch.testing.assert_close(vectors.T @ vectors, torch.eye(k), rtol=0, atol=1e-4)


def test_a_solve_goes_on_past_one_basis_and_refuses_what_it_cannot_reach(monkeypatch):
    monkeypatch.setattr(tangent_operator, "_STEPS", 4)
    model, x = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 1)), torch.randn(60, 3)
    ntk, y = zoo.TangentOperator(model, x), torch.randn(60, 1)
    solution = ntk.solve(y.numpy(), 5.0)
    assert (by_autograd(model, x) @ solution + 5 * solution - y).norm() < 2e-4 * y.norm()
    assert not ntk.solve(0 * y, 1.0).any()
    with pytest.raises(ArithmeticError, match="stalled"):
        ntk.solve(y, 0.0)


def test_neither_the_model_nor_the_random_state_changes_and_training_does_not_reach_it():
    model, x = nn.Sequential(normalised(), nn.Dropout()), torch.randn(6, 2, 5)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        ntk = zoo.TangentOperator(model, x)
        values = ntk.eigh(2)[0]
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(m.training for m in model.modules())
    assert all(w.grad is None for w in model.parameters())
    nn.init.zeros_(model[0][-1].weight)
    torch.testing.assert_close(ntk.eigh(2)[0], values)
    torch.testing.assert_close(torch.linalg.eigvalsh(ntk.dense())[-1], values[0])


def test_bad_input_is_refused_with_its_cause():
    x = torch.randn(5, 3)
    with pytest.raises(ValueError, match="neither a forward-mode derivative"):
        zoo.TangentOperator(Custom(is_opaque=True), x)
    ntk = zoo.TangentOperator(nn.Linear(3, 2), x)
    for call, message in [
        (lambda: ntk @ torch.ones(5), r"shape \[5, 2\] of the model's output"),
        (lambda: ntk.eigh(11), "only 10 rows"),
        (lambda: ntk.solve(torch.ones(10), -1), "not negative"),
        (lambda: ntk.solve(torch.full([10], torch.nan), 1), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
