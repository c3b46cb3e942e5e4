"""Times ort-ext beside every installed peer. Run `python -m benchmarks --help`."""

import os

# The runtime's telemetry thread would share the cores with what is being timed.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
