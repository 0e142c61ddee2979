"""Writes a graph as ONNX or as a `torch.export` archive, and runs the file that it has written."""

import json
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from zoo.internals.module_state import drop_guards
from zoo.serving.exporting.graph import Graph

METADATA_KEY = "continuum-zoo"
OUTPUT = "output"
_OPSET = 20  # the first with Gelu

Runner = Callable[[dict[str, Tensor]], Tensor]


def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    gap = (input - other).abs().where(input != other, 0)  # both may be infinite
    return torch.maximum(input, other) + F.softplus(-gap)


def _logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return _logaddexp(input * math.log(2), other * math.log(2)) / math.log(2)


_STABLE: dict[Any, Callable[..., Tensor]] = {
    torch.logaddexp: _logaddexp,
    Tensor.logaddexp: _logaddexp,
    torch.logaddexp2: _logaddexp2,
    Tensor.logaddexp2: _logaddexp2,
    F.logsigmoid: lambda input: -F.softplus(-input),
}


class _WithoutOverflow(TorchFunctionMode):
    """The ONNX exporter writes these as the logarithm of exponentials, which overflow at 89."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _STABLE.get(func, func)(*args, **kwargs or {})


def traced(graph: Graph, inputs: dict[str, Tensor]) -> ExportedProgram:
    """It fails if the model's code fixes a size that the graph names as free."""
    shapes = ShapesCollection()
    for name, axes in graph.inputs.items():
        shapes[inputs[name]] = [Dim.DYNAMIC if isinstance(n, str) else Dim.STATIC for n in axes]
    with _quiet(), _naming(graph, inputs), _WithoutOverflow():
        program = torch.export.export(graph, (), inputs, dynamic_shapes=shapes, strict=False)
    program.example_inputs = None  # an archive would hold them as a pickle
    return program


@contextmanager
def _naming(graph: Graph, names: Iterable[str]) -> Iterator[None]:
    """Spell out the arguments of `forward`: torch 2.9 cannot match free sizes with `**inputs`."""
    forward: Any = partial(graph.forward)
    forward.__signature__ = Signature([Parameter(name, Parameter.KEYWORD_ONLY) for name in names])
    vars(graph)["forward"] = forward
    try:
        yield
    finally:
        del graph.forward


def write_archive(program: ExportedProgram, graph: Graph, facts: dict, file: Path) -> Runner:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the folders of this machine
    # A trace assumes that no axis shrinks to 1, as pooling makes one. The check shows that it may.
    for size, bounds in program.range_constraints.items():
        program.range_constraints[size] = type(bounds)(min(bounds.lower, 2), bounds.upper)
    drop_guards(program)
    with _quiet():
        torch.export.save(program, file, extra_files={METADATA_KEY: json.dumps(facts)})
        module = torch.export.load(file).module()
    return lambda inputs: module(**inputs)


def write_onnx(program: ExportedProgram, graph: Graph, facts: dict, file: Path) -> Runner:
    import onnx_ir
    import onnxruntime
    from onnx_ir.passes.common import CommonSubexpressionEliminationPass, RemoveUnusedNodesPass

    with _quiet():
        converted: Any = torch.onnx.export(
            program,
            input_names=list(graph.inputs),
            output_names=[OUTPUT],
            opset_version=_OPSET,
            verbose=False,
            optimize=False,  # it takes minutes on the larger graphs, and a runtime has its own
        )
    model = converted.model
    _name_casts(model)
    RemoveUnusedNodesPass()(model)
    CommonSubexpressionEliminationPass()(model)
    values = (*model.graph.inputs, *model.graph.outputs)
    for value, axes in zip(values, (*graph.inputs.values(), graph.output), strict=True):
        value.shape = onnx_ir.Shape(axes)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # as above
    model.metadata_props[METADATA_KEY] = json.dumps(facts)
    converted.save(file)  # above 1.5 GB, the weights go to <file>.data
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(
        session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]
    )


def _name_casts(model: Any) -> None:
    """ONNX Runtime warns of each CastLike that it cannot fold, whenever it loads the file."""
    import onnx_ir

    for node in model.graph:
        if node.op_type != "CastLike":
            continue
        constant = onnx_ir.convenience.get_const_tensor(like := node.inputs[1])
        if (dtype := like.dtype if constant is None else constant.dtype) is not None:
            node.op_type = "Cast"
            node.attributes["to"] = onnx_ir.AttrInt64("to", dtype)
            node.resize_inputs(1)


WRITERS = {".onnx": write_onnx, ".pt2": write_archive}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters talk of their own internals. Whether a file is right is checked afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
