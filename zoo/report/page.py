"""A page in one file, which asks nothing of the network."""

import base64
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from zoo.runtime import atomic


def packages() -> dict[str, str]:
    return {name: version(name) for name in ("continuum-zoo", "torch")}


def write_page(file: Path, template: str, **values: Any) -> None:
    """`template` is a path within the package `zoo`, and extends `report/page.html.jinja`."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader("zoo", "."), autoescape=True)
    pages.filters["base64"] = lambda png: base64.b64encode(png).decode()
    atomic.replace(file, pages.get_template(template).render(packages=packages(), **values))
