import pytest
import torch

from zoo.kernels.backends import products
from zoo.kernels.backends.products import inner, inner_lower, normal_product

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [3, 150])
def test_inner_products_are_those_of_float64(layout, rows):
    a, b = map(LAYOUTS[layout], (torch.randn(2, rows, 201), torch.randn(203, 201)))
    torch.testing.assert_close(inner(a, b), (a.double() @ b.double().T).float(), atol=1e-4, rtol=0)


def test_a_triangular_product_skips_only_zeros():
    a, lower = torch.randn(40, 1100), torch.randn(1100, 1100).tril()
    torch.testing.assert_close(inner_lower(a, lower), a @ lower.T, atol=1e-3, rtol=0)


def test_gradients_pass():
    a, b = torch.randn(300, 200, requires_grad=True), torch.randn(200, 200)
    inner(a, b).sum().backward()
    torch.testing.assert_close(a.grad[0], b.sum(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("least", [0, torch.inf], ids=["compiled", "plain"])
@pytest.mark.parametrize(("size", "count"), [(70, 1), (4200, 7), (4210, 10)])
def test_a_normal_product_is_that_of_float64(least, size, count, monkeypatch):
    monkeypatch.setattr(products, "_LARGE_PASS", least)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    pieces = [(torch.randn(rows, 4210).half(), 1 / rows) for rows in (1, 4, 53)]
    v = torch.randn(size, count)
    stacked = torch.cat([x[:, :size].double() * weight**0.5 for x, weight in pieces])
    expected = stacked.T @ (stacked @ v.double())
    assert (normal_product(pieces, v) - expected).norm() < 1e-5 * expected.norm()
