"""No Gram matrix is computed in TF32 or under autocast, whatever the user has set."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.data import Batch, Data

import zoo
from zoo.kernels.ieee import ieee_float32
from zoo.models import MLP, PCCN, ConvNet, OperatorNetwork

BACKENDS = torch.backends
FLAGS = BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.matmul
PRODUCTS = "mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution", "convolution_backward"


def precisions():
    return [flag.fp32_precision for flag in FLAGS]


class Products(TorchDispatchMode):
    """Notes each product, and whether a GPU or autocast would have narrowed it."""

    def __init__(self):
        super().__init__()
        self.narrowed = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in PRODUCTS and not args[0].is_meta:
            is_ieee = args[0].dtype == torch.float32 and set(precisions()) <= {"none", "ieee"}
            self.narrowed.append(not (is_ieee or args[0].dtype == torch.float64))
        return op(*args, **kwargs or {})


@pytest.fixture
def lowest_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def convnet():
    return ConvNet((2, 4, 4), 2, width=8, depth=2)


def images():
    return torch.randn(3, 2, 4, 4)


def clouds():
    return Batch.from_data_list([Data(pos=torch.rand(20, 3), x=torch.rand(20, 3)) for _ in "ab"])


def point_network():
    return PCCN(3, 1, width=8, points=(6, 3), k=4, norm="plain-layer", pooling="mean")


def operator():
    return OperatorNetwork(1, 1, width=4, depth=1, modes=3)


CASES = {
    "plain": lambda: (zoo.infinite_width(convnet(), backend="plain"), images()),
    "vectors": lambda: (zoo.infinite_width(MLP(5, 2)), torch.randn(3, 5)),
    "functions": lambda: (zoo.infinite_width(operator()), torch.randn(3, 1, 16)),
    "clouds": lambda: (zoo.infinite_width(point_network(), rank=4), clouds()),
    "monte carlo": lambda: (zoo.infinite_width(convnet, method="monte_carlo", samples=2), images()),
    "empirical": lambda: (partial(zoo.empirical_ntk, convnet()), images()),
}


@pytest.mark.usefixtures("lowest_precision")
@pytest.mark.parametrize("name", CASES)
def test_no_product_is_narrowed(name):
    kernel, x = CASES[name]()
    before = precisions()
    with torch.autocast("cpu"), Products() as products:
        kernel(x)
        assert torch.is_autocast_enabled("cpu")
    assert products.narrowed
    assert not any(products.narrowed)
    assert precisions() == before
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.usefixtures("lowest_precision")
def test_the_fused_back_end_keeps_its_bits():
    kernel, x = zoo.infinite_width(convnet(), backend="fused"), images()
    with torch.autocast("cpu"):
        narrowed = torch.stack(kernel(x))
    torch.set_float32_matmul_precision("highest")
    assert torch.equal(narrowed, torch.stack(kernel(x)))


def test_an_inherited_flag_is_still_inherited_after_an_error(request):
    # cuDNN's flags end up inherited too, with which a later test's `cudnn.flags` would fail.
    request.addfinalizer(partial(setattr, BACKENDS.cudnn, "allow_tf32", True))
    BACKENDS.cuda.matmul.fp32_precision = "none"
    with BACKENDS.flags(fp32_precision="tf32"):
        with pytest.raises(KeyError, match="ieee"), ieee_float32():
            raise KeyError(BACKENDS.cuda.matmul.fp32_precision)
        assert BACKENDS.cuda.matmul.fp32_precision == "tf32"
    assert BACKENDS.cuda.matmul.fp32_precision == "none"
