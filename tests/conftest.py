"""Keeps every test out of the user's own folders."""

import pytest

from tests.tiny_zoo import rewritable, tiny  # noqa: F401


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    """Measured costs are shared by the whole session, so that a model is probed once."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
    monkeypatch.delenv("SPECDEC_PROFILE", raising=False)
