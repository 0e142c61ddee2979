"""The command line of the commands that take recipes: `RECIPE --any.dotted.key VALUE`."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from zoo.recipes import Recipe, parse_yaml
from zoo.runtime.documents import Keywords


class CommandLine:
    """The words of `zoo compare`, `fit`, `validate` or `test`, which no fixed list of flags holds.

    Args:
        switches: The command's options that take no value.

    Attributes:
        names: The recipes. Where none is named, the first `--config` file is the recipe.
        files: The other `--config` files, whose keys count as if they were typed first.
        options: The other pairs that are written `--key value` or `--key=value`, in their order.
        vary: The key and the values of each `--vary KEY=a,b,c`.
        seeds: The number of `--seeds`.
    """

    def __init__(self, argv: list[str], switches: Collection[str]) -> None:
        self.names: list[str] = []
        self.files: list[Path] = []
        self.options: list[tuple[str, str]] = []
        self.out: Path | None = None
        self.vary: list[tuple[str, object]] = []
        self.jobs: int | str | None = None
        self.seeds: int | str = 1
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
            elif key == "vary":
                self.vary.append(_varied(text))
            elif key == "jobs":
                self.jobs = whole(text)
            elif key == "seeds":
                self.seeds = whole(text)
            elif key in ("config", "c"):
                self.files.append(Path(text))
            else:
                self.options.append((key, text))
        if self.files and not self.names:
            self.names.append(str(self.files.pop(0)))

    @property
    def is_study(self) -> bool:
        return bool(self.vary) or self.jobs is not None

    def of_study(self, argv: list[str]) -> Keywords:
        """Return the arguments of a study that the whole command line gives."""
        jobs = 1 if self.jobs is None else self.jobs
        return {"vary": self.vary, "out": self.out, "jobs": jobs, "argv": argv}

    def applied(self, recipe: Recipe, typed: Mapping[str, str]) -> Recipe:
        """Return the recipe under the keys of the files, and then under those that were typed."""
        for file in self.files:
            recipe = recipe.configured(file)
        overrides = {key: value_of(key, text) for key, text in typed.items()}
        return recipe.overridden(overrides | {"trust_code": self._trust_code})


def whole(text: str) -> int | str:
    """Anything but a whole number stays text, for the option's own message."""
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else text


def _varied(text: str) -> tuple[str, list[object]]:
    """A comma within brackets or quotes belongs to its value."""
    key, _, listed = text.lstrip("-").partition("=")
    values, depth = [""], 0
    for part in re.findall(r""""[^"]*"|'[^']*'|.""", listed, re.DOTALL):
        depth += (part in ("[", "{")) - (part in ("]", "}"))
        if part == "," and not depth:
            values.append("")
        else:
            values[-1] += part
    values = [value.strip() for value in values]
    if not (key and all(values)) or depth:
        raise ValueError(f"--vary takes KEY=a,b,c, as in model.width=64,128, and not {text!r}")
    is_quoted = re.compile(r""""[^"]*"|'[^']*'""").fullmatch
    return key, [value[1:-1] if is_quoted(value) else value_of(key, value) for value in values]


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
