"""Gram matrices on disk: computed once, by any number of ranks, and never lost."""

from zoo.kernels.gram.store.gram import StoredGram
from zoo.kernels.gram.store.store import GramStore

__all__ = ["GramStore", "StoredGram"]
