"""A run's checkpoints: `checkpoints/step-N.ckpt` while it trains, and `final.ckpt` after."""

import io
import warnings
from pathlib import Path

from pytorch_lightning.plugins.io import CheckpointIO

from zoo.runtime import ranks
from zoo.runtime.documents import State
from zoo.saving.checkpoint import DamagedError, load_state, save_state
from zoo.saving.format import FINAL

_KEPT = 2


class AtomicCheckpoints(CheckpointIO):
    """For every checkpoint, a ModelCheckpoint's too. Only the first rank touches the disk.

    Lightning's own writes in the temporary folder and then copies, and swallows a PermissionError.
    """

    def save_checkpoint(
        self, checkpoint: dict, path: str | Path, storage_options: object = None
    ) -> None:
        save_state(checkpoint, _local(path))

    def load_checkpoint(
        self, path: str | Path, map_location: object = None, weights_only: bool | None = None
    ) -> State:
        return ranks.from_first(load_state, _local(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def save_step(checkpoint: io.BytesIO, step: int, folder: Path) -> Path:
    save_state(checkpoint, file := folder / f"checkpoints/step-{step}.ckpt")
    for old in [*_steps(folder)[_KEPT:], *file.parent.glob(".step-*.partial")]:
        old.unlink()
    return file


def newest(folder: Path) -> Path | None:
    """The newest that is whole. A damaged one is named, and set aside."""
    for file in [*folder.glob(FINAL), *_steps(folder)]:
        try:
            load_state(file)
            return file
        except DamagedError as damage:
            file.replace(file.with_suffix(".damaged"))
            instead = "the checkpoint before it" if _steps(folder) else "the start"
            warnings.warn(f"{damage}, so the run goes on from {instead}", stacklevel=1)
    return None


def _local(path: str | Path) -> Path:
    if "://" in str(path):
        raise ValueError(f"{path} is not a local file. Give trainer.plugins a CheckpointIO for it.")
    return Path(path)


def _steps(folder: Path) -> list[Path]:
    numbered = {file.stem[5:]: file for file in folder.glob("checkpoints/step-*.ckpt")}
    return [numbered[step] for step in sorted(filter(str.isdigit, numbered), key=int, reverse=True)]
