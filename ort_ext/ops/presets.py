"""TensorFlow's segment operators, as presets of SegmentReduce with TensorFlow's input order."""

from dataclasses import dataclass
from typing import Literal

from onnx import NodeProto

from ort_ext.ops.builders import segment_reduce

__all__ = [
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "sparse_segment_mean",
    "sparse_segment_sqrt_n",
    "sparse_segment_sum",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_sqrt_n",
    "unsorted_segment_sum",
]


@dataclass(frozen=True)
class _Preset:
    reduction: Literal["sum", "prod", "min", "max", "mean", "sqrt_n"]


class _Sorted(_Preset):
    """As `tf.math.segment_*`: an empty segment is 0, or 1 for prod. The ids need not be sorted."""

    def __call__(
        self, data: str, segment_ids: str, out: str, *, name: str | None = None
    ) -> NodeProto:
        return segment_reduce(data, segment_ids, out, reduction=self.reduction, name=name)


class _Unsorted(_Preset):
    """As `tf.math.unsorted_segment_*`: negative ids are dropped; min and max start at a limit."""

    def __call__(
        self, data: str, segment_ids: str, num_segments: str, out: str, *, name: str | None = None
    ) -> NodeProto:
        return segment_reduce(
            data,
            segment_ids,
            out,
            num_segments=num_segments,
            reduction=self.reduction,
            negative_ids="drop",
            empty="extreme" if self.reduction in ("min", "max") else "zero",
            name=name,
        )


class _Sparse(_Preset):
    """As `tf.sparse.segment_*`: reduces the rows of `data` that `indices` names."""

    def __call__(
        self,
        data: str,
        indices: str,
        segment_ids: str,
        out: str,
        *,
        num_segments: str | None = None,
        name: str | None = None,
    ) -> NodeProto:
        return segment_reduce(
            data,
            segment_ids,
            out,
            num_segments=num_segments,
            indices=indices,
            reduction=self.reduction,
            name=name,
        )


segment_sum = _Sorted("sum")
segment_prod = _Sorted("prod")
segment_min = _Sorted("min")
segment_max = _Sorted("max")
segment_mean = _Sorted("mean")

unsorted_segment_sum = _Unsorted("sum")
unsorted_segment_prod = _Unsorted("prod")
unsorted_segment_min = _Unsorted("min")
unsorted_segment_max = _Unsorted("max")
unsorted_segment_mean = _Unsorted("mean")
unsorted_segment_sqrt_n = _Unsorted("sqrt_n")

sparse_segment_sum = _Sparse("sum")
sparse_segment_mean = _Sparse("mean")
sparse_segment_sqrt_n = _Sparse("sqrt_n")
