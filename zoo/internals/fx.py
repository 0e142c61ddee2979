"""Tracing with `torch.fx` beside other threads. Its own tracer patches `nn.Module` itself."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, fx, nn
from torch.fx import _symbolic_trace


class _Entered(Exception):
    """The trace has gone into a function that should have been one call."""


class _Parameters(dict):
    """A module's, for which an attribute lookup gives a proxy."""

    proxy: Callable[[str, Any], Any]

    def __getitem__(self, name: str) -> Any:
        return self.proxy(name, super().__getitem__(name))


class LocalTracer(fx.Tracer):
    """A tracer that changes only the modules of its model, and only while it traces.

    Args:
        whole: Functions that are recorded as one call.
        wraps: Wrap those, and the ones of `math`. A wrapper passes other threads' calls on.
            Without, a model that uses one on a tensor fails to trace.
    """

    def __init__(self, whole: list[Callable[..., Any]], wraps: bool) -> None:
        super().__init__((math, nn.utils.rnn), tuple(whole))  # type: ignore[arg-type]
        self._whole, self._wraps = whole, wraps
        self._codes = set() if wraps else {inspect.unwrap(f).__code__ for f in whole}

    def trace(self, root: Any, concrete_args: dict[str, Any] | None = None) -> fx.Graph:
        self.root, self.graph = root, fx.Graph(tracer_cls=type(self))
        self.submodule_paths = {module: path for path, module in root.named_modules()}
        self.tensor_attrs = {
            value: f"{path}.{name}".lstrip(".")
            for module, path in self.submodule_paths.items()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
        if isinstance(root, fx.GraphModule):
            root.recompile()
        with (
            self._intercepting(),
            _symbolic_trace._Patcher() as patcher,
            ExitStack() as stack,
        ):
            forward, args = self.create_args_for_root(type(root).forward, True, concrete_args)
            if self._wraps:
                self._wrap_functions(patcher)
                for function in dict.fromkeys(self._whole):
                    stack.enter_context(_recorded(function))
            self.create_node("output", "output", (self.create_arg(forward(*args)),), {})
        return self.graph

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code in self._codes:
                raise _Entered
        return super().create_node(*args, **kwargs)

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        modules, proxies = list(self.root.modules()), dict[str, fx.Proxy]()
        for module in modules:
            module._parameters = parameters = _Parameters(module._parameters)
            parameters.proxy = partial(self.getattr, parameter_proxy_cache=proxies)
            if module is not self.root:
                vars(module)["forward"] = partial(self._call, module, module.forward)
                vars(module).pop("_compiled_call_impl", None)
        try:
            yield
        finally:
            for module in modules:
                module._parameters = dict(module._parameters.items())
                vars(module).pop("forward", None)

    def _call(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_module(module, forward, args, kwargs)

    def _wrap_functions(self, patcher: _symbolic_trace._Patcher) -> None:
        forwards = (inspect.unwrap(type(module).forward) for module in self.root.modules())
        homes = [vars(module) for module in self._autowrap_search]
        homes += [getattr(forward, "__globals__", {}) for forward in forwards]
        _symbolic_trace._patch_wrapped_functions(patcher)
        for names in homes:
            _symbolic_trace._autowrap_check(patcher, names, self._autowrap_function_ids)


@contextmanager
def _recorded(function: Any) -> Iterator[None]:
    """Meanwhile a call of the function on a proxy is one node, however the caller has reached it.

    fx replaces only global names. So the function itself gets code that hands its calls on.
    """
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__

    def call(*args: Any, **kwargs: Any) -> Any:
        if (proxy := _symbolic_trace._find_proxy(args, kwargs)) is None:
            return original(*args, **kwargs)
        return proxy.tracer.create_proxy("call_function", function, args, kwargs)

    # The new code needs as many free variables as the old. `...` keeps a place for `call`.
    cells = ", ".join(f"_{at}" for at in range(len(code.co_freevars)))
    outer = eval(f"lambda {cells}: lambda *args, **kwargs: [..., {cells}][0](*args, **kwargs)")
    handing_on = outer(*code.co_freevars).__code__
    constants = tuple(call if value is ... else value for value in handing_on.co_consts)
    function.__code__ = handing_on.replace(co_consts=constants)
    try:
        yield
    finally:
        function.__code__ = code
