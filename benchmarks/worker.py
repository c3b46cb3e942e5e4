"""Runs one suite at one thread count, in a process of its own."""

import dataclasses
import importlib
import json
import re
from pathlib import Path

from benchmarks import peers, report
from benchmarks.harness import Settings, measure


def run_suite(suite: str, pattern: str, settings: Settings, log: Path) -> None:
    peers.limit_threads(settings.threads)
    module = importlib.import_module(f"benchmarks.{suite}")
    cases = [case for case in module.cases(settings) if re.search(pattern, case.name)]
    for number, case in enumerate(cases, 1):
        result = measure(case, settings)
        print(f"{suite} {number}/{len(cases)}  {report.line(result)}", flush=True)
        with log.open("a", encoding="utf-8") as file:
            print(json.dumps(dataclasses.asdict(result)), file=file)
