"""Whether an exported file is its model, at other sizes and values than the traced ones."""

import math

import torch
from torch.export import ExportedProgram

from zoo.serving.exporting.formats import Runner
from zoo.serving.exporting.graph import Example, Graph

TOLERANCE = 1e-4
"""As a share of the largest output, in standard units."""

_SIZES = (2, 29), (1, 17)  # samples, and the measure of the other sizes
_SPREADS = 0, 30, 1000  # in standard deviations of the training data


def require_free_sizes(program: ExportedProgram) -> None:
    """A trace keeps one side of a branch on a size, and ONNX would take it at every size."""
    for bounds in program.range_constraints.values():
        if (most := float(bounds.upper)) < 2**31:
            raise ValueError(
                f"Its code branches on a size, and the file would hold only up to {most:.0f}."
            )


def checked_difference(graph: Graph, run: Runner) -> float:
    """The largest on inputs like the training data. It raises if any is too large."""
    usual = [graph.example(*sizes) for sizes in _SIZES]
    if not all(example.expected.isfinite().all() for example in usual):
        raise ValueError("Its outputs in PyTorch are not finite.")
    least = max(graph.size_of(example.expected) for example in usual)
    where = "At another size than the traced one"
    differences = [_difference(graph, run, example, least, where) for example in usual]
    for example in graph.small_examples():
        differences.append(_difference(graph, run, example, least, "On a small input"))
    for spread in _SPREADS:
        # Rounding grows with the inputs, also where an activation bounds the output.
        where = f"On values that spread {spread} times as far as the training data's"
        _difference(graph, run, graph.example(2, 8, spread), least, where, max(spread, 1))
    return max(differences)


def _difference(
    graph: Graph, run: Runner, example: Example, least: float, where: str, slack: float = 1
) -> float:
    found, expected = run(example.inputs), example.expected
    if found.shape != expected.shape:
        raise ValueError(f"The file gives {list(found.shape)}, and PyTorch {list(expected.shape)}.")
    rounding = torch.finfo(found.dtype).eps * expected.abs()
    errors = ((found - expected).abs() - rounding).clamp(min=0) / graph.units(expected)[1]
    error = float(errors.where(expected.isfinite(), 0).max())
    difference = error / max(graph.size_of(example.expected), least, 1e-30)
    if not math.isfinite(difference):
        raise ValueError(f"{where}, the file gives NaN or infinity, and PyTorch does not.")
    if difference > (allowed := TOLERANCE * slack):
        raise ValueError(
            f"{where}, the file is off PyTorch's output by {difference:.1e} of its largest value, "
            f"and {allowed:.0e} is allowed."
        )
    return difference
