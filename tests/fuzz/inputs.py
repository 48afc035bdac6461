"""Strategies and large inputs that the fuzz tests share."""

import os

from hypothesis import settings
from hypothesis import strategies as st

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "25")))

# Around our own limit, Pydantic's two, and Python's.
DEPTHS = [101, 199, 260, 600, 980, 100_000]
ODD_JSON = ["NaN", "-Infinity", "1e999", "9" * 5000, r'"\ud800"', r'"\u0000"', '{"$span": 1}']
ODD_JSON += ["null", "true", "-1", "0.5", '""', '"好"', "[]", "{}", "[[]]", "[{}]", '[null, "x"]']


def nested(depth):
    return "[" * depth + "]" * depth


JSON_TEXT = st.sampled_from(ODD_JSON) | st.sampled_from([90, *DEPTHS]).map(nested)


def soup(*tokens):
    return st.lists(st.sampled_from(tokens) | st.text(max_size=2), max_size=25).map("".join)


YAML_MARKS = soup(
    "&a ", "*a ", "<<: ", "!!int ", "? ", ": ", "- ", "---", r"\UFFFFFFFF", "  ", *'[]{},"#>%\n\t'
)


@st.composite
def mutated(draw, original, pieces):
    """Text or bytes, with a few stretches replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.randoms(use_true_random=True)).randint(0, len(original))
        original = original[:start] + draw(pieces) + original[start + draw(st.sampled_from([0, 1, 3, 12])) :]
    return original


def alias_bomb(indent=""):
    """Twelve lines of YAML that stand for a million million values."""
    uses = ["x", *(f"*a{level}" for level in range(11))]
    return "".join(f"{indent}a{n}: &a{n} [{', '.join([use] * 10)}]\n" for n, use in enumerate(uses))


def long_aliases(indent=""):
    """Few values, but 50 GB of text."""
    lines = [f"a: &a {'x' * 500_000}", f"b: &b [{'*a, ' * 300}]", f"c: [{'*b, ' * 300}]"]
    return "".join(f"{indent}{line}\n" for line in lines)
