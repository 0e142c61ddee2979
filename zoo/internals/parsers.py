"""The arguments of a jsonargparse parser, which it has no public way to list or to retype."""

from typing import Any

from jsonargparse import ArgumentParser


def argument_types(parser: ArgumentParser) -> dict[str, Any]:
    """Return the type of each option by its dotted key, or `object` where it has none."""
    options = (action for action in parser._actions if action.option_strings)
    return {action.dest: getattr(action, "_typehint", object) for action in options}


def set_argument_type(parser: ArgumentParser, key: str, hint: Any) -> None:
    """Have an option that the parser has already take values of another type."""
    for action in parser._actions:
        if action.dest == key:
            action._typehint = hint  # type: ignore[attr-defined]
