"""A value as the columns that hold its elements, in whatever lines of a program made them.

Transposing, slicing, joining and broadcasting within a row then only rearrange an array of column
numbers. A line that moves data is written only when a step needs its operand in one piece.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

# Has the shape of one row of the value.
Columns = npt.NDArray[np.int64]

# Shorter runs of neighbouring columns leave most of a vector empty.
SHORTEST_RUN = 8
_MOST_PIECES = 64


class Blocks:
    """Numbers the columns of a program's lines. `step` writes a line and gives its name."""

    def __init__(self, step: Callable[..., str]) -> None:
        self._step = step
        self._starts: list[int] = []
        self._blocks: list[tuple[str, int]] = []
        self._numbered: dict[str, Columns] = {}

    def of(self, name: str, width: int) -> Columns:
        if name not in self._numbered:
            # The gap keeps a run from passing out of one line into the next.
            start = self._starts[-1] + self._blocks[-1][1] + 1 if self._starts else 0
            self._starts.append(start)
            self._blocks.append((name, width))
            self._numbered[name] = np.arange(start, start + width)
        return self._numbered[name]

    def arranged(self, name: str, order: Columns, shape: tuple[int, ...]) -> Columns:
        """For a line whose column i holds element order[i] of a row."""
        columns = np.empty(order.size, np.int64)
        columns[order] = self.of(name, order.size)
        return columns.reshape(shape)

    def first_line(self, columns: Columns) -> str:
        return self._blocks[self._line_of(int(columns.flat[0]))][0]

    def _line_of(self, column: int) -> int:
        return bisect.bisect_right(self._starts, column) - 1

    def _changes_of_line(self, flat: Columns) -> Columns:
        return np.flatnonzero(np.diff(np.searchsorted(self._starts, flat, "right"))) + 1

    def joined(self, columns: Columns) -> str:
        """A line that has just these columns, in order."""
        flat = columns.ravel()
        if flat[-1] - flat[0] == flat.size - 1 and np.all(np.diff(flat) == 1):
            return self._from_one_line(flat)
        seams = self._changes_of_line(flat)
        if len(seams) < _MOST_PIECES:
            return self._concat([self._from_one_line(piece) for piece in np.split(flat, seams)])
        # The lines are interleaved. Each is taken once, and the result reordered.
        used, places = np.unique(flat, return_inverse=True)
        pieces = np.split(used, self._changes_of_line(used))
        whole = self._concat([self._from_one_line(piece) for piece in pieces])
        return self._from_one_line(self.of(whole, used.size)[places])

    def operand(self, columns: Columns) -> str:
        """As `joined`, but a single column stays one: an element-wise step broadcasts it."""
        first = columns.flat[:1]
        return self.joined(first if np.all(columns == first) else columns)

    def _concat(self, names: list[str]) -> str:
        return self._step("concat", *names) if len(names) > 1 else names[0]

    def _from_one_line(self, flat: Columns) -> str:
        index = self._line_of(flat[0])
        (name, width), own = self._blocks[index], flat - self._starts[index]

        def sliced(first: int, count: int) -> str:
            return name if count == width else self._step("slice", name, first, first + count)

        first, times = int(own[0]), int(np.argmax(own != own[0]) or own.size)
        if own.size % times == 0 and np.array_equal(own, first + np.arange(own.size) // times):
            return self._step("repeat", sliced(first, own.size // times), times)
        runs = list(_runs(own))
        if len(runs) <= 8 and all(stride == 1 or count == 1 for _, count, stride in runs):
            return self._concat([sliced(start, count) for start, count, _ in runs])
        return self._step("take", name, *itertools.chain(*runs))


def _runs(columns: Columns) -> Iterator[tuple[int, int, int]]:
    """Each run of evenly spaced columns, as its first, its length and its stride."""
    strides = np.diff(columns)
    changes = [*(np.flatnonzero(np.diff(strides)) + 1).tolist(), len(strides)]
    at = 0
    while at < len(columns):
        if at == len(strides) or strides[at] < 0:
            count, stride = 1, 1
        else:
            count, stride = changes[bisect.bisect_right(changes, at)] - at + 1, int(strides[at])
        yield int(columns[at]), count, stride
        at += count


def _seams(flat: Columns) -> int:
    return int(np.count_nonzero(np.diff(flat) != 1))


def storage_order(*operands: Columns) -> Columns:
    """The order of a row's elements in which a step on these operands of one shape is quickest.

    Among operands that are equally full, the first decides.
    """
    size = operands[0].size
    plain = np.arange(size)
    fullest = max(
        operands, key=lambda x: sum(n for n, step in zip(x.shape, x.strides, strict=True) if step)
    )
    if size <= SHORTEST_RUN or _seams(fullest.ravel()) * SHORTEST_RUN < size:
        return plain
    longest_last = np.moveaxis(
        plain.reshape(fullest.shape), int(np.argmax(fullest.shape)), -1
    ).ravel()
    orders = [plain, np.argsort(fullest.ravel(), kind="stable"), longest_last]
    return min(orders, key=lambda order: _seams(fullest.ravel()[order]))


def axes_as_stored(columns: Columns) -> list[int]:
    """Its axes, with those first along which its columns lie furthest apart."""

    def stride(axis: int) -> int:
        second = tuple(int(at == axis and columns.shape[axis] > 1) for at in range(columns.ndim))
        return abs(int(columns[second] - columns.flat[0])) or columns.size << 20

    return sorted(range(columns.ndim), key=stride, reverse=True)
