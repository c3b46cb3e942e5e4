"""Applies the rules to a model until none applies."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ort_ext.expansions import attach_functions, detach_functions
from ort_ext.rewrite.analysis.analyzer import standard_opset
from ort_ext.rewrite.analysis.terms import MALFORMED, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.faults import find_fault
from ort_ext.rewrite.report import Finding, Report
from ort_ext.rewrite.rule import RULES, Rule, Stage
from ort_ext.rewrite.rules.scatters import SCATTER_ND
from ort_ext.rewrite.rules.sorting import sorting_rules
from ort_ext.schema import DOMAIN

MIN_OPSET = 13
_WORTH_STREAMLINING = frozenset(
    ["EmbeddingBag", "PairwiseDot", "ScatterReduce", "SegmentReduce", "SegmentSoftmax"]
)
_REDUNDANT = "Idle or repeated operation removed"


def rewrite(model: ir.Model) -> Report:
    """Rewrites `model` in place, and gives each of our nodes its portable function."""
    report = Report()
    detach_functions(model)
    opset = standard_opset(model)
    if opset < MIN_OPSET:
        report.notes.append(
            f"Nothing was rewritten: the model has opset {opset}, and the rules need {MIN_OPSET} "
            "or later. onnx.version_converter can raise it."
        )
    else:
        if any(map(_can_inline, model.functions.values())):
            report.notes += _inline_if_useful(model)
        _apply_rules(model, report)
    report.operators = _count_operators(model)
    if report.operators:
        report.notes += attach_functions(model)
    if SCATTER_ND in report.replaced:
        report.notes.append(
            "Without the library this model is right but much slower than before: its fall-back "
            "avoids ScatterND reductions, which lose updates on two or more threads."
        )
    return report


def _can_inline(function: ir.Function) -> bool:
    # In these domains a function is only the fall-back for a kernel.
    return not function.domain.startswith(("com.microsoft", "ai.onnx"))


def _inline_if_useful(model: ir.Model) -> list[str]:
    """Inlines local functions, whose types and sizes depend on the call, if a rule then applies."""
    trial, report = model.clone(), Report()
    try:
        InlinePass(_can_inline)(trial)
    except (ValueError, ir.passes.PassError) as error:
        return [f"Local functions were not rewritten, since they cannot be inlined: {error}"]
    _apply_rules(trial, report)
    if report.replaced or report.left or report.faults:
        InlinePass(_can_inline)(model)
    return []


def _count_operators(model: ir.Model) -> Counter[str]:
    bodies = [model.graph, *(f.graph for f in model.functions.values() if _can_inline(f))]
    nodes = (node for body in bodies for node in body.all_nodes())
    return Counter(node.op_type for node in nodes if node.domain == DOMAIN)


def _apply_rules(model: ir.Model, report: Report) -> None:
    def sweep(stage: Stage, rules: dict[str, list[Rule]] = RULES) -> _Sweep:
        done = _Sweep(model, stage, rules)
        report.replaced += done.replaced
        report.left = done.left
        if stage == Stage.RECOGNIZE:
            report.faults = list(dict.fromkeys(report.faults + done.faults))
        return done

    while True:
        has_replaced = sweep(Stage.RECOGNIZE).replaced
        if _WORTH_STREAMLINING & _count_operators(model).keys():
            break
        if not has_replaced:
            return
    while (last := sweep(Stage.STREAMLINE)).replaced:
        pass
    # Edges are sorted last, once it is settled which reductions read them.
    if rules := sorting_rules(last.terms):
        sweep(Stage.STREAMLINE, rules)
        while sweep(Stage.STREAMLINE).replaced:
            pass


class _Sweep:
    """One pass over the model in order. Rules look only backward, at what is already rewritten."""

    def __init__(self, model: ir.Model, stage: Stage, rules: dict[str, list[Rule]]) -> None:
        self.terms: list[Term] = []
        self.replaced: Counter[str] = Counter()
        self.left: list[Finding] = []
        self.faults: list[Finding] = []
        self._stage, self._rules = stage, rules
        self._editor = Editor(model)
        self._visit_graph(model.graph)
        self._editor.sweep_up()

    def _visit_graph(self, graph: ir.Graph) -> None:
        terms = self._editor.terms
        with terms.scope(graph):
            for node in list(graph):
                terms.add(node)
                self._visit(node)
                if node.graph is not None:
                    for subgraph in terms.live_subgraphs(node):
                        self._visit_graph(subgraph)

    def _visit(self, node: ir.Node) -> None:
        editor = self._editor
        for value in node.outputs:
            editor.cursor = node
            term = editor.terms[value]
            if self._stage == Stage.STREAMLINE and _has_wrong_rank(value, term):
                self._forget_shape(value)
            if term.value is value:
                self.terms.append(term)
                if message := find_fault(editor, term):
                    self.faults.append(Finding(_label(node), message))
                self._rewrite(node, term)
            elif self._stage == Stage.STREAMLINE and self._can_bypass(value, term):
                editor.replace(value, term)
                self.replaced[_REDUNDANT] += 1

    def _can_bypass(self, value: ir.Value, term: Term) -> bool:
        if not value.is_graph_output():
            return bool(value.uses())
        # The model's outputs stay as declared, so the node that hides a wrong rank stays too.
        return not _has_wrong_rank(value, term) and self._editor.can_become(term, value)

    def _forget_shape(self, value: ir.Value) -> None:
        """The legacy exporter records wrong ranks, which the checker would notice after us."""
        if value not in self._editor.model.graph.outputs:
            value.shape = None

    def _rewrite(self, node: ir.Node, term: Term) -> None:
        """Applies the first rule that fits, then does the same to its result."""
        editor = self._editor
        # The runtime folds a static value, which it cannot do through our operators.
        is_read = term.value.is_graph_output() or term.value.uses()
        if not is_read or (term.static and term.op not in ("Shape", "Size")):
            return
        reasons = []
        for rule in self._rules.get(term.op, ()):
            if rule.stage > self._stage:
                continue
            try:
                result = rule.rewrite(editor, term)
            except (UnprovedError, *MALFORMED) as error:
                reason = error if isinstance(error, UnprovedError) else "it breaks ONNX's rules"
                reasons.append(Finding(_label(node), f"{rule.title}: {reason}"))
                continue
            if result is not None:
                is_new = editor.is_unread_addition(result)
                editor.replace(term.value, result)
                self.replaced[rule.title] += 1
                if is_new and (producer := result.value.producer()) is not None:
                    editor.cursor = producer
                    self._rewrite(producer, result)
                return
        self.left += reasons


def _has_wrong_rank(value: ir.Value, term: Term) -> bool:
    return value.shape is not None and term.shape is not None and len(value.shape) != term.rank


def _label(node: ir.Node) -> str:
    return f"{node.op_type} '{node.name or node.outputs[0].name}'"
