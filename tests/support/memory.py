"""Running under a memory cap."""

import resource
from contextlib import contextmanager

import psutil

from tests.support.sessions import bare_model, feeds_of, node_graph, run, session_options

MEGABYTE = 2**20


@contextmanager
def memory_cap(extra_bytes):
    """Lets this process map only `extra_bytes` more than it has now."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + extra_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def run_capped(backend, call, extra_bytes):
    """Runs `call` in a new session that has no arena to round its requests up."""
    options = session_options()
    options.enable_cpu_mem_arena = False
    graph = node_graph(call.op, call.inputs, call.attributes, shapes=False)
    session = backend.session(bare_model(graph), options=options)
    with memory_cap(extra_bytes):
        return run(session, feeds_of(call.inputs))
