"""The run that holds the tables and the pictures of a comparison, or of a whole study."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.report.results import Columns, Picture
from zoo.report.studies import Report
from zoo.report.table import columns_of
from zoo.training.tracking.runs import Run, Tracker


def log_study(tracker: Tracker, report: Report, id: str) -> None:
    """Log a report that has been written, as the run `study` of the tracker's group."""
    notes = [{"data": part.name, "note": str(part.answer)} for part in report.parts]
    notes += [{"data": note["run"], "note": note["note"]} for note in report.tables["notes"]]
    notes += [{"data": run, "note": f"{state}: {why}"} for run, state, why in report.problems]
    tables = {"comparison": report.rows, "notes": notes, "power_laws": report.tables["power_laws"]}
    pictures = [("", picture) for picture in report.pictures]
    pictures += [(part.name, picture) for part in report.parts for picture in part.pictures]
    with Run(tracker, id, "study", "report", {}, tracker.group) as run:
        log_report(run, {name: rows for name, rows in tables.items() if rows}, pictures)


def log_report(
    run: Run, tables: Mapping[str, Sequence[Columns]], pictures: Sequence[tuple[str, Picture]]
) -> None:
    """Log tables by their keys, and pictures with what their captions begin with."""
    if run.is_open:
        with run.attempt("log the comparison"):
            run.log({name: _table(rows) for name, rows in tables.items()})
        if pictures:
            with run.attempt("log the report's pictures"):
                run.log({"pictures": _pages(pictures)})


def _table(rows: Sequence[Columns]) -> Any:
    import wandb

    def cell(value: object) -> object:
        return None if isinstance(value, float) and math.isnan(value) else value

    columns = columns_of(rows) or ["note"]
    cells = [[cell(row.get(name)) for name in columns] for row in rows]
    return wandb.Table([*columns], cells, allow_mixed_types=True)


def _pages(pictures: Sequence[tuple[str, Picture]]) -> list[Any]:
    """All of one size, which wandb needs of a list."""
    import wandb
    from PIL import Image

    images = [Image.open(io.BytesIO(picture.png)) for _, picture in pictures]
    width, height = map(max, zip(*(image.size for image in images), strict=True))
    pages = []
    for (subject, picture), image in zip(pictures, images, strict=True):
        page = Image.new("RGB", (width, height), "white")
        page.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        pages.append(wandb.Image(page, caption=f"{subject}{subject and ': '}{picture.caption}"))
    return pages
