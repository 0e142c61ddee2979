import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from zoo.internals import autograd


def functions_called_by(work):
    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.append(func)
            return func(*args, **kwargs or {})

    called = []
    with Noting():
        work()
    return called


def test_pack_padded_sequence():
    called = functions_called_by(lambda: nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1), [2]))
    assert autograd.pack_padded_sequence in called


def test_weight_norm():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    assert autograd.weight_norm in functions_called_by(lambda: layer.weight)


def test_is_view():
    x = torch.ones(2)
    assert (autograd.is_view(x), autograd.is_view(x[:1])) == (False, True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_flat_weights_names():
    assert autograd.is_recurrent(torch.jit.script(nn.GRU(1, 1)))
    assert not autograd.is_recurrent(nn.Linear(1, 1))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_function_and_checkpoint_hook(use_reentrant):
    def counted(x):
        calls.append(x)
        return x.sin()

    calls, x = [], torch.ones(2, requires_grad=True)
    with autograd.without_checkpoints():
        y = checkpoint(counted, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert len(calls) == 1
