"""A model's forward pass as a `torch.fx` graph."""

import copy
import inspect
import operator
import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_arg
from torch.nn import functional as F

from zoo.data import batches
from zoo.errors import NoTwinError
from zoo.internals.fx import LocalTracer
from zoo.internals.modules import BatchNorm, has_hooks, is_wrapper
from zoo.kernels.inspecting import TRACING, InFloat64, doubled, unwrapped_copy, watched
from zoo.kernels.program.priors import Slot, carry
from zoo.kernels.program.registry import NEVER_KNOWN, RULES, key_of
from zoo.kernels.program.signal import flat

DROPOUTS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d
_BATCH_KEYS = ("values", "points", "queries", "weights", "x", "pos", "batch", "lengths")
_META = torch.device("meta")
"""Where the copy's weights are. In a graph, it stands for the batch's device."""


class _Tracer(LocalTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta["has_gradient"] = torch.is_grad_enabled()
        return super().proxy(node)

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        return (
            key_of(module) in RULES
            or isinstance(module, BatchNorm)
            or super().is_leaf_module(module, path)
        )

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        try:
            return super().call_module(module, forward, args, kwargs)
        except NoTwinError:
            raise
        except Exception as error:
            raise _untraceable(_label(self.path_of_module(module), module), error) from error


class _Slicing(InFloat64):
    """Records `buffer[:, : x.size(1)]`, for which torch would ask the size for its value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        index = flat(args[1:]) if func is Tensor.__getitem__ else ()
        if proxies := [part for part in index if isinstance(part, fx.Proxy)]:
            return proxies[0].tracer.create_proxy("call_function", operator.getitem, args, {})
        return super().__torch_function__(func, types, args, kwargs)


class Recording:
    """It keeps a copy of the model in float64, without the weights' values.

    Attributes:
        weighted: The nodes that depend on weights. The others are *known* from the input alone.
        drops_depth: The model has stochastic depth in training mode, which the copy has off. All
            channels share its mask, so with it the kernels would stay random at any width.
    """

    def __init__(self, model: nn.Module) -> None:
        _require_plain_weights(model)
        shells: dict[int, object] = {
            id(weight): nn.Parameter(weight.detach().to("meta"), weight.requires_grad)
            for weight in model.parameters()
        }
        for weight in filter(lambda value: isinstance(value, nn.Parameter), fixed(model).values()):
            shells[id(weight)] = nn.Parameter(weight.detach().clone(), requires_grad=False)
        for module in model.modules():  # `double` misses plain attributes
            for tensor in batches.tensors_of(vars(module)):
                if id(tensor) not in shells and tensor.is_floating_point():
                    shells[id(tensor)] = tensor.detach().to(torch.float64, copy=True)
        self.model = unwrapped_copy(model, shells).double()
        self.drops_depth = False
        for module in filter(_is_stochastic_depth, self.model.modules()):
            self.drops_depth |= module.training
            module.training = False
        with TRACING:
            self._root, self.graph, self._flags = _trace(self.model)
        self._is_one_layer = type(self._root) is nn.ModuleDict
        self._settle_devices_and_dtypes()
        self.weighted = self._weighted()

    def _weighted(self) -> set[fx.Node]:
        weighted: set[fx.Node] = set()
        for node in self.graph.nodes:
            target = self.target(node) if node.op.startswith("call") else None
            starts = (
                self.has_weights(node) or isinstance(target, BatchNorm) or target in NEVER_KNOWN
            )
            if starts or weighted.intersection(node.all_input_nodes):
                weighted.add(node)
        return weighted

    def _settle_devices_and_dtypes(self) -> None:
        """`h.device` and `weight.dtype` depend on no weight's value."""
        settled: dict[str, Any] = {"device": _META, "dtype": torch.float64}
        for node in self._weighted():
            if node.target is getattr and (name := str(node.args[1])) in settled:
                (source,) = node.all_input_nodes
                for user in list(node.users):
                    user.replace_input_with(node, settled[name])
                self.graph.erase_node(node)
                if source.op == "get_attr" and not source.users:
                    self.graph.erase_node(source)

    @property
    def is_ours(self) -> bool:
        """Our own models widen as a whole, and keep their samples apart."""
        return type(self.model).__module__.startswith("zoo.models")

    @property
    def takes_indices(self) -> bool:
        """Integer inputs are tokens or lengths, and not numbers to compute with."""
        return self.takes_tokens or any(node.target in NEVER_KNOWN for node in self.graph.nodes)

    @property
    def takes_tokens(self) -> bool:
        embeds = any(isinstance(module, nn.Embedding) for module in self.model.modules())
        return embeds or any(node.target in (F.one_hot, F.embedding) for node in self.graph.nodes)

    def called_paths(self) -> tuple[str, ...]:
        """What the paths of the parameters that the forward pass uses start with."""
        return tuple(self.path(node) for node in self.weighted if node.op == "call_module")

    def bare_paths(self) -> list[str]:
        """Those of the parameters in use that no layer's default describes."""
        paths = []
        for node in filter(self.has_weights, self.graph.nodes):
            if node.op == "get_attr":
                paths.append(str(node.target))
            else:
                for path, layer in self.target(node).named_modules(prefix=self.path(node)[:-1]):
                    if isinstance(layer, BatchNorm | nn.RMSNorm):
                        paths += dict(layer.named_parameters(path))
        return paths

    def carry(self, found: dict[str, Slot]) -> None:
        """Let the layers remember how their weights were drawn."""
        carry(self.model, found)
        carry(self._root.get_submodule("layer") if self._is_one_layer else self._root, found)

    def __reduce__(self) -> tuple[object, ...]:
        return Recording, (self.model,)

    def known(self, batch: batches.Inputs) -> dict[str, Any]:
        """The values of all known nodes, by name."""
        args, kwargs = batches.arguments_for(self.model, batch)
        given = inspect.signature(self.model.forward).bind(*args, **kwargs)
        for name in given.arguments.keys() & self._flags.keys():
            if isinstance(value := given.arguments[name], Tensor) or value != self._flags[name]:
                raise NoTwinError(
                    f"No twin for {type(self.model).__name__} with {name!r} given: it was traced "
                    f"with {name}={self._flags[name]!r}. Take that default out of its forward."
                )
        given.apply_defaults()
        inputs, device = iter(given.arguments.values()), batches.values_of(batch).device
        values: dict[str, Any] = {}
        for node in self.graph.nodes:
            if node.op == "placeholder":
                values[node.name] = next(inputs)
            elif node not in self.weighted:
                args, kwargs = map_arg((node.args, node.kwargs), lambda n: values[n.name])
                values[node.name] = doubled(self.run(node, args, kwargs, device))
        return values

    def target(self, node: fx.Node) -> Any:
        """The module, attribute or function. A tensor's method is an attribute of `Tensor`."""
        if node.op in ("call_module", "get_attr"):
            return operator.attrgetter(str(node.target))(self._root)
        return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target

    def path(self, node: fx.Node) -> str:
        """What the names of a called module's parameters start with, in the model."""
        return "" if self._is_one_layer else f"{node.target}."

    def run(self, node: fx.Node, args: Any, kwargs: Any, device: torch.device = _META) -> Any:
        args = [device if _is_meta(value) else value for value in args]
        kwargs = {name: device if _is_meta(value) else value for name, value in kwargs.items()}
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        if node.op == "output":
            return args[0]
        target = self.target(node)
        if node.op == "get_attr":
            return target.to(device) if isinstance(target, Tensor) else target
        return target(*args, **kwargs)

    def has_weights(self, node: fx.Node) -> bool:
        target = self.target(node) if node.op in ("call_module", "get_attr") else None
        if isinstance(target, nn.Module):
            return next(target.parameters(), None) is not None
        return isinstance(target, nn.Parameter) and target.is_meta

    def name(self, node: fx.Node) -> str:
        """For a message: what the node is, and where in the model."""
        if node.op == "call_module":
            return _label(str(node.target), self.target(node))
        if node.op == "get_attr":
            return f"the parameter {node.target!r}"
        inside = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
        place = _label(inside[-1], self._root.get_submodule(inside[-1]))
        return f"the call of {getattr(node.target, '__name__', node.target)} in {place}"


def fixed(model: nn.Module) -> dict[str, Tensor]:
    """The buffers and frozen parameters of a user's own modules, whose values a twin reads."""
    found = {}
    for path, module in model.named_modules():
        is_own = not type(module).__module__.startswith(("zoo.", "torch.", "torch_geometric."))
        is_list = isinstance(module, nn.ParameterList | nn.ParameterDict)
        if (is_own or is_list or type(module) is nn.Module) and key_of(module) not in RULES:
            tensors = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            for name, value in (*tensors, *vars(module).items()):
                if isinstance(value, Tensor) and not (value.requires_grad or value.is_meta):
                    found[f"{path}.{name}".lstrip(".")] = value
    return found


def _is_stochastic_depth(module: nn.Module) -> bool:
    """Repositories copy the layer under these names. Its eval mode is traced as any layer is."""
    return type(module).__name__ in ("StochasticDepth", "DropPath")


def _trace(model: nn.Module) -> tuple[nn.Module, fx.Graph, dict[str, object]]:
    """The module that the graph's paths start from, the graph, and the arguments that it fixes."""
    # A function with a rule is one call, not traced into. A model that uses one has imported it.
    named = (name.rpartition(".") for name in RULES if isinstance(name, str))
    whole = [getattr(sys.modules[home], name) for home, _, name in named if home in sys.modules]
    whole = [target for target in (*whole, *RULES) if inspect.isfunction(target)]
    whole = [t for t in whole if t in NEVER_KNOWN or not t.__module__.startswith("torch.")]
    parameters = inspect.signature(model.forward).parameters
    if _Tracer(whole, False).is_leaf_module(model, ""):
        graph = fx.Graph()
        named_only = [n for n, p in parameters.items() if p.kind is not p.VAR_KEYWORD]
        graph.output(graph.call_module("layer", tuple(map(graph.placeholder, named_only))))
        return nn.ModuleDict({"layer": copy.deepcopy(model)}), graph, {}
    flags: dict[str, object] = {
        name: p.default
        for name, p in list(parameters.items())[1:]
        if isinstance(p.default, int | float | str | None) and name not in _BATCH_KEYS
    }

    @torch.enable_grad()
    def traced(wraps: bool) -> tuple[nn.Module, fx.Graph]:
        root = copy.deepcopy(model)  # forward may keep proxies
        with _Slicing():
            return root, _Tracer(whole, wraps).trace(root, flags or None)

    def either_way() -> tuple[nn.Module, fx.Graph]:
        with suppress(Exception):
            return traced(wraps=False)
        return traced(wraps=True)

    try:
        (root, graph), is_random = watched(either_way)
    except NoTwinError:
        raise
    except Exception as error:
        raise _untraceable(type(model).__name__, error) from error
    if is_random:
        raise NoTwinError(f"No twin for {type(model).__name__}: it draws random numbers.")
    return root, graph, flags


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.device) and value == _META


def _require_plain_weights(model: nn.Module) -> None:
    owners: dict[int, str] = {}
    for path, module in model.named_modules():
        label = _label(path, module)
        if is_wrapper(module):
            continue
        if isinstance(module, torch.jit.ScriptModule):
            raise NoTwinError(f"No twin for {label}: pass the module that TorchScript was made of.")
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise NoTwinError(f"No twin for {label} yet: run the model once, to set its sizes.")
        if has_hooks(module) or "forward" in vars(module):
            raise NoTwinError(f"No twin for {label}: a hook may change what it computes.")
        for _, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            # Two parameters may be views of the same numbers. A meta tensor has no address.
            if (key := weight.data_ptr() or id(weight)) in owners:
                raise NoTwinError(f"No twin for {label}: its weights are tied to {owners[key]}.")
            owners[key] = label


def _label(path: str, module: nn.Module) -> str:
    kind = type(module).__name__
    return f"the layer {path!r} ({kind})" if path else kind


def _untraceable(label: str, error: Exception) -> NoTwinError:
    return NoTwinError(
        f"No twin for {label}: its forward cannot be traced, as when it branches on data or on a "
        f"shape ({error})."
    )
