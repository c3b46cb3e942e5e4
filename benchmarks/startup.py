"""What is paid once: importing, creating a session, optimizing and exporting."""

import functools
import subprocess
import sys
from collections.abc import Callable, Iterator

import onnx
import onnx.parser
import onnxruntime

import ort_ext
from benchmarks.harness import Case, Contest, Settings
from benchmarks.peers import installed
from ort_ext.commands import demo

CPU = ["CPUExecutionProvider"]


def _timed(step: Callable[[], object]) -> Contest:
    """There is no peer and no result to check."""

    def run() -> int:
        step()
        return 0

    return Contest(run, {})


def _python(code: str) -> Contest:
    return _timed(lambda: subprocess.run([sys.executable, "-c", code], check=True))


def _session(create: Callable[[bytes], object]) -> Contest:
    return _timed(functools.partial(create, demo.build_model().SerializeToString()))


def _long_model(blocks: int) -> onnx.ModelProto:
    """Ten nodes a block, of which half are replaced."""
    block = """
        g{n} = Gather(x{n}, sources)
        s{n} = Shape(g{n})
        i{n} = Expand(targets, s{n})
        r{n} = Shape(x{n})
        z{n} = ConstantOfShape(r{n})
        a{n} = ScatterElements<reduction = "add">(z{n}, i{n}, g{n})
        m{n} = MatMul(a{n}, w)
        t{n} = Tanh(m{n})
        l{n} = Mul(m{n}, t{n})
        x{following} = Sigmoid(l{n})
    """
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        long (float[N, 8] x0, float[8, 8] w, int64[E] sources, int64[E, 1] targets)
        => (float[N, 8] x{blocks})
        {{ {"".join(block.format(n=n, following=n + 1) for n in range(blocks))} }}
    """)


def _export(ours: bool) -> Contest:
    import torch

    from benchmarks.models import graph_feeds
    from benchmarks.networks import GraphNetwork

    export = ort_ext.torch.export if ours else torch.onnx.export
    example = tuple(map(torch.from_numpy, graph_feeds(50, 130).values()))
    module = GraphNetwork("GraphSAGE", 2)
    return _timed(lambda: export(module, example, None, verbose=False))


def cases(settings: Settings) -> Iterator[Case]:
    session = onnxruntime.InferenceSession
    steps: dict[str, Callable[[], Contest]] = {
        "python, import onnxruntime": lambda: _python("import onnxruntime"),
        "python, import ort_ext": lambda: _python("import ort_ext"),
        "python, import create_session": lambda: _python("from ort_ext import create_session"),
        "demo session, stock": lambda: _session(lambda m: session(m, None, CPU)),
        "demo session, library": lambda: _session(lambda m: session(m, ort_ext.register(), CPU)),
        "demo session, create_session": lambda: _session(ort_ext.create_session),
        "optimize 10,000 nodes": lambda: _timed(
            functools.partial(ort_ext.optimize, _long_model(1000))
        ),
    }
    if "PyG" in installed() and not settings.quick:
        steps["export GraphSAGE, torch.onnx"] = lambda: _export(ours=False)
        steps["export GraphSAGE, ort_ext.torch"] = lambda: _export(ours=True)
    for name, set_up in steps.items():
        yield Case("Start-up", name, set_up)
