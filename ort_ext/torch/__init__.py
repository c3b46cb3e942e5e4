"""Export from PyTorch, and the layers that it lacks."""

from importlib.util import find_spec

if not (find_spec("torch") and find_spec("onnxscript")):
    raise ModuleNotFoundError(
        "ort_ext.torch needs torch and onnxscript: pip install 'ort-ext[torch]'"
    )

from ort_ext.torch.exporter import export
from ort_ext.torch.failures import ExportError
from ort_ext.torch.functional import (
    in_top_k,
    lisht,
    rational_tanh,
    segment_reduce,
    segment_softmax,
    snake,
    sparsemax,
)
from ort_ext.torch.modules import (
    InTopK,
    LiSHT,
    RationalTanh,
    SegmentReduce,
    SegmentSoftmax,
    Snake,
    Sparsemax,
)
from ort_ext.torch.points import fps, knn, knn_graph, radius, radius_graph

__all__ = [
    "ExportError",
    "InTopK",
    "LiSHT",
    "RationalTanh",
    "SegmentReduce",
    "SegmentSoftmax",
    "Snake",
    "Sparsemax",
    "export",
    "fps",
    "in_top_k",
    "knn",
    "knn_graph",
    "lisht",
    "radius",
    "radius_graph",
    "rational_tanh",
    "segment_reduce",
    "segment_softmax",
    "snake",
    "sparsemax",
]
