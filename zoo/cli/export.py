"""`zoo export`."""

import argparse
from pathlib import Path

from zoo.runtime.starting import starting


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    _describe(parser)
    arguments = parser.parse_args(argv)
    is_model_file = arguments.out.suffix.lower() == ".safetensors"
    if arguments.width is None:
        for name in "samples", "steps", "trust_code":
            if getattr(arguments, name) is not None:
                parser.error(f"--{name} needs --width")
    elif not (is_model_file or arguments.out.suffix.lower() in (".onnx", ".pt2")):
        parser.error("--out must end in .safetensors, .onnx or .pt2")

    with starting():
        from zoo.serving.loading import load_trained

    model = load_trained(arguments.source)
    if arguments.width is not None:
        from zoo.cli.narrowing import narrowed

        model = narrowed(model, arguments)
    if is_model_file:
        model.save(arguments.out)
        print(f"Wrote {arguments.out}, which zoo predict and zoo.load read.")
        return 0
    facts = model.export(arguments.out, arguments.layout)
    shapes = facts["inputs"] | {"output": facts["output"]}
    for name, axes in shapes.items():
        print(f"{name:<{max(map(len, shapes))}}  [{', '.join(map(str, axes))}]")
    print(
        f"Wrote {' and '.join(facts['files'])}. At other sizes than the traced one, it is within "
        f"{facts['difference']:.0e} of PyTorch's largest output."
    )
    return 0


def _describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="A pretrained model's name, or any source of zoo.load.")
    add(
        "--out",
        required=True,
        type=Path,
        metavar="FILE",
        help="Ends in .onnx, in .pt2, or in .safetensors for a model file of the zoo's own.",
    )
    add(
        "--layout",
        choices=("grid", "weighted-grid", "scattered"),
        help="For an operator: how the file takes a function. By default as it was trained.",
    )
    add = parser.add_argument_group("another width, for a continuous or plain MLP").add_argument
    add("--width", type=int, metavar="N", help="Resample each hidden layer to so many units.")
    add(
        "--samples",
        nargs="*",
        metavar="PATH",
        help="Unlabelled inputs to fit to, as for zoo predict. By default the training data of the "
        "run or the pretrained model. With no path, it is resampled without samples.",
    )
    add("--steps", type=int, metavar="N", help="Steps that move the nodes (default: 2000).")
    add(
        "--trust_code",
        action="store_true",
        default=None,
        help="Import whatever the run's config names.",
    )
