import torch

from zoo.internals.operators import is_torch_operator


def test_is_torch_operator():
    assert is_torch_operator(torch.tanh)
    assert not is_torch_operator(abs)
