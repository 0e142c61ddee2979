"""The fitted quadrature: nodes by greedy selection, and weights by least squares."""

import torch
from torch import Tensor

from zoo.layers.perceptron import Affine, Hidden, Perceptron
from zoo.resampling.samples import in_chunks, spread, varies

_MOST_NODES = 2048
_SELECTING_SAMPLES = 4096
_SELECTING_RIDGE, _RIDGE = 1e-4, 1e-8  # of a unit's variance


def fitted(
    wide: Perceptron, width: int, x: Tensor, outputs: Tensor, nodes_per_piece: int = 4
) -> Perceptron:
    """Return the network of the best `width` nodes in each layer, or of all that a layer has.

    Nodes are chosen from the last layer to the first, so that each layer serves only the nodes
    that are kept after it. Weights are then fitted from the first layer on, aiming at the wide
    network's pre-activations, so that each layer makes up for the error of those before it.

    Args:
        wide: The network.
        width: Nodes in each layer.
        x: Samples in a random order, `[n, inputs]`.
        outputs: The network's for them, `[n, outputs]`.
        nodes_per_piece: Of the grid of z from which a continuous layer's nodes are chosen.
    """
    grids = [_candidates(layer, width, nodes_per_piece) for layer in wide.hidden]
    nodes = _chosen_nodes(wide, grids, width, x[: max(_SELECTING_SAMPLES, 8 * width)], outputs)

    def pre_activations(features: Tensor) -> Tensor:
        values = [nodes[0](features)]
        for layer, following in zip(wide.hidden, nodes[1:], strict=False):
            features = layer(features)
            values.append(following(features))
        return torch.cat(values, 1)

    u, *targets = in_chunks(pre_activations, x).split([len(own.bias) for own in nodes], 1)
    affines = nodes[:1]
    for layer, target in zip(wide.hidden, [*targets, outputs], strict=True):
        units = layer.activate(u)
        affines.append(least_squares(units, target))
        u = affines[-1](units)
    return wide.with_affines(affines)


def least_squares(units: Tensor, targets: Tensor, ridge: float = _RIDGE) -> Affine:
    """Return the affine map from the units' values that is nearest to the targets."""
    scales = varies(units) / spread(units).double()
    mean, aim = units.double().mean(0), targets.double().mean(0)
    standard = (units - mean) * scales
    gram = standard.T @ standard
    gram.diagonal().add_(ridge * len(units))
    weight = torch.linalg.solve(gram, standard.T @ (targets - aim)).T * scales
    return Affine(weight.to(units), (aim - weight @ mean).to(units))


def select(units: Tensor, targets: Tensor, count: int) -> Tensor:
    """Choose columns one by one, each the one that most lowers the least-squares error.

    This is a Cholesky factorisation of the units' correlations, whose next pivot j has the largest
    |covariance of j with the residual|^2 / (variance of j beside the chosen). So a dead unit, or
    the duplicate of a chosen one, comes last.
    """
    standard = (units - units.mean(0)).mul_(varies(units) / spread(units) / len(units) ** 0.5)
    gram, cross = standard.T @ standard, standard.T @ (targets - targets.mean(0))
    gram.diagonal().add_(_SELECTING_RIDGE)
    left, factor = gram.diagonal().clone(), gram.new_zeros(count, len(gram))
    chosen = torch.zeros(count, dtype=torch.long, device=gram.device)
    for step in range(count):
        gains = torch.linalg.vector_norm(cross, dim=1).square() / left
        chosen[step] = best = gains.index_fill_(0, chosen[:step], -1).argmax()
        pivot = left[best].sqrt()
        factor[step] = column = (gram[best] - factor[:step, best] @ factor[:step]) / pivot
        cross.addr_(column, cross[best] / pivot, alpha=-1)
        left = (left - column.square()).clamp_(min=_SELECTING_RIDGE)
    return chosen.sort().values


def _chosen_nodes(
    wide: Perceptron, grids: list[Affine], width: int, x: Tensor, outputs: Tensor
) -> list[Affine]:
    """Return for each layer the map from its wide input to its chosen nodes."""
    inputs = [x]
    for layer in wide.hidden[:-1]:
        inputs.append(layer(inputs[-1]))
    targets, nodes = outputs[: len(x)] / spread(outputs), list[Affine]()
    for layer, own, features in reversed(list(zip(wide.hidden, grids, inputs, strict=True))):
        if len(own.bias) > width:
            own = own.rows(select(layer.activate(own(features)), targets, width))
        nodes.insert(0, own)
        if layer is not wide.hidden[0]:  # a pre-activation counts as much as its unit then does
            u = own(features)
            units = layer.activate(u)
            weight = least_squares(units, targets, _SELECTING_RIDGE).weight
            targets = u * (weight.norm(dim=0) * spread(units) / spread(u))
    return nodes


def _candidates(layer: Hidden, width: int, nodes_per_piece: int) -> Affine:
    """Return a finite layer's units, or a fine grid of z."""
    grid = max(min(nodes_per_piece * layer.size, _MOST_NODES), layer.size, width)
    return layer.quadrature(layer.size if layer.is_finite else grid)[0]
