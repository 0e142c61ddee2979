"""Has moved to `zoo.memory`."""

from zoo.memory import require_memory

__all__ = ["require_memory"]
