"""`zoo predict`."""

import argparse
from pathlib import Path
from typing import Any

from zoo.runtime.documents import Keywords
from zoo.runtime.starting import starting


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    _describe(parser)
    options = vars(parser.parse_args(argv))
    source, paths, out, device = (options.pop(key) for key in ("source", "paths", "out", "device"))

    with starting():
        import torch

        from zoo.serving.loading import load_trained
        from zoo.serving.predicting import write_predictions
        from zoo.serving.twin import Twin

        model = load_trained(source)
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if torch.device(device).type == "mps" and _needs_float64(model):
        raise ValueError(f"{source} needs float64, which Apple's MPS lacks. Leave --device out.")
    model.to(device)
    if isinstance(model.model, Twin) and (method := model.model.method) != "exact":
        print(f"This twin is approximate ({method}).")
    if options.pop("mean_only") and isinstance(model.model, Twin):
        model.model.has_std = False
    given = {name: value for name, value in options.items() if value is not None}
    job = write_predictions(model, paths, out.expanduser(), **given)
    summary = f"Predicted {len(job.predicted):,} file{'s' * (len(job.predicted) != 1)}"
    if job.written:
        summary += f" into {job.written[0] if len(job.written) == 1 else job.out}"
    if job.written and not job.predicted:  # a table's good rows, beside its bad ones
        summary = f"Wrote what could be predicted to {job.out}"
    print(f"{summary}; {len(job.failures):,} failed." if job.failures else f"{summary}.")
    if job.picture:
        print(f"See {job.picture} for what the model saw.")
    return 1 if job.failures else 0


def _needs_float64(model: Any) -> bool:
    """Twins do, and so do the layers and tasks that work with coordinates or quadrature."""
    import torch

    parts = "layers.continuous_hidden", "layers.functions", "layers.points", "task_models.operator"
    homes = tuple(f"zoo.{part}" for part in parts)
    return (
        model.is_twin
        or any(type(module).__module__.startswith(homes) for module in model.modules())
        or any(t.dtype == torch.float64 for t in (*model.parameters(), *model.buffers()))
    )


def _describe(parser: argparse.ArgumentParser) -> None:
    """Each further flag is an argument of the handlers that it applies to, and has no default."""
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a model's name, file or run folder, hf://... or wandb://...",
    )
    add("paths", nargs="+", metavar="FILE", help="files, or folders to search")
    add("--out", type=Path, default="predictions", metavar="DIR", help="default: predictions")
    add("--device", help="such as cpu or cuda:1 (default: a CUDA GPU if there is one)")
    add("--mean-only", action="store_true", help="leave out a twin's deviation, which takes longer")
    add(
        "--no-picture",
        dest="picture",
        action="store_false",
        help="do not draw the first inputs with their predictions",
    )
    add("--batch-size", type=int, metavar="N", help="samples that are predicted at once")
    add("--format", help="the outputs' format, as a suffix")

    add = parser.add_argument_group("images").add_argument
    add("--white", type=float, metavar="VALUE", help="if a file leaves it open: 16383 for 14 bits")

    add = parser.add_argument_group("functions").add_argument
    add("--resolution", metavar="N", help="the output's grid, such as 64 or 64x32")
    add("--steps", type=int, metavar="N", help="the number of time steps")
    add("--inputs", metavar="KEY[:AXES],...", help="the arrays to use, such as u or u:nxt")
    add("--spacing", choices=("open", "closed", "centred"), help="of a grid without coordinates")

    add = parser.add_argument_group("points").add_argument
    switch: Keywords = {"action": "store_true", "default": None}
    add("--up", choices=("x", "y", "z"), help="the axis that points up in the files")
    add(
        "--scale",
        type=float,
        metavar="FACTOR",
        help="to the model's unit (default: a LAS header's)",
    )
    add("--sensor", metavar="X,Y,Z", help="where the sensor stood, if not at the origin")
    add("--columns", metavar="NAME,...", help="of text, .npy and .bin files, such as x,y,z,ring")
    add("--features", metavar="NAME=FIELD[/N],...", help="such as remission=intensity/255")
    add("--classify", **switch, help="also write the classification field of LAS files")
    add("--per-class", **switch, help="also write each class's probability at each point")
    add("--tile-points", type=int, metavar="N", help="a larger scan is cut into tiles")
    add("--overlap", type=float, metavar="SHARE", help="points around a tile (default: as needed)")

    add = parser.add_argument_group("tables").add_argument
    add("--header", type=_truth, metavar="true|false", help="whether the first row holds names")
    add("--separator", metavar="CHARACTER", help="default: a tab, semicolon, bar or comma")
    add("--decimal", metavar="MARK", help="default: the numbers decide")
    add("--sheet", metavar="NAME", help="default: the only one that holds a table")
    add("--encoding", metavar="NAME", help="default: utf-8")


def _truth(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {word!r}")
    return word.lower() == "true"
