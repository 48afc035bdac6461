"""Tool use for an agent that brings no examples: the model's own format, and a guiding hand where it fails.

A small model fills a call in well. But it makes up what it lacks, overlooks conditions, and after one result
reports the whole job done. At those points it is given the start of a thought to finish. A call with a
made-up argument never leaves this module.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from callboard.models import constrained
from callboard.models.local import grammars
from callboard.models.local.grammars import CALL
from callboard.models.local.guesses import Guess, find_guesses, with_whole_codes
from callboard.models.mending import read_arguments
from callboard.models.messages import Json, Message, Prompt, ToolCall, ToolSpec

_CONDITION = re.compile(
    r"(?<!check )(?<!see )(?<!know )(?<!me )\b(?:if|unless)\b"
    r"|如果|要是|假如|若|的话|[有没够][^，。,.]{0,6}就",
    re.IGNORECASE,
)
_OTHERWISE = re.compile(
    r"\b(?:otherwise|else|unless|if not)\b|\bif\b.*\bif\b|否则|不然|就.*就", re.IGNORECASE
)
_ASKS = re.compile(r"[?？请]|please|provide|tell me|提供|告诉", re.IGNORECASE)
_READS = r"(?:get|find|list|search|look|lookup|query|check(?![ _]?(?:in|out)(?![a-z]))|fetch|read|show|view)"
_LOOKUP_NAME = re.compile(rf"^{_READS}(?![a-z])|_(?:search|lookup|info|details)$")
_LOOKUP_DESCRIPTION = re.compile(
    rf"^(?:{_READS}s?|returns|return the|the|retrieves?)\b"
    r"|^(?:(?:按|根据|通过|用).{{1,12}})?(?:查|搜索|获取|列出)"
)
_PUT_OFF = re.compile(r"([\w-]+) needs \S+, which I do not have")
_TALKING = (
    "not |inform|tell|answer|respond|reply|provide|let|confirm|report|give|ask|say|present|share|summar"
    "|notify|explain|thank|suggest|offer|apolog|communicate|convey|relay|state|advise|conclude|be able|know"
    "|translate|format|display|return th|acknowledge|recommend|wait"
)
# How a reply opens when it stands in the place of a call: with an excuse, or else a promise or a claim.
_EVADES = re.compile(
    r"(?P<excuse>\b(?:don't|do not) have (?:direct |real-time )?(?:access|the ability)"
    r"|\b(?:can't|cannot|(?:un|not )able to) (?:directly )?(?:access|check|look|retrieve|find|search)"
    r"|无法(?:直接)?(?:访问|查|获取))"
    r"|\b(?:let me (?!know)|I(?:'ll| will) (?!need|be)|I(?:'ve| have) \w+ed|successfully|ha(?:s|ve) been)"
    r"|稍等|正在|我[来将]|(?:^|[我，])已|成功",
    re.IGNORECASE,
)
_WAS_GIVEN = re.compile(
    r" (?:has |already )*(?:gave|said|wants|is|(?:giv|provid|specifi|mention|stat|indicat)e[dn])"
)
_THREE_WORDS = re.compile(r"( \S+){3}")
_NAMES_A_LANGUAGE = re.compile(r"\b(?:English|Chinese|Mandarin)\b|[中英]文|[汉英]语")


class Withheld(Exception):
    """The user has seen none of a reply, because of how it opened."""

    def __init__(self, found: re.Match[str]) -> None:
        self.found = found


class Writer(Protocol):
    async def write(self, start: str, grammar: str, enough: re.Pattern[str] | None = None) -> str:
        """Go on from `start` in the assistant's turn, unseen by the user, or until `enough` matches."""

    async def speak(
        self,
        note: str,
        grammar: str,
        eager: bool = False,
        one_line: bool = False,
        unless: re.Pattern[str] | None = None,
    ) -> tuple[str, bool]:
        """Text for the user, and whether it broke off for a call. `note` ends the user's turn.

        Raises `Withheld` if `unless` is found in the opening words.
        """


def suits(prompt: Prompt) -> bool:
    """An agent with example lines, or one that only calls, has a shorter prompt and needs no thought."""
    is_tuned = constrained.CALLS_ONLY in prompt.system or constrained.split_examples(prompt)[1]
    return bool(prompt.tools) and not is_tuned


def system_text(prompt: Prompt) -> str:
    if prompt.output_schema is None:
        return prompt.system
    return f"{prompt.system}\n\n{constrained.answer_form(prompt.output_schema)}".strip()


def tool_entries(prompt: Prompt) -> list[Json]:
    def entry(tool: ToolSpec) -> Json:
        parameters = {"type": "object"} | tool.parameters
        parameters.pop("additionalProperties", None)
        return {"name": tool.name, "description": tool.description, "parameters": parameters}

    return [{"type": "function", "function": entry(tool)} for tool in prompt.tools]


def tools_text(prompt: Prompt) -> str:
    """For a chat template that has no tools, or has them in another form."""
    lines = "\n".join(map(constrained.spaced_json, tool_entries(prompt)))
    form = f'{CALL}\n{{"name": <function-name>, "arguments": <args-json-object>}}\n</tool_call>'
    return f"You can call these functions:\n<tools>\n{lines}\n</tools>\n\nWrite each call like this:\n{form}"


def chat_messages(prompt: Prompt, note: str = "") -> list[dict[str, str]]:
    """Without earlier thoughts, which the model would take for the way to answer."""

    def turn(message: Message) -> tuple[str, str]:
        if message.role == "tool":
            return "user", f"<tool_response>\n{'Error: ' * message.is_error}{message.text}\n</tool_response>"
        calls = (constrained.spaced_json({"name": c.name, "arguments": c.arguments}) for c in message.calls)
        return message.role, "\n".join(f"{CALL}\n{call}\n</tool_call>" for call in calls) or message.text

    return constrained.alternating([*map(turn, prompt.messages), *([("user", note)] if note else [])])


class Guide:
    """Leads the model to its next message."""

    def __init__(self, prompt: Prompt, writer: Writer) -> None:
        self._prompt, self._writer = prompt, writer
        self._tools = {tool.name: tool for tool in prompt.tools}
        self._lookups = list(filter(_is_lookup, prompt.tools))
        *earlier, self._exchange = constrained.exchanges(prompt)
        self._request = _request([*earlier[-1:], self._exchange])
        self._is_chinese = _user_writes_chinese(prompt)
        self._text = ""
        self._thoughts: list[str] = []

    async def next_message(self) -> Message:
        called = {call.name for call, _ in self._exchange.steps} - {"transfer_to_agent"}
        calls = await (self._go_on() if called & self._tools.keys() else self._begin())
        text, reasoning = self._text.strip(), "\n".join(self._thoughts)
        return Message("assistant", text, tuple(calls), reasoning=reasoning)

    async def _begin(self) -> list[ToolCall]:
        unless = _EVADES if self._prompt.output_schema is None else None
        try:
            wants_call = await self._speak("", may_call=True, eager=True, unless=unless)
        except Withheld as withheld:
            if withheld.found["excuse"] and self._lookups:
                calls = await self._calls("I can look this up.", most=1, tools=self._lookups)
                return await self._settle(calls)
            note = "(If a function can do this or find it out, call it now. Nothing happens without a call.)"
            wants_call = await self._speak(note, may_call=True, eager=True)
        if not wants_call:
            return []
        if not (self._lookups and _CONDITION.search(self._request)):
            return await self._settle(await self._calls())
        calls = await self._calls(most=1)
        if calls and (wanted := self._tools.get(calls[0].name)) and wanted not in self._lookups:
            related = [tool for tool in self._lookups if _subjects(tool) & _subjects(wanted)]
            thought = "The request has a condition. So first I only look up the facts."
            calls = await self._calls(thought, most=1, tools=related or self._lookups)
        return await self._settle(calls)

    async def _go_on(self) -> list[ToolCall]:
        last = next(message for message in reversed(self._prompt.messages) if message.calls)
        put_off = _PUT_OFF.findall(last.reasoning)[:1]
        is_task = any(name.rstrip("_") == "finish_task" for name in self._tools)
        tool = self._tools.get(last.calls[0].name)
        may_lead_on = len(last.calls) == 1 and (len(self._exchange.steps) == 1 or (tool and _is_lookup(tool)))
        if not (put_off or is_task or may_lead_on):
            note = "If a part of it is not done yet, call the next function. Otherwise answer me"
            wants_call = await self._speak(self._closing(note), may_call=True)
            return await self._settle(await self._calls()) if wants_call else []
        start = f'The user asked: "{self._request}" '
        start += "".join(f"I have not called {name} yet. " for name in put_off) + "The result shows that"
        start += await self._writer.write(start, grammars.sentence())
        if len(self._exchange.steps) == 1 and _CONDITION.search(self._request):
            start += " So the user's condition is"
            start += (verdict := await self._writer.write(start, grammars.sentence()))
            if re.match(" (not|un|false)", verdict) and not (is_task or _OTHERWISE.search(self._request)):
                self._thoughts.append(start)
                return await self._answer()
        start += " So I should now"
        # With a tool called notify_team, "notify" is more than talk.
        verbs = (v for v in _TALKING.split("|") if not any(name.startswith(v) for name in self._tools))
        only_talks = re.compile(f" (?:proceed to |simply |just )?(?:{'|'.join(verbs)})")
        plan = await self._writer.write(start, grammars.sentence(), enough=only_talks)
        if only_talks.match(plan):
            if not is_task or plan.endswith("ask"):
                self._thoughts.append(f"{start}{plan}…")
                if not put_off:
                    return await self._answer()
                note = f"You have not called {put_off[0]}, so it is not done. Call it now, or answer me"
                wants_call = await self._speak(self._closing(note), may_call=True)
                return await self._settle(await self._calls(most=1), is_prompted=True) if wants_call else []
            plan = " finish the task."
        return await self._settle(await self._calls(start + plan, most=1), is_prompted=True)

    async def _settle(self, calls: list[ToolCall], is_prompted: bool = False) -> list[ToolCall]:
        """The calls that can be made now; or else one that finds what is missing; or else a question."""
        ready: list[ToolCall] = []
        for call in calls:
            call = with_whole_codes(self._prompt, call)
            if self._is_repeat(call, is_prompted):
                continue
            call, guess = await self._checked(call)
            if guess is None:
                ready.append(call)
                continue
            self._thoughts.append(_lack(call, guess))
            if not ready and guess.is_identifier:
                ready = await self._look_up(call, guess)
            return ready or await self._ask(call, guess)
        return ready or await self._answer()

    async def _checked(self, call: ToolCall) -> tuple[ToolCall, Guess | None]:
        for guess in find_guesses(self._prompt, call):
            if guess.argument not in self._tools[call.name].parameters.get("required", ()):
                kept = {name: value for name, value in call.arguments.items() if name != guess.argument}
                call = replace(call, arguments=kept)
            elif guess.is_identifier or not await self._was_given(call, guess):
                return call, guess
        return call, None

    async def _was_given(self, call: ToolCall, guess: Guess) -> bool:
        """In other words, as "tomorrow" gives a date."""
        said = constrained.typed(self._prompt.messages)[-3:]
        start = f'The user said: "{" ".join(said)[-400:]}" {call.name} needs {guess.argument}, which the user'
        verdict = await self._writer.write(start, grammars.sentence(), enough=_THREE_WORDS)
        return _WAS_GIVEN.match(verdict) is not None

    async def _look_up(self, wanted: ToolCall, guess: Guess, depth: int = 2) -> list[ToolCall]:
        """The model did not choose to make this call, so it may use only a tool that reads."""
        readers = [
            tool
            for tool in self._lookups
            if tool.name != wanted.name and guess.argument not in tool.parameters.get("required", ())
        ]
        # Left to choose, a small model takes the first. A loan_id is likeliest from a tool about loans.
        subject = re.split(r"_|(?<=[a-z])(?=[A-Z])|编?号", guess.argument)[0].lower()
        if subject == "id":
            subject = wanted.name.rpartition("_")[2]
        related = [tool for tool in readers if subject in tool.name.lower()]
        related = related or [tool for tool in readers if subject in tool.description.lower()]
        has_lead = re.search(r"[\d@]|[a-z,] [A-Z][a-z]", self._request) or (
            str(wanted.arguments[guess.argument]) in self._request
        )
        if not (tools := related or (readers if has_lead else [])):
            return []
        start = f"{_lack(wanted, guess)} So first I look it up.\n{CALL}"
        for call in _read_calls(await self._writer.write(start, grammars.calls(tools, 1))):
            call = with_whole_codes(self._prompt, call)
            guesses = find_guesses(self._prompt, call, strictly=True)
            if not guesses and not self._is_repeat(call, is_prompted=True):
                return [call]
            if guesses and guesses[0].is_identifier and depth > 1:
                return await self._look_up(call, guesses[0], depth - 1)
        return []

    async def _ask(self, call: ToolCall, guess: Guess) -> list[ToolCall]:
        lack = f"You cannot call {call.name} without the {guess.argument}, which I have not given."
        if self._exchange.steps:
            return await self._answer(f"{lack} Ask me for it if you need it. Answer me")
        if not _ASKS.search(self._text):
            note = f"({lack} If you need it, ask me for it in one sentence.)"
            if self._is_chinese:
                note = f"（我还没给 {guess.argument}，你不能调用 {call.name}。如需要，请用一句话问我。）"
            await self._speak(note, one_line=True)
        return []

    async def _answer(self, order: str = "Now answer me") -> list[ToolCall]:
        await self._speak(self._closing(order))
        return []

    def _closing(self, order: str) -> str:
        brief = " Be brief, unless told otherwise." * (self._prompt.output_schema is None)
        called = [self._tools.get(call.name) for call, _ in self._exchange.steps]
        if called and all(tool in self._lookups for tool in called) and _CONDITION.search(self._request):
            order = f"You have only looked, and changed nothing. {order}"
        return f"My request was: {self._request}\n{order}{self._in_language()}, from the results.{brief}"

    def _in_language(self) -> str:
        return " in Chinese" if self._is_chinese else ""

    async def _speak(self, note: str, may_call: bool = False, **manner: Any) -> bool:
        grammar = grammars.reply(self._prompt.output_schema, self._is_chinese, may_call)
        text, wants_call = await self._writer.speak(note, grammar, **manner)
        self._text += text
        return wants_call

    async def _calls(
        self, thought: str = "", most: int = 8, tools: Sequence[ToolSpec] = ()
    ) -> list[ToolCall]:
        self._thoughts += [thought] if thought else []
        start = f"{self._text}{thought}\n{CALL}".lstrip()
        return _read_calls(await self._writer.write(start, grammars.calls(tools or self._prompt.tools, most)))

    def _is_repeat(self, call: ToolCall, is_prompted: bool) -> bool:
        """Only of its own accord may the model look again, or try again after an error."""
        return call.malformed is None and any(
            (earlier.name, earlier.arguments) == (call.name, call.arguments)
            and (is_prompted or not (result.is_error or _is_lookup(self._tools[call.name])))
            for earlier, result in self._exchange.steps
        )


def _request(exchanges: list[constrained.Exchange]) -> str:
    """What the user wants. If they were asked something, that began in the message before."""
    first = exchanges[0]
    if first.steps or not any(_ASKS.search(reply.text) for reply in first.replies):
        exchanges = exchanges[-1:]
    text = " ".join(" ".join(constrained.typed(said for each in exchanges for said in each.said)).split())
    return text if len(text) <= 400 else f"{text[:200]} … {text[-200:]}"


def _lack(call: ToolCall, guess: Guess) -> str:
    return f"{call.name} needs {guess.argument}, which I do not have."


def _read_calls(output: str) -> list[ToolCall]:
    """A call that was cut short is malformed, never repaired."""
    calls = []
    for line in filter(lambda line: line.startswith("{"), output.split("\n")):
        try:
            calls.append(ToolCall(**read_arguments(line)))
        except ValueError:
            calls.append(ToolCall("".join(line.split('"')[3:4]), malformed=line))
    return calls


def _is_lookup(tool: ToolSpec) -> bool:
    return bool(_LOOKUP_NAME.search(tool.name) or _LOOKUP_DESCRIPTION.search(tool.description.lower()))


def _subjects(tool: ToolSpec) -> set[str]:
    """The words of its name and of its parameters' names."""
    return set("_".join([tool.name, *tool.parameters.get("properties", ())]).lower().split("_")) - {"id"}


def _user_writes_chinese(prompt: Prompt) -> bool | None:
    """None leaves the language to the model."""
    said = [message.text for message in prompt.messages if message.role == "user"]
    if any(map(_NAMES_A_LANGUAGE.search, [prompt.system, *said])):
        return None
    for text in reversed(constrained.typed(prompt.messages)):
        characters = len(re.findall("[一-鿿]", text))
        words = len(re.findall(r"(?<![A-Za-z\d@._-])[A-Za-z]{2,}(?![\d@_-]|[A-Za-z])", text))
        if re.search("[ぁ-ヿ]", text):  # Japanese
            return None
        if characters or words > 1:  # a bare number or name tells nothing
            return characters > words
    return None
