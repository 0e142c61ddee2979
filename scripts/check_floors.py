"""Runs the zoo with every dependency at the oldest release that pyproject.toml allows.

    python3.11 scripts/check_floors.py /tmp/floors            # compare, fit, test, predict, export
    python3.11 scripts/check_floors.py /tmp/floors tests      # then pytest, with these arguments

The folder becomes a virtual environment of about 8 GB, which a later call uses again. Use the
oldest Python that the project allows, since old releases have no wheels for newer ones.
"""

import argparse
import os
import re
import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
EXTRAS = ("formats", "hub", "onnx", "wandb")
TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis")
COMMANDS = (
    "compare --out compared",
    "fit digits/convnet --trainer.max_epochs 2 --out fitted",
    "test fitted",
    "predict cifar10/convnet image.png --out predicted",
    "export fitted --out fitted.onnx",
)


def floors(pyproject: Path) -> list[str]:
    """The requirements of the package and of its users' extras, each pinned to its floor."""
    project = tomllib.loads(pyproject.read_text())["project"]
    requirements = list(project["dependencies"])
    for extra in EXTRAS:
        requirements += project["optional-dependencies"][extra]
    if unbounded := [requirement for requirement in requirements if ">=" not in requirement]:
        raise SystemExit(f"{pyproject} gives no floor for {', '.join(unbounded)}")
    return [re.sub(">=", "==", requirement, count=1) for requirement in requirements]


def run(*command: str | Path, folder: str | Path = CHECKOUT) -> None:
    print("+", *command, flush=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if status := subprocess.run(command, cwd=folder, env=environment).returncode:
        raise SystemExit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("environment", type=Path, help="folder of the virtual environment")
    parser.add_argument("pytest", nargs=argparse.REMAINDER, help="run pytest with these too")
    args = parser.parse_args()

    venv.create(args.environment, with_pip=True)
    programs = args.environment.resolve() / "bin"
    pins = floors(CHECKOUT / "pyproject.toml")
    run(programs / "pip", "install", "--quiet", "--editable", CHECKOUT, *pins, *TEST_TOOLS)
    with tempfile.TemporaryDirectory() as scratch:
        draw = "import PIL.Image; PIL.Image.radial_gradient('L').save('image.png')"
        run(programs / "python", "-c", draw, folder=scratch)
        for command in COMMANDS:
            run(programs / "zoo", *command.split(), folder=scratch)
    if args.pytest:
        run(programs / "pytest", *args.pytest)


if __name__ == "__main__":
    main()
