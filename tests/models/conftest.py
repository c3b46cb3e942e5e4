import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

MODELS = Path(__file__).parents[2] / "models"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Loads a script of models/ by name, with a temporary folder as the working directory."""
    monkeypatch.chdir(tmp_path)
    return lambda name: SimpleNamespace(**runpy.run_path(str(MODELS / f"{name}.py")))
