"""Runs in the terminal: as they happen, as a tree of steps, and as a case's audit trail."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from rich.text import Text
from rich.tree import Tree

from callboard.agents.thread import load_message
from callboard.answers import expected
from callboard.base.values import as_text, count, dumps, jsonable, one_line, readable
from callboard.cli.terminal import command_line, complain, console, plain, say
from callboard.journal.budget import Usage
from callboard.journal.entries import STEP_TYPES
from callboard.journal.records import Request, Run
from callboard.journal.views import Result, RunEvent
from callboard.models import Message, Prompt
from callboard.sop.cases import Transition
from callboard.trace import Span

_MOST_EFFECTS = 10


def call_text(name: str, arguments: Any) -> str:
    if isinstance(arguments, dict):
        return f"{name}({', '.join(f'{key}={dumps(value)}' for key, value in arguments.items())})"
    return f"{name}({'' if arguments is None else as_text(arguments)})"


def show_request(request: Request) -> None:
    say(request.title, "yellow")
    payload = request.payload
    for text in request.said_since:
        say(f"  Since this was asked, the customer has said: {one_line(text, 500)}", "bold red")
    if request.kind == "approval" and isinstance(payload, dict) and "tool" in payload:
        for edit in payload.get("edits", ()):
            why = f" ({one_line(edit['reason'], 300)})" if edit["reason"] else ""
            who = f"{edit['by'] or 'an approver'}, {minute(edit['at'])}"
            say(f"  Edited by {who}: {dumps(edit['changes'])}{why}", "yellow")
        payload = {name: value for name, value in payload.items() if name != "edits"}
    if request.kind == "hand_over":
        payload = None  # the title has the summary
    if request.kind == "tie_break":
        for index, candidate in enumerate(payload["candidates"]):
            say(textwrap.indent(f"{index}: {_laid_out(candidate)}", "  "))
    elif not (request.kind == "approval" and request.title.endswith(")?") and "…" not in request.title):
        if isinstance(payload, dict) and payload.keys() in ({"draft"}, {"proposal"}):
            (payload,) = payload.values()
        if payload is not None:
            say(textwrap.indent(_laid_out(payload), "  "))
    due = f"due {minute(request.deadline)}" if request.deadline else None
    if terms := ", ".join(filter(None, [request.assignee and f"for {request.assignee}", due])):
        say(f"  ({terms})")
    if votes := request.votes:
        cast = (f"{vote['by'] or vote['assignee']}: {as_text(vote['value'])}" for vote in votes["cast"])
        say(f"  {votes['need']} of {votes['of']} must agree. So far: {', '.join(cast) or 'no votes'}.")


def _laid_out(value: Any) -> str:
    text = as_text(value)
    is_short = isinstance(value, str) or len(text) < 100
    return text if is_short else json.dumps(value, ensure_ascii=False, indent=2)


def describe_requests(requests: Sequence[Request], app: str, store: str, session: str = "SESSION") -> None:
    """Each with the command that answers it. What several approvers are asked is shown once."""
    for before, request in zip([None, *requests], requests, strict=False):
        if before and before.votes and request.id in before.votes["requests"]:
            say(f"  (also for {request.assignee})")
        else:
            show_request(request)
        example = "true" if request.kind in ("approval", "correction") else "VALUE"
        words = request.id, example, *(("--by", "NAME") if request.votes else ())
        hint = f"{command_line('answer', app, *words, store=store)}  # {expected(request)}"
        if request.kind == "hand_over":
            hint = f"{command_line('say', app, session, 'TEXT', store=store)}  # then end with hand-back"
        say(f"  {hint}", "dim")


def print_effects(result: Result) -> None:
    """Of a run that did not finish, since its answer cannot tell of them."""
    made = [effect for effect in result.effects if effect.status not in ("waiting", "declined")]
    if made and result.status in ("stopped", "failed", "cancelled"):
        earlier = f", after {count(len(made) - _MOST_EFFECTS, 'other')}" if len(made) > _MOST_EFFECTS else ""
        complain(f"Its effects{earlier}:", "yellow")
        for effect in made[-_MOST_EFFECTS:]:
            call = one_line(call_text(effect.tool, effect.arguments))
            complain(f"  {effect.status.replace('_', ' ')}: {call}", "yellow")


class LiveView:
    """Prints one stretch of one run."""

    def __init__(self, app: str, store: str, label_speakers: bool) -> None:
        self.run_id: str | None = None
        self.user: str | None = None
        self._app, self._store, self._label_speakers = app, store, label_speakers
        self._speaking: str | None = None  # the path whose text the cursor is in
        self._spoken = ""

    def on_event(self, event: RunEvent) -> None:
        if event.kind == "text":
            return self._print_text(event.path, event.data["agent"], event.data["text"])
        for line in _step_lines(event):
            self._end_text()
            depth = sum(not part.startswith("turn:") for part in event.path.split("/")) - 1
            say("  " * depth + line, "dim")

    def conclude(self, result: Result) -> None:
        self._end_text()
        output = "" if result.output is None else as_text(jsonable(result.output, "The output"))
        if output.strip() and output.strip() != self._spoken.strip():
            say(output)
        for_staff = [request for request in result.requests if not request.for_user]
        describe_requests(for_staff, self._app, self._store, result.session)
        if not self._label_speakers and any(request.for_user for request in result.requests):
            whose = "--session", result.session, *(("--user", self.user) if self.user else ())
            command = command_line("run", self._app, *whose, "-m", "TEXT", store=self._store)
            say(f"  To reply: {command}", "dim")
        resume = command_line("resume", self._app, result.run_id, store=self._store)
        if result.status == "waiting" and not result.requests:
            say(f"Waiting for a timer. Once it is due: {resume}", "yellow")
        elif result.status == "cancelled":
            complain(f"Run {result.run_id} was cancelled.", "yellow")
        elif result.status in ("stopped", "failed"):
            complain(f"Run {result.run_id} {result.status}: {result.reason}")
        print_effects(result)

    def _print_text(self, path: str, agent: str, text: str) -> None:
        if path != self._speaking:
            self._end_text()
            self._speaking, self._spoken = path, ""
            if self._label_speakers:
                say(f"{agent}> ", "bold cyan", end="")
        self._spoken += text
        say(text, end="")

    def _end_text(self) -> None:
        if self._speaking is not None:
            self._speaking = None
            say()


def _step_lines(event: RunEvent) -> Iterator[str]:
    data, kind = event.data, event.data.get("type", "model")
    if "/" not in event.path or "~" in event.path or not STEP_TYPES[kind].in_terminal:
        return
    if data.get("type") == "model":
        for call in (data["output"] or {}).get("calls", []) if event.kind == "finished" else []:
            yield "→ " + one_line(call_text(call["name"], call.get("arguments", {})))
    elif event.kind == "started" and "/turn:" not in event.path:  # code made this call, not a model
        yield "→ " + one_line(call_text(event.path.rpartition("/")[2], data.get("input")))
    elif event.kind == "failed":
        yield f"✗ {one_line(data['error']['text'])}"
    elif event.kind == "finished" and kind == "tool" and data["output"] is not None:
        yield f"← {one_line(data['output'])}"


STATUS_STYLES = {
    **dict.fromkeys(["done", "finished"], "green"),
    **dict.fromkeys(["running", "waiting", "unfinished", "cancelled"], "yellow"),
    **dict.fromkeys(["stopped", "failed"], "red"),
}


def print_trace(run: Run, spans: list[Span], brief: bool) -> None:
    console.print(plain(f"{run.id}  ", "bold") + plain(run.status, STATUS_STYLES[run.status]))
    say(f"{run.app}, session {run.session}, started {second(run.created_at)}")
    usage = run.usage
    say(f"{count(usage.model_calls, 'model call')}, {count(usage.tool_calls, 'tool call')}, {_tokens(usage)}")
    if run.reason:
        say(run.reason, STATUS_STYLES[run.status])
    for span in spans:
        console.print(_draw(span, None, brief))


def _draw(span: Span, earlier: Prompt | None, brief: bool) -> Tree:
    lines = [_heading(span)]
    for label, value in _details(span, earlier, brief):
        lines.append(plain(f"{label}: ", "dim") + plain(one_line(value) if brief else as_text(value)))
    tree = Tree(Text("\n").join(lines), guide_style="dim")
    earlier = None
    for child in span.children:
        tree.children.append(_draw(child, earlier, brief))
        earlier = child.prompt or earlier
    return tree


def _heading(span: Span) -> Text:
    facts = [span.data.get("model", span.type)]
    if span.seconds is not None and span.type != "message":
        facts.append(f"{span.seconds * 1000:.0f} ms" if span.seconds < 1 else f"{span.seconds:.1f} s")
    if "usage" in span.data:
        facts.append(_tokens(Usage(**span.data["usage"])))
    status = "" if span.status == "finished" else f"  {span.status}"
    return Text.assemble(
        plain(span.name, "bold"), plain(f"  {', '.join(facts)}", "cyan"), (status, STATUS_STYLES[span.status])
    )


def _details(span: Span, earlier: Prompt | None, brief: bool) -> list[tuple[str, Any]]:
    data = span.data
    details = _prompt_news(span.prompt, earlier) if span.prompt and not brief else []
    if data.get("input"):
        details.append(("input", data["input"]))
    for request in span.requests:
        details.append((f"{request['kind']} {request['id']}", request["title"]))
        if answer := request.get("answer"):
            why = f" ({answer['reason']})" if answer["reason"] else ""
            label = f"answer by {answer['by']}" if answer["by"] else "answer"
            details.append((label, dumps(answer["value"]) + why))
    if "until" in data:
        details.append(("until", second(data["until"])))
    if "rule" in data:
        details.append(("refused by", data["rule"]))
    if "error" in data:
        where = f" ({data['error']['where']})" if "where" in data["error"] else ""
        details.append(("error", data["error"]["text"] + where))
    elif span.type == "model" and "output" in data:
        reply = load_message(data["output"])
        details += [("thought", reply.reasoning)] if reply.reasoning else []
        details.append(("reply, cut off" if data.get("truncated") else "reply", _content(reply)))
    elif "output" in data and span.type != "ask":
        details.append((data["role"] if span.type == "message" else "output", readable(data["output"])))
    return details


def _prompt_news(prompt: Prompt, earlier: Prompt | None) -> list[tuple[str, Any]]:
    """The whole prompt, less what it has in common with the one printed just before it."""
    earlier = earlier or Prompt()
    news: list[tuple[str, Any]] = [("system", prompt.system)] if prompt.system != earlier.system else []
    if prompt.tools != earlier.tools:
        news += [(f"tool {t.name}", f"{t.description} {dumps(t.parameters)}".strip()) for t in prompt.tools]
    if prompt.output_schema and prompt.output_schema != earlier.output_schema:
        news.append(("output schema", prompt.output_schema))
    kept = len(earlier.messages) if prompt.messages[: len(earlier.messages)] == earlier.messages else 0
    if kept:
        news.append(("history", f"the {count(kept, 'message')} above, then"))
    return news + [(message.role, _content(message)) for message in prompt.messages[kept:]]


def _content(message: Message) -> str:
    files = [f"[{file.name or file.media_type}]" for file in message.files]
    calls = [call_text(call.name, call.malformed or call.arguments) for call in message.calls]
    return "\n".join(filter(None, [message.text, *files, *calls]))


def _tokens(usage: Usage) -> str:
    if usage.input_tokens is None or usage.output_tokens is None:
        return "tokens unknown"
    cost = f", ${usage.cost:.4f}" if usage.cost else ""
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out{cost}"


def second(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M:%S}"


def minute(timestamp: float) -> str:
    return second(timestamp).rpartition(":")[0]


def age(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")]
    first = next((index for index, (number, _) in enumerate(parts) if number), 3)
    return "".join(f"{number}{unit}" for number, unit in parts[first : first + 2] if number) or "0s"


def print_trail(rows: Sequence[Transition]) -> None:
    for row in rows:
        move = " → ".join(dict.fromkeys(state for state in (row.from_, row.to) if state))
        cause = row.rule if row.actor in (None, "timer") else f"{row.rule}, by {row.actor}"
        say(f"{second(row.time)}  ", "dim", end="")
        say(f"{row.path}: {move}" if "/" in row.path else move, "bold", end="")
        say(f"  {cause}")
        if row.guard:
            say(f"    when {row.guard}", "dim")
        if row.fields:
            say(f"    set {one_line(row.fields)}", "dim")
        if row.reason:
            say(f"    reason: {one_line(row.reason, 300)}")
        for name, value in row.values.items():
            shown = call_text(row.action, value) if row.action and name in ("arguments", "before") else value
            say(f"    {name}: {one_line(shown, 300)}")
        if row.error:
            say(f"    {row.action or 'It'} failed: {one_line(row.error, 300)}", "red")
        elif row.action and row.is_move:
            say(f"    {row.action}{'' if row.result is None else ': ' + one_line(row.result)}")


def usage(schema: dict[str, Any]) -> str:
    return " ".join(
        f"{name}=…" if name in schema["required"] else f"[{name}=…]" for name in schema["properties"]
    )
