"""`zoo export`."""

import argparse
from pathlib import Path

from zoo.runtime.starting import starting


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("source", help="A pretrained model's name, or any source of zoo.load.")
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help="Ends in .onnx, or in .pt2."
    )
    parser.add_argument(
        "--layout",
        choices=("grid", "weighted-grid", "scattered"),
        help="For an operator: how the file takes a function. By default as it was trained.",
    )
    arguments = parser.parse_args(argv)

    with starting():
        from zoo.serving.loading import load_trained

    facts = load_trained(arguments.source).export(arguments.out, arguments.layout)
    shapes = facts["inputs"] | {"output": facts["output"]}
    for name, axes in shapes.items():
        print(f"{name:<{max(map(len, shapes))}}  [{', '.join(map(str, axes))}]")
    print(
        f"Wrote {' and '.join(facts['files'])}. At other sizes than the traced one, it is within "
        f"{facts['difference']:.0e} of PyTorch's largest output."
    )
    return 0
