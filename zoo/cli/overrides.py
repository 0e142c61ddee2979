"""The command line of the commands that take recipes: `RECIPE --any.dotted.key VALUE`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from zoo.recipes import Recipe, parse_yaml


class CommandLine:
    """The words of `zoo compare`, `fit`, `validate` or `test`, which no fixed list of flags holds.

    Args:
        switches: The command's options that take no value.

    Attributes:
        names: The recipes. Where none is named, the first `--config` file is the recipe.
        files: The other `--config` files, whose keys count as if they were typed first.
        options: The other pairs that are written `--key value` or `--key=value`, in their order.
    """

    def __init__(self, argv: list[str], switches: Collection[str]) -> None:
        self.names: list[str] = []
        self.files: list[Path] = []
        self.options: list[tuple[str, str]] = []
        self.out: Path | None = None
        self._trust_code = "--trust_code" in argv
        words = (word for word in argv if word not in switches)
        for word in words:
            if not word.startswith("-"):
                self.names.append(word)
                continue
            key, has_value, text = word.lstrip("-").partition("=")
            if key == "wandb":
                raise ValueError("--wandb takes no value. Name the project in $WANDB_PROJECT.")
            if key in ("trust_code", "other_data", "explain"):
                raise ValueError(f"--{key} takes no value, or does not apply to this command")
            if not has_value and (text := next(words, "--")).startswith("--"):
                raise ValueError(f"{word} needs a value")
            if key == "out":
                self.out = Path(text) if text else None
            elif key in ("config", "c"):
                self.files.append(Path(text))
            else:
                self.options.append((key, text))
        if self.files and not self.names:
            self.names.append(str(self.files.pop(0)))

    def applied(self, recipe: Recipe, typed: Mapping[str, str]) -> Recipe:
        """Return the recipe under the keys of the files, and then under those that were typed."""
        for file in self.files:
            recipe = recipe.configured(file)
        overrides = {key: value_of(key, text) for key, text in typed.items()}
        return recipe.overridden(overrides | {"trust_code": self._trust_code})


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
