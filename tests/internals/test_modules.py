import pytest
import torch
from torch import nn

from zoo.internals import modules


def test_batchnorm_normbase_and_convnd():
    assert issubclass(nn.SyncBatchNorm, modules.BatchNorm)
    assert not issubclass(nn.InstanceNorm1d, modules.BatchNorm)
    assert issubclass(nn.InstanceNorm1d, modules.NormWithStatistics)
    assert issubclass(nn.ConvTranspose2d, modules.Convolution)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_modules_hooks(kind):
    layer = nn.Linear(1, 1)
    assert not modules.has_hooks(layer)
    getattr(layer, f"register_{kind}_hook")(print)
    assert modules.has_hooks(layer)


def test_a_parameters_backward_hooks():
    (layer := nn.Linear(1, 1)).bias.register_hook(print)
    assert modules.has_hooks(layer)


def test_orig_mod():
    assert not modules.is_compiled(model := nn.Sequential(nn.Linear(1, 1)))
    assert modules.is_compiled(torch.compile(model, backend="eager"))


def test_modules():
    layer = nn.ReLU()
    assert modules.children_by_name(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_reversed_padding_repeated_twice():
    layer = nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode="reflect")
    assert modules.mode_padding(layer) == [2, 2, 1, 1]


def test_conv_forward():
    layer, x = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular"), torch.tensor([[1.0, 2, 3]])
    assert modules.convolve(layer, x, torch.ones(1, 1, 3), None).tolist() == [[6, 6, 6]]


def test_version():
    before = modules.writes_to(x := torch.zeros(1))
    assert modules.writes_to(x.add_(1).mul_(2)) == before + 2
