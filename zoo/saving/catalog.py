"""The shipped models. Nothing here imports torch, so listing them is quick."""

from functools import cache
from pathlib import Path

import yaml

from zoo.errors import suggest
from zoo.recipes import shipped_recipes
from zoo.runtime.documents import Document
from zoo.saving import format

WEIGHTS = Path(__file__).with_name("shipped")


def list_models(pretrained: bool = False) -> list[str]:
    """List the names that `create_model` takes.

    Args:
        pretrained: List the shipped trained models, such as "cifar10/convnet", and not the
            architectures, such as "mlp".
    """
    if pretrained:
        return names()
    from zoo.models import registry

    return registry.list_models()


def names() -> list[str]:
    """Each is the name of the recipe that trained it, which a twin follows with its kind."""
    return sorted(f"{file.parent.name}/{file.stem}" for file in WEIGHTS.glob(f"*/*{format.SUFFIX}"))


def file_of(name: str) -> Path:
    return WEIGHTS / f"{name}{format.SUFFIX}"


def described(name: str) -> Document:
    """The document in its file, without the tensors."""
    return format.read_document(file_of(name)) or {}


def card(name: str) -> Document:
    """What was measured is in the model's file. The prose is beside it, and can be corrected."""
    return described(name)["card"] | _prose()[name]


@cache
def _prose() -> dict[str, dict[str, str]]:
    return yaml.safe_load((WEIGHTS / "cards.yaml").read_bytes())


def unknown(name: str, what: str = "pretrained model") -> str:
    """The message for a name that is not among `names`."""
    if trained := [n for n in names() if described(n)["architecture"]["name"] == name]:
        return f"{name!r} is an architecture. Its pretrained models are: {', '.join(trained)}."
    if name in shipped_recipes():
        return f"{name!r} is a recipe without shipped weights. `zoo fit {name}` trains it."
    alike = [known for known in names() if name.lower() in known] or names()
    return f"There is no {what} {name!r}. {suggest(name.lower(), alike)}"
