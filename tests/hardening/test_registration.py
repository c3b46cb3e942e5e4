"""Loading the library: what it exports and needs, and how registering behaves."""

import gc
import subprocess
import sys

import onnxruntime as ort
import pytest

import ort_ext
from ort_ext.library import describe
from tests.support.backends import CPU, Backend
from tests.support.samples import sample
from tests.support.sessions import RUNTIME_ERRORS, bare_model, feeds_of, node_graph, run

CALL = sample("SegmentReduce")
MODEL = bare_model(node_graph(CALL.op, CALL.inputs, CALL.attributes))


def words_of(*command):
    arguments = [*command, ort_ext.get_library_path()]
    return [line.split() for line in subprocess.check_output(arguments, text=True).splitlines()]


def test_only_the_entry_points_are_exported():
    names = {words[-1] for words in words_of("nm", "--dynamic", "--defined-only")}
    assert {name for name in names if not name.startswith("OrtExt")} == {"RegisterCustomOps"}


def test_nothing_but_the_system_libraries_is_needed():
    needed = {words[-1] for words in words_of("objdump", "-p") if words[:1] == ["NEEDED"]}
    system = ("libc.", "libm.", "libstdc++.", "libgcc_s.", "libdl.", "librt.", "libpthread.", "ld-")
    assert needed and all(name.startswith(system) for name in needed), needed


def test_registering_twice_is_harmless_and_the_options_may_go():
    options = ort_ext.register()
    assert ort_ext.register(options) is options
    options.register_custom_ops_library(ort_ext.get_library_path())
    sessions = [ort.InferenceSession(MODEL.SerializeToString(), options, [CPU]) for _ in range(2)]
    del options, sessions[0]
    gc.collect()
    CALL.check_outputs(run(sessions[0], feeds_of(CALL.inputs)))


@pytest.mark.parametrize("name", describe()["instruction_sets"])
def test_the_environment_picks_the_instruction_set(name, monkeypatch):
    monkeypatch.setenv("ORT_EXT_ISA", name)
    assert describe()["instruction_set"] == name


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(RUNTIME_ERRORS, match="ORT_EXT_ISA is 'mmx'"):
        Backend("mmx").session(MODEL)


def test_names_that_load_on_first_use_can_be_found():
    script = "import ort_ext; print(*dir(ort_ext), ort_ext.rewrite.ModelError.__name__)"
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {*ort_ext.__all__, "ModelError"} <= set(names)


def test_import_is_light_and_leaves_onnx_working():
    """onnx.reference indexes schemas by bare name, and some of ours have standard names."""
    script = "import sys, ort_ext; print(*sys.modules); import onnx.reference"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ort_ext" in modules
    assert not {"torch", "tensorflow", "onnxscript"} & set(modules)
