"""What a comparison has finished, kept in each recipe's folder, so that it is not done again."""

import base64
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from zoo.comparison.contestants import Setup
from zoo.report.results import Outcome, Picture, Section
from zoo.tasks.scored import restored
from zoo.training import files, ranks

VERSION = 2


class Progress:
    """`section.json` holds what the report shows. Until the pictures are drawn, a file for each
    part, such as the twin, holds what they are drawn from. What is damaged is done again.
    """

    def __init__(self, folder: Path, section: Section) -> None:
        self.folder, self.section, self.is_finished = folder, section, False
        if saved := ranks.from_first(self._read_section):
            self.is_finished = saved.pop("finished")
            pictures = [Picture(**_images(p, base64.b64decode)) for p in saved["pictures"]]
            vars(section).update(saved, pictures=pictures)

    def outcomes(self, part: str, setup: Setup) -> list[Outcome]:
        """Those that an earlier process has added, if any."""
        outcomes, task = [], setup.task
        for row, predictions, counts, curves in ranks.from_first(self._read_part, part):
            tally = restored(task.new_metric(), counts)
            outcomes.append(Outcome(json.loads(row), task, setup.data, predictions, tally, curves))
        for outcome in outcomes:
            if (outcome.row["train_samples"], outcome.row["test_samples"]) != setup.samples:
                raise ValueError(
                    f"The data has changed since {self.folder} was begun. Choose another --out."
                )
        return outcomes

    def show(self, rows: list[dict[str, Any]]) -> None:
        """Each replaces the row of its label."""
        self.section.rows = list({row["label"]: row for row in self.section.rows + rows}.values())
        self.save()

    def keep(self, part: str, outcomes: list[Outcome]) -> None:
        parts = [(_json(o.row), o.predictions, o.tally.metric_state, o.curves) for o in outcomes]
        saved = {"version": VERSION, "outcomes": tree_map_only(Tensor, Tensor.cpu, parts)}
        ranks.from_first(files.save, saved, self._file(part))

    def save(self, finished: bool = False) -> None:
        self.section.notes[:] = dict.fromkeys(self.section.notes)  # a restart makes some again
        pictures = [_images(vars(picture), _text) for picture in self.section.pictures]
        saved = {**vars(self.section), "pictures": pictures, "finished": finished}
        ranks.from_first(
            files.replace, self.folder / "section.json", _json({"version": VERSION, **saved})
        )
        if finished and ranks.is_first():
            for file in self.folder.glob("*.outcomes"):
                file.unlink()

    def _file(self, part: str) -> Path:
        return self.folder / f"{part}.outcomes"

    def _read_section(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError):
            saved = json.loads((self.folder / "section.json").read_bytes())
            if saved.pop("version") == VERSION:
                return saved
        return None

    def _read_part(self, part: str) -> list:
        with suppress(FileNotFoundError, files.DamagedError):
            saved = files.load(self._file(part))
            if saved["version"] == VERSION:
                return saved["outcomes"]
        return []


def _images(picture: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return picture | {key: convert(picture[key]) for key in ("png", "narrow")}


def _text(png: bytes) -> str:
    return base64.b64encode(png).decode()


def _json(value: Any) -> str:
    return json.dumps(value, indent=1)
