"""A malformed program or a bad input gives an error that names the cause."""

import random
import re

import numpy as np
import pytest

from ort_ext.schema import STEPS
from tests.programs.drafts import Draft, RandomDraft
from tests.support.sessions import RUNTIME_ERRORS, bare_model, run

X = "x = rows(4)\n"
MALFORMED = {
    "": "makes no output",
    X + "y = Frobnicate(x)": "line 2: there is no step 'Frobnicate'; the model may need a newer",
    X + "write(y)": "no earlier line defines 'y'",
    X + "y = Add(y, x)": "no earlier line defines 'y'",
    X + "x = Relu(x)": "'x' is defined twice",
    X + "Relu(x)": "needs a name",
    X + "y = write(x)": "takes no name",
    X + "y = Add(x)": "takes 2 arguments, not 1",
    X + "y = slice(x, 3, 5)": "end must be a whole number in [4, 4]",
    X + "y = sum(x, 3)": "must have a multiple of 3",
    X + "y = slice(x, 0, 2)\nz = Add(x, y)": "'y' has 2 columns, but must have 4",
    X + "y = lookup(x, x)": "'x' is a value, but must be a table",
    X + "y = LeakyRelu(x, a lot)": "'a lot' is not a number",
    X + "y = repeat(x, 1000000)": "at most 1048576 columns",
    X + "y = take(x, 1, 2, 3)": "it takes column 4, but the last is 3",
    X + "y = take(x, 1, 2, -1)": "stride must be a whole number in [0, ",
    X + "y = tanh(x)": "there is no step 'tanh'; write 'Tanh'",
    X + "write(Tanh(x))": "steps do not nest",
    X + "y = Mul(x, 0.5)": "a constant needs a line of its own",
    X + "y = einsum(x, x, a->a)": "not 3, as in einsum(x, y, k3, k3c64, c64)",
    X + "y = einsum(x, x, a4, a2b2, a4)": "the axis a has two sizes",
    X + "y = einsum(x, x, a4, b4, c4)": "no operand has the axis c",
    X + "y = einsum(x, x, a2a2, b4, b4)": "must give each axis a letter of its own",
    X + "y = einsum(x, x, a3, b4, b4)": "'x' has 4 columns, but must have 3",
    X + "w = repeat(x, 1000)\ny = einsum(w, w, a4000, b4000, 1)": "all einsums together",
    X + "write x": "it must read name = step(...)",
    X + "write(x)\nwrite(x)": "the node has 1 inputs and 1 outputs, but its program has 1 and 2",
    X + "".join(f"y{i} = Neg(x)\n" for i in range(4096)): "at most 4096 steps",
    X + "".join(f"y{i} = repeat(x, 200000)\n" for i in range(30)): "all rows together",
    X + "#" * 300_000: "may have at most 262144",
}


def with_text(draft, text):
    draft.lines = [text]
    return draft


@pytest.mark.parametrize("text", MALFORMED, ids=MALFORMED.values())
def test_malformed_program(cpu, text):
    draft = Draft()
    draft.write(draft.given("rows", np.ones((2, 4))))
    with pytest.raises(RUNTIME_ERRORS, match=re.escape(MALFORMED[text])):
        with_text(draft, text).run(cpu)


def test_comments_blank_lines_and_windows_line_ends(cpu):
    draft = Draft()
    draft.write(draft.Neg(draft.given("rows", np.ones((2, 4)))))
    text = "# Négation\r\n\r\n\tx=rows( 4 )  # f(x) = 1\r\ny = Neg(x)\r\nwrite(y)\r\n"
    draft.check(with_text(draft, text).run(cpu))


def edge_layer(rows, group="group"):
    draft = Draft()
    table, e = draft.given("table", np.ones((10, 16))), draft.given("rows", np.ones((rows, 16)))
    sources, targets = (draft.given("ids", np.arange(rows) % 10) for _ in "ab")
    y = draft.dense(draft.lookup(table, sources), draft.given("matrix", np.ones((16, 16))))
    grouping = getattr(draft, group)(targets, draft.given("count", np.array(10)))
    draft.segment_max(draft.Add(y, e), grouping)
    return draft, dict(
        zip(["table", "e", "sources", "targets", "matrix", "count"], draft.feeds, strict=True)
    )


@pytest.mark.parametrize("value", [10, -11, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("rows", [7, 30_000])
@pytest.mark.parametrize("which", ["sources", "targets"])
def test_bad_id(backend, which, rows, value):
    draft, names = edge_layer(rows)
    draft.feeds[names[which]][rows - 2] = value
    message = f"{names[which]}[{rows - 2}] is {value}, but must be in [-10, 10)"
    with pytest.raises(RUNTIME_ERRORS, match=re.escape(message)):
        draft.run(backend, threads=2)


def test_unsigned_group_refuses_a_negative_id(cpu):
    draft, names = edge_layer(7, "unsigned_group")
    draft.feeds[names["targets"]][3] = -1
    with pytest.raises(RUNTIME_ERRORS, match=re.escape("[3] is -1, but must be in [0, 10)")):
        draft.run(cpu)


@pytest.mark.parametrize(
    ("which", "array", "message"),
    [
        ("e", np.ones((6, 16), np.float32), "has 7 rows, but must have 1, or 6"),
        ("e", np.ones((7, 15), np.float32), "must have rows of 16 elements"),
        ("e", np.ones((7, 16)), "is float64, but must be float32"),
        ("table", np.ones((0, 16), np.float32), "must be in [0, 0)"),
        ("matrix", np.ones((16, 15), np.float32), "must have shape [16, 16]"),
        ("sources", np.ones((7, 1), np.int64), "must have rank 1"),
        ("sources", np.ones(7, np.float32), "but must be int32 or int64"),
        ("targets", np.ones(1, np.int64), "must have 7 to group them"),
        ("count", np.array(-1), "-1"),
        ("count", np.array(2**40), str(2**40)),
    ],
)
def test_input_that_does_not_fit(cpu, which, array, message):
    draft, names = edge_layer(7)
    draft.feeds[names[which]] = array
    with pytest.raises(RUNTIME_ERRORS, match=re.escape(message)):
        draft.run(cpu)


def mutated(text, draw):
    words = re.split(r"(\W)", text)
    names = [word for word in words if re.fullmatch(r"v\d+", word)]
    for _ in range(draw.randint(1, 2)):
        at = draw.choice([i for i, word in enumerate(words) if word.strip()])
        if words[at] in STEPS:
            alike = [x for x in STEPS if STEPS[x].operands == STEPS[words[at]].operands]
            words[at] = draw.choice(alike * 9 + list(STEPS))
        elif words[at] in names:
            words[at] = draw.choice(names)
        elif words[at].isdigit():
            words[at] = draw.choice(["0", "1", "2", "8", "-1", "1e9", "nan", "inf", "1e999", "0.5"])
        else:
            words[at] = draw.choice(["", "(", ")", ",", "=", "#", "\n", "\0", "%s", "é", ",,"])
    return "".join(words)


@pytest.mark.parametrize("batch", range(4))
def test_damaged_programs_run_or_are_refused(cpu, batch):
    ran = 0
    for seed in range(300 * batch, 300 * batch + 300):
        draft = RandomDraft(seed, rows=30)
        with_text(draft, mutated(draft.text, random.Random(seed)))
        try:
            ran += bool(run(cpu.session(bare_model(draft.graph())), draft.feeds))
        except RUNTIME_ERRORS as error:
            assert "RowProgram" in str(error), draft.text
    assert ran > 10
