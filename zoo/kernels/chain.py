"""Finds muP's ratios of widths from the way that a model's layers feed one another."""

from torch import fx, nn

from zoo.internals.modules import Convolution
from zoo.kernels.inspecting import TRACING, unwrapped_copy
from zoo.layers.continuous_hidden import ContinuousHidden
from zoo.layers.mup import Ratios, is_bare, own_parameters

_MEND = "Pass base=, the same model at the width on which you tune."


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_ours = type(m).__module__.startswith("zoo.layers")
        return is_ours or _has_weights(m) or super().is_leaf_module(m, module_qualified_name)


def ratios_along(model: nn.Module, base_width: int) -> dict[str, Ratios]:
    """Take the outputs of every layer but the last to widen, from `base_width` channels.

    Raises:
        ValueError: The message names the layer whose role cannot be told.
    """
    calls = _calls(model)
    mixing = [node for node, (_, layer) in calls.items() if _outputs(layer)]
    last = [node for node in mixing if _after(node).isdisjoint(mixing)]
    if len(last) > 1:
        first, second = (calls[node][0] for node in last[:2])
        raise ValueError(f"muP cannot tell whether {first!r} and {second!r} widen. {_MEND}")
    ratios: dict[str, Ratios] = {}
    wide: dict[fx.Node, float | None] = {}  # the ratio of a value's channels, None for the data's
    for node in last[0].graph.nodes if last else ():
        fan_in = max(filter(None, map(wide.get, node.all_input_nodes)), default=None)
        wide[node] = fan_in
        if node not in calls:
            continue
        path, layer = calls[node]
        if outputs := _outputs(layer):
            wide[node] = 1.0 if node in last else outputs / base_width
        own = _of_layer(layer, fan_in or 1.0, wide[node] or 1.0, base_width)
        for name, found in own.items():
            if ratios.setdefault(f"{path}.{name}".lstrip("."), found) != found:
                raise ValueError(f"muP cannot scale {path!r}, which is called on two widths")
    for path, layer, _ in own_parameters(model):
        if path not in ratios:
            kind = type(layer).__name__
            raise ValueError(f"muP cannot tell how {path!r} ({kind}) widens. {_MEND}")
    return ratios


def _calls(model: nn.Module) -> dict[fx.Node, tuple[str, nn.Module]]:
    """Return the calls of layers in a traced copy, each with the layer's path."""
    copy, tracer = unwrapped_copy(model, {id(w): w for w in model.parameters()}), _Tracer()
    is_one_layer = tracer.is_leaf_module(copy, "")
    try:
        with TRACING:
            graph = tracer.trace(nn.Sequential(copy) if is_one_layer else copy)
    except Exception as error:  # the user's own code, which may fail in any way
        name = type(model).__name__
        raise ValueError(f"muP cannot follow the layers of {name}: {error}. {_MEND}") from error
    nodes = (node for node in graph.nodes if node.op == "call_module")
    paths = {node: "" if is_one_layer else str(node.target) for node in nodes}
    return {node: (path, model.get_submodule(path)) for node, path in paths.items()}


def _of_layer(layer: nn.Module, fan_in: float, fan_out: float, base: int) -> dict[str, Ratios]:
    """Return the ratios of a layer's parameters, or none for a layer that is not known."""
    if isinstance(layer, ContinuousHidden):
        pieces = 1.0 if layer.basis else layer.pieces / base
        found = {name: Ratios() for name, _ in layer.named_parameters()}  # those of z alone
        found |= {"knots.weight": Ratios(fan_in, pieces), "knots.bias": Ratios(1.0, pieces)}
        found |= {"readout.weight": Ratios(pieces, fan_out), "readout.bias": Ratios(1.0, fan_out)}
        return found if layer.kind != "function" or fan_in == 1 else {}
    own = dict(layer.named_parameters(recurse=False))
    if _outputs(layer):
        fan_in = 1.0 if isinstance(layer, nn.Embedding) else fan_in
        return {"weight": Ratios(fan_in, fan_out), "bias": Ratios(1.0, fan_out)}
    is_by_channel = isinstance(layer, Convolution | nn.LayerNorm) or all(
        weight.ndim == 1 for weight in own.values()
    )
    return dict.fromkeys(own, Ratios(1.0, fan_out)) if is_by_channel else {}


def _outputs(layer: nn.Module) -> int | None:
    """Return the output channels of a layer that mixes its input's, as a depthwise one does not."""
    if isinstance(layer, Convolution):
        return None if layer.groups == layer.in_channels > 1 else layer.out_channels
    if isinstance(layer, ContinuousHidden):
        return layer.readout.out_features
    if isinstance(layer, nn.Embedding):
        return layer.embedding_dim
    return layer.out_features if isinstance(layer, nn.Linear) else None


def _has_weights(layer: nn.Module) -> bool:
    return not is_bare(layer) and next(layer.parameters(recurse=False), None) is not None


def _after(node: fx.Node) -> set[fx.Node]:
    found, waiting = set[fx.Node](), [node]
    while waiting:
        new = waiting.pop().users.keys() - found
        found |= new
        waiting += new
    return found
