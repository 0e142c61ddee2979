"""PyG's convolutions that aggregate neighbours by a sum or a mean: a matrix over the nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.maps import Reweighting
from zoo.kernels.program.point_ops import Propagated
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Argument, Known, Signal, resolved
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.rules.norms import divided
from zoo.kernels.rules.points import adjacency_matrix, mean_pool
from zoo.kernels.rules.sums import add

_CONVOLUTIONS = "torch_geometric.nn.conv"


@kernel_rule(f"{_CONVOLUTIONS}.sage_conv.SAGEConv")
def sage_conv(call: Call, x: Signal | Known, edge_index: Argument) -> Signal:
    layer = call.target
    messages = call.apply(nn.ReLU(), call.apply(layer.lin, x)) if layer.project else x
    y = call.apply(layer.lin_l, _aggregated(layer, messages, edge_index))
    if layer.root_weight:
        y = add(call._replace(target=torch.add), y, call.apply(layer.lin_r, x))
    if not layer.normalize:
        return y
    return divided(y, 1e-24 / layer.out_channels, False).scaled(layer.out_channels**-0.5)


@kernel_rule(f"{_CONVOLUTIONS}.graph_conv.GraphConv")
def graph_conv(
    call: Call, x: Signal | Known, edge_index: Argument, edge_weight: Argument = None
) -> Signal:
    layer = call.target
    y = call.apply(layer.lin_rel, _aggregated(layer, x, edge_index, edge_weight))
    return add(call._replace(target=torch.add), y, call.apply(layer.lin_root, x))


@kernel_rule(f"{_CONVOLUTIONS}.gin_conv.GINConv")
def gin_conv(call: Call, x: Signal | Known, edge_index: Argument) -> Signal:
    layer = call.target
    if layer.eps.requires_grad:
        raise NoTwinError("all channels share its trained eps, whose gradient has no limit")
    y = _aggregated(layer, x, edge_index, own=1 + float(layer.eps))
    for part in layer.nn if type(layer.nn) is nn.Sequential else [layer.nn]:
        y = call.apply(part, y)
    return y


@formula("counted")
@dataclass(frozen=True, eq=False)
class Counted(Reweighting):
    """Multiplies each graph's mean by the number of its nodes."""

    groups: Callable[[Side], Tensor]

    def factors(self, side: Side, step: Step) -> Tensor:
        return self.groups(side).bincount().double()[None]


@kernel_rule("torch_geometric.nn.pool.glob.global_add_pool")
def add_pool(call: Call, x: Signal, batch: Argument) -> Signal:
    return mean_pool(call, x, batch).then(Counted(lambda side: resolved(batch, side)))


def _aggregated(
    layer: Any,
    x: Signal | Known,
    edge_index: Argument,
    edge_weight: Argument = None,
    own: float = 0.0,
) -> Signal:
    """Each node's neighbours, summed or averaged as the layer does, and `own` times itself."""
    if layer.aggr not in ("add", "sum", "mean"):
        raise NoTwinError(f"only a sum or a mean of the neighbours is linear, not {layer.aggr!r}")
    is_mean, flow = layer.aggr == "mean", layer.flow

    @formula("aggregation")
    def aggregation(side: Side, nodes: int) -> Tensor:
        edges, weights = resolved((edge_index, edge_weight), side)
        matrix = adjacency_matrix(edges, weights, nodes, flow)
        if is_mean:
            matrix /= adjacency_matrix(edges, None, nodes, flow).sum(1, keepdim=True).clamp(min=1)
        matrix.diagonal().add_(own)
        return matrix

    return x.along(1).through(Propagated(aggregation))
