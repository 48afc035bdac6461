"""What a local model may write next, in llguidance's form of Lark."""

from collections.abc import Sequence

from callboard.base.values import dumps
from callboard.models import constrained
from callboard.models.messages import Json, ToolSpec

CALL = "<tool_call>"

_JSON_OPTIONS = {
    "whitespace_flexible": False,  # left free, it wastes a third of a call's tokens, and can go on for ever
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,  # keywords that a grammar cannot express are left to validation
}
# A reply stays in the language of its first character. The key says whether that is to be Chinese.
_FIRST_CHARACTER = {True: "[一-鿿《]", False: r"[^一-鿿《<{\s]", None: r"[^<\s]"}


def value(schema: Json) -> str:
    return _grammar(_json(schema))


def reply(schema: Json | None, is_chinese: bool | None, may_call: bool) -> str:
    answer = (
        f"/{_FIRST_CHARACTER[is_chinese]}(?s:.*)/" if schema is None else _json(constrained.closed(schema))
    )
    return _grammar(f'"{CALL}" | answer' if may_call else "answer", f"answer: {answer}")


def calls(tools: Sequence[ToolSpec], most: int) -> str:
    """What follows the first opening tag."""
    call = _json(constrained.one_of([constrained.call_fields(tool, "name") for tool in tools]))
    more = rf'"</tool_call>" ("\n" "{CALL}" body "</tool_call>"){{0,{most - 1}}}' if most > 1 else ""
    return _grammar(f"body {more}", r'body: "\n" call "\n"', f"call: {call}")


def sentence() -> str:
    """The rest of one."""
    return _grammar(r"/ ([^.\n<]|[0-9]\.[0-9]){1,180}\./")


def _json(schema: Json) -> str:
    return "%json " + dumps(schema | {"x-guidance": _JSON_OPTIONS})


def _grammar(start: str, *rules: str) -> str:
    return "\n".join(["%llguidance {}", f"start: {start}", *rules])
