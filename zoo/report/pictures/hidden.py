"""The two functions of z that a continuous hidden layer has learned."""

import torch
from torch import Tensor

from zoo.layers.continuous_hidden import ContinuousHidden, continuous_layers
from zoo.report.pictures.canvas import Figures, panels
from zoo.report.results import Outcome

_LAYERS, _CURVES, _POINTS = 3, 3, 1024
_STYLES = "-", "--", ":"


def weights_and_densities(outcomes: list[Outcome]) -> Figures:
    network = outcomes[0]
    layers = continuous_layers(network.task.model) if network.row.predictor == "network" else []
    if not layers:
        return
    figure, rows = panels(min(len(layers), _LAYERS), 2, 3.6, 1.9)
    reaches = [_reach(layer) for layer in layers[:_LAYERS]]
    for number, (row, layer, reach) in enumerate(zip(rows, layers, reaches, strict=False), 1):
        z = reach * (torch.arange(_POINTS) + 0.5) / _POINTS
        with torch.no_grad():
            functions = layer.weight_at(z)[:, :-1], layer.density_at(z)
        names = zip(("W(z)", "a(z)"), ("input", "output"), strict=True)
        for ax, values, (name, side) in zip(row, functions, names, strict=True):
            values = values.float().cpu()
            for column, style in zip(_largest(values), _STYLES, strict=False):
                ax.plot(z, values[:, column], style, linewidth=1.1, label=f"{side} {column}")
            ax.set(xlabel="z", ylabel=f"{name}, layer {number}", xlim=(0, reach))
            ax.legend(
                loc="lower left", bbox_to_anchor=(0, 1), ncols=_CURVES, borderpad=0, fontsize=8
            )
    caption = (
        f"The weight function W(z) and the output density a(z) of the {network.label}'s continuous "
        "layers, each in its largest components."
    )
    if min(reaches) < 1:
        caption += " Where they vary too fast to be drawn whole, only their start is shown."
    yield caption, figure


def _reach(layer: ContinuousHidden) -> float:
    """The part of [0, 1] that holds as many independent values as a panel can tell apart."""
    if layer.basis:
        return min(50 * layer.basis.length, 1.0)
    return min(32 * float(layer.refinement or 1) / layer.pieces, 1.0)


def _largest(values: Tensor) -> list[int]:
    return sorted(values.square().sum(0).argsort(descending=True)[:_CURVES].tolist())
