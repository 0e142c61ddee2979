"""PyG's GCNConv is a Linear layer after the normalised adjacency matrix."""

import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.point_ops import Propagated
from zoo.kernels.program.priors import GCN_CONV
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Argument, Known, Signal, require_channels, resolved
from zoo.kernels.program.steps import Side


@kernel_rule(GCN_CONV)
def gcn_conv(
    call: Call, x: Signal | Known, edge_index: Argument, edge_weight: Argument = None
) -> Signal:
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    layer, x = call.target, x.along(1)
    if layer.aggr not in ("add", "sum") or layer.cached:
        raise NoTwinError("only aggr='add' with cached=False has a rule")
    require_channels(x, layer.lin.weight.shape[1])

    @formula("gcn_adjacency")
    def adjacency(side: Side, nodes: int) -> Tensor:
        edges, weights = resolved((edge_index, edge_weight), side)
        if layer.normalize:
            options = layer.improved, layer.add_self_loops, layer.flow, torch.float64
            edges, weights = gcn_norm(edges, weights, nodes, *options)
        matrix = torch.zeros(nodes, nodes, dtype=torch.float64, device=side.device)
        weights = matrix.new_ones(edges.shape[1]) if weights is None else weights.to(matrix)
        matrix.index_put_(tuple(edges), weights, accumulate=True)
        return matrix.T if layer.flow == "source_to_target" else matrix

    return call.weighted(x.through(Propagated(adjacency)), layer, layer.out_channels, "lin.weight")
