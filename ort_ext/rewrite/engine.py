"""Takes a model through the passes."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir

from ort_ext.expansions import attach_functions, detach_functions
from ort_ext.expansions.attach import expand_programs
from ort_ext.expansions.inlining import inline_functions
from ort_ext.expansions.opset import all_nodes
from ort_ext.expansions.recovery import recover_nodes
from ort_ext.rewrite import passes
from ort_ext.rewrite.analysis.assumptions import Assumptions
from ort_ext.rewrite.analysis.signatures import RUNTIME_DOMAIN
from ort_ext.rewrite.conversion import to_ir, to_proto, unsupported_part
from ort_ext.rewrite.declarations import Declarations
from ort_ext.rewrite.files import Loaded, refuse_misspelt_attributes
from ort_ext.rewrite.hints import add_hints, remove_hints
from ort_ext.rewrite.normalize import UnreadableError, can_inline, normalized
from ort_ext.rewrite.outline import Outline
from ort_ext.rewrite.passes import Mend
from ort_ext.rewrite.report import Finding, Report
from ort_ext.rewrite.rules.quantizing import quantizing_rule
from ort_ext.rewrite.rules.scatters import scatter_nd
from ort_ext.rewrite.rules.sorting import sorting_rule
from ort_ext.rewrite.sweep import Pass, Sweep
from ort_ext.rewrite.targets import TargetName, find_target
from ort_ext.rewrite.validation import refuse_unknown_attributes
from ort_ext.schema import DOMAIN

_UNFUSED = "Row program as separate nodes"
_INLINED = "Our operator as standard ones"
_HINTED = "Ids that the GPU need not wait for or sort"
_RECOVERED = "Inlined body as our operator"
# A smaller model is done before a bar would help.
_FEWEST_NODES_FOR_A_BAR = 10_000


class Optimizer:
    """Rewrites models in place for one target.

    Attributes:
        replaced: The names of initializers that the host will replace.
    """

    def __init__(self, target: TargetName, mend: Mend, table_bits: int | None = None) -> None:
        self._table_bits = table_bits
        self._target, self._mending = find_target(target), passes.mending(mend)
        self._first = passes.RECOGNIZE if self._target.runs_our_operators else passes.FIND_FAULTS
        self.replaced: Collection[str] = ()

    def may_apply(self, outline: Outline) -> bool:
        """False if the outline shows that there is nothing to replace or to report."""
        return (
            outline.had_our_nodes
            or self._mending.may_apply(outline)
            or self._first.may_apply(outline)
        )

    def unread(self, reason: object, outline: Outline | None) -> Report:
        """The report on a model that the rules cannot read."""
        report = Report(notes=[f"Nothing was rewritten, since {reason}."])
        if outline is not None and self._mending.may_apply(outline):
            message = (
                "It has nodes like those that exporters get wrong, and they could not be checked, "
                f"since {reason}."
            )
            report.faults.append(Finding("The model", message))
        return report

    def rewrite_stored(
        self, loaded: Loaded, outline: Outline | None = None
    ) -> tuple[Loaded, Report]:
        """Gives back `loaded` itself if nothing changes. External weights stay on disk."""
        if part := unsupported_part(loaded.proto):
            refuse_misspelt_attributes(loaded.proto)
            return loaded, self.unread(f"the model has {part}", outline or Outline(loaded.proto))
        with _without_collections():
            model = to_ir(loaded)
            report = self.rewrite(model, outline or Outline(loaded.proto))
            if not report.has_changes and not report.operators:
                return loaded, report
            return Loaded(to_proto(model), loaded.folder), report

    def rewrite(self, model: ir.Model, outline: Outline | None = None) -> Report:
        """With the model's `outline`, it skips what that shows to be needless."""
        had_ours = False
        recovered = recover_nodes(model) if self._target.runs_our_operators else 0
        for node in all_nodes(model):
            if node.domain == DOMAIN:
                had_ours = True
                refuse_unknown_attributes(node.op_type, node.attributes)
        detach_functions(model)
        with _without_collections():
            try:
                normal, notes = normalized(model)
            except UnreadableError as error:
                report = self.unread(error, outline)
            else:
                report = self._run_passes(normal, outline, was_raised=bool(notes))
                if report.has_changes:
                    report.notes += notes
                    _adopt(model, normal)
            report.replaced.update([_RECOVERED] * recovered)
            if had_ours or report.has_changes:
                report.notes += attach_functions(
                    model, is_for_any_provider=not self._target.runs_our_operators
                )
        if not self._target.runs_our_operators and (had_ours or report.has_changes):
            before = _count_operators(model).total()
            _inline_bodies(model)
            if had_ours:
                report.replaced.update([_INLINED] * (before - _count_operators(model).total()))
        report.operators = _count_operators(model)
        if scatter_nd.title in report.replaced:
            report.notes.append(
                "Without the library this model is right but much slower than before: its "
                "fall-back avoids ScatterND reductions, which lose updates on two or more threads."
            )
        return report

    def _run_passes(self, model: ir.Model, outline: Outline | None, *, was_raised: bool) -> Report:
        report, assumptions = Report(), Assumptions(self.replaced)
        old_hints = remove_hints(model)
        if self._table_bits or not self._target.fuses_dense_layers:
            holding = "" if self._table_bits else "dense("
            report.replaced.update([_UNFUSED] * expand_programs(model, holding))

        def sweep(current: Pass) -> Sweep:
            with _progress(current.name, len(model.graph)) as advance:
                return Sweep(model, current, self._target, assumptions, advance)

        def improve(current: Pass) -> tuple[Sweep, bool]:
            """Also says whether another sweep may find more."""
            known = len(assumptions.equal_axes)
            done = sweep(current)
            report.replaced.update(finding.message for finding in done.applied)
            report.left = done.left
            report.faults = list(dict.fromkeys(report.faults + done.faults))
            return done, bool(done.applied) or len(assumptions.equal_axes) > known

        def settle(current: Pass) -> Sweep:
            while (last := improve(current))[1]:
                pass
            return last[0]

        if was_raised and any(n.op_type.endswith("max") for n in model.graph.all_nodes()):
            sweep(passes.NORMALIZE)
        if any(node.domain == RUNTIME_DOMAIN for node in model.graph.all_nodes()):
            sweep(passes.UNFUSE)
        if outline is None or self._mending.may_apply(outline):
            done = sweep(self._mending)
            missed = done.left + done.applied * self._mending.is_dry
            report.mended = [] if self._mending.is_dry else [_ended(x, ".") for x in done.applied]
            report.faults = [_ended(finding, ". It was not mended.") for finding in missed]
        goes_on, is_fused = True, False
        while goes_on and not is_fused:
            last, goes_on = improve(self._first)
            is_fused = last.is_invited or not passes.WORTH_FUSING.isdisjoint(
                _count_operators(model)
            )
        if self._table_bits:
            quantize = quantizing_rule(settle(passes.TIDY).terms, self._table_bits)
            is_fused |= improve(passes.quantizing(quantize))[1]
            report.unquantized = report.left
        is_fused &= self._target.runs_our_operators
        if is_fused:
            while self._target.runs_programs and not improve(passes.ABSORB)[0].has_tried_programs:
                pass
            last = settle(passes.FUSE)
            if any(term.op == "NonZero" for term in last.terms):
                improve(passes.LIST_PLACES)
                last = settle(passes.FUSE)
            if sort := sorting_rule(last.terms, self._target):
                improve(passes.grouping(sort))
                last = settle(passes.FUSE)
        lacking = {root for rule in passes.SUPPLY.rules for root in rule.roots}
        is_lacking = (x.op in lacking and x.dtype == ir.DataType.DOUBLE for x in last.terms)
        if self._target.runs_programs and any(is_lacking):
            left, last = report.left, settle(passes.SUPPLY)
            report.left = left
        if self._target.takes_hints and (hints := add_hints(last.terms, model.graph)) != old_hints:
            report.replaced.update([_HINTED] * max(len(hints), 1))
        declarations = Declarations(model)
        if report.has_changes and (is_fused or declarations.are_ambiguous):
            for term in last.terms:
                declarations.declare(term.value, term)
        return report


def _ended(finding: Finding, ending: str) -> Finding:
    return Finding(finding.node, finding.message + ending)


def _adopt(model: ir.Model, copy: ir.Model) -> None:
    functions = dict(copy.functions)
    model.graph, model.ir_version = copy.graph, copy.ir_version
    model.functions.clear()
    model.functions.update(functions)


def _count_operators(model: ir.Model) -> Counter[str]:
    bodies = [model.graph, *(f.graph for f in model.functions.values() if can_inline(f))]
    nodes = (node for body in bodies for node in body.all_nodes())
    return Counter(node.op_type for node in nodes if node.domain == DOMAIN)


def _inline_bodies(model: ir.Model) -> None:
    inline_functions(model, lambda function: function.domain == DOMAIN)
    if not _count_operators(model):
        model.opset_imports.pop(DOMAIN, None)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Python's collector would walk the growing graph again and again, for a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _progress(name: str, nodes: int) -> Iterator[Callable[[], object]]:
    """A bar for a large model on a terminal. Gives the function that counts one node."""
    if nodes < _FEWEST_NODES_FOR_A_BAR or not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(name, total=nodes)
        yield lambda: progress.advance(task)
