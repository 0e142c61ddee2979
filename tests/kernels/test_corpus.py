"""The models of the corpus train, and get the twins that the manual says."""

import pytest

from tests.kernels.corpus import CORPUS
from zoo.data import batches


@pytest.mark.parametrize("name", CORPUS)
def test_every_trained_weight_has_a_gradient(name):
    build, inputs, _ = CORPUS[name]
    model = build(16)
    batches.call(model, inputs(4)).square().sum().backward()
    assert all(w.grad.isfinite().all() for w in model.parameters() if w.requires_grad)
