"""`create_session` and `optimize` on each kind of source, external weights included."""

import functools
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import ort_ext
from ort_ext.commands import demo
from ort_ext.rewrite import ExportFaultWarning, ModelError
from ort_ext.rewrite.engine import Optimizer
from tests.rewrite.support import CPU, EXPORTS, assert_close, floats, parse
from tests.support.sessions import session_options, stock_session

FEEDS = demo.build_inputs(30, 100)
TRIALS = 150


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
    assert isinstance(session, ort.InferenceSession)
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


def biased(bias, width=1024):
    signature = f"(float[N, {width}] x) => (float[N, {width}] y)"
    return parse(signature, "a = Softplus(x)  y = Add(a, w)", w=np.full(width, bias, np.float32))


def save_biased(folder, bias):
    folder.mkdir()
    onnx.save(biased(bias), folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def bias_of(session):
    return session.run(None, {"x": np.full((1, 1024), -200, np.float32)})[0][0, 0]


@pytest.mark.parametrize("has_providers", [False, True])
def test_no_load_sees_another_models_weights(tmp_path, monkeypatch, capfd, has_providers):
    paths, options = [save_biased(tmp_path / str(n), n) for n in range(4)], ort.SessionOptions()
    if has_providers:
        options.add_provider("CPUExecutionProvider", {})
    monkeypatch.chdir(paths[0].parent)
    with ThreadPoolExecutor(4) as pool:
        sessions = list(
            pool.map(lambda p: ort_ext.create_session(p, options, target="cpu"), paths * 4)
        )
    sessions.append(ort_ext.create_session("m.onnx", options))
    monkeypatch.chdir(paths[1].parent)
    for session in sessions:
        session.set_providers(CPU if not has_providers else None)
    assert list(map(bias_of, sessions)) == [0, 1, 2, 3] * 4 + [0]
    with pytest.raises(RuntimeError, match="does not have configuration"):
        options.get_session_config_entry("session.model_external_initializers_file_folder_path")
    assert capfd.readouterr().err == ""


def test_external_weights_are_read_where_they_are_by_our_kernels(tmp_path, monkeypatch):
    path, options = save_biased(tmp_path / "model", 5), ort_ext.register()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "nowhere"))
    session = ort_ext.create_session(path, options)
    assert bias_of(session) == 5
    profile = Path(session.end_profiling())
    assert '"Softplus"' in profile.read_text() and '"Exp"' not in profile.read_text()
    assert set(tmp_path.rglob("*")) == {path.parent, path, path.with_name("m.data"), profile}


def test_session_keeps_no_copy_of_inline_weights(tmp_path):
    onnx.save(biased(1, width=1 << 20), tmp_path / "m.onnx")
    session = ort_ext.create_session(tmp_path / "m.onnx")
    assert not any(isinstance(held, bytes | onnx.ModelProto) for held in vars(session).values())


def test_later_change_to_the_proto_does_not_reach_the_session():
    session = ort_ext.create_session(model := biased(1))
    model.CopyFrom(biased(2))
    session.set_providers(CPU)
    assert bias_of(session) == 1


SCATTER = 's = ScatterND<reduction = "add">(base, i, u)'
INDEX = np.array([[1], [1], [0]])


@pytest.mark.parametrize(
    ("body", "name", "value", "needs_options"),
    [
        ("t = Add(s, zeros)  y = Tanh(t)", "zeros", floats(2, 2, 5), False),
        ("t = Mul(s, a)  y = Add(t, b)", "b", floats(1, 2, 5), False),
        ("p = Mul(s, a)  y = ReduceSum<keepdims = 0>(p, last)", "a", floats(1, 2, 5), False),
        ("y = Neg(s)", "base", floats(2, 2, 5), False),
        ("y = Neg(s)", "i", 1 - INDEX, True),
    ],
)
def test_weight_that_the_host_replaces_by_name(body, name, value, needs_options):
    # The runtime itself merges equal weights of up to eight elements.
    zeros, ones = np.zeros((2, 2, 5), np.float32), np.ones((1, 2, 5), np.float32)
    weights = {"base": zeros, "zeros": zeros, "a": ones, "b": ones, "i": INDEX, "last": [-1]}
    signature = "(float[3, 2, 5] u) => (float[] y)"
    model = parse(signature, f"{SCATTER} {body}", **weights)
    feeds, options = {"u": floats(3, 2, 5)}, session_options()
    expected = stock_session(parse(signature, f"{SCATTER} {body}", **weights | {name: value}))
    options.add_initializer(name, replacement := ort.OrtValue.ortvalue_from_numpy(value))
    sessions = [ort_ext.create_session(model, options)]
    if not needs_options:
        sessions.append(ort_ext.create_session(ort_ext.optimize(model), options, optimize=False))
    for session in sessions:
        assert_close(session.run(None, feeds), expected.run(None, feeds))
    del replacement


def test_other_providers_get_only_mends_in_standard_operators(tmp_path):
    def operators(providers, options, **keywords):
        options.optimized_model_filepath = str(tmp_path / "run.onnx")
        with pytest.warns(ExportFaultWarning, match="mended") as caught:
            session = ort_ext.create_session(path, options, providers, **keywords)
        assert len(caught) == 1 and caught[0].filename == __file__
        assert session.run(None, feeds)[0][1, 0] == 2
        return {node.domain for node in onnx.load(tmp_path / "run.onnx").graph.node}

    def with_provider():
        options = session_options()
        options.add_provider("CPUExecutionProvider", {})
        return options

    path, ones = EXPORTS / "torch_index_add_legacy.onnx", np.ones((2, 64), np.float32)
    feeds = {"x": 0 * ones, "idx": np.array([1, 1]), "src": ones}
    assert "ai.ort_ext" in operators(CPU, session_options())
    assert "ai.ort_ext" in operators(None, with_provider(), target="cpu")
    assert "ai.ort_ext" not in operators(None, with_provider())
    assert "ai.ort_ext" not in operators(["AzureExecutionProvider", *CPU], session_options())


def test_the_runtimes_own_keywords():
    options = session_options(threads=3)
    keywords = {"sess_options": options, "providers": CPU, "provider_options": [{}]}
    session = ort_ext.create_session(biased(1), **keywords, disabled_optimizers=["CastElimination"])
    assert (bias_of(session), session.get_session_options().intra_op_num_threads) == (1, 3)
    for wrong in ({"target": "gpu"}, {"mend": "yes"}):
        with pytest.raises(ValueError, match="but must be"):
            ort_ext.create_session(biased(1), **wrong)


def test_model_by_the_runtimes_keyword():
    session = ort_ext.create_session(path_or_bytes=demo.build_model().SerializeToString())
    assert len(session.run(None, demo.build_inputs(30, 100))[0]) == 30


def test_attribute_without_a_type_is_damage():
    model = demo.build_model()
    next(node for node in model.graph.node if node.attribute).attribute[0].ClearField("type")
    with pytest.raises(ModelError, match="has no type"):
        ort_ext.optimize(model)


def test_model_with_a_map_output_is_optimized():
    body = "s = Softplus(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(s)"
    model = parse("(float[N, 2] x) => (seq(map(int64, float)) y)", body)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    result = ort_ext.optimize(model)
    assert (result.graph.output, result.graph.node[0].domain) == (model.graph.output, "ai.ort_ext")
    outputs = ort_ext.create_session(model).run(None, {"x": np.float32([[50, 60]])})
    assert outputs == [[{4: 50, 7: 60}]]


def test_runtimes_own_format_and_text_formats(tmp_path):
    options = session_options()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    ort.InferenceSession(biased(3).SerializeToString(), options)
    for name in ("m.txtpb", "m.json"):
        onnx.save(biased(3), tmp_path / name)
    for source in [*tmp_path.iterdir(), (tmp_path / "m.ort").read_bytes()]:
        assert bias_of(ort_ext.create_session(source)) == 3
    with pytest.raises(ModelError, match=r"\.ort format"):
        ort_ext.optimize(tmp_path / "m.ort")


def test_operator_from_a_later_release_keeps_its_body():
    function = '<domain: "ai.ort_ext", opset_import: ["" : 20]> Later (x) => (y) { y = Neg(x) }'
    body = "t = Softplus(x)  y = ai.ort_ext.Later(t)"
    model = parse("(float[N] x) => (float[N] y)", body, functions=function)
    result = ort_ext.optimize(model)
    assert "Later" in [node.op_type for node in result.graph.node]
    for session in (ort_ext.create_session(model), stock_session(result)):
        assert session.run(None, {"x": np.float32([50])})[0] == -50


def test_misspelt_attribute_is_refused_by_name():
    body = 'y = ai.ort_ext.SegmentReduce<reducton = "max">(x, i)'
    model = parse("(float[N] x, int64[N] i) => (float[?] y)", body)
    unoptimized = functools.partial(ort_ext.create_session, optimize=False)
    for use in (
        ort_ext.optimize,
        ort_ext.create_session,
        unoptimized,
        lambda m: ort_ext.make_model(m.graph),
    ):
        with pytest.raises(ModelError, match="no attribute 'reducton'; did you mean 'reduction'"):
            use(model)


@pytest.mark.filterwarnings("ignore::ort_ext.rewrite.ExportFaultWarning")
@pytest.mark.parametrize("name", ["torch_sage_max_legacy", "torch_bag_2d_legacy", "pyg_gen_dynamo"])
def test_a_changed_byte_is_harmless_or_a_model_error(name):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    for tensor in model.graph.initializer:  # Most bytes would otherwise be of weights.
        if len(tensor.raw_data) > 64:
            model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    kept = [tensor for tensor in model.graph.initializer if len(tensor.raw_data) <= 64]
    model.graph.ClearField("initializer")
    model.graph.initializer.extend(kept)
    content, random, refused = model.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(TRIALS):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.choice([0, 1, 2, 7, 49, 127, 255])
        try:
            ort_ext.optimize(damaged)
        except ModelError:
            refused += 1
    assert 0 < refused < TRIALS


def test_model_with_nothing_to_gain_is_not_analyzed(monkeypatch):
    monkeypatch.setattr(Optimizer, "rewrite_stored", None)
    body = """k = MatMul(x, w)  t = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(x, t)  g = Tanh(s)
        h = Add(g, one)  m = Mul(s, h)  e = Exp(m)  y = Div(e, m)"""
    model = parse("(float[N, 4, 8] x) => (float[N, 4, 4] y)", body, w=floats(8, 8), one=1.0)
    feeds = {"x": floats(2, 4, 8) / 9}
    assert_close(
        ort_ext.create_session(model).run(None, feeds), stock_session(model).run(None, feeds)
    )
