"""What a comparison has finished, kept in each recipe's folder, so that it is not done again."""

import base64
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import Namespace
from torch import Tensor

from zoo.comparison.setups import Setup
from zoo.internals.pytree import tree_map_only
from zoo.report.results import BASELINE, Columns, Outcome, Picture, Row, Section, method_of
from zoo.runtime import atomic, ranks
from zoo.runtime.versions import Format
from zoo.saving.cards import with_baseline_rows
from zoo.saving.checkpoint import DamagedError, load_state, save_state
from zoo.tasks.scored import restored
from zoo.training.identity import SOLVER_KEYS
from zoo.training.run_folder import OtherDataError

_log = logging.getLogger(__name__)

FORMAT = Format(3, oldest=2)
"""Format 2 is that of a release which computed some scores in another way."""
_EARLIER_NOTE = "computed by an earlier release"


class Progress:
    """`section.json` holds what the report shows. Until the pictures are drawn, a file for each
    part, such as the twin, holds what they are drawn from. What is damaged is done again.
    """

    def __init__(self, folder: Path, section: Section) -> None:
        self.folder, self.section, self.is_finished = folder, section, False
        self._solver: dict[str, Any] | None = None
        self._is_earlier = False
        self.uses_features: bool | None = None
        """What the solver "auto" has chosen, once the twin is begun."""
        if saved := ranks.from_first(self._read_section):
            self._is_earlier = saved.pop("version") < FORMAT.version
            self._solver = saved.pop("solver", None)
            self.uses_features = saved.pop("uses_features", None)
            self.is_finished = saved.pop("finished")
            saved["rows"] = with_baseline_rows(list(map(_with_method, saved["rows"])))
            pictures = [Picture(**_images(p, base64.b64decode)) for p in saved["pictures"]]
            vars(section).update(saved, pictures=pictures)

    def require_samples(self, samples: set[tuple[int, int]]) -> None:
        """The earlier format knows nothing of its data but its rows' numbers of samples."""
        for row in self.section.rows:
            counts = row["train_samples"], row["test_samples"]
            if row["predictor"] != BASELINE and counts not in samples:
                raise OtherDataError(
                    f"The data has changed since {self.folder} was begun: it has another number of "
                    "samples. Undo that, or choose another --out."
                )

    def take_up(self, twin: Namespace | None) -> None:
        """Forget what another solver has found, and name what an earlier release has.

        Args:
            twin: The recipe's section of that name, or None if no twin is asked for.
        """
        solver = {key: twin[key] for key in SOLVER_KEYS} if twin else None
        section, before, self._solver = self.section, self._solver, solver
        if before and not self.uses_features:  # the rank is nothing to any other solver
            before = before | {"n_components": twin and twin.n_components}
        is_stale = before != solver if before else not _could_have_solved(twin, section.rows)
        if is_stale:
            _log.info("%s: the solver has changed, so the twin is solved again", section.recipe)
            ranks.from_first(self._remove, "twin*.outcomes")
            networks = [row for row in section.rows if "solver" not in row]
            notes = [note for note in section.notes if _EARLIER_NOTE in note]
            vars(section).update(
                vars(Section(section.recipe, section.description, networks, notes))
            )
            self.is_finished, self.uses_features = False, None
        if self._is_earlier and section.rows:
            warnings.warn(
                f"{', '.join(row['label'] for row in section.rows)}: {_EARLIER_NOTE}, before the "
                "corrections that the changelog lists. For today's numbers, choose another --out.",
                stacklevel=1,
            )
        if is_stale:
            self.save()

    def begin_twin(self, uses_features: bool) -> None:
        """Keep the method, so that the run goes on with it on any machine."""
        self.uses_features = uses_features
        self.save()

    def outcomes(self, part: str, setup: Setup) -> list[Outcome]:
        """Those that an earlier process has added, if any."""
        return load_fitted(self._file(part), setup).outcomes

    def show(self, rows: list[Columns]) -> None:
        """Each replaces the row of its label. Baselines stay at the end."""
        shown = {row["label"]: row for row in self.section.rows + rows}.values()
        self.section.rows = sorted(shown, key=lambda row: row["predictor"] == BASELINE)
        self.save()

    def keep(self, part: str, outcomes: list[Outcome]) -> None:
        save_fitted(self._file(part), Fitted(outcomes))

    def save(self, finished: bool = False) -> None:
        self.section.notes[:] = dict.fromkeys(self.section.notes)  # a restart makes some again
        pictures = [_images(vars(picture), _text) for picture in self.section.pictures]
        saved = {
            "version": FORMAT.version,
            **vars(self.section),
            "pictures": pictures,
            "finished": finished,
            "solver": self._solver,
            "uses_features": self.uses_features,
        }
        ranks.from_first(atomic.replace, self.folder / "section.json", _json(saved))
        if finished and ranks.is_first():
            self._remove("*.outcomes")

    def _remove(self, pattern: str) -> None:
        for file in self.folder.rglob(pattern):
            file.unlink()

    def _file(self, part: str) -> Path:
        return self.folder / f"{part}.outcomes"

    def _read_section(self) -> dict[str, Any] | None:
        try:
            saved = json.loads((file := self.folder / "section.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        FORMAT.require(saved["version"], file)
        return saved


class Fitted(NamedTuple):
    """What one fit has given: an outcome for each variant, and notes for the report."""

    outcomes: list[Outcome]
    notes: Sequence[str] = ()


def save_fitted(file: Path, fitted: Fitted) -> None:
    parts = [
        (
            _json(one.row.columns()),
            one.predictions,
            one.tally.metric_state,
            one.curves,
            one.shares,
            one.validation,
            one.deviations,
            one.relevance,
        )
        for one in fitted.outcomes
    ]
    saved = {"outcomes": tree_map_only(Tensor, Tensor.cpu, parts), "notes": list(fitted.notes)}
    ranks.from_first(save_state, {"version": FORMAT.version, **saved}, file)


def load_fitted(file: Path, setup: Setup) -> Fitted:
    """It has no outcomes if the file is absent or damaged."""

    def read() -> dict[str, Any]:
        with suppress(FileNotFoundError, DamagedError):
            return FORMAT.read(load_state(file), file)
        return {"outcomes": []}

    saved, outcomes, task = ranks.from_first(read), [], setup.task
    for text, predictions, counts, curves, *later in saved["outcomes"]:
        row = Row.from_columns(with_baseline_rows([_with_method(json.loads(text))])[0])
        tally = restored(task.new_metric(), counts)
        outcomes.append(Outcome(row, task, setup.data, predictions, tally, curves, *later))
    return Fitted(outcomes, saved.get("notes", ()))


def _could_have_solved(twin: Namespace | None, rows: list[Columns]) -> bool:
    """The earlier format has not recorded the solver's settings, but its rows tell enough."""
    return twin is None or all(
        row["solver"] in (("cholesky", "cg") if twin.solver == "auto" else (twin.solver,))
        and (row["solver"] != "cg" or row["residual"] <= twin.tolerance)
        and row.get("landmarks", 0) in (0, min(twin.landmarks, row["train_samples"]))
        for row in rows
        if "solver" in row
    )


def _with_method(row: Columns) -> Columns:
    """An earlier release marked a twin as approximate, and did not name its method."""
    if "solver" not in row or "method" in row:
        return row
    method = method_of(row)
    return row | {"method": method, "label": row["label"].replace("approximate", method)}


def _images(picture: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return picture | {key: convert(picture[key]) for key in ("png", "narrow")}


def _text(png: bytes) -> str:
    return base64.b64encode(png).decode()


def _json(value: object) -> str:
    return json.dumps(value, indent=1)
