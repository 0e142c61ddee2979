"""A chain of torch's own layers, described by plain values so that a file can build it again."""

from collections.abc import Sequence

from torch import nn

from zoo.errors import suggest
from zoo.layers.activations import Erf, Sine

SEQUENTIAL = "sequential"
"""What a model file calls such a chain."""
StockLayer = tuple[object, ...]
"""The name of a layer's class, and then its arguments, such as `("LeakyReLU", 0.1)`."""

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "celu": nn.CELU,
    "elu": nn.ELU,
    "erf": Erf,
    "gelu": nn.GELU,
    "hardsigmoid": nn.Hardsigmoid,
    "hardswish": nn.Hardswish,
    "hardtanh": nn.Hardtanh,
    "leaky_relu": nn.LeakyReLU,
    "log_sigmoid": nn.LogSigmoid,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "sin": Sine,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "tanh": nn.Tanh,
}
"""By the name of the function that each calls."""
_OTHERS = nn.Linear, nn.Flatten, nn.Unflatten, nn.Softmax, nn.LogSoftmax
_CLASSES = {kind.__name__: kind for kind in (*ACTIVATIONS.values(), *_OTHERS)}


def stock_layer(layer: StockLayer) -> nn.Module:
    """Build the described layer."""
    name, *arguments = layer
    if name not in _CLASSES:
        raise ValueError(f"There is no stock layer {name!r}. {suggest(str(name), _CLASSES)}")
    return _CLASSES[str(name)](*arguments)


def sequential(in_features: int, layers: Sequence[StockLayer]) -> nn.Sequential:
    """Build the described chain, which remembers its description as a registered model does.

    A Linear layer's one argument is its number of outputs.
    """
    model, size = nn.Sequential(), in_features
    for layer in layers:
        module = stock_layer(("Linear", size, layer[1]) if layer[0] == "Linear" else layer)
        model.append(module)
        size = getattr(module, "out_features", size)
    vars(model)["_origin"] = SEQUENTIAL, {"in_features": in_features, "layers": list(layers)}
    if isinstance(model[0], nn.Linear):
        vars(model)["view"] = "vector"
    return model
