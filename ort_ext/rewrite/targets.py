"""Where a model will run, and what is worth doing there."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal

TargetName = Literal["cpu", "cuda", "standard"]


@dataclasses.dataclass(frozen=True)
class Target:
    """Each limit is where a rule stopped paying in measurements on a CPU."""

    runs_our_operators: bool = True

    # A lone ScatterElements is quicker than ours if it moves fewer elements than these: of a
    # vector, along a later axis, or in each slice of the earlier axes. So it is if it moves less
    # than this share of its base along a later axis.
    fewest_of_a_vector: int = 512
    fewest_along_a_later_axis: int = 2048
    fewest_in_a_slice: int = 16
    sparsest_along_a_later_axis: int = 16

    # The runtime merges these into a Gemm, which beats ours on fewer elements than this.
    merged_into_gemm: Mapping[str, int] = dataclasses.field(
        default_factory=lambda: {"Elu": 1024, "Selu": 1024, "Softplus": 128}
    )
    # Between two 2-D convolutions, the runtime runs Tanh and Mul in the layout that those use.
    has_blocked_layout: bool = True

    # PairwiseDot makes a whole matrix sooner than MatMul only with this many samples, and with
    # this much width for each feature past the free ones.
    fewest_samples: int = 8
    width_per_feature: int = 4
    free_features: int = 8

    narrowest_bias: int = 16
    fewest_biased_elements: int = 32 << 10
    widest_summed_lookup: int = 8
    widest_transposed_list: int = 4

    runs_programs: bool = True
    fuses_dense_layers: bool = True
    # Whether a kernel must wait for the device to report a bad id.
    takes_hints: bool = False
    # A program must keep this many columns of each row from being stored.
    fewest_saved_columns: int = 8
    # For a column that comes from memory, or goes there, in passes over a tile in the cache.
    reading_costs: float = 2
    storing_costs: float = 4
    # In elements. A larger matrix leaves the second-level cache between one tile and the next.
    largest_fused_matrix: int = 128 << 10
    # With no more rows than this it may be of any size, since storing the product would cost more.
    deepest_shallow_matrix: int = 128
    # Taking rows in order of segment costs this much for each column that is read or written.
    reordering_costs: float = 0.5

    # What sorted ids save a reduction with rows of at least so many bytes, counted in sorts.
    sorting_saves: Mapping[int, float] = dataclasses.field(
        default_factory=lambda: {128: 1.0, 64: 0.25}
    )
    sorting_costs: float = 2
    fewest_sorted_edges: int = 1024


TARGETS: dict[str, Target] = {
    "cpu": Target(),
    "cuda": Target(
        has_blocked_layout=False,
        fuses_dense_layers=False,
        takes_hints=True,
        # Without a shared sort, each reduction that does not wait must sort for itself.
        sorting_saves={1: 1.0},
    ),
    "standard": Target(runs_our_operators=False, runs_programs=False),
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"target is {name!r}, but must be one of {', '.join(TARGETS)}")
    return TARGETS[name]
