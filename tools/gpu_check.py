"""Checks the CUDA kernels on a GPU, with only the CPU wheel of ONNX Runtime.

Builds for the card, runs the operator tests on the real kernels, runs compute-sanitizer, and times
the kernels beside PyTorch. Given the headers, it needs no network. See docs/gpu.md.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
MOST_WORKERS = 8  # Processes take turns on the GPU, so more would only wait.
STRATEGIES = "tests/cuda/test_strategies.py"


@dataclass(frozen=True)
class Check:
    build: Path
    logs: Path
    emulated: bool

    @property
    def library(self) -> Path:
        return self.build / f"libort_ext_cuda_{'host' if self.emulated else 'device'}.so"

    def step(self, name: str, *command: str | Path) -> bool:
        """Run the command into a log, and print the log's end if it fails."""
        log, start = self.logs / f"{name}.log", time.monotonic()
        search = [str(self.build / "site"), os.environ.get("PYTHONPATH", ".")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)}
        with log.open("w") as file:
            code = subprocess.call(command, stdout=file, stderr=file, cwd=ROOT, env=environment)
        ending = log.read_text(errors="replace").splitlines()[-30 if code else -1 :]
        verdict = "FAILED" if code else "ok"
        print(f"{name}: {verdict} after {time.monotonic() - start:.0f} s", *ending, sep="\n    ")
        return code == 0

    def compile(self, headers: Path | None) -> bool:
        options = {
            "ORT_EXT_CUDA": "ON",
            "ORT_EXT_CUDA_TESTS": "ON",
            "ORT_EXT_ISAS": "baseline" if os.uname().machine == "x86_64" else "neon",
            "CMAKE_CUDA_ARCHITECTURES": "90-real" if self.emulated else "native",
            "CMAKE_PREFIX_PATH": headers or "",
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        targets = ["ort_ext", "ort_ext_cuda_device", *["ort_ext_cuda_host"] * self.emulated]
        make = ["cmake", "--build", str(self.build), f"-j{os.cpu_count()}", "--target", *targets]
        configure = ["cmake", "-GNinja", "-B", str(self.build), *defines]
        return self.step("configure", *configure) and self.step("build", *make)

    def install(self) -> None:
        """Put the library where ort_ext looks for it. pip would want a network."""
        site = self.build / "site"
        for folder in ("ort_ext", "ort_ext-0.dist-info"):
            (site / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(self.build / "libort_ext.so", site / "ort_ext")
        (site / "ort_ext-0.dist-info/METADATA").write_text("Name: ort-ext\nVersion: 0\n")

    def pytest(self, *arguments: str) -> list[str]:
        # Only tests with the `backend` fixture run kernels; the others cap memory, for example.
        selection = [f"--library={self.library}", "-k", "library"]
        return [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", *selection, *arguments]

    def test(self) -> bool:
        workers = [f"-n{min(os.cpu_count() or 1, MOST_WORKERS)}"] if find_spec("xdist") else []
        marks = "not slow and not frameworks" + " and not large" * self.emulated
        return self.step(
            "tests", *self.pytest("tests/ops", "tests/programs", STRATEGIES, *workers, "-m", marks)
        )

    def sanitize(self, tool: str) -> bool:
        tests = [STRATEGIES, "tests/programs/test_kernel.py::test_random_programs"]
        if tool == "memcheck":
            tests += ["tests/ops/test_conformance.py", "tests/ops/test_errors.py"]
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        return self.step(tool, *sanitizer, *self.pytest(*tests, "-m", "not large"))

    def benchmark(self) -> bool:
        options = ["--emulated"] * self.emulated
        return self.step(
            "benchmark", sys.executable, "-m", "benchmarks.gpu", self.library, *options
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--headers",
        type=os.path.abspath,
        help="its include/ holds the headers that a build fetches",
    )
    parser.add_argument("--build", type=os.path.abspath, default=ROOT / "build/gpu-check")
    parser.add_argument("--logs", type=os.path.abspath, help="default: the build folder")
    parser.add_argument(
        "--emulated", action="store_true", help="rehearse every step that needs no GPU"
    )
    arguments = parser.parse_args()
    check = Check(
        Path(arguments.build), Path(arguments.logs or arguments.build), arguments.emulated
    )
    tools = () if check.emulated else SANITIZER_TOOLS
    for program in ("cmake", "ninja", "nvcc", *(["compute-sanitizer"] if tools else [])):
        if not shutil.which(program):
            parser.error(f"{program} is not on PATH")

    check.logs.mkdir(parents=True, exist_ok=True)
    if not check.compile(arguments.headers):
        return 1
    check.install()
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(check.test), *(pool.submit(check.sanitize, tool) for tool in tools)]
    passed = [step.result() for step in running]
    passed.append(check.benchmark())  # Last, so that it has the GPU to itself.
    print(f"The timings and all logs are in {check.logs}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.exit(main())
