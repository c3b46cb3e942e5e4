"""`ort-ext optimize` and `ort-ext demo`, as a user runs them."""

import errno
import os
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from ort_ext import create_session
from ort_ext.cli import main
from ort_ext.commands import comparison, demo
from ort_ext.rewrite import engine, files
from tests.rewrite.support import EXPORTS, assert_close, floats, parse
from tests.support.sessions import stock_session

FEEDS = demo.build_inputs(30, 100)
LISHT = "t = Tanh(x)  y = Mul(x, t)"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with model.onnx and sample.npz, and gives the status and both streams."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparison, "TIMING_SECONDS", 0)
    onnx.save(demo.build_model(), "model.onnx")
    np.savez("sample.npz", **FEEDS)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(command, *arguments, saying):
    """One line, a failing status, and every file as it was."""
    before = snapshot()
    status, _, error = command("optimize", *arguments)
    assert (status, error.count("\n")) == (1, 1)
    assert saying in error
    assert snapshot() == before


def assert_is_the_demo(path):
    expected = stock_session(demo.build_model()).run(None, FEEDS)
    assert_close(create_session(path, optimize=False).run(None, FEEDS), expected)


def make_external(location="weights.bin"):
    options = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(demo.build_model(), "model.onnx", **options)


def test_demo(command):
    status, output, _ = command("demo", "--nodes", 50, "--edges", 200)
    assert status == 0
    assert all(word in output for word in ("ScatterElements", "SegmentReduce", "yes", "Speed-up"))
    assert command("demo", "--nodes", 0)[0] == 1


@pytest.mark.parametrize("name", ["out.ort", "out.json", "out.onnxtxt"])
def test_output_named_like_another_format_is_refused(command, name):
    assert_refused(command, "model.onnx", "-o", name, saying="only binary .onnx is written")


def test_optimize_compares_and_writes(command):
    name = "rapide [bold] é.onnx"
    status, output, _ = command("optimize", "model.onnx", "-o", name, "--inputs", "sample.npz")
    assert status == 0
    assert all(word in output for word in ("Gather of the messages", "1e-04", f"Wrote {name}"))
    assert_is_the_demo(name)
    assert set(os.listdir()) == {"model.onnx", "sample.npz", name}


def test_what_was_left_and_what_is_wrong_are_printed(command):
    _, output, _ = command("optimize", EXPORTS / "torch_sage_max_legacy.onnx", "-o", "out.onnx")
    assert "Mended: ScatterElements" in output
    _, output, _ = command("optimize", EXPORTS / "torch_gin_addpool_legacy.onnx", "-o", "out.onnx")
    assert "Warning: ScatterElements" in output
    assert "ort_ext.torch.export" in output
    model = parse("(float[N] x) => (float[N] y, float[N] t)", LISHT)
    model.graph.node[1].name = "[red]\x1b[2J"
    onnx.save(model, "model.onnx")
    _, output, _ = command("optimize", "model.onnx", "-o", "out.onnx")
    assert r"Left: Mul '[red]\x1b[2J': x * tanh(x): one of its steps" in output


@pytest.mark.parametrize("target", ["far away/out.onnx", "out.onnx", "model.onnx"])
@pytest.mark.parametrize("location", ["weights.bin", "out.onnx.data", "model.onnx.data"])
def test_external_weights(command, target, location):
    make_external(location)
    Path("far away").mkdir()
    for _ in range(2):
        assert command("optimize", "model.onnx", "-o", target, "--inputs", "sample.npz")[0] == 0
        assert_is_the_demo("model.onnx")
    if target != "model.onnx":
        Path(location).unlink()
    assert_is_the_demo(target)


@pytest.mark.parametrize("location", ["weights.bin", "model.onnx.data"])
def test_optimizing_in_place_adds_no_file_and_leaves_the_weights_alone(command, location):
    make_external(location)
    before = snapshot()
    del before[Path("model.onnx")]
    for _ in range(3):
        assert command("optimize", "model.onnx", "-o", "model.onnx")[0] == 0
        assert snapshot() == before | {Path("model.onnx"): Path("model.onnx").read_bytes()}
    assert "SegmentReduce" in {node.op_type for node in onnx.load("model.onnx").graph.node}


def test_output_that_is_a_link_away_from_its_weights(command):
    make_external()
    Path("blobs").mkdir()
    Path("model.onnx").rename("blobs/model")
    Path("model.onnx").symlink_to("blobs/model")
    assert_refused(command, "model.onnx", "-o", "model.onnx", saying="link into another folder")


@pytest.mark.parametrize(
    ("damage", "saying"),
    [
        (lambda content: b"", "not an ONNX model"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: content[:-6], "cut short"),
        (lambda content: b"PK\x03\x04 a checkpoint", "not an ONNX model"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_model(command, damage, saying):
    Path("model.onnx").write_bytes(damage(Path("model.onnx").read_bytes()))
    assert_refused(command, "model.onnx", "-o", "out.onnx", saying=saying)


def test_bad_paths(command):
    make_external()
    assert_refused(command, "none.onnx", "-o", "out.onnx", saying="none.onnx: No such file")
    assert_refused(command, "\x1b[2J", "-o", "out.onnx", saying=r"\x1b[2J: No such file")
    assert_refused(command, ".", "-o", "out.onnx", saying="directory")
    assert_refused(command, "model.onnx", "-o", ".", saying="not a regular file")
    assert_refused(command, "model.onnx", "-o", "no/out.onnx", saying="does not exist")
    assert_refused(command, "model.onnx", "-o", "weights.bin", saying="own files")
    os.truncate("weights.bin", 100)
    assert_refused(command, "model.onnx", "-o", "out.onnx", saying="weights.bin, which is cut")
    os.remove("weights.bin")
    assert_refused(command, "model.onnx", "-o", "out.onnx", saying="weights.bin, which is missing")


@pytest.mark.parametrize(
    ("arrays", "saying"),
    [
        ({"arr_0": FEEDS["x"]}, "the model takes ['edge_index', 'x']"),
        (FEEDS | {"edge_index": FEEDS["edge_index"] / 2}, "is float64, but the model takes int64"),
        (FEEDS | {"edge_index": FEEDS["edge_index"] + 30}, "the original model does not run"),
        (FEEDS | {"x": np.array([{}])}, "not an .npz file"),
    ],
)
def test_bad_sample(command, arrays, saying):
    np.savez("sample.npz", **arrays)
    assert_refused(command, "model.onnx", "-o", "out.onnx", "--inputs", "sample.npz", saying=saying)


def test_sample_that_is_not_an_archive(command):
    np.save("x.npy", FEEDS["x"])
    for name in ("x.npy", "model.onnx"):
        assert_refused(command, "model.onnx", "-o", "out.onnx", "--inputs", name, saying=".npz")


def break_the_optimizer(monkeypatch, op_type):
    """Makes its last node another operator."""

    def damaged(model, to_proto=engine.to_proto):
        proto = to_proto(model)
        proto.graph.node[-1].op_type, proto.graph.node[-1].domain = op_type, ""
        return proto

    monkeypatch.setattr(engine, "to_proto", damaged)
    onnx.save(parse("(float[N] x) => (float[N] y)", LISHT), "model.onnx")
    Path("out.onnx").write_text("an older file")


def test_nothing_is_written_if_outputs_disagree(command, monkeypatch):
    break_the_optimizer(monkeypatch, "Abs")
    np.savez("sample.npz", x=floats(4))
    arguments = ["model.onnx", "-o", "out.onnx", "--inputs", "sample.npz"]
    assert_refused(command, *arguments, saying="disagree")


@pytest.mark.parametrize("output", ["out.onnx", "model.onnx"])
def test_nothing_is_written_if_the_result_does_not_load(command, monkeypatch, output):
    break_the_optimizer(monkeypatch, "Nonsense")
    assert_refused(command, "model.onnx", "-o", output, saying="the result does not load")


def test_model_that_does_not_load_is_refused_unless_it_needs_another_library(command):
    model = parse("(float[N] x) => (float[N] z)", f"{LISHT}  z = Nonsense(y)")
    onnx.save(model, "model.onnx")
    assert_refused(command, "model.onnx", "-o", "out.onnx", saying="model.onnx does not load")
    model.graph.node[-1].domain = "local"
    onnx.save(model, "model.onnx")
    status, output, _ = command("optimize", "model.onnx", "-o", "out.onnx")
    assert (status, "could be loaded here" in output) == (0, True)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("t = Tanh(x)  y = Sub(x, t)", np.full(4, 1e-3)),
        ("e = Erf(x)  t = Tanh(e)  y = Sub(e, t)", np.full(4, 1e-3)),  # Erf lacks float64.
        (
            'n = Shape(x)  i = Expand(zero, n)  y = ScatterElements<reduction = "add">(x, i, x)',
            np.pad(np.full(300_000, 0.1), (1, 0)),
        ),
    ],
)
def test_result_that_is_more_exact_than_the_original_is_written(command, body, x):
    onnx.save(parse("(float[N] x) => (float[N] y)", body, zero=0), "model.onnx")
    np.savez("sample.npz", x=x)
    status, output, _ = command("optimize", "model.onnx", "-o", "o.onnx", "--inputs", "sample.npz")
    assert (status, "closer to float64" in output) == (0, True)


@pytest.mark.parametrize(
    ("flags", "total"), [([], 3), (["--target", "standard"], 3), (["--no-mend"], 2)]
)
def test_mended_model_is_compared_with_what_its_source_meant(command, flags, total):
    feeds = {"x": np.zeros((4, 64), np.float32), "idx": np.array([1, 1])}
    feeds["src"] = np.float32([[1] * 64, [2] * 64])
    np.savez("sample.npz", **feeds)
    source = EXPORTS / "torch_index_add_legacy.onnx"
    status, output, _ = command(
        "optimize", source, "-o", "o.onnx", "--inputs", "sample.npz", *flags
    )
    assert (status, "Moved by mending" in output, "3.3e-01" in output) == (0, *[total == 3] * 2)
    assert create_session("o.onnx", optimize=False).run(None, feeds)[0][1, 0] == total


def test_weights_of_an_earlier_output_are_never_replaced(command):
    make_external()
    for _ in range(2):
        command("optimize", "model.onnx", "-o", "out.onnx")
    os.rename("out.onnx", "kept.onnx")
    other = demo.build_model()
    other.graph.initializer.reverse()
    onnx.save(other, "other.onnx", save_as_external_data=True, location="other", size_threshold=0)
    assert command("optimize", "other.onnx", "-o", "out.onnx")[0] == 0
    assert sorted(map(str, Path().glob("out.*"))) == [
        "out.onnx",
        "out.onnx.1.data",
        "out.onnx.data",
    ]
    assert_is_the_demo("kept.onnx")
    assert_is_the_demo("out.onnx")


def test_output_is_as_private_as_the_input(command):
    make_external()
    os.chmod("model.onnx", 0o640)
    os.chmod("weights.bin", 0o600)
    command("optimize", "model.onnx", "-o", "out.onnx")
    assert [os.stat(x).st_mode & 0o777 for x in ("out.onnx", "out.onnx.data")] == [0o640, 0o600]


@pytest.mark.parametrize("output", ["out.onnx", "model.onnx"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_being_stopped_leaves_every_file_as_it_was(command, monkeypatch, number, output):
    def save_and_stop(*arguments, save=files.save):
        save(*arguments)
        signal.raise_signal(number)

    make_external()
    monkeypatch.setattr(files, "save", save_and_stop)
    before, handler = snapshot(), signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + number)):
        command("optimize", "model.onnx", "-o", output)
    assert (snapshot(), signal.signal(number, handler)) == (before, signal.SIG_DFL)


def test_model_that_differs_from_itself_is_not_comparable(command):
    body = f"x = RandomNormalLike(like)  {LISHT}"
    onnx.save(parse("(float[N] like) => (float[N] y)", body), "model.onnx")
    np.savez("sample.npz", like=floats(4))
    status, output, _ = command(
        "optimize", "model.onnx", "-o", "out.onnx", "--inputs", "sample.npz"
    )
    assert (status, "Not comparable" in output, Path("out.onnx").exists()) == (0, True, True)


@pytest.mark.parametrize(
    ("signature", "body", "dtype"),
    [
        ("(float[N] x) => (seq(float[N]) s)", f"{LISHT}  s = SequenceConstruct(y, x)", np.float64),
        ("(float[N] x) => (string[N] s)", "s = Cast<to = 8>(x)", np.float32),
        ("(bfloat16[N] x) => (bfloat16[N] y)", "y = Identity(x)", ml_dtypes.bfloat16),
    ],
)
def test_outputs_of_other_kinds_are_compared(command, signature, body, dtype):
    onnx.save(parse(signature, body), "model.onnx")
    np.savez("sample.npz", x=np.array([1, np.nan, -2], dtype))
    status, output, _ = command(
        "optimize", "model.onnx", "-o", "out.onnx", "--inputs", "sample.npz"
    )
    assert (status, "yes" in output) == (0, True)


@pytest.mark.parametrize("target", ["out.onnx", "model.onnx"])
def test_full_disk_leaves_every_file_as_it_was(command, monkeypatch, target):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    make_external()
    monkeypatch.setattr(os, "fsync", fail)
    assert_refused(command, "model.onnx", "-o", target, saying="No space left")
