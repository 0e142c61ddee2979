import torch
from torch_geometric.data import Batch, Data

from zoo.internals.pyg import with_join_record


def test_a_batch_is_parted_by__num_graphs__slice_dict_and__inc_dict():
    pos = torch.rand(5, 3)
    theirs = Batch.from_data_list([Data(pos=pos[:2]), Data(pos=pos[2:])])
    slices, increments = {"pos": torch.tensor([0, 2, 5])}, {"pos": torch.zeros(2).long()}
    ours = with_join_record(Batch(pos=pos, batch=theirs.batch), 2, slices, increments)
    for name in "_num_graphs", "_slice_dict", "_inc_dict":
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), msg=name)
    assert torch.equal(ours.to_data_list()[1].pos, pos[2:])
