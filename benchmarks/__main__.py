"""Times ort-ext beside every installed peer, and writes a table and a chart."""

import argparse
import json
import multiprocessing
import os
from pathlib import Path

from benchmarks import peers, report
from benchmarks.harness import Result, Settings
from benchmarks.worker import run_suite

SUITES = (
    "zoo",
    "potentials",
    "recommenders",
    "tf_functions",
    "models",
    "searches",
    "segments",
    "activations",
    "others",
    "startup",
)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("-k", "--filter", default="", help="a regular expression for case names")
    parser.add_argument("--quick", action="store_true", help="only the headline cases")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", nargs="*", choices=peers.installed(), default=peers.installed())
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--append", action="store_true", help="keep the folder's other results")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}")
    return arguments


def main() -> None:
    arguments = _arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    log = arguments.output / "results.jsonl"
    log.open("a" if arguments.append else "w").close()
    # PyTorch then reuses freed memory, as ONNX Runtime's arena does.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(8 << 30))
    # A process for each, since TensorFlow and JAX fix their thread counts when they start.
    for threads in arguments.threads:
        settings = Settings(threads, arguments.quick, frozenset(arguments.peers))
        for suite in arguments.suites:
            worker = multiprocessing.get_context("spawn").Process(
                target=run_suite, args=(suite, arguments.filter, settings, log)
            )
            worker.start()
            worker.join()
            if worker.exitcode != 0:
                raise SystemExit(f"The {suite} suite failed; the results so far are in {log}.")

    results = [Result(**json.loads(line)) for line in log.read_text("utf-8").splitlines()]
    latest = {(result.name, result.threads): result for result in results}
    report.write(list(latest.values()), arguments.output)


if __name__ == "__main__":
    main()
