"""Inference for Einsum."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from opt_einsum.parser import parse_einsum_input

from ort_ext.rewrite.analysis.inference import infers, set_shape
from ort_ext.rewrite.analysis.sizes import Size, broadcast
from ort_ext.rewrite.analysis.terms import MalformedError, Term, require


def spelt_out(equation: str, ranks: Sequence[int]) -> list[str]:
    """A letter for every axis of each operand, and then of the result."""
    given, result, _ = parse_einsum_input([equation, *((1,) * rank for rank in ranks)], shapes=True)
    return [*given.split(","), result]


def subscripts(term: Term) -> list[str]:
    ranks = [x.rank for x in term.inputs]
    try:
        *given, result = spelt_out(term.get("equation"), ranks)
    except (IndexError, ValueError):
        raise MalformedError from None
    require([len(letters) for letters in given] == ranks)
    return [*given, result]


@infers("Einsum")
def _einsum(t: Term) -> None:
    *given, result = subscripts(t)
    sizes: defaultdict[str, list[Size]] = defaultdict(list)
    for operand, letters in zip(t.inputs, given, strict=True):
        for letter, size in zip(letters, operand.dims, strict=True):
            sizes[letter].append(size)
    set_shape(t, [broadcast(sizes[letter]) for letter in result])
