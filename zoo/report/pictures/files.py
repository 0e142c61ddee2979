"""A figure as a page's picture, and as a PDF for a paper."""

import io
from typing import Any

from matplotlib.figure import Figure

from zoo.report.pictures.narrow import fit_to_phone
from zoo.report.results import Picture

_MOST_MARKS = 2000


def picture_of(figure: Figure, caption: str, topic: str = "results") -> Picture:
    """It leaves the figure laid out for a phone."""
    png = _saved(figure, "png")
    narrow = _saved(figure, "png", dpi=192) if fit_to_phone(figure) else b""
    return Picture(caption, png, narrow, topic)


def pdf_of(figure: Figure, caption: str) -> bytes:
    for ax in figure.axes:
        for marks in ax.collections:  # a scan's points or a field's cells would be megabytes
            values = marks.get_array()
            count = max(len(marks.get_offsets()), 0 if values is None else values.size)  # type: ignore[arg-type]
            marks.set_rasterized(marks.get_rasterized() or count > _MOST_MARKS)
    return _saved(figure, "pdf", dpi=300, metadata={"CreationDate": None, "Subject": caption})


def _saved(figure: Figure, kind: str, **options: Any) -> bytes:
    if engine := figure.get_layout_engine():  # it would lay the figure out again for each file
        engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(file := io.BytesIO(), format=kind, **options)
    return file.getvalue()
