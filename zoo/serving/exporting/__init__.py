"""`zoo export`: a trained model as a file that runs without this package."""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.internals.pytree import tree_map_only
from zoo.runtime.atomic import scratch_near
from zoo.runtime.documents import Document
from zoo.runtime.seeding import kept_generators
from zoo.serving.batch_model import BatchModel
from zoo.serving.exporting import formats
from zoo.serving.exporting.checking import checked_difference, require_free_sizes
from zoo.serving.exporting.choosing import graph_of
from zoo.serving.exporting.graph import Graph

__all__ = ["export"]

VERSION = 1
"""Of the metadata, and of the inputs' names and meanings."""
_TRACED = 3, 11  # samples, and the measure of the other sizes
_LISTED_NUMBERS = 2**16


@torch.no_grad()
def export(trained: BatchModel, path: str | os.PathLike, layout: str | None = None) -> Document:
    """What `TrainedModel.export` does."""
    file = Path(path).expanduser()
    suffix = _checked_suffix(file)
    with kept_generators(0), _scratch_near(file) as scratch:
        # A large ONNX graph finds its weights by a name that comes from its own.
        graph, draft = _graph(trained, layout), Path(scratch, file.name)
        facts = _facts(trained, graph)
        try:
            program = formats.traced(graph, graph.example(*_TRACED).inputs)
            require_free_sizes(program)
            run = formats.WRITERS[suffix](program, graph, facts, draft)
            difference = checked_difference(graph, run)
        except Exception as error:  # the exporters and the runtime each have classes of their own
            raise _refusal(trained, _first_lines(error)) from error
        del run  # it holds the files open
        written = _deliver(draft, file.parent)
    return facts | {"difference": difference, "files": list(map(str, written))}


def _scratch_near(file: Path) -> tempfile.TemporaryDirectory:
    """On the file's own disk, so that the very files that were checked can be renamed to it."""
    try:
        return scratch_near(file)
    except OSError as error:
        raise OSError(f"Cannot write {file}: {error.strerror or error}") from error


def _deliver(draft: Path, folder: Path) -> list[Path]:
    """Move the draft and all that lies beside it. The graph appears last, after its weights."""
    parts = [draft, *(part for part in draft.parent.iterdir() if part != draft)]
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts:
        with part.open("rb+") as stream:
            os.fsync(stream.fileno())
    for part in reversed(parts):
        part.replace(folder / part.name)
    return [folder / part.name for part in parts]


def _checked_suffix(file: Path) -> str:
    if (suffix := file.suffix.lower()) not in formats.WRITERS or file.is_dir():
        raise ValueError(f"Name a file that ends in .onnx, or in .pt2 for torch.export, not {file}")
    if suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise ImportError("ONNX needs an extra: pip install 'continuum-zoo[onnx]'")
    return suffix


def _graph(trained: BatchModel, layout: str | None) -> Graph:
    try:
        return graph_of(trained, layout).eval()
    except ValueError as error:
        raise _refusal(trained, str(error)) from error


def _facts(trained: BatchModel, graph: Graph) -> Document:
    def listed(tensor: Tensor) -> Any:
        return tensor.tolist() if tensor.numel() <= _LISTED_NUMBERS else None

    return {
        "version": VERSION,
        "model": type(trained.model).__name__,
        "inputs": graph.inputs,
        "output": graph.output,
        "class_names": trained.class_names,
        "target_name": trained.target_name,
        **graph.facts,
        "preparation": trained.preparation
        and tree_map_only(Tensor, listed, trained.preparation.state()),
        "transform": trained.lost_transform,
        "card": trained.card,
    }


def _refusal(trained: BatchModel, reason: str) -> ValueError:
    return ValueError(f"{type(trained.model).__name__} cannot be exported. {reason}")


def _first_lines(error: BaseException) -> str:
    """Of the innermost cause. An exporter's own message runs to pages."""
    while error.__cause__:
        error = error.__cause__
    if "specialized it to be a constant" in str(error):
        return "Its code fixes a size that must stay free, as len(x) does. Use x.shape[0] there."
    return " ".join(str(error).splitlines()[:2]) or type(error).__name__
