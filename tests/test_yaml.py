"""A key that is given twice is refused, wherever YAML is read."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from zoo.cli import main
from zoo.recipes import load_recipe, parse_yaml


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("trainer: {max_epochs: 1}\ndata: Digits\ntrainer: {precision: 64}", "trainer"),
        ("model: {width: 1, width: 2}", "model.width"),
        ("model: {width: 1}\nmodel.width: 2", "model.width"),
        ("model: {width: 1, init_args: {width: 2}}", "model.width"),
        ("model: MLP\nmodel.class_path: RNN", "model"),
        ("trainer: {callbacks: [{init_args: {a: 1, a: 2}}]}", "trainer.callbacks.0.init_args.a"),
        ("twin: {network: {model.width: 1, model: {width: 2}}}", "twin.network.model.width"),
    ],
)
def test_a_repeated_key_is_named(text, key, tmp_path):
    (file := tmp_path / "r.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"gives '{key}' twice"):
        load_recipe(file)


@pytest.mark.parametrize(
    "text",
    [
        "model: MLP\nmodel.width: 2",
        "model: {depth: 1}\nmodel.width: 2",
        "a: &shared {x: 1}\nb: {<<: *shared, x: 2}",
        "trainer: {callbacks: [{class_path: A}, {class_path: A}]}",
    ],
)
def test_keys_that_only_look_alike_are_read(text):
    assert parse_yaml(text, "text") == yaml.safe_load(text)


_keys = st.text("abc", min_size=1, max_size=2)


@given(st.recursive(st.integers(), lambda v: st.lists(v) | st.dictionaries(_keys, v), max_leaves=9))
def test_any_document_without_repeats_is_read_as_it_is(value):
    assert parse_yaml(yaml.safe_dump(value), "text") == value


@pytest.mark.usefixtures("in_scratch")
@pytest.mark.parametrize(
    "words",
    [
        "compare digits/convnet --config twice.yaml",
        "fit digits/convnet --config twice.yaml",
        "fit digits/convnet --trainer twice.yaml",
        "compare digits/convnet --trainer {a:_1,a:_2}",
        "fit digits/convnet --trainer.callbacks+={a:_1,a:_2}",
    ],
)
def test_the_command_line_refuses_it_too(words, capsys):
    Path("twice.yaml").write_text("a: 1\na: 2")
    assert main([word.replace("_", " ") for word in words.split()]) == 1
    assert "gives 'a' twice" in capsys.readouterr().err
