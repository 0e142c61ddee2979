"""The types of values whose keys a file or another library decides, and that are checked on use."""

from collections.abc import Mapping
from typing import Any

Document = dict[str, Any]
"""What a JSON or YAML file holds, or a part of that."""

Settings = Mapping[str, Any]
"""A document that is only read."""

Keywords = dict[str, Any]
"""The keyword arguments of a call, such as those of a class that a recipe names."""

State = dict[str, Any]
"""A checkpoint, or the `state_dict` of one of its parts: tensors among plain values."""
