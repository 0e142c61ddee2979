import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_in(root, *packages):
    """For each module, those that it imports anywhere: in functions and for annotations too."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for package in packages
        for file in (root / package).rglob("*.py")
    }
    graph = {}
    for module, file in files.items():
        names = set()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                names |= {name if name in files else node.module for name in submodules}
        graph[module] = names & files.keys()
    return graph


def test_no_module_imports_itself_through_others():
    graph = imports_in(ROOT, "zoo", "datamodules")
    assert "zoo.tasks.task" in graph["zoo.tasks.flow"]
    TopologicalSorter(graph).prepare()  # its error lists the cycle


@pytest.mark.parametrize(
    "back",
    [
        "import own.a",
        "def f():\n    from own import a",
        "if TYPE_CHECKING:\n    from own.a import A",
    ],
)
def test_every_kind_of_import_counts(back, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/a.py").write_text("from own.b import B")
    (tmp_path / "own/b.py").write_text(back)
    with pytest.raises(CycleError):
        TopologicalSorter(imports_in(tmp_path, "own")).prepare()
