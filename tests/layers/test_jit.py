"""Compiled loops need no writable cache."""

import errno
from pathlib import Path
from unittest.mock import Mock

import pytest

import zoo
from zoo.layers.jit import cached_njit


def double(x):
    return 2 * x


@pytest.mark.parametrize(
    ("failing", "code"),
    [
        ("_CacheLocator.ensure_cache_path", errno.EROFS),
        ("IndexDataCacheFile.save", errno.ENOSPC),
    ],
)
def test_a_function_compiles_without_its_cache(failing, code, monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(f"numba.core.caching.{failing}", write := Mock(side_effect=OSError(code)))
    compiled = cached_njit(nogil=True)(double)
    assert compiled(21) == 42
    assert compiled.signatures
    assert write.called


def test_a_writable_cache_is_used(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    first, second = cached_njit()(double), cached_njit()(double)
    assert first(1) == second(1) == 2
    assert sum(second.stats.cache_hits.values()) == 1


def test_no_loop_asks_numba_for_a_cache_itself():
    sources = Path(zoo.__file__).parent.rglob("*.py")
    assert [file.name for file in sources if "cache=True" in file.read_text()] == ["jit.py"]
