"""Recipes as plain data. Nothing here imports torch, so listing and mistyping them is quick."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

from zoo.errors import suggest
from zoo.runtime.documents import Document, Keywords, Settings
from zoo.runtime.versions import Format

FORMAT = Format(2)
DEFAULT_RECIPES = (
    "digits/continuous-mlp",
    "digits/convnet",
    "antiderivative/operator",
    "shapes/pccn",
)
CLASS_SECTIONS = ("model", "data", "task")
STAGE_KEYS = ("ckpt_path", "verbose", "weights_only", "optimizer", "lr_scheduler")
"""The keys that only `zoo fit`, `zoo validate` and `zoo test` take."""

_PACKAGE = Path(__file__).parent
# A wheel has them in the package, and a checkout beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_DEFAULTS = {
    "seed_everything": 0,
    "task": {"optimizer": {"class_path": "torch.optim.AdamW"}},
    "trainer": {"max_epochs": 30, "devices": 1, "num_sanity_val_steps": 0},
}


@dataclass(frozen=True)
class Recipe:
    name: str
    settings: Document
    overrides: Keywords = field(default_factory=dict)
    """The user's changes, by dotted key."""
    folder: Path | None = None
    """Where the user's file is, and so perhaps the classes that it names."""
    own_keys: tuple[str, ...] = ()
    """Those of `settings` that come from the user's files."""
    run_folders: tuple[Path, ...] = ()
    """The run folders that the command reads. They are data, so nothing is imported from them."""
    is_saved: bool = False
    """Whether some settings come from such a folder, and so may not name any code they like."""
    trust_code: bool = False
    """The user's word that those folders may run code after all."""

    @property
    def config(self) -> Document:
        return merged(_DEFAULTS, self.settings, self.overrides)

    def overridden(self, overrides: Settings) -> Self:
        changes = dict(dotted(overrides))
        trust_code = changes.pop("trust_code", self.trust_code) is True
        return replace(self, overrides={**self.overrides, **changes}, trust_code=trust_code)

    def reading(self, path: Path) -> Self:
        """For a command that also reads this file or folder, which may be a run's."""
        return replace(self, run_folders=(*self.run_folders, *run_folders_of(path)))

    def from_file(self, file: Path) -> Self:
        """For settings that have come from this file."""
        is_saved = self.is_saved or bool(run_folders_of(file))
        folder = self.folder or file.expanduser().parent.resolve()
        return replace(self.reading(file), folder=folder, is_saved=is_saved)

    def written(self) -> list[str]:
        """The keys that the user has set, as against those of a shipped recipe and the defaults."""
        return sorted(set(map(plain_key, [*self.own_keys, *self.overrides])))

    def configured(self, file: Path) -> Self:
        """With a file's keys as the user's changes."""
        return self.overridden(read_settings(file)).from_file(file)

    def for_twin(self) -> Self:
        """The recipe of the network that is set beside the twin. The user's changes apply to it."""
        changes = dict(dotted(self.config.get("twin", {}).get("network") or {}))
        overrides = {}
        for key, value in self.overrides.items():
            other_model = key.startswith("model.") and "model.class_path" in changes
            if not other_model and f"twin.network.{key}" not in self.overrides:
                overrides[key] = value
        return replace(self, settings=merged(self.settings, changes), overrides=overrides)

    def twin_changes(self) -> Document:
        """The keys of `twin.network` that the user's changes have left in force."""
        config, changes = self.for_twin().config, self.config.get("twin", {}).get("network") or {}
        return {
            key: value for key, value in dotted(changes) if merged(config, {key: value}) == config
        }


def shipped_recipes() -> dict[str, Path]:
    files = sorted(_SHIPPED.glob("*/*.yaml"), key=lambda file: file.with_suffix(""))
    return {f"{file.parent.name}/{file.stem}": file for file in files}


def load_recipe(source: str | os.PathLike) -> Recipe:
    """A shipped recipe by its name, or a YAML file."""
    name, shipped = os.fspath(source), shipped_recipes()
    if name in shipped:
        return Recipe(name, read_settings(shipped[name]))
    file = Path(name).expanduser()
    if not file.is_file():
        hint = "" if file.suffix else suggest(name, shipped)
        raise ValueError(f"There is no recipe or file {name!r}. {hint}".strip())
    own_keys = tuple(dict(dotted(settings := read_settings(file))))
    return Recipe(str(file.with_suffix("")), settings, own_keys=own_keys).from_file(file)


def run_folders_of(path: Path) -> list[Path]:
    """The run folders that hold a file or folder. A comparison's lies two above its networks'."""
    path = path.expanduser()
    folder = (path if path.is_dir() else path.parent).resolve()
    above = [parent for parent in folder.parents[:2] if _holds(parent / "run.json", b'"settings"')]
    # As wandb keeps a run. Only a config that a run has saved spells out all of the Trainer.
    is_artifact = any(folder.glob("*.ckpt")) and _holds(folder / "config.yaml", b"barebones:")
    is_run = above or is_artifact or _holds(folder / "run.json", b'"settings"')
    return [folder, *above] if is_run else []


def _holds(file: Path, text: bytes) -> bool:
    return file.is_file() and text in file.read_bytes()


def read_settings(file: Path) -> Document:
    if not (file := file.expanduser()).is_file():
        raise ValueError(f"There is no file {str(file)!r}")
    try:
        settings = parse_yaml(file.read_bytes(), str(file))
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must hold sections such as `model:` and `data:`")
    FORMAT.require(settings.get("version", FORMAT.version), file)
    if "trust_code" in settings:
        raise ValueError(f"{file} cannot set trust_code. Pass --trust_code yourself.")
    return settings


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Refuses a key that is given twice, in any spelling. PyYAML would keep the last alone."""
    loader = yaml.SafeLoader(text)
    if (root := loader.get_single_node()) is None:
        return None
    seen: dict[str, int] = {}
    for key, line in _keys(root, "", ()):
        if key in seen:
            lines = f", in lines {seen[key]} and {line}" if line != seen[key] else ""
            raise ValueError(f"{source} gives {key.rstrip('.')!r} twice{lines}. Give it once.")
        seen[key] = line
    return loader.construct_document(root)


def _keys(node: yaml.Node, path: str, above: tuple[yaml.Node, ...]) -> Iterator[tuple[str, int]]:
    """Each value's full key and line. A section's key ends in a dot, and counts where it repeats.

    What `<<` merges in is left out, since it is there to be overridden.
    """
    if node in above:
        raise yaml.YAMLError("an alias contains itself")
    if isinstance(node, yaml.SequenceNode):
        for number, item in enumerate(node.value):
            yield from _keys(item, f"{path}{number}.", (*above, node))
    elif isinstance(node, yaml.MappingNode):
        names = [name.value for name, _ in node.value]
        for name, value in node.value:
            key, line = f"{path}{name.value}", name.start_mark.line + 1
            if names.count(name.value) > 1:
                yield f"{key}.", line
            elif name.value != "<<":
                if not isinstance(value, yaml.MappingNode):
                    yield plain_key(key), line
                yield from _keys(value, f"{key}.", (*above, node))


def plain_key(key: str) -> str:
    """One spelling for each setting: without `init_args`, and a class by its argument's name."""
    return ".".join(part for part in key.split(".") if part not in ("class_path", "init_args"))


def dotted(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting by its full key."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merged(*layers: Settings) -> Document:
    """Nested settings, in which each layer overrides the ones before it."""
    config: Document = {}
    for layer in layers:
        for key, value in sorted(dotted(layer), key=lambda setting: _depth(setting[0])):
            if not isinstance(value, Mapping):  # an empty one sets nothing
                _assign(config, key.split("."), value)
    return config


def _depth(key: str) -> int:
    """Less for a class than for its arguments, which naming the class afterwards would drop."""
    return sum(part not in ("class_path", "init_args") for part in key.split("."))


def _assign(config: Document, path: list[str], value: object) -> None:
    """Sections hold their class's arguments directly, and deeper classes under `init_args`.

    Either spelling is accepted in both places.
    """
    if (
        len(path) == 1
        and path[0] in (*CLASS_SECTIONS, "trainer", "twin", "checkpoints")
        and value is None
    ):
        return  # an empty section
    if len(path) == 1 and path[0] in CLASS_SECTIONS:
        path = [*path, "class_path"]
    node, path = config, [part for part in path if part != "init_args"]
    for depth, part in enumerate(path):
        is_nested_class = depth > 1 and "class_path" in node and path[0] != "twin"
        if is_nested_class and part not in ("class_path", "dict_kwargs"):
            node = node.setdefault("init_args", {})
        if depth + 1 < len(path):
            if not isinstance(inner := node.get(part), dict):
                node[part] = {"class_path": inner} if isinstance(inner, str) else {}
            node = node[part]
    if path[-1] == "class_path" and node.get("class_path") not in (None, value):
        node.clear()  # the arguments were another class's
    node[path[-1]] = value
