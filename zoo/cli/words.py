"""Reads `--any.dotted.key VALUE`, which no fixed list of flags could."""

from typing import Any

import yaml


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
        if not has_value and (text := next(words, "--")).startswith("--"):
            raise ValueError(f"{word} needs a value")
        options.append((key, text))
    return names, options


def value_of(text: str) -> Any:
    """Lists and mappings are YAML. The rest stays text, for the key's own type to read."""
    if text == "None":  # as a wandb sweep writes null
        return "null"
    try:
        return yaml.safe_load(text) if text[:1] in "[{" else text
    except yaml.YAMLError:
        return text
