"""Keeps each einsum whole through a backward pass.

Autograd would see only the reshaped matrix products that torch computes it with, and in those the
optimizer could no longer tell which axis counts the atoms or the edges.
"""

import string
from typing import Any

import torch
from torch import Tensor

from ort_ext.rewrite.analysis.einsums import spelt_out


@torch.library.custom_op("ort_ext::einsum", mutates_args=())
def whole_einsum(equation: str, operands: list[Tensor]) -> Tensor:
    return torch.einsum(equation, operands).clone(memory_format=torch.contiguous_format)


@whole_einsum.register_fake
def _shape(equation: str, operands: list[Tensor]) -> Tensor:
    given, result = equation.split("->")
    sizes: dict[str, int] = {}
    for letters, operand in zip(given.split(","), operands, strict=True):
        for letter, size in zip(letters, operand.shape, strict=True):
            (sizes[letter],) = torch.broadcast_shapes((sizes.get(letter, 1),), (size,))  # type: ignore[no-untyped-call]
    return operands[0].new_empty([sizes[letter] for letter in result])


def _remember(ctx: Any, inputs: tuple[str, list[Tensor]], output: Tensor) -> None:
    ctx.equation, ctx.wanted = inputs[0], [operand.requires_grad for operand in inputs[1]]
    ctx.save_for_backward(*inputs[1])


def _backward(ctx: Any, slope: Tensor) -> tuple[None, list[Tensor | None]]:
    given, result = ctx.equation.split("->")
    named = list(zip(given.split(","), ctx.saved_tensors, strict=True))

    def gradient(at: int) -> Tensor:
        (own, operand), others = named[at], [(result, slope), *named[:at], *named[at + 1 :]]
        known = ",".join(letters for letters, _ in others)
        kept = "".join(letter for letter in own if letter in known)
        found: Tensor = whole_einsum(f"{known}->{kept}", [tensor for _, tensor in others])
        found = found[tuple(slice(None) if letter in kept else None for letter in own)]
        return torch.broadcast_tensors(found, operand)[0].sum_to_size(operand.shape)  # type: ignore[no-any-return, no-untyped-call]

    return None, [gradient(at) if wanted else None for at, wanted in enumerate(ctx.wanted)]


whole_einsum.register_autograd(_backward, setup_context=_remember)


def einsum(equation: Any, *operands: Any) -> Tensor | None:
    tensors = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    if not isinstance(equation, str) or len({x.dtype for x in tensors}) > 1:
        return None
    # torch.func cannot differentiate a custom operator.
    if torch._C._are_functorch_transforms_active():
        return None
    *given, result = spelt_out(equation, [x.dim() for x in tensors])
    if any(len(set(letters)) < len(letters) for letters in given):
        return None
    found: Tensor = whole_einsum(f"{','.join(given)}->{result}", tensors)
    return found


def tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Tensor | None:
    pairs = (range(a.dim() - dims, a.dim()), range(dims)) if isinstance(dims, int) else dims
    first, second = (
        list(string.ascii_letters[: a.dim()]),
        list(string.ascii_letters[a.dim() :][: b.dim()]),
    )
    for own, other in zip(*pairs, strict=True):
        second[other] = first[own]
    result = (letter for letter in first + second if (letter in first) != (letter in second))
    return einsum(f"{''.join(first)},{''.join(second)}->{''.join(result)}", a, b)
