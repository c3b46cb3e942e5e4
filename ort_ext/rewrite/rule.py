"""A rule is a value: a title, a pattern, and what to put in its place."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.outline import Outline
from ort_ext.rewrite.patterns import Formula, Match, Pattern, pattern_of

# Returns the term to use instead, or None if the rule does not apply after all. Raises
# UnprovedError, with the reason for the report, where the pattern is there but must be left.
# Its parameters are any of `editor`, `term`, `match` and the formula's variables.
Rewrite = Callable[..., Term | None]

TOO_SMALL = "at these sizes the runtime's own is quicker"
NEEDED_ELSEWHERE = "one of its steps is needed elsewhere too"


class Rule:
    def __init__(self, title: str, formula: Formula | Pattern, rewrite: Rewrite) -> None:
        is_plain = isinstance(formula, Pattern)
        self.title = title
        self.pattern = formula if isinstance(formula, Pattern) else pattern_of(formula)
        if self.pattern.roots is None:
            raise TypeError(f"the pattern of '{title}' must end in an operator")
        self.roots: frozenset[str] = self.pattern.roots
        self._rewrite = rewrite
        self._parameters = list(inspect.signature(rewrite).parameters)
        variables = () if is_plain else inspect.signature(formula).parameters  # type: ignore[arg-type]
        if unknown := set(self._parameters) - {"editor", "term", "match", *variables}:
            raise TypeError(f"the pattern of '{title}' has no variable {unknown.pop()}")

    def apply(self, editor: Editor, term: Term) -> Term | None:
        for match in self.pattern.matches(editor, term):
            if (result := self.rewrite(term, match)) is not None:
                return result
        return None

    def rewrite(self, term: Term, match: Match) -> Term | None:
        known = {"editor": match.editor, "term": term, "match": match}
        return self._rewrite(*(known.get(name) or match[name] for name in self._parameters))

    def may_apply(self, outline: Outline) -> bool:
        """False if a glance at the model's nodes shows that the pattern is not there."""
        return any(map(outline.operators.issuperset, self.pattern.needs)) and any(
            next(self.pattern.resemblances(sketch, {}), None) is not None
            for root in self.roots
            for sketch in outline.made_by(root)
        )


def rule(title: str, formula: Formula | Pattern) -> Callable[[Rewrite], Rule]:
    """Makes a rule of a function. The report shows `title`."""
    return lambda rewrite: Rule(title, formula, rewrite)
