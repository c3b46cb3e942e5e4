"""Times ort-ext beside every installed peer. Run `python -m benchmarks --help`."""
