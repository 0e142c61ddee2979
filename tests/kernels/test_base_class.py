import pytest
import torch
from torch import nn

import zoo


def network():
    return nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))


def test_each_kernel_tells_its_method_its_cost_and_its_error():
    x = torch.randn(5, 3)
    few, many = (zoo.infinite_width(network, method="monte_carlo", samples=n) for n in (4, 64))
    kernels = zoo.infinite_width(network()), zoo.SignKernel(9), few
    assert [kernel.method for kernel in kernels] == ["exact", "exact", "monte_carlo"]
    assert [kernel.cost(x).rows for kernel in kernels] == [5, 5, 5]
    assert [kernel.approximation_error(x) for kernel in kernels[:2]] == [0, 0]
    assert 0 < many.approximation_error(x) < few.approximation_error(x)
    assert kernels[0].cost(x.repeat(2, 1)).work == 4 * kernels[0].cost(x).work > 0


def test_a_subclass_is_not_saved_as_the_sign_kernel(tmp_path):
    class Own(zoo.SignKernel):
        pass

    gp = zoo.KernelRegressor(Own(9)).fit(x := torch.randn(5, 3), x[:, 0])
    with pytest.raises(ValueError, match="kernel is a Own"):
        zoo.save(gp, tmp_path / "gp")
