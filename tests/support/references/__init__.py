"""A NumPy reference for every operator, written from its description and not from its kernel."""

from functools import partial

import numpy as np

from tests.support.references import activations, others, searches, segments
from tests.support.references.activations import ACTIVATIONS

REFERENCES = {
    **{op: partial(activations.forward, entry) for op, entry in ACTIVATIONS.items()},
    **{f"{op}Grad": partial(activations.gradient, entry) for op, entry in ACTIVATIONS.items()},
    "Snake": activations.snake,
    "SnakeGrad": activations.snake_grad,
    "Sparsemax": activations.sparsemax,
    "SparsemaxGrad": activations.sparsemax_grad,
    "SegmentReduce": segments.segment_reduce,
    "ScatterReduce": segments.scatter_reduce,
    "EmbeddingBag": segments.embedding_bag,
    "PaddedBag": segments.padded_bag,
    "QuantizedBag": segments.quantized_bag,
    "RepeatIndices": segments.repeat_indices,
    "SegmentSoftmax": segments.segment_softmax,
    "SortSegments": segments.sort_segments,
    "ScatterAlong": segments.scatter_along,
    "Neighbours": searches.neighbours,
    "FarthestPoints": searches.farthest_points,
    "SearchSorted": searches.search_sorted,
    "BiasAdd": others.bias_add,
    "PairwiseDot": others.pairwise_dot,
    "InTopK": others.in_top_k,
    "QuantizedAdd": others.quantized_add,
    "DenseUpdate": others.dense_update,
    "GroupByWindow": others.group_by_window,
}


@np.errstate(all="ignore")
def expect(op, *inputs, **attributes):
    """One `Expected` for each output of `op`. Raises `Refused` where the kernel must."""
    expected = REFERENCES[op](*inputs, **attributes)
    return expected if isinstance(expected, list) else [expected]
