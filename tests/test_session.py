"""`create_session` and `optimize` on each kind of source, external weights included."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import ort_ext
from ort_ext.commands import demo
from ort_ext.rewrite import ModelError
from tests.rewrite.support import CPU, assert_close, floats, parse
from tests.support.sessions import session_options, stock_session

FEEDS = demo.build_inputs(30, 100)


@pytest.fixture(scope="module")
def expected():
    return stock_session(demo.build_model()).run(None, FEEDS)


def save_external(folder, threshold=0):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    options = {"location": "weights.bin", "size_threshold": threshold}
    onnx.save(demo.build_model(), path, save_as_external_data=True, **options)
    return path


def operators_run(source, tmp_path, **arguments):
    options = session_options()
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    ort_ext.create_session(source, options, CPU, **arguments)
    return {node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node}


@pytest.mark.parametrize("kind", ["proto", "bytes", "str", "path"])
def test_each_kind_of_source(kind, tmp_path, expected):
    model, path = demo.build_model(), tmp_path / "modèle un.onnx"
    onnx.save(model, path)
    source = {"proto": model, "bytes": path.read_bytes(), "str": str(path), "path": path}[kind]
    session = ort_ext.create_session(source)
    assert type(session) is ort.InferenceSession
    assert_close(session.run(None, FEEDS), expected)
    assert model == demo.build_model()
    assert "ScatterElements" not in operators_run(source, tmp_path)
    assert "ScatterElements" in operators_run(source, tmp_path, optimize=False)


def test_options_serve_models_in_different_folders(tmp_path, expected):
    options = session_options()
    for name in ("first", "second é"):
        path = save_external(tmp_path / name)
        assert_close(ort_ext.create_session(path, options, CPU).run(None, FEEDS), expected)
        (path.parent / "weights.bin").unlink()
    as_it_is = ort_ext.create_session(save_external(tmp_path, 100), options, CPU, optimize=False)
    assert_close(as_it_is.run(None, FEEDS), expected)


def test_optimized_proto_holds_the_external_weights(tmp_path, expected):
    path = save_external(tmp_path)
    model = ort_ext.optimize(path)
    (tmp_path / "weights.bin").unlink()
    assert_close(ort_ext.create_session(model).run(None, FEEDS), expected)


def test_proto_without_its_weights_keeps_its_references(tmp_path, expected):
    path = save_external(tmp_path, threshold=100)
    onnx.save(ort_ext.optimize(onnx.load(path, load_external_data=False)), path)
    assert_close(ort_ext.create_session(path, optimize=False).run(None, FEEDS), expected)


def test_files_that_are_links_into_a_cache(tmp_path, expected):
    """As the Hugging Face client lays them out."""
    blobs, snapshot = save_external(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for name, blob in (("model.onnx", "1a2b"), ("weights.bin", "3c4d")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    assert_close(ort_ext.create_session(snapshot / "model.onnx").run(None, FEEDS), expected)


def test_weights_outside_the_models_folder_are_refused(tmp_path):
    path = save_external(tmp_path / "inner")
    (path.parent / "weights.bin").symlink_to(
        (path.parent / "weights.bin").rename(tmp_path / "elsewhere.bin")
    )
    with pytest.raises(ModelError, match="outside its own folder"):
        ort_ext.optimize(path)


def test_bad_sources_name_the_cause(tmp_path):
    with pytest.raises(FileNotFoundError):
        ort_ext.create_session(tmp_path / "none.onnx")
    with pytest.raises(ModelError, match="not an ONNX model"):
        ort_ext.create_session(b"hello")
    with pytest.raises(TypeError, match="not GraphProto"):
        ort_ext.optimize(demo.build_model().graph)
    with pytest.raises(ModelError, match="not valid ONNX"):
        ort_ext.optimize(parse("(float[N] x) => (float[N] y)", "a = Neg(y)  y = Add(a, x)"))


def upper_case_model():
    model = parse("(string[N] x) => (string[N] y)", "y = ai.onnx.contrib.StringUpper(x)")
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    return model


def test_missing_extensions_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_extensions", None)
    with pytest.raises(ImportError, match=r"StringUpper.*ort-ext\[extensions\]"):
        ort_ext.create_session(upper_case_model())


@pytest.mark.frameworks
def test_extensions_are_registered_when_needed():
    pytest.importorskip("onnxruntime_extensions")
    reused = session_options()
    for options in (None, reused, reused):
        session = ort_ext.create_session(upper_case_model(), options, CPU)
        assert session.run(None, {"x": np.array(["ab"])})[0].tolist() == ["AB"]


def test_optimizer_loads_no_framework():
    code = "import sys, ort_ext; ort_ext.create_session; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "onnx_ir" in loaded.split()
    assert not {"onnxscript", "torch", "tensorflow", "rich"} & set(loaded.split())


ROWS = 9_000_000  # 2.3 GB


@pytest.fixture
def huge(tmp_path):
    """A table past protobuf's limit, in a sparse file, of which only the last row is not 0."""
    model = parse(
        "(int64[E] i) => (float[E, 64] y)", "g = Gather(table, i)  t = Tanh(g)  y = Mul(g, t)"
    )
    table = model.graph.initializer.add(name="table", data_type=1, dims=[ROWS, 64])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((ROWS - 1) * 256)
        file.write(floats(1, 64).tobytes())
    onnx.save(model, tmp_path / "huge.onnx")
    return tmp_path / "huge.onnx"


def assert_reads_last_row(session):
    row = floats(1, 64)
    assert_close(session.run(None, {"i": np.array([ROWS - 1])}), [row * np.tanh(row)])


def peak_bytes(code, *arguments):
    report = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [sys.executable, "-c", f"import sys, ort_ext.cli; {code}{report}", *arguments]
    return 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


def test_session_over_2_gb_does_not_copy_the_weights(huge):
    assert_reads_last_row(ort_ext.create_session(huge))
    assert peak_bytes("ort_ext.create_session(sys.argv[1])", huge) < 1.2 * ROWS * 256


@pytest.mark.slow
def test_command_streams_a_model_over_2_gb(huge, tmp_path):
    out = tmp_path / "other" / "out.onnx"
    out.parent.mkdir()
    assert peak_bytes("ort_ext.cli.main(sys.argv[1:])", "optimize", huge, "-o", out) < 400e6
    (tmp_path / "table.bin").unlink()
    assert_reads_last_row(ort_ext.create_session(out))


@pytest.mark.slow
def test_proto_over_2_gb(huge):
    assert_reads_last_row(ort_ext.create_session(ort_ext.optimize(huge)))


def test_providers_in_the_place_of_options_are_named():
    with pytest.raises(TypeError, match="options must be a SessionOptions, not list"):
        ort_ext.register(["CPUExecutionProvider"])


def test_one_provider_outside_a_list_is_refused():
    with pytest.raises(TypeError, match=r"\['CUDAExecutionProvider'\]"):
        ort_ext.create_session(demo.build_model(), providers="CUDAExecutionProvider")
