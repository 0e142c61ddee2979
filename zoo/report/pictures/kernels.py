"""The kernels that continuous convolutions have learned."""

import torch
from torch import Tensor

from zoo.layers import ContinuousConv
from zoo.report.pictures.canvas import Figures, colour_bar, panels
from zoo.report.pictures.names import font_families, labels_of
from zoo.report.results import Outcome

_LAYERS, _KERNELS, _STEPS = 3, 6, 41


def learned_kernels(outcomes: list[Outcome]) -> Figures:
    network = outcomes[0]
    modules = network.task.model.named_modules()
    layers = [(name, layer) for name, layer in modules if isinstance(layer, ContinuousConv)]
    layers = [(name, layer) for name, layer in layers if layer.dim > 1][:_LAYERS]
    if network.row.predictor != "network" or not layers:
        return
    unit = getattr(network.data, "unit", "data units")
    if getattr(network.data.model_transform, "normalize", False):
        unit = "cloud radii"
    figure, rows = panels(len(layers), _KERNELS, 1.75, 1.75)
    labels = labels_of([name or "model" for name, _ in layers], 20)
    for row, label, (_, layer) in zip(rows, labels, layers, strict=True):
        names = ("outwards", "around", "z") if layer.radial else "xyz"
        planes = [1] if layer.dim == 2 else [1, 2]
        kernels = torch.stack([_slice(layer, axis) for axis in planes])
        strongest = kernels.var((0, 1, 2)).argsort(descending=True)[: _KERNELS // len(planes)]
        limit = kernels[..., strongest].abs().max().item()
        ticks = [float(f"{0.7 * sign * layer.scale:.1g}") for sign in (-1, 1)]
        axes = row[: len(strongest) * len(planes)]
        for ax in row[len(axes) :]:
            ax.axis("off")
        shown = ((pair, plane) for pair in strongest.tolist() for plane in range(len(planes)))
        for ax, (pair, plane) in zip(axes, shown, strict=True):
            image = ax.imshow(
                kernels[plane, ..., pair].numpy(), "RdBu_r", vmin=-limit, vmax=limit,
                origin="lower", extent=(-layer.scale, layer.scale) * 2,
            )  # fmt: skip
            source, target = divmod(pair, layer.out_channels)
            title = f"{label}\nchannel {source} to {target}"
            ax.set_title(title, size=8, family=font_families([label]))
            ax.set_xlabel(f"{names[0]} ({unit})", labelpad=0, size=8)
            ax.set_ylabel(f"{names[planes[plane]]} ({unit})", labelpad=0, size=8)
            ax.set(xticks=ticks, yticks=ticks)
            ax.tick_params(labelsize=7)
        colour_bar(axes[-1], image, "weight")
    yield (
        f"Kernels of the {network.label}: in each layer the ones that vary most, cut through the "
        "window's centre. The axes are the offset: the output point minus its neighbour.",
        figure,
    )


@torch.no_grad()
def _slice(layer: ContinuousConv, axis: int) -> Tensor:
    """The kernel on the plane of x and that axis: [axis, x, pairs of channels]."""
    steps = torch.linspace(-layer.scale, layer.scale, _STEPS)
    offsets = torch.zeros(_STEPS, _STEPS, layer.dim)
    offsets[..., 0], offsets[..., axis] = steps, steps[:, None]
    return layer.kernel(offsets.to(layer.mix.weight.device)).flatten(2).float().cpu()
