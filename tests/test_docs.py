"""The manual's Python samples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from ort_ext.commands import demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAMEWORKS = re.compile(r"^(import|from) .*\b(torch|tensorflow|tf|keras|\w+_extensions)", re.M)


def samples_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def pages_with_samples():
    for page in filter(samples_of, PAGES):
        marks = [pytest.mark.frameworks] if FRAMEWORKS.search(samples_of(page)) else []
        yield pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", list(pages_with_samples()))
def test_samples_run(page, tmp_path):
    """A page's samples make one script, which finds a model and its input beside it."""
    onnx.save(demo.build_model(), tmp_path / "model.onnx")
    np.savez(tmp_path / "sample.npz", **demo.build_inputs(200, 1000))
    (tmp_path / "samples.py").write_text(samples_of(page))
    command = [sys.executable, "samples.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
