"""Reading one ReAct step out of a model's text."""

import json
import re
from dataclasses import dataclass
from typing import Any

from callboard.core.nesting import too_deep
from callboard.core.values import dumps


def _label(words: str) -> str:
    # As in "Action:", "Action 2：", "**Action:**" and "### Action:".
    return rf"[*#_ \t]{{0,8}}(?:{words})[ \t]{{0,3}}\d{{0,4}}[*_ \t]{{0,4}}[:：][*_]{{0,2}}"


_THOUGHT = re.compile(rf"\A\s*(?:```\w*\s*)?{_label('thought|思考|想法')}", re.IGNORECASE)
_ACTION_WORDS = "action|行动|动作"
_ACTION = re.compile(rf"^{_label(_ACTION_WORDS)}", re.IGNORECASE | re.MULTILINE)
_ACTION_MID_LINE = re.compile(rf"(?<![A-Za-z]){_label('Action|行动')}")
_BARE_JSON = re.compile(r'[{｛]\s{0,20}["“]tool_name["”]')
_FINAL = re.compile(rf"^{_label('final answer|最终答案')}", re.IGNORECASE | re.MULTILINE)
_OBSERVATION = re.compile(rf"^{_label('observation|观察|观察结果')}", re.IGNORECASE | re.MULTILINE)
_NEXT_LABEL = re.compile(
    rf"^{_label(f'observation|观察|thought|思考|{_ACTION_WORDS}')}", re.IGNORECASE | re.MULTILINE
)
_OPENING = re.compile(r"\s*(?:```\w*\s|`{1,3})?\s*")
_BRACKETS = re.compile(r"([\w.-]{1,80})[ \t]?[\[［【](.*?)[\]］】][ \t`.。]*$", re.DOTALL | re.MULTILINE)
_BRACKETS_TO_THE_END = re.compile(
    r"(finish)[ \t]?[\[［【](.*)[\]］】][ \t`.。]*$", re.DOTALL | re.MULTILINE | re.IGNORECASE
)
# A string in either kind of quotes, or one full-width mark outside strings. A string that is never
# closed matches too, or each escaped quote in it would start another search to the end.
_FULL_WIDTH = re.compile(r'"(?:[^"\\]|\\.)*+"?|“((?:[^“”]|“[^“”]*+”)*+)”|[｛｝［］：，]', re.DOTALL)


@dataclass(frozen=True)
class Action:
    name: str
    arguments: dict[str, Any] | str


def read_step(text: str) -> tuple[str, Action | None, str]:
    """The thought, the first action if it can be read, and the text up to that action's end.

    What follows is dropped: the model made up any Observation there, and all that rests on it.
    """
    made_up = _OBSERVATION.search(text)
    honest = text[: made_up.start()] if made_up else text
    label = _ACTION.search(honest) or _FINAL.search(honest) or _ACTION_MID_LINE.search(honest)
    bare = None if label else _BARE_JSON.search(honest)
    before, after = label.span() if label else (bare.start(),) * 2 if bare else (len(honest),) * 2
    thought = _THOUGHT.sub("", honest[:before]).strip().removesuffix("```json").removesuffix("```").strip()
    if label and label.re is _FINAL:
        return thought, Action("finish", honest[after:].strip()), honest.strip()
    opening = _OPENING.match(text, after)
    start = opening.end() if opening else after
    action, length = _json_action(text[start:]) or _bracket_action(text[start:]) or (None, 0)
    if action is None or start >= len(honest):
        return thought, None, honest.strip()
    written = text[: start + length].strip()
    return thought, action, written + ("\n```" if written.count("```") % 2 else "")


def _json_action(text: str) -> tuple[Action, int] | None:
    if not text.startswith(("{", "｛")):
        return None
    for candidate in (text, _FULL_WIDTH.sub(_half_width, text)):
        try:
            value, length = json.JSONDecoder(strict=False).raw_decode(candidate)
            dumps(value)  # NaN and 1e999 can be read, but not stored
        except (ValueError, RecursionError):
            continue
        name, arguments = value.get("tool_name"), value.get("parameters")
        if isinstance(name, str) and isinstance(arguments, dict | str | None) and not too_deep(arguments):
            return Action(name.strip(), arguments or {}), length
    return None


def _half_width(found: re.Match[str]) -> str:
    if found[1] is not None:
        return '"' + re.sub(r'(?<!\\)"', r'\\"', found[1]) + '"'
    return found[0] if found[0].startswith('"') else chr(ord(found[0]) - 0xFEE0)


def _bracket_action(text: str) -> tuple[Action, int] | None:
    following = _NEXT_LABEL.search(text)
    own = text[: following.start()] if following else text
    found = _BRACKETS_TO_THE_END.match(own) or _BRACKETS.match(own)
    return found and (Action(found[1], found[2].strip()), found.end())
