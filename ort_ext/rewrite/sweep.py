"""One pass over a model in order. Rules look only backward, at what is already rewritten."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable

import onnx_ir as ir

from ort_ext.rewrite.analysis.analyzer import Analyzer
from ort_ext.rewrite.analysis.assumptions import Assumptions
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.declarations import is_wrongly_declared
from ort_ext.rewrite.editor import Editor, is_read
from ort_ext.rewrite.outline import Outline
from ort_ext.rewrite.programs.fusion import Fusion
from ort_ext.rewrite.report import Finding, label
from ort_ext.rewrite.rule import Rule
from ort_ext.rewrite.targets import Target

_REDUNDANT = "Idle or repeated operation removed"


@dataclasses.dataclass(frozen=True)
class Pass:
    """Rules that are tried together, in order.

    Attributes:
        marks: Rules that replace nothing. Where one applies, its title is reported as a fault.
        invitations: Rules that replace nothing. Where one applies, the model is worth fusing.
        is_literal: Whether the rules also see idle arithmetic, and work on constants.
        is_dry: Whether the rules' results are thrown away.
        tidies: Whether idle and repeated nodes go.
        tidies_after: They also do from the first of these operators on.
        makes_programs: Whether row-wise nodes are fused at the end, once no rule applies.
    """

    name: str
    rules: tuple[Rule, ...]
    marks: tuple[Rule, ...] = ()
    invitations: tuple[Rule, ...] = ()
    is_literal: bool = False
    is_dry: bool = False
    tidies: bool = False
    tidies_after: frozenset[str] = frozenset()
    makes_programs: bool = False

    def may_apply(self, outline: Outline) -> bool:
        return any(rule.may_apply(outline) for rule in self.rules + self.marks + self.invitations)


def _by_root(rules: Iterable[Rule]) -> dict[str, list[Rule]]:
    table = defaultdict(list)
    for rule in rules:
        for root in rule.roots:
            table[root].append(rule)
    return table


class Sweep:
    """Runs a pass once. `advance` is called for each node of the main graph."""

    def __init__(
        self,
        model: ir.Model,
        current: Pass,
        target: Target,
        assumptions: Assumptions,
        advance: Callable[[], object],
    ) -> None:
        self.terms: list[Term] = []
        self.applied: list[Finding] = []
        self.left: list[Finding] = []
        self.faults: list[Finding] = []
        self.has_tried_programs = self.is_invited = False
        self._pass, self._advance, self._tidies = current, advance, current.tidies
        self._rules, self._marks = _by_root(current.rules), _by_root(current.marks)
        self._invitations = _by_root(current.invitations)
        analyzer = Analyzer(model, assumptions, is_literal=current.is_literal)
        self._editor = Editor(model, analyzer, target)
        self._visit_graph(model.graph)
        self._editor.sweep_up()

    def _visit_graph(self, graph: ir.Graph) -> None:
        terms = self._editor.terms
        with terms.scope(graph):
            for node in list(graph):
                terms.add(node)
                if any(map(is_read, node.outputs)):
                    terms.learn_from(node)
                self._visit(node)
                if node.graph is not None:
                    for subgraph in terms.live_subgraphs(node):
                        self._visit_graph(subgraph)
                if terms.depth == 1:
                    self._advance()
            makes_programs = self._pass.makes_programs and self._editor.target.runs_programs
            if terms.depth == 1 and makes_programs and not self.applied:
                self.has_tried_programs = True
                fusion = Fusion(self._editor)
                self.applied += fusion.applied
                self.left += fusion.left

    def _visit(self, node: ir.Node) -> None:
        editor = self._editor
        if node in editor.terms.malformed and not self._pass.is_literal:
            self.left.append(Finding(label(node), "it breaks ONNX's rules"))
        for value in node.outputs:
            editor.cursor = node
            term = editor.terms[value]
            if is_wrongly_declared(value, term):
                editor.declarations.declare(value, term)
            if term.value is value:
                self.terms.append(term)
                for mark in self._marks.get(term.op, ()):
                    with contextlib.suppress(UnprovedError):
                        if mark.apply(editor, term):
                            self.faults.append(Finding(label(node), mark.title))
                for invitation in self._invitations.get(term.op, ()):
                    with contextlib.suppress(UnprovedError):
                        self.is_invited |= bool(invitation.apply(editor, term))
                self._rewrite(node, term)
            elif self._tidies and self._can_bypass(value, term):
                editor.replace(value, term)
                self.applied.append(Finding(label(node), _REDUNDANT))

    def _can_bypass(self, value: ir.Value, term: Term) -> bool:
        if not value.is_graph_output():
            return is_read(value)
        # The model's outputs stay as declared, so the node that hides a wrong shape stays too.
        return not is_wrongly_declared(value, term) and self._editor.can_become(term, value)

    def _rewrite(self, node: ir.Node, term: Term) -> None:
        """Applies the first rule that fits, then does the same to its result."""
        editor = self._editor
        # The runtime folds a static value, which it cannot do through our operators.
        is_folded = term.static and term.op not in ("Shape", "Size") and not self._pass.is_literal
        if term.op not in self._rules or is_folded or not is_read(term.value):
            return
        reasons = []
        for rule in self._rules[term.op]:
            try:
                result = rule.apply(editor, term)
            except UnprovedError as error:
                reasons.append(Finding(label(node), f"{rule.title}: {error}"))
                continue
            if result is None:
                continue
            self.applied.append(Finding(label(node), rule.title))
            if not self._pass.is_dry:
                is_new = editor.is_unread_addition(result)
                editor.replace(term.value, result)
                self._tidies |= result.op in self._pass.tidies_after
                if is_new and (producer := result.value.producer()) is not None:
                    editor.cursor = producer
                    self._rewrite(producer, result)
            return
        self.left += reasons
