"""The small Darcy and Burgers sets of the neuraloperator package."""

from pathlib import Path
from typing import Any

from datamodules.functions.pairs import FunctionPairs
from zoo.errors import DataError


class OperatorFiles(FunctionPairs):
    """Files in `<root>/operators`, or in the root itself."""

    is_benchmark = True

    def locate(self, path: str | Path) -> Path:
        for folder in (self.root / "operators", self.root):
            if (folder / path).is_file():
                return folder / path
        raise DataError(
            f"{path} is not in {self.root / 'operators'}. Copy it there from neuraloperator's "
            "neuralop/data/datasets/data, or set root or $ZOO_DATA."
        )


class Darcy(OperatorFiles):
    """Darcy flow: from a two-phase medium to its pressure, on the grid i/n of the unit square.

    It has 1,000 pairs at 16x16, and tests 50 at 16x16 ("test") and at 32x32 ("test_32").

    The files are neuraloperator's, in `root`/operators. Batches and further arguments are those of
    `FunctionPairs`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(
            path="darcy_train_16.pt",
            test_path=["darcy_test_16.pt", "darcy_test_32.pt"],
            inputs="x:nxy",
            targets="y:nxy",
            **kwargs,
        )


class Burgers(OperatorFiles):
    """Burgers' equation on the grid i/16: from the initial state to frames 1 to 16, as channels.

    It has 800 pairs to train on, and 400 to test.

    The files are neuraloperator's, in `root`/operators. Batches and further arguments are those of
    `FunctionPairs`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(
            path="burgers_train_16.pt",
            test_path="burgers_test_16.pt",
            inputs="x:nx",
            targets="y:ntx",
            frames=(1, None),  # Frame 0 is the input.
            **kwargs,
        )


class BurgersSteps(OperatorFiles):
    """Burgers' equation as trajectories of 17 frames, to be stepped forward in time.

    The files hold no times. `time_step` is 0.06, at which their first Fourier mode satisfies the
    equation with the files' viscosity of 0.01.

    The files are neuraloperator's, in `root`/operators. Batches and further arguments are those of
    `FunctionPairs`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(
            path="burgers_train_16.pt",
            test_path="burgers_test_16.pt",
            trajectories="y:ntx",
            frame_interval=0.06,  # Not in the files: the step at which they satisfy the equation.
            **kwargs,
        )
