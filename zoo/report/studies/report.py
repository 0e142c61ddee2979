"""The report of many runs: as a frame, in the terminal, and as files."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from zoo.report.answer import Answer
from zoo.report.folder import PAPER, page_of, subfolders
from zoo.report.paper import as_csv, as_latex, as_markdown, markdown_text
from zoo.report.results import Columns, Picture
from zoo.report.studies.entries import Entry, grouped, tabulate, text_of
from zoo.report.studies.findings import answer_of
from zoo.report.studies.sheets import laws_of, overview, problem_sheet, sheets_of
from zoo.report.studies.stored import DAMAGE, INDEX, Problem, Search, StoredRun, reason_of
from zoo.report.studies.trials import Trial, trials_of, with_tests_joined
from zoo.report.table import Sheet, print_sheet, printable
from zoo.runtime import atomic
from zoo.runtime.versions import Format

if TYPE_CHECKING:
    import pandas as pd

FORMAT = Format(1)
_MOST_PLOTS, _MOST_PRINTED_PARTS, _MOST_PRINTED_LINES = 12, 8, 60
_MOST_PARTS = 20
"""Whose LaTeX tables have files of their own."""
_SCORES = "train", "val", "test", "test_stderr"
_OF_ONE_TRIAL = "recipe", "seed", "split", "matched", "fit"


@dataclass
class Part:
    """What a report shows of one data set and split."""

    name: str
    answer: Answer
    sheets: list[Sheet]
    pictures: list[Picture] = field(default_factory=list)


class Report:
    """The runs at or beneath some paths. Reading them imports neither torch nor matplotlib.

    Attributes:
        keys: Those of the settings that differ.
        problems: The runs that are not whole.
        pictures: Those that set several data sets side by side, once the report is written.
        page: Its file, once it is written.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        search, trials = Search.of(paths), list[Trial]()
        self.problems, self._notes = search.problems, list[Columns]()
        for folder in search.folders:
            try:
                run = StoredRun.read(folder)
                own, problems = trials_of(run), list(run.problems())
                notes = [{"run": str(folder), **note} for note in run.results.get("notes", ())]
            except DAMAGE as error:
                own, problems, notes = [], [Problem(str(folder), "damaged", reason_of(error))], []
            trials += own
            self.problems += problems
            self._notes += notes
        self.problems.sort(key=lambda problem: problem.state in ("not started", "no run"))
        self.groups, self.keys = tabulate(with_tests_joined(trials)) if trials else ([], [])
        self.pictures: list[Picture] = []
        self.page: Path | None = None

    @cached_property
    def parts(self) -> list[Part]:
        return [Part(g.data.name, answer_of(g), list(sheets_of(g))) for g in self.groups]

    @cached_property
    def overview(self) -> Sheet | None:
        """The chosen settings' scores, where there are several data sets or sizes."""
        return overview(self.groups) if sum(len(g.contests) for g in self.groups) > 1 else None

    @cached_property
    def rows(self) -> list[Columns]:
        """A row for each predictor and setting. `zoo.results` describes the columns."""
        return [self._row(entry) for group in self.groups for entry in group.entries]

    @cached_property
    def tables(self) -> dict[str, list[Columns]]:
        """The further tables, by name."""
        notes = grouped(self._notes, lambda note: str(note.get("note")))
        return {
            "problems": [problem._asdict() for problem in self.problems],
            "power_laws": [row for group in self.groups for row in laws_of(group)],
            "notes": [
                {"note": n, "runs": len(own), "run": own[0]["run"]} for n, own in notes.items()
            ],
        }

    @property
    def amiss(self) -> str:
        """How many runs are not whole, in words. It is empty if all are."""
        states = grouped(self.problems, lambda problem: problem.state).items()
        counts = [f"{len({problem.run for problem in own}):,} {state}" for state, own in states]
        return f"Not all runs are whole: {', '.join(counts)}." if counts else ""

    def frame(self) -> "pd.DataFrame":
        """Return `rows`, with `tables` as its `attrs`."""
        import pandas as pd

        frame = pd.DataFrame(self.rows)
        for key in [*self.keys, "train_samples"] if self.rows else ():
            values = [row.get(key) for row in self.rows]
            if {type(value) for value in values} == {int, type(None)}:  # or they would be floats
                frame[key] = pd.array(values)
        frame.attrs.update(self.tables)
        return frame

    def print(self) -> None:
        """Show the tables and the answers in the terminal, as far as they are short."""
        console = Console(highlight=False, markup=False, emoji=False)
        parts = self.parts if len(self.parts) <= _MOST_PRINTED_PARTS else []
        for part in parts:
            console.print(f"\n{printable(part.answer.data)}", style="bold")
            for sheet in part.sheets:
                print_sheet(console, _shortened(sheet))
        if self.overview:
            print_sheet(console, _shortened(self.overview))
        for part in parts:
            verdict = f"{part.name}: " * (len(parts) > 1) + part.answer.verdict
            console.print(f"\n{printable(verdict)}", style="bold", soft_wrap=True)
            for sentence in *part.answer.findings, *part.answer.caveats:
                console.print(printable(sentence), soft_wrap=True)
        if self.problems:
            console.print(f"\n{self.amiss}", style="bold red")
        for run, state, reason in self.problems[:_MOST_PRINTED_LINES]:
            console.print(printable(f"{run}: {state}. {reason}"), soft_wrap=True)
        if self.page:
            console.print(printable(f"Report: {self.page}"), soft_wrap=True)

    def write(self, folder: Path) -> None:
        """Write the page and `paper/`. They replace an earlier report's files, and no others."""
        _earlier_files(folder, ["report.html"])  # before the time that pictures take
        files: dict[str, str | bytes] = {f"{PAPER}/{name}": text for name, text in self._texts()}
        files |= {f"{PAPER}/{name}": pdf for name, pdf in self._plots()}
        files["report.html"] = page_of("report/studies/study.html.jinja", report=self)
        earlier = _earlier_files(folder, files)
        answers = [{"data": part.name, "answer": str(part.answer)} for part in self.parts]
        index = {"version": FORMAT.version, "answers": answers, **self.tables}

        def record(names: Iterable[str]) -> None:
            text = json.dumps(index | {"files": sorted(names)}, indent=1)
            atomic.replace(folder / INDEX, text, shared=True)

        record({*earlier, *files})  # so that a kill leaves none of ours unlisted
        for name, content in files.items():
            content = content.encode(errors="replace") if isinstance(content, str) else content
            atomic.replace(folder / name, content, shared=True)
        for name in earlier.difference(files):  # a paper must not go on showing them
            (folder / name).unlink(missing_ok=True)
        record(files)
        self.page = folder / "report.html"

    def _row(self, entry: Entry) -> Columns:
        row, gap = entry.row, entry.behind or {}
        columns: Columns = {"data": entry.data.name, "recipe": next(iter(entry.recipes), None)}
        columns |= {key: entry.settings.get(key) for key in self.keys}
        columns |= {key: row[key] for key in ("predictor", "label", "metric")}
        columns |= {"train_samples": row.get("train_samples", entry.samples)}
        columns |= {key: row.get(key, math.nan) for key in _SCORES}
        columns |= {"seeds": entry.seeds, "splits": len(entry.trials), "chosen": entry.chosen}
        for name, key in ("behind", "difference"), ("behind_low", "low"), ("behind_high", "high"):
            columns[name] = gap.get(key, math.nan)
        columns["beyond_noise"] = gap.get("beyond_noise")
        further = {k: v for k, v in row.items() if k not in (*columns, *_OF_ONE_TRIAL)}
        return columns | further | {"runs": entry.runs}

    def _texts(self) -> Iterator[tuple[str, str]]:
        yield "results.csv", as_csv(self.rows)
        yield from ((f"{n.replace('_', '-')}.csv", as_csv(t)) for n, t in self.tables.items() if t)
        blocks = [f"**{self.amiss}**"] * bool(self.problems)
        tables: dict[str, list[str]] = {}
        for part, prefix in zip(self.parts, self._prefixes, strict=True):
            said = part.answer
            blocks += [f"## {markdown_text(part.name)}", f"**{markdown_text(said.verdict)}**"]
            blocks.append(markdown_text(" ".join([said.data, *said.findings, *said.caveats])))
            for sheet, name in zip(part.sheets, _files(s.name for s in part.sheets), strict=True):
                blocks.append(as_markdown(sheet))
                noted = sheet._replace(caption=f"{sheet.caption} {self.amiss}")
                file = f"{prefix}{name}.tex" if len(self.parts) <= _MOST_PARTS else "results.tex"
                tables.setdefault(file, []).append(as_latex(noted))
        yield from ((file, "\n".join(texts)) for file, texts in tables.items())
        for last in self.overview, self.problems and problem_sheet(self.problems):
            if last:
                blocks += [f"## {last.name.capitalize()}", as_markdown(last)]
                yield f"{last.name}.tex", as_latex(last)
        yield "results.md", "\n\n".join(blocks) + "\n"

    @cached_property
    def _prefixes(self) -> list[str]:
        """What each part's files begin with."""
        names = _files(part.name for part in self.parts)
        return [f"{name}-" for name in names] if len(names) != 1 else [""]

    def _plots(self) -> Iterator[tuple[str, bytes]]:
        import matplotlib

        from zoo.report.pictures.canvas import STYLE
        from zoo.report.pictures.files import pdf_of, picture_of
        from zoo.report.pictures.names import font_style
        from zoo.report.studies.plots import plots_across, plots_of

        entries = (entry for group in self.groups for entry in group.entries)
        names = {text_of(value) for entry in entries for value in entry.settings.values()}
        sources = [(self.pictures, "", plots_across(self.groups, self.keys))]
        for part, prefix, group in zip(self.parts, self._prefixes, self.groups, strict=True):
            sources.append((part.pictures, prefix, plots_of(group)))
        plots = ((shown, prefix, plot) for shown, prefix, own in sources for plot in own)
        stems, files = [], []
        with matplotlib.rc_context(STYLE | font_style([*names, *self.keys])):  # type: ignore[arg-type]
            for shown, prefix, (name, caption, figure) in islice(plots, _MOST_PLOTS):
                stems.append(prefix + name)
                files.append(pdf_of(figure, printable(caption)))
                shown.append(picture_of(figure, caption, name))
            if next(plots, None):
                note = f"Only {_MOST_PLOTS} plots are drawn. For others, report on fewer runs."
                self.tables["notes"].append({"note": note, "runs": 0, "run": ""})
        yield from zip((f"{name}.pdf" for name in _files(stems)), files, strict=True)


def _files(names: Iterable[str]) -> list[str]:
    """A name for each, of letters that LaTeX's `\\input` takes."""
    return subfolders(re.sub(r"[^A-Za-z0-9]", " ", name).strip() or "data" for name in names)


def _shortened(sheet: Sheet) -> Sheet:
    if (count := len(sheet.lines) - 1) <= _MOST_PRINTED_LINES:
        return sheet
    counts = Counter(line[0] for line in sheet.lines)
    lone = (at for at, line in enumerate(sheet.lines) if at and counts[line[0]] == 1)
    marked = sorted({*lone, *(at for at, _ in sheet.bold)})[:_MOST_PRINTED_LINES] or range(1, 11)
    caption = f"{sheet.caption} These are {len(marked)} of {count:,} lines. The page has all."
    return Sheet(sheet.name, caption, [sheet.lines[at] for at in (0, *marked)])


def _earlier_files(folder: Path, wanted: Iterable[str]) -> set[str]:
    """Those of an earlier report in the folder. Any other that is in the way is refused."""
    index, earlier = folder / INDEX, set[str]()
    if index.exists():
        try:
            listed = FORMAT.read(json.loads(index.read_bytes()), index)["files"]
            earlier = {n for n in listed if re.fullmatch(rf"report\.html|{PAPER}/[\w-]+\.\w+", n)}
        except DAMAGE:
            raise FileExistsError(f"{index} is not a report's. Choose another --out.") from None
    if (folder / PAPER).is_symlink():
        raise FileExistsError(f"{folder / PAPER} is a link. Choose another --out.")
    for name in wanted:
        if name not in earlier and (folder / name).exists():
            raise FileExistsError(
                f"The report would overwrite {folder / name}. Choose another --out."
            )
    return earlier
