"""The rules, one family a module. Each keeps the graph's meaning by itself."""

from ort_ext.rewrite.rules import (  # noqa: F401 (importing a module registers its rules)
    absorb,
    activations,
    bags,
    biases,
    interactions,
    normalize,
    scatters,
    sparsemax,
    streamline,
)
