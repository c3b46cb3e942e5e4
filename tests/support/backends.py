"""The places where our kernels run: an instruction set, a GPU, or another build of the library."""

from dataclasses import dataclass, field

import numpy as np
import onnxruntime as ort
import pytest

import ort_ext
from tests.support.sessions import (
    bare_model,
    element_type,
    feeds_of,
    node_graph,
    run,
    session_options,
)

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
CACHED_SESSIONS = 32
# The real or emulated GPU, if there is one, on which optimized models are also run.
GPUS = []


@dataclass
class Backend:
    instruction_set: str | None = None
    provider: str = CPU
    library: str | None = None
    _sessions: dict = field(default_factory=dict, repr=False)

    def session(self, model, threads=1, options=None, is_whole_model=False):
        options = options or session_options(threads)
        with pytest.MonkeyPatch.context() as patch:
            if self.instruction_set:
                patch.setenv("ORT_EXT_ISA", self.instruction_set)
            if self.library:
                # With an allocation for each tensor, a sanitizer sees a step past its end.
                options.enable_cpu_mem_arena = options.enable_mem_pattern = False
                options.register_custom_ops_library(self.library)
            else:
                ort_ext.register(options)
        providers = [(self.provider, {"use_tf32": 0} if self.provider == CUDA else {})]
        if self.provider != CPU and not is_whole_model:
            # The runtime then refuses the model unless it places every node on this provider.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = ort.InferenceSession(
            model.SerializeToString(), options, providers=providers, enable_fallback=False
        )
        assert session.get_providers()[0] == self.provider
        return session

    def node_session(self, op, *inputs, threads=1, **attributes):
        """A session of one node for inputs of these types and any shape. Recent ones are reused."""
        types = [None if array is None else array.dtype for array in inputs]
        key = repr((op, types, attributes, threads))
        if key not in self._sessions:
            if len(self._sessions) == CACHED_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
            graph = node_graph(op, inputs, attributes, shapes=False)
            self._sessions[key] = self.session(bare_model(graph), threads)
        return self._sessions[key]

    def outputs(self, op, *inputs, **attributes):
        """Runs one node. None is an omitted input, and `threads` sizes the session's pool."""
        inputs = [None if array is None else np.asarray(array) for array in inputs]
        return run(self.node_session(op, *inputs, **attributes), feeds_of(inputs))

    def __call__(self, op, *inputs, **attributes):
        """Runs one node that has one output."""
        (output,) = self.outputs(op, *inputs, **attributes)
        return output

    def run_into(self, out, op, *inputs, **attributes):
        """Runs one node through IOBinding on the very memory of `inputs` and `out`."""
        session = self.node_session(op, *inputs, **attributes)
        binding = session.io_binding()
        for name, array in feeds_of(inputs).items():
            binding.bind_input(name, *_location(array))
        binding.bind_output("out0", *_location(out))
        session.run_with_iobinding(binding)
        return out


def _location(array):
    assert array.flags.c_contiguous
    return "cpu", 0, element_type(array.dtype), array.shape, array.ctypes.data
