import pytest

from tests.inference.problems import SOLVERS, twin
from zoo.kernels.store import store


@pytest.fixture
def kernel():
    return twin()


@pytest.fixture(params=SOLVERS)
def solver_options(request, in_scratch, monkeypatch):
    monkeypatch.setattr(store, "SMALL", 0)
    return SOLVERS[request.param]
