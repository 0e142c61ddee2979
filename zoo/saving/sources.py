"""From what names a model to a file on this machine."""

import os
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

from zoo.errors import suggest
from zoo.saving import catalog, format
from zoo.saving.format import FINAL

_ARTIFACT = re.compile(r"wandb://(?P<name>([^/:]+/){0,2}[^/:]+)(:(?P<alias>[^/:]+))?")


def locate(source: str | os.PathLike) -> Path:
    """A string is a shipped name before it is a path: `./NAME` is the path."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a name or a path, not a {type(source).__name__}")
    if source == "":  # as from an unset variable: it is not the working folder
        raise ValueError("The source is empty. Name a pretrained model, a file or a folder.")
    if source in catalog.names():
        return catalog.file_of(str(source))
    if isinstance(source, str) and "://" in source:
        fetchers = {"hf": _from_hub, "wandb": _from_wandb}
        if (scheme := source.partition("://")[0]) not in fetchers:
            raise ValueError(f"Cannot load {source}: only hf:// and wandb:// are fetched")
        return fetchers[scheme](source)
    path = Path(source).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.is_file():
        return path
    if path.suffix or path.is_absolute():
        others = [file.name for file in path.parent.glob(f"*{path.suffix}")]
        hint = suggest(path.name, others) if 0 < len(others) <= 20 else ""
        raise FileNotFoundError(f"There is no file or folder {path}. {hint}".strip())
    raise ValueError(catalog.unknown(str(source), "pretrained model, file or folder"))


def _in_folder(folder: Path) -> Path:
    """A finished run's network; or else the folder's only model."""
    searches = (
        [FINAL],  # of `zoo fit`
        ["network/", "*/network/"],  # of `zoo compare`
        [f"*{format.SUFFIX}", "*.ckpt"],
        ["checkpoints/*.ckpt", "version_*/checkpoints/*.ckpt", "*/version_*/checkpoints/*.ckpt"],
        [f"*/*{format.SUFFIX}"],  # of a comparison of twins alone
    )
    for patterns in searches:
        found = sorted(path for pattern in patterns for path in folder.glob(pattern))
        if steps := [file for file in found if re.fullmatch(r"step-\d+\.ckpt", file.name)]:
            newest = max(steps, key=lambda file: int(file.stem.removeprefix("step-")))
            raise ValueError(
                f"The run in {folder} has not finished. To load it as it is, name {newest}"
            )
        if len(found) > 1:
            named = "".join(f"\n  {path}" for path in found)
            raise ValueError(f"{folder} holds several models. Name one:{named}")
        if found:
            return _in_folder(found[0]) if found[0].is_dir() else found[0]
    raise FileNotFoundError(f"{folder} holds no model file and no checkpoint")


def _from_hub(source: str) -> Path:
    hub, form = _client("huggingface_hub", "hub"), "hf://[TYPE/]OWNER/REPO[@REVISION][/FILE]"
    try:
        address = hub.parse_hf_uri(source)
    except ValueError as error:
        raise ValueError(f"{source} must have the form {form}. {error}") from None
    if address.is_bucket:
        raise ValueError(f"{source} is a bucket. Download the file, or name a repository: {form}")
    file = address.path_in_repo or f"model{format.SUFFIX}"
    place = {"repo_type": address.type, "revision": address.revision}
    try:
        return Path(hub.hf_hub_download(address.id, file, **place))
    except Exception as error:
        raise _unfetched(f"{file} of {source}", error) from error


def _from_wandb(source: str) -> Path:
    if not (parts := _ARTIFACT.fullmatch(source)):
        raise ValueError(f"{source} must have the form wandb://ENTITY/PROJECT/ARTIFACT[:ALIAS]")
    wandb = _client("wandb", "wandb")
    try:
        artifact = wandb.Api().artifact(f"{parts['name']}:{parts['alias'] or 'latest'}")
        folder = artifact.download()
    except Exception as error:
        raise _unfetched(source, error) from error
    return _in_folder(Path(folder))


def _client(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise ImportError(f"That needs {module}: pip install 'continuum-zoo[{extra}]'") from None


def _unfetched(what: str, error: Exception) -> OSError:
    return OSError(f"Cannot fetch {what}: {' '.join(str(error).split())}")
