"""Each way of installing works in a clean environment outside the checkout.

Each compiles the library, so all are slow; CI runs those of the wheel.
"""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def build(tmp_path_factory, pattern, *options):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", *options, "--outdir", folder, ROOT], check=True)
    (built,) = folder.glob(pattern)
    return built


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which shows that the sdist is whole."""
    return build(tmp_path_factory, "*.whl")


def install_and_run_the_demo(requirement, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    venv.create(folder / "venv", with_pip=True)

    def output(program, *arguments, cwd=folder):
        command = [folder / "venv/bin" / program, *arguments]
        return subprocess.check_output(command, cwd=cwd, env=environment, text=True)

    output("pip", "install", "--quiet", "--no-compile", requirement)
    assert "SegmentReduce" in output("ort-ext", "demo")
    # Started in the checkout, Python finds the source folder first, and that has no library.
    script = "import ort_ext; ort_ext.register(); print(ort_ext.get_library_path())"
    for cwd in (folder, ROOT):
        assert Path(output("python", "-c", script, cwd=cwd).strip()).is_relative_to(folder)


def test_wheel_serves_every_python_and_holds_what_it_must(wheel):
    assert "-py3-none-linux_" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert {"ort_ext/libort_ext.so", "ort_ext/py.typed"} <= set(names)
    metadata = [name for name in names if ".dist-info/" in name]
    assert {"LICENSE", "NOTICE"} <= {Path(name).name for name in metadata}
    assert all(name.startswith("ort_ext/") for name in set(names) - set(metadata))


def test_wheel_installs(wheel, tmp_path):
    install_and_run_the_demo(wheel, tmp_path)


def test_sdist_installs(tmp_path_factory, tmp_path):
    install_and_run_the_demo(build(tmp_path_factory, "*.tar.gz", "--sdist"), tmp_path)


def test_git_url_installs(tmp_path):
    install_and_run_the_demo(f"git+{ROOT.as_uri()}", tmp_path)
