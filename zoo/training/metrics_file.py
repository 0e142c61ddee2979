"""The local log."""

import csv
import io
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

from pytorch_lightning.loggers import Logger

from zoo.runtime import atomic, ranks
from zoo.runtime.documents import Document, Settings


class MetricsFile(Logger):
    """A CSV file that a later process adds to. Lightning's CSVLogger would delete it."""

    name = version = ""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file = file
        self.rows: list[Document] = []
        self._columns: list[str] = []
        """Those of the file. Without any, it has to be written anew."""
        if ranks.is_first() and file.is_file():
            text = file.read_text(encoding="utf-8", errors="replace")
            whole_lines = io.StringIO(text[: text.rfind("\n") + 1])
            self.rows = [row for row in csv.DictReader(whole_lines) if None not in row]

    @property
    def save_dir(self) -> str:
        return str(self.file.parent)

    def rewind(self, rows: int) -> None:
        """Forget what was logged after a checkpoint, since it will be logged again."""
        self.rows, self._columns = self.rows[:rows], []

    def log_hyperparams(self, params: object, *args: object, **kwargs: object) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not ranks.is_first():
            return
        self.rows.append(row := {"step": step, **metrics})
        try:
            if row.keys() <= set(self._columns):
                with self.file.open("a", encoding="utf-8", newline="") as stream:
                    stream.write(self._lines([row]))
            else:
                self._columns = list(dict.fromkeys(key for row in self.rows for key in row))
                header = dict(zip(self._columns, self._columns, strict=True))
                atomic.replace(self.file, self._lines([header, *self.rows]))
        except OSError as error:
            self._columns = []
            warnings.warn(f"{error}. The metrics are kept, and tried again.", stacklevel=1)

    def _lines(self, rows: Iterable[Settings]) -> str:
        csv.DictWriter(text := io.StringIO(), self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
