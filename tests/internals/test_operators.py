import pytest
import torch

from zoo.internals.operators import is_torch_operator, onednn_linear


def test_is_torch_operator():
    assert is_torch_operator(torch.tanh)
    assert not is_torch_operator(abs)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_linear():
    x, weight = torch.randn(3, 5), torch.randn(4, 5)
    torch.testing.assert_close(onednn_linear(x, weight), x @ weight.T)
