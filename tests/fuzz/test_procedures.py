from importlib.resources import files

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from callboard import SOP, CallboardError
from callboard.examples.tickets import actions
from callboard.sop.guards import holds
from tests.fuzz.inputs import JSON_TEXT, YAML_MARKS, alias_bomb, fuzz, long_aliases, mutated, nested, soup

FLOW = files("callboard.examples.tickets").joinpath("flow.yaml").read_text(encoding="utf-8")
SMALL = "name: p\ninitial: A\nstates: {A: {final: true}}\n"
VALUES = JSON_TEXT.filter(lambda text: len(text) < 200 or text[0] != "[") | st.sampled_from(
    ["A", "NEW", "0s", "1e400h", "9" * 400 + "d", "nan", "[[a]]", "{a: {b: c}}", "{to: []}", "[{to: {}}]"]
)
VALUES |= st.sampled_from(["'int = {[]: 1}'", "{pattern: '('}", "{type: []}", '"\\U7FFFFFFF"', "&s [*s]"])


def read(folder, text):
    (folder / "p.yaml").write_bytes(text.encode(errors="surrogatepass"))
    return SOP.from_file(folder / "p.yaml", actions=actions)


@st.composite
def with_another_value(draw):
    """Still YAML, so that it gets as far as the checks."""
    pending, nodes = [yaml.compose(FLOW)], []
    while pending:
        nodes.append(node := pending.pop())
        if not isinstance(node.value, str):
            pending += (part for each in node.value for part in (each if type(each) is tuple else [each]))
    node = draw(st.randoms(use_true_random=True)).choice(nodes)
    start, end = node.start_mark.index, node.end_mark.index
    return FLOW[:start] + draw(VALUES) + FLOW[len(FLOW[:end].rstrip()) :]


@fuzz
@given(text=with_another_value() | mutated(FLOW, YAML_MARKS))
def test_any_file_gives_a_procedure_or_an_error_that_names_it(tmp_path, text):
    try:
        assert read(tmp_path, text).outline().caption == "procedure"
    except CallboardError as error:
        assert "p.yaml" in str(error)


OVERSIZED = {
    "aliases": (SMALL + alias_bomb(), "too large with its aliases written out"),
    "aliases of a long text": (SMALL + long_aliases(), "too large with its aliases written out"),
    "merges": (SMALL + "a: &a {<<: [*a, *a]}", "more than 40 levels deep"),
    "nesting": (SMALL + f"a: {nested(41)}", "more than 40 levels deep"),
    "endless nesting": (SMALL + "a:\n" + "- " * 100_000, "more than 40 levels deep"),
    "size": (SMALL + "#" * 1_000_000, "larger than 1 MB"),
    "a long faulty line": ("a: b: " + "{" * 900_000, "not valid YAML"),
    "a deep type": (SMALL + f"case:\n  a: {'list[' * 2000}int{']' * 2000}", "too long to be a type"),
    "a deep default": (SMALL + f"case:\n  a: int = {nested(2000)}", "default is nested more than 100"),
    "an escape": (SMALL + r'description: "\UFFFFFFFF"', r"write \\ as \\\\"),
}


@pytest.mark.parametrize("kind", OVERSIZED)
def test_a_file_past_a_limit_is_refused(tmp_path, kind):
    with pytest.raises(CallboardError, match=OVERSIZED[kind][1]):
        read(tmp_path, OVERSIZED[kind][0])


CASE = {"n": 7, "text": "a" * 5000 + "!", "items": [1, "好", None], "order": {"id": 1}}
GUARDS = st.recursive(
    st.sampled_from([*CASE, "999999999", "-999999999", "1e308", "'%999999999d'", "b'a'", "null", "order.id"]),
    lambda inner: (
        st.builds(
            "({} {} {})".format,
            inner,
            st.sampled_from(["*", "%", "+", "/", "//", "**", "<<", "<", "in", "and"]),
            inner,
        )
        | st.builds(
            "{}({})".format, st.sampled_from(["str", "int", "len", "sum", "max", "lower", "float"]), inner
        )
        | st.builds(
            "{}({}, {})".format, st.sampled_from(["round", "sum", "matches", "strip", "int"]), inner, inner
        )
        | st.builds("[{}, {}]".format, inner, inner)
        | st.builds("{}[{}]".format, inner, inner)
    ),
    max_leaves=8,
)


@fuzz
@given(GUARDS | mutated("n > 3 and matches(text, 'a+')", soup(*"()[].-'\\\0\n", "not ", "lambda:")))
def test_any_guard_holds_or_not_or_is_refused(guard):
    try:
        assert holds(guard, CASE) in (True, False)
    except CallboardError as error:
        assert "guard" in str(error)


@pytest.mark.parametrize(
    "guard",
    [
        "9 ** 9 ** 9",
        "[x for x in text for y in text for z in text]",
        "str([[text] * 99999] * 99999)",
        "'%9999999999d' % n",
        "round(n, -9999999999)",
        "str([" * 60 + r"'\\'" + "])" * 60,
        "-" * 990 + "n",
        "(" + "-" * 900 + "n)()",
        "n + " * 300 + "n",
    ],
    ids=lambda guard: guard[:20],
)
def test_a_guard_that_would_compute_for_ever_is_refused(guard):
    with pytest.raises(CallboardError, match="guard"):
        holds(guard, CASE)


def test_a_careless_pattern_does_not_hang_on_a_customers_text():
    assert not holds(r"matches(text, '(\\w+ ?)+')", CASE)
    assert holds(r"matches(text, '(?i)(A+)+!') and matches(text, '(?!b).*')", CASE)
    assert not holds("matches(text, 'a|b')", {"text": "a\n"})
