"""Reads `--any.dotted.key VALUE`, which no fixed list of flags could."""

from pathlib import Path
from typing import Any

import yaml

from zoo.recipes import parse_yaml


def split(argv: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """The plain words, and the pairs that are written `--key value` or `--key=value`."""
    names, options, words = [], [], iter(argv)
    for word in words:
        if not word.startswith("-"):
            names.append(word)
            continue
        key, has_value, text = word.lstrip("-").partition("=")
        if key == "wandb":
            raise ValueError("--wandb takes no value. Name the project in $WANDB_PROJECT.")
        if key in ("trust_code", "other_data"):
            raise ValueError(f"--{key} takes no value, or does not apply to this command")
        if not has_value and (text := next(words, "--")).startswith("--"):
            raise ValueError(f"{word} needs a value")
        options.append((key, text))
    return names, options


def value_of(key: str, text: str) -> Any:
    """Lists and mappings are YAML. The rest stays text, for the key's own type to read."""
    if text == "None":  # as a wandb sweep writes null
        return "null"
    try:
        if text.endswith((".yaml", ".yml")) and Path(text).is_file():  # the parser may read it
            parse_yaml(Path(text).read_bytes(), text)
        return parse_yaml(text, f"--{key}") if text[:1] in "[{" else text
    except yaml.YAMLError:
        return text
