import pytest
import torch
from torch_geometric.data import Batch, Data

from zoo.data import batches

Y = torch.arange(3)
X = torch.arange(12.0).reshape(3, 1, 4)
GRAPHS = [
    Data(pos=X[n].T[: n + 2], edge_index=torch.tensor([[0], [n + 1]]), y=Y[n : n + 1]) for n in Y
]
LOADED = {
    "tensor": [X, Y],
    "mapping": ({"values": X, "points": (torch.arange(4.0),), "weights": torch.ones(4)}, Y, X),
    "PyG": Batch.from_data_list(GRAPHS),
}


@pytest.mark.parametrize("container", LOADED)
def test_each_container_counts_takes_and_joins_its_samples(container):
    batch = batches.unpack(LOADED[container])
    assert (batch.count, batch.targets.tolist()) == (3, Y.tolist())
    parts = list(batches.split(batch.inputs, 2))
    assert list(map(batches.count, parts)) == [2, 1]
    whole = batches.of(batches.join(parts))
    assert whole.kind == batch.kind
    torch.testing.assert_close(whole.tensors(), batch.tensors(), rtol=0, atol=0)
    assert torch.equal(batches.values_of(batch.map_values(torch.neg)), -batch.values)


@pytest.mark.parametrize("container", LOADED)
def test_inputs_hold_no_targets(container):
    batch = batches.unpack(LOADED[container])
    alone = batches.unpack(batch.inputs)
    assert batch.has_targets
    assert not alone.has_targets
    with pytest.raises(ValueError, match="no `y`"):
        alone.targets  # noqa: B018


def test_functions_have_weights():
    assert batches.unpack(LOADED["mapping"]).weights is X
