"""The `zoo` command. Each module parses one command, and imports torch only when that runs."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from zoo.runtime.signals import interruptible
from zoo.training.quiet import without_hints

_COMMANDS = {
    "compare": ("compare", "Train each recipe's network, solve its twin, and report both."),
    "fit": ("stages", "Train a recipe's network, or fit its twin if it has no network."),
    "validate": ("stages", "Score a checkpoint on the validation split."),
    "test": ("stages", "Score a checkpoint on the test split."),
    "report": ("report", "Make one table, page and figures of many runs."),
    "predict": ("predict", "Predict images, tables, point files or arrays with a trained model."),
    "export": ("export", "Write a trained model as ONNX, or for torch.export."),
    "list": ("listing", "Show the recipes and the pretrained models, or one model's card."),
    "verify": ("verify", "Check the theory numerically, and draw each result."),
}
_DATA = "datamodules", "zoo.data"
_TALKING = (
    *_DATA,
    "zoo.comparison",
    "zoo.inference",
    "zoo.kernels.gram.store",
    "zoo.saving.transfer",
    "zoo.serving.tuning",
    "zoo.training",
)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    said: set[str] = set()

    def is_new(message: str) -> bool:
        """Data is read once for each predictor, and would say the same each time."""
        count = len(said)
        said.add(message)
        return len(said) > count

    def warn(message: Warning | str, *_: object) -> None:
        if is_new(str(message)):
            print(f"warning: {message}", file=sys.stderr)

    handler = logging.StreamHandler()
    handler.addFilter(lambda r: not r.name.startswith(_DATA) or is_new(r.getMessage()))
    logging.basicConfig(format="%(message)s", handlers=[handler])
    for name in _TALKING:
        logging.getLogger(name).setLevel(logging.INFO)
    try:
        with interruptible(), without_hints():
            warnings.showwarning = warn  # type: ignore[assignment]
            command = _parser().parse_args(argv[:1]).command
            module, summary = _COMMANDS[command]
            parser = argparse.ArgumentParser(f"zoo {command}", description=summary)
            return import_module(f"zoo.cli.{module}").main(parser, argv[1:])
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("ZOO_DEBUG"):
            raise
        print(f"zoo: error: {error or type(error).__name__}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="zoo",
        description="Networks on a continuum, each beside its infinite-width twin.",
        epilog="Set ZOO_DEBUG=1 to see an error's traceback.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for command, (_, summary) in _COMMANDS.items():
        commands.add_parser(command, help=summary)
    return parser
