"""No private name of a library is used outside `zoo.internals`."""

import ast
import re
from pathlib import Path

from pytorch_lightning import LightningModule

ROOT = Path(__file__).parents[2]
PYTHONS = {"_asdict", "_exit", "_fields", "_getframe", "_replace"}
"""The standard library documents these."""


def private_names(sources):
    """Private imports, and private attributes that no source defines.

    A name that every LightningModule has is ours only in a file that defines it.
    """
    nodes = [(file, node) for file, text in sources.items() for node in ast.walk(ast.parse(text))]
    defined = {(file, name) for file, node in nodes for name in _defined(node)}
    ours = PYTHONS | {name for _, name in defined} - set(dir(LightningModule()))
    for file, node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if re.search(r"\._(?!_)", path) and not path.startswith(("zoo.", "datamodules.")):
                    yield file, path
        name = node.attr if isinstance(node, ast.Attribute) else ""
        if name and re.match(r"_(?!_)", name) and name not in ours and (file, name) not in defined:
            yield file, name


def _defined(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.Dict(keys=keys):  # of a class that is made by `type`
            yield from (key.value for key in keys if isinstance(key, ast.Constant))
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            yield name


def test_private_names_are_found():
    source = (
        "import torch._dynamo\nfrom torch.fx import _symbolic_trace\nfrom zoo.a import _b\n"
        "self._own = trainer._theirs._replace(x=self._own)\ntask._trainer = batch._count = 1"
    )
    found = {name for _, name in private_names({"file": source})}
    assert found == {"torch._dynamo", "torch.fx._symbolic_trace", "_theirs", "_trainer", "_count"}


def test_they_are_used_in_internals_alone():
    sources = {
        file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8")
        for package in ("zoo", "datamodules")
        for file in (ROOT / package).rglob("*.py")
        if file.parent.name != "internals"
    }
    assert set(private_names(sources)) == set()
