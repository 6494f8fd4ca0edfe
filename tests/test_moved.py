"""Each released import path works, whichever notebook exports its names today."""

import json
import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

from stablemil._moved import MOVED

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/public_api/modules.json").read_text())


def test_each_released_module_has_its_names():
    modules = {path: import_module(path) for path in RELEASED}
    pairs = [(path, name) for path, names in RELEASED.items() for name in names.split()]
    assert [f"{path}.{name}" for path, name in pairs if not hasattr(modules[path], name)] == []


def test_an_old_path_is_the_new_module_itself():
    for old, new in MOVED.items():
        module = import_module(f"stablemil.{old}")
        assert module is import_module(f"stablemil.{new}")
        assert module.__name__ == module.__spec__.name == f"stablemil.{new}"


def test_pickles_and_patches_follow_an_old_path():
    from stablemil.cli import fitting

    assert pickle.loads(b"cstablemil.cli.embedding\nembed\n.") is fitting.embed
    with mock.patch("stablemil.cli.embedding.embed", "patched"):
        assert fitting.embed == "patched"


def test_an_old_path_works_as_the_first_import():
    program = "import stablemil.cli.embedding; print(stablemil.cli.embedding.embed.__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "embed"


def test_a_path_that_never_was_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        import_module("stablemil.core.nothing")
