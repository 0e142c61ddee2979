"""Each sample's gradient, in factors that come from each layer's inputs and output gradients.

The two stay apart where they are fewer numbers than their product, as for a Linear layer or a
convolution on few pixels. Otherwise it is formed, for that layer alone. Parameters that no such
layer accounts for take a backward pass for each sample. So do all, through the whole batch, where
the samples of a batch affect each other.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.jit import ScriptModule
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.internals.autograd import is_view
from zoo.internals.pytree import tree_leaves, tree_map
from zoo.kernels.finite.contraction import Factors, products
from zoo.kernels.inspecting import backward_nodes
from zoo.kernels.program.filters import Filter, windows
from zoo.layers.functions.mixing import Mixing
from zoo.layers.functions.pointwise import Pointwise
from zoo.layers.gaussian import Gaussian, GaussianConv2d, GaussianLinear

Pullback = Callable[[Tensor], Factors]
Call = tuple[nn.Module, Tensor, GradientEdge]
"""A layer, its input, and its output's place in the graph."""

_ACTIVATIONS = 2**22  # of the samples that run at once: few enough to stay near the cache
_LAYERS = (
    *(nn.Linear, GaussianLinear, nn.Conv1d, nn.Conv2d, GaussianConv2d, nn.Conv3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.Embedding),
)
_REORDERING = ("Index", "Gather", "Scatter", "Take", "Stack")  # names of backward steps


def of_samples(factors: list[Factors], samples: slice) -> list[Factors]:
    """Return views of some samples' factors."""
    return tree_map(lambda rows: rows[samples], factors)


class Irregular(Exception):
    """A layer's inputs and output gradients do not make up these samples' gradients."""


class Gradients:
    """`example` is a few samples, on which the factors are checked against a plain gradient.

    Attributes:
        layers: Those that go by their inputs and output gradients.
        size: The numbers in the factors of one sample and one output.
        widest: The most of those in one factor.
        is_coupled: A sample's output depends on the others, so gradients come by `of_outputs`.
    """

    def __init__(self, model: nn.Module, example: Inputs, is_coupled: bool = False) -> None:
        self.model, self.weights = model, [w for w in model.parameters() if w.requires_grad]
        if not self.weights:
            raise ValueError("The model has no parameter that requires a gradient")
        self.forget_layers()
        self.is_coupled = is_coupled
        probe = example if is_coupled else batches.take(example, slice(-1, None))
        sizes: list[int] = []
        with _hooked(
            (module for module in model.modules() if not isinstance(module, ScriptModule)),
            lambda _, __, out: sizes.extend(map(torch.numel, batches.tensors_of(out))),
        ):
            last = self._forward(probe)[0]
        self.outputs = last.numel() // batches.count(probe)
        self._activations = sum(sizes) // batches.count(probe) or self.size
        self._itemsize = self.weights[0].real.itemsize
        if is_coupled:  # a sample cannot run alone
            return
        y = self._forward(example)[0]
        if _has_samples_first(example, y, last):
            gap = (y.flatten()[-last.numel() :] - last.flatten()).abs().max()
            is_near = gap <= torch.finfo(y.dtype).eps ** 0.5 * y.abs().max()
            self.is_coupled = bool(y.isfinite().all() and not is_near)
            if not (self.is_coupled or batches.of(example).is_ragged or self._has_ties()):
                self._choose_layers(example)

    def forget_layers(self) -> None:
        """From now on every parameter takes a backward pass for each sample."""
        self.layers: list[nn.Module] = []
        self._is_apart: dict[nn.Module, bool] = {}
        self.size = sum(weight.numel() for weight in self.weights)
        self.widest, self._shared = max(weight.numel() for weight in self.weights), 0

    def factor_bytes(self, samples: int, outputs: int) -> int:
        """Return the memory of what `of` gives. Within one pass, all outputs share the inputs."""
        shared = self._shared if samples <= self._at_once(samples, outputs) else 0
        return samples * (shared + outputs * (self.size - shared)) * self._itemsize

    def passing_bytes(self, samples: int, outputs: int) -> int:
        """Return the memory that `of` takes beside its result, for a while."""
        if self.is_coupled:
            return 0
        part = min(samples, self._at_once(samples, outputs))
        return self.graph_bytes(part) + (self.factor_bytes(part, outputs) if part < samples else 0)

    def graph_bytes(self, samples: int) -> int:
        """Return about the memory of a forward and a backward pass."""
        return 2 * samples * self._activations * self._itemsize

    def of(self, x: Inputs, outputs: range) -> list[Factors]:
        """The factors of each of these outputs. After an `Irregular`, call `forget_layers`."""
        count = batches.count(x)
        if (at_once := self._at_once(count, len(outputs))) >= count:
            return self._of_part(x, outputs)
        return _joined((self._of_part(part, outputs) for part in batches.split(x, at_once)), count)

    def of_outputs(self, y: Tensor, outputs: range) -> list[Factors]:
        """The same from rows of a batch's outputs, each by a backward pass through all of it."""
        return [_stacked(list(y[:, output]), self.weights) for output in outputs]

    def _at_once(self, samples: int, outputs: int) -> int:
        if self.layers and self.size * outputs > 4 * self._activations:
            return samples  # joining parts would cost more than the cache saves
        return max(_ACTIVATIONS // self._activations, 1)

    def _of_part(self, x: Inputs, outputs: range) -> list[Factors]:
        try:
            return list(self._by_output(x, outputs))
        except Irregular:
            if batches.count(x) > 1:
                raise
        # A `squeeze()` takes the batch axis off a single sample.
        return of_samples(self._of_part(batches.join([x, x]), outputs), slice(1))

    def _choose_layers(self, example: Inputs) -> None:
        """Keeps the known layers if they give the right gradient, of a blend of all outputs.

        A weight that is also used outside its layer, or a batch that is not on axis 0, does not.
        """
        self.layers, count = list(_known_layers(self.model)), batches.count(example)
        readout = torch.linspace(1, 2, self.outputs)
        with suppress(Irregular):
            (factors,) = both = list(self._by_output(example, [readout]))
            y = _read(self._forward(example)[0].reshape(count, -1), readout)
            dtype = torch.promote_types(y.dtype, torch.float32)
            blend = torch.linspace(1, 3, count).to(y.device, dtype)  # tells the samples apart
            plain = _gradient((blend * y).sum(), self.weights)
            truth = sum(part.to(blend).square().sum() for part in plain)
            ours = blend @ products(both, both, [dict.fromkeys(factors, 1.0)], dtype)[0] @ blend
            if (ours - truth).abs() <= torch.finfo(y.dtype).eps ** 0.6 * truth:
                widths = [part[0].numel() for term in factors.values() for part in term]
                self.size, self.widest = sum(widths), max(widths)
                self._shared = sum(term[1][0].numel() for term in factors.values() if len(term) > 1)
                return
        self.forget_layers()

    def _by_output(self, x: Inputs, outputs: Sequence[int | Tensor]) -> Iterator[Factors]:
        count, covered = batches.count(x), {w for layer in self.layers for w in layer.parameters()}
        others = [weight for weight in self.weights if weight not in covered]
        if self.layers:
            y, calls = self._forward(x)
            layers = [layer for layer, _, _ in calls]
            if len(set(layers)) < len(layers) or any(len(a) != count for _, a, _ in calls):
                raise Irregular
            if not calls or y.numel() != count * self.outputs:
                raise Irregular
            y = y.reshape(count, -1)
            _require_in_order(_read(y, torch.linspace(1, 2, self.outputs)), calls)
        singles = [self._forward(one)[0].flatten() for one in batches.split(x, 1)] if others else []
        if any(len(single) != self.outputs for single in singles):
            raise ValueError("Every sample must have the same number of outputs")
        known = self._of_layers(y, outputs, calls) if self.layers else ({} for _ in outputs)
        for output, factors in zip(outputs, known, strict=True):
            if others:
                factors |= _stacked([_read(one, output) for one in singles], others)
            yield factors

    def _of_layers(
        self, y: Tensor, outputs: Sequence[int | Tensor], calls: list[Call]
    ) -> Iterator[Factors]:
        inputs, pullbacks = {layer: x for layer, x, _ in calls}, dict[nn.Module, Pullback]()
        for output in outputs:
            deltas = zip(inputs, _deltas(_read(y, output).sum(), calls), strict=True)
            used = {layer: delta for layer, delta in deltas if delta is not None}
            # Chosen once, so that the factors of all batches line up.
            self._is_apart = self._is_apart or {
                layer: _is_smaller_apart(layer, delta, self.outputs)
                for layer, delta in used.items()
            }
            if not used or list(self._is_apart) != list(used):  # as in a mixture of experts
                raise Irregular
            pullbacks = pullbacks or {k: _pullback(k, inputs[k], self._is_apart[k]) for k in used}
            yield dict(ChainMap(*(pullbacks[layer](delta) for layer, delta in used.items())))

    def _forward(self, x: Inputs) -> tuple[Tensor, list[Call]]:
        """The output, and each known layer with its input and its output's place in the graph."""
        calls = []

        def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if len(inputs) != 1:
                raise Irregular
            if output.requires_grad:
                # An in-place activation may follow, and would take a view out of the graph.
                output = output.clone() if is_view(output) else output
                calls.append((layer, inputs[0].detach(), get_gradient_edge(output)))
            return output

        with _hooked(self.layers, record):
            y = batches.call(self.model, x)
        return y, calls

    def _has_ties(self) -> bool:
        owned = [id(w) for module in self.model.modules() for w in module.parameters(recurse=False)]
        return len(set(owned)) < len(owned)


def _has_samples_first(example: Inputs, y: Tensor, last: Tensor) -> bool:
    """`y` is the example's output, and `last` that of its last sample, run alone."""
    if batches.of(example).is_ragged:
        return True
    if y.numel() != (count := batches.count(example)) * last.numel():
        raise ValueError(
            f"The model's output has shape {list(last.shape)} for 1 sample and "
            f"{list(y.shape)} for {count}. Axis 0 of its input must be the samples."
        )
    return last.shape in (y[:1].shape, y.shape[1:])


def _read(y: Tensor, output: int | Tensor) -> Tensor:
    """One output, or a weighted sum of all."""
    return y[..., output] if isinstance(output, int) else y @ output.to(y)


def _deltas(value: Tensor, calls: list[Call]) -> tuple[Any, ...]:
    edges = [edge for _, _, edge in calls]
    return torch.autograd.grad(value, edges, retain_graph=True, allow_unused=True)


def _require_in_order(y: Tensor, calls: list[Call]) -> None:
    """Row i of every layer must be sample i, which it is not where a model sorts by length."""
    if not any(node.name().startswith(_REORDERING) for node in backward_nodes(y)):
        return
    plain = _deltas(y.sum(), calls)
    blend = torch.linspace(1, 2, len(y)).to(y)
    for one, blended in zip(plain, _deltas((blend * y).sum(), calls), strict=True):
        if one is not None:
            gap = (blended.movedim(0, -1) - blend * one.movedim(0, -1)).abs().max()
            if gap > torch.finfo(y.dtype).eps ** 0.6 * blended.abs().max():
                raise Irregular


@contextmanager
def _hooked(layers: Iterable[nn.Module], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook, prepend=True))
        yield


def _gradient(value: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """As real vectors. A complex weight is two real ones."""
    parts = torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
    dense = (part.to_dense().resolve_conj() for part in parts)
    return [(torch.view_as_real(g) if g.is_complex() else g).flatten() for g in dense]


def _stacked(values: Sequence[Tensor], weights: Sequence[Tensor]) -> Factors:
    """The gradient of each sample's value, by a backward pass of its own."""
    matrices: list[Tensor] = []
    step = max(_ACTIVATIONS // sum(map(Tensor.numel, weights)), 1)  # rows that are held twice
    for start in range(0, len(values), step):
        gradients = (_gradient(value, weights) for value in values[start : start + step])
        by_weight = list(zip(*gradients, strict=True))
        matrices = matrices or [rows[0].new_empty(len(values), len(rows[0])) for rows in by_weight]
        for matrix, rows in zip(matrices, by_weight, strict=True):
            torch.stack(rows, out=matrix[start : start + step])
    return {id(w): (matrix,) for w, matrix in zip(weights, matrices, strict=True)}


def _joined(parts: Iterable[list[Factors]], count: int) -> list[Factors]:
    """Join the factors of `count` samples in all, and hold only one part beside the result."""
    whole, start = list[Factors](), 0
    for part in parts:
        whole = whole or tree_map(lambda rows: rows.new_empty(count, *rows.shape[1:]), part)
        samples = slice(start, start := start + len(tree_leaves(part)[0]))
        tree_map(Tensor.copy_, of_samples(whole, samples), part)
        del part  # before the next is made
    return whole


def _known_layers(module: nn.Module) -> Iterator[nn.Module]:
    weights = dict(module.named_parameters())
    is_plain = type(module) in _LAYERS and weights.keys() <= {"weight", "bias"}
    if any(weight.is_complex() for weight in weights.values()) or (
        isinstance(module, nn.Embedding) and (module.sparse or module.max_norm)
    ):
        is_plain = False
    if not (is_plain or isinstance(module, Mixing | Pointwise)):
        for child in module.children():
            yield from _known_layers(child)
    elif any(weight.requires_grad for weight in weights.values()):
        yield module


def _pullback(layer: nn.Module, inputs: Tensor, is_apart: bool) -> Pullback:
    """Return what turns the gradient of a layer's output into its parameters' factors."""
    if isinstance(layer, Pointwise):
        of_linear = _pullback(layer.linear, inputs.movedim(1, -1), is_apart)
        return lambda delta: of_linear(delta.movedim(1, -1))
    if not isinstance(layer, nn.Linear | nn.Conv2d):
        return partial(_by_vmap, layer, inputs)
    w_scale = b_scale = 1.0
    if isinstance(layer, Gaussian) and layer.prior.parameterization == "ntk":
        w_scale, b_scale = layer.deviations()
    inputs, is_linear = inputs if w_scale == 1 else w_scale * inputs, isinstance(layer, nn.Linear)
    if isinstance(layer, nn.Linear):
        inputs = _by_position(inputs)
    elif layer.weight.requires_grad:
        mode = layer.padding_mode.replace("zeros", "constant")
        inputs = F.pad(inputs, Filter.of(layer).sides, mode)
        inputs = _patches(layer, inputs) if is_apart else inputs.contiguous()

    def factors(delta: Tensor) -> Factors:
        rows, found = _by_position(delta if is_linear else delta.movedim(1, -1)), Factors()
        if layer.weight.requires_grad and is_apart:
            found[id(layer.weight)] = rows, inputs
        elif layer.weight.requires_grad:
            each = rows.mT @ inputs if is_linear else _filter_gradients(layer, inputs, delta)
            found[id(layer.weight)] = (each.flatten(1),)
        if layer.bias is not None and layer.bias.requires_grad:
            found[id(layer.bias)] = (b_scale * rows.sum(1),)
        return found

    return factors


def _is_smaller_apart(layer: nn.Module, delta: Tensor, outputs: int) -> bool:
    """Tell whether a layer's inputs and output gradients are fewer numbers than its gradients."""
    layer = layer.linear if isinstance(layer, Pointwise) else layer
    if not isinstance(layer, nn.Linear | nn.Conv2d) or getattr(layer, "groups", 1) > 1:
        return False
    outs, ins = layer.weight.flatten(1).shape
    positions = delta[0].numel() // outs
    return positions == 1 or positions * (outputs * outs + ins) < outputs * outs * ins


def _by_position(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1, x.shape[-1])


def _patches(layer: nn.Conv2d, padded: Tensor) -> Tensor:
    """Return what each output pixel reads, `[samples, pixels, filter's entries]`."""
    geometry = Filter.of(layer)
    x = windows(padded.movedim(1, -1), geometry.size, geometry.stride, geometry.dilation)
    return x.movedim(3, -1).flatten(3).flatten(1, 2)


def _filter_gradients(layer: Any, padded: Tensor, delta: Tensor) -> Tensor:
    """Return `[samples, weights]` from one convolution, in which each sample is a group."""
    count, (outputs, *filter_shape) = len(padded), layer.weight.shape
    geometry = Filter.of(layer)
    inputs, delta = (x.contiguous().flatten(0, 1)[None] for x in (padded, delta))
    options = geometry.stride, 0, geometry.dilation, count * layer.groups
    return conv2d_weight(inputs, (count * outputs, *filter_shape), delta, *options).view(count, -1)


def _by_vmap(layer: nn.Module, inputs: Tensor, delta: Tensor) -> Factors:
    weights = {name: w.detach() for name, w in layer.named_parameters() if w.requires_grad}

    def pulled_back(weights: dict[str, Tensor], one: Tensor, delta: Tensor) -> Tensor:
        return (torch.func.functional_call(layer, weights, one[None]) * delta).sum()

    with torch.no_grad():
        parts = torch.vmap(torch.func.grad(pulled_back), (None, 0, 0))(weights, inputs, delta)
    return {id(layer.get_parameter(name)): (part.flatten(1),) for name, part in parts.items()}
