"""PyG's private record of how a `Batch` was joined."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch_geometric.data import Batch


def with_join_record(
    batch: "Batch", count: int, slices: dict[str, object], increments: dict[str, object]
) -> "Batch":
    """Return a batch that was built by hand, with what `batch[i]` and `to_data_list` need.

    Args:
        count: Its number of samples.
        slices: By attribute, the row at which each sample starts, and the last one's end.
        increments: By attribute, what was added to each sample's values.
    """
    batch._num_graphs, batch._slice_dict, batch._inc_dict = count, slices, increments
    return batch
