"""The manual's examples run, its commands parse, and its API page has the public names.

docs/extending.md describes the comments that mark a block.
"""

import argparse
import ast
import pkgutil
import re
import shlex
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest

from zoo import cli
from zoo.recipes import shipped_recipes
from zoo.training.config import RunConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = ("zoo", "zoo.layers", "zoo.models", "zoo.tasks", "datamodules")
FENCE = re.compile(
    r"(?:^<!--\s*(?P<mark>(?:(?!-->).)*?)\s*-->\n+)?"
    r'^```(?P<language>\w*)(?: title="(?P<file>[^"]+)")?\n(?P<code>.*?)^```',
    re.S | re.M,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Block(NamedTuple):
    mark: str
    language: str
    file: str
    code: str


def blocks(text):
    return [Block(*found.groups("")) for found in FENCE.finditer(text)]


def commands(code):
    """The words after `zoo`, also where a launcher comes first."""
    lines = re.findall(r"(?:^|\s)zoo +([a-z].*)", re.sub(r"#.*", "", code.replace("\\\n", " ")))
    return [shlex.split(line) for line in lines]


def look_up_names(code):
    for node in ast.walk(ast.parse(code)):
        names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            if re.fullmatch(r"(zoo|datamodules)\.[\w.]+", name):
                pkgutil.resolve_name(name)


def run_examples(text):
    namespace = {"__name__": "example"}
    for block in blocks(text):
        if block.mark.startswith("setup"):
            exec(block.mark.removeprefix("setup"), namespace)
        if block.file:
            Path(block.file).write_text(block.code)
        elif block.language == "python" and block.mark.startswith("not run:"):
            look_up_names(block.code)
        elif block.language == "python":
            exec(block.code, namespace)
        elif block.mark == "run" or block.mark.startswith("setup"):
            for words in commands(block.code):
                assert cli.main(words) == 0, words


@each_page
@pytest.mark.filterwarnings("ignore")
def test_the_examples_run(page, in_scratch, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ZOO_DATA", str(tmp_path))
    monkeypatch.setenv("ZOO_DEBUG", "1")
    monkeypatch.setattr("datamodules.download.fetch", lambda *_: pytest.fail("It downloads"))
    sys.path.insert(0, str(tmp_path))
    run_examples(page.read_text())


class Parsed(BaseException):
    """Ends a command before it does any work."""


@pytest.fixture
def parse(in_scratch, monkeypatch):
    parse_args = argparse.ArgumentParser.parse_args

    def stop(*_, **__):
        raise Parsed

    def stop_after_parsing(parser, *args):
        values = parse_args(parser, *args)
        if type(parser) is argparse.ArgumentParser and parser.prog.startswith("zoo "):
            stop()
        return values

    def check_recipes(subjects, *_, **__):
        for subject in subjects:
            RunConfig(subject.recipe)
        stop()

    def check_study(study):
        for subject in study.subjects:
            study.parse(study.first_of(subject))
        stop()

    monkeypatch.setenv("ZOO_DEBUG", "1")
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop_after_parsing)
    monkeypatch.setattr("zoo.comparison.run.run_comparison", check_recipes)
    monkeypatch.setattr("zoo.comparison.studies.study.Study.run", check_study)
    monkeypatch.setattr("zoo.training.stages.run_stage", stop)

    def parse(words):
        is_users = len(words) > 1 and re.search(r"^runs/|\.yaml$", words[1])
        if is_users and words[0] in ("compare", "fit", "validate", "test"):
            words = [words[0], "digits/convnet", *words[2:]]
        with pytest.raises(Parsed):
            cli.main(words)

    return parse


@each_page
def test_the_commands_parse(page, parse):
    text = page.read_text()
    shown = [block.code for block in blocks(text) if block.language in ("", "bash")]
    inline = re.findall(r"`(zoo \w+ [^`-][^`]*)`", FENCE.sub("", text).replace("\n", " "))
    for words in commands("\n".join(shown + inline)):
        if not re.search(
            r"\.\.\.|\b(RECIPE|SOURCE|NAME|N)\b|--help", " ".join(words)
        ):  # an outline
            parse(words)


@pytest.mark.parametrize(
    "command",
    ["compare digits/convnett", "compare digits/convnet --model.widht 3", "fit --a 1", "list -x"],
)
def test_a_wrong_command_is_noticed(command, parse):
    with pytest.raises((ValueError, SystemExit)):
        parse(command.split())


@pytest.mark.parametrize(
    "text", ["```python\n[].nothing\n```", "<!-- not run: long -->\n```python\nzoo.nothing()\n```"]
)
def test_a_wrong_example_is_noticed(text):
    with pytest.raises(AttributeError, match="nothing"):
        run_examples(text)


@each_page
def test_the_recipes_and_files_that_it_names_exist(page):
    text, recipes = page.read_text(), shipped_recipes()
    kinds = "|".join({name.partition("/")[0] for name in recipes})
    assert set(re.findall(rf"`((?:{kinds})/[a-z0-9-]+)`", text)) <= set(recipes)
    links = re.findall(r"\]\(([\w./-]+\.\w+)[#)]", text)
    files = re.findall(r"(?<![\w/])(?:scripts|tests)/[\w/-]+\.\w+", text)
    paths = [*(page.parent / link for link in links), *(ROOT / file for file in files)]
    assert [path for path in paths if not path.exists()] == []


def test_the_api_page_has_exactly_the_public_names():
    public = {
        f"{package}.{name}"
        for package in PUBLIC
        for name in import_module(package).__all__
        if not isinstance(getattr(import_module(package), name), ModuleType)
    }
    assert set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.M)) == public
