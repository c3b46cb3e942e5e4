"""All that the optimizer does, in order. Within a pass, the first rule that applies wins."""

from __future__ import annotations

from typing import Literal

from ort_ext.rewrite.rule import Rule
from ort_ext.rewrite.rules import (
    absorb,
    activations,
    bags,
    biases,
    dense,
    distances,
    divisions,
    einsums,
    faults,
    float64,
    gradients,
    interactions,
    lookups,
    mends,
    neighbourhoods,
    pointwise,
    pooling,
    scatters,
    sparsemax,
    streamline,
    tensorflow,
    unfusing,
)
from ort_ext.rewrite.sweep import Pass

Mend = bool | Literal["all"]

# 1. Normalize. normalize.py does most of that, and this undoes what it added needlessly.
NORMALIZE = Pass("Normalizing", (streamline.unflatten_softmax,))
UNFUSE = Pass("Normalizing", (unfusing.gemm, unfusing.matmul, unfusing.quick_gelu))

# 2. Mend, while the exporters' nodes still stand as they wrote them.
_CERTAIN_MENDS = (
    mends.mean_that_overwrites,
    mends.sum_that_overwrites,
    mends.extreme_that_counts_the_base,
    mends.maximum_of_empty_bag,
    mends.choice_by_masks,
    tensorflow.padded_segments,
    tensorflow.padded_mean,
)
_DOUBTFUL_MENDS: dict[Mend, tuple[Rule, ...]] = {
    False: (),
    True: (mends.refuse_doubtful_sum,),
    "all": (mends.assume_doubtful_sum,),
}


def mending(mend: Mend) -> Pass:
    """With `mend` false, the pass only reports what it would do."""
    if mend not in (False, True, "all"):
        raise ValueError(f'mend is {mend!r}, but must be True, False or "all"')
    return Pass("Mending", _CERTAIN_MENDS + _DOUBTFUL_MENDS[mend], is_literal=True, is_dry=not mend)


FAULTS = (faults.frozen_number_of_rows, faults.named_like_a_mean)
FIND_FAULTS = Pass("Checking", (), marks=FAULTS)

# 3. Recognize the subgraphs that our operators stand for.
_RECOGNIZE = (
    scatters.scatter_elements,
    scatters.scatter_nd,
    scatters.between_transposes,
    scatters.absorb_reshape,
    scatters.exclude_self,
    scatters.drop_bound,
    scatters.drop_base,
    divisions.mean,
    divisions.softmax,
    bags.legacy_loop,
    bags.default_loop,
    tensorflow.skip_unique,
    tensorflow.reduce_without_unique,
    tensorflow.repeat,
    pooling.reduced_lookup,
    pooling.weighted_lookup,
    lookups.bag_of_codes,
    lookups.slow_lookup_of_codes,
    interactions.whole_matrix,
    interactions.triangle,
    gradients.softplus_gradient,
    activations.lisht,
    activations.tanh_shrink,
    activations.softplus,
    activations.guarded_softplus,
    activations.mish,
    activations.selu,
    activations.elu,
    activations.hard_shrink,
    activations.soft_shrink,
    activations.snake,
    activations.snake_by_cosine,
    sparsemax.sparsemax,
    distances.nearest_neighbours,
)

# The later passes would hide those patterns. They run only on a model that has one of these
# operators or joins the rows of tables, so that any other keeps its rounding.
WORTH_FUSING = frozenset(
    [
        "EmbeddingBag",
        "PaddedBag",
        "PairwiseDot",
        "QuantizedBag",
        "RowProgram",
        "ScatterReduce",
        "SegmentReduce",
        "SegmentSoftmax",
    ]
)
RECOGNIZE = Pass(
    "Recognizing",
    _RECOGNIZE,
    marks=FAULTS,
    invitations=(lookups.joined_features, neighbourhoods.layer_over_neighbours),
    tidies_after=WORTH_FUSING,
)

TIDY = Pass("Tidying", _RECOGNIZE, tidies=True)


def quantizing(quantize: Rule) -> Pass:
    """Only on request, once the bags are known."""
    return Pass("Quantizing tables", (quantize,), tidies=True)


# 4. Algebra: the same value by a cheaper formula.
_ALGEBRA = (
    streamline.read_sizes_at_origin,
    streamline.quicker_indexing,
    streamline.sum_along_last_axis,
    streamline.drop_repeats,
    float64.by_other_operators,
    einsums.in_pairs,
    einsums.absorb_transposes,
    einsums.plain_product,
    absorb.drop_unit_weights,
    absorb.absorb_factor,
    dense.before_lookups,
    dense.after_sum,
)

# 5. Fuse. The reductions first take over the lookups and weights before them. One step opens the
# way for another, so passes 3 to 5 repeat together until nothing changes.
_ABSORB = (*UNFUSE.rules, *_RECOGNIZE, *_ALGEBRA, absorb.absorb_weights, absorb.absorb_gather)
_INTO_ROWS = (
    pointwise.pointwise_conv,
    pointwise.step_before_transpose,
    neighbourhoods.reduce_before_transpose,
    neighbourhoods.reduce_over_neighbours,
    einsums.rows_first,
    einsums.keep_rows,
    lookups.broadcast_indices,
    lookups.join_lookups,
)
# Connected row-wise nodes then become programs, where the target runs those.
ABSORB = Pass("Making programs", _ABSORB + _INTO_ROWS, tidies=True, makes_programs=True)

# These merge what no program took. A bias that leaves its Gemm may then join one.
_MERGE = (
    absorb.absorb_addend,
    biases.bias_of_gemm,
    biases.bias_or_residual,
    biases.relu,
    streamline.add_lookups,
    streamline.column_of_pairs,
    lookups.lookup_of_codes,
)
FUSE = Pass("Fusing", _ABSORB + _MERGE, tidies=True, makes_programs=True)

# A NonZero that is still there feeds more than a Compress could.
LIST_PLACES = Pass("Fusing", (streamline.places_in_a_vector,), tidies=True)

# What the runtime lacks in float64 and no program has taken is supplied, in a model of any kind.
SUPPLY = Pass("Supplying float64", (float64.by_other_operators, float64.by_a_program))


# 6. Group edges, once it is settled which reductions read them.
def grouping(sort: Rule) -> Pass:
    return Pass("Grouping edges", (sort,), tidies=True)
