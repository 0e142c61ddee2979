"""The folder of one comparison: `results.json`, `report.html` and a subfolder for each recipe."""

import base64
import itertools
import json
import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from zoo.report import table
from zoo.report.answer import answer
from zoo.report.paper import write_tables
from zoo.report.results import Results
from zoo.runtime import atomic

VERSION = 2
"""In version 1, a network's row held its baselines' scores."""
PAPER = "paper"


def subfolders(recipes: Iterable[str]) -> list[str]:
    """A name for each recipe, the same whenever the command is the same."""
    names: list[str] = []
    for recipe in recipes:
        stem = "-".join(re.findall(r"\w+", recipe))[-80:] or "recipe"
        choices = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        taken = {name.casefold() for name in (*names, PAPER)}
        names.append(next(name for name in choices if name.casefold() not in taken))
    return names


def file_name(label: str) -> str:
    """Return the name of a predictor's folder, or of its file of predictions."""
    return "-".join(re.findall(r"[\w.]+", label))


def write_results(results: Results, folder: Path) -> None:
    """Without a single row nothing is written, so that a mended command may have the folder."""
    if not results.rows:
        return
    document = {
        "version": VERSION,
        "answers": [
            {"recipe": section.recipe, "answer": str(answer(section, results.failures))}
            for section in results.sections
            if section.rows
        ],
        "data": [{"recipe": s.recipe, **s.setting} for s in results.sections if s.setting],
        "rows": _without_nan(results.rows),
        **_without_nan(results.studies),
        "notes": [{"recipe": s.recipe, "note": n} for s in results.sections for n in s.notes],
        "failures": [
            {"recipe": f.recipe, **({"label": f.label} if f.label else {}), "error": f.message}
            for f in results.failures
        ],
        "packages": packages(),
    }
    atomic.replace(folder / "results.json", json.dumps(document, indent=1))
    values = {"results": results, "table": table, "answer": answer}
    write_page(folder / "report.html", "report/report.html.jinja", **values)
    names = subfolders(section.recipe for section in results.sections)
    write_tables(results, names, folder / PAPER)


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, which a score over no samples is."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _unbroken(text: str) -> Markup:
    """Keep a line from breaking within an option, or within a figure and its error."""
    parts = re.split(r"(--\w+ \d+|-?\d[\d.]*(?:e-\d+)?%?(?: ± [\d.]*\d(?:e-\d+)?)?)", text)
    span = Markup('<span class="whole">{}</span>')
    return Markup().join(
        span.format(p) if i % 2 and set("-±") & set(p) else p for i, p in enumerate(parts)
    )


def packages() -> dict[str, str]:
    return {name: version(name) for name in ("continuum-zoo", "torch")}


def write_page(file: Path, template: str, **values: Any) -> None:
    atomic.replace(file, page_of(template, **values))


def page_of(template: str, **values: Any) -> str:
    """Return a page in one file, which asks nothing of the network.

    `template` is a path within the package `zoo`, and extends `report/page.html.jinja`.
    """
    return _pages().get_template(template).render(packages=packages(), **values)


@cache
def _pages() -> jinja2.Environment:
    """It keeps the compiled templates, and a page is written again after each predictor."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader("zoo", "."), autoescape=True)
    pages.filters["base64"] = lambda png: base64.b64encode(png).decode()
    pages.filters["unbroken"] = _unbroken
    return pages
