import pytest

from tests.inference.problems import SOLVERS, twin
from zoo.kernels.gram.store import store


@pytest.fixture
def kernel():
    return twin()


@pytest.fixture(params=SOLVERS)
def solver_options(request, in_scratch, monkeypatch):
    monkeypatch.setattr(store, "SMALL", 0)
    return SOLVERS[request.param]
