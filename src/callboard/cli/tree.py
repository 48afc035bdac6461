"""A run's trace, drawn as a tree."""

from datetime import datetime
from typing import Any

from rich.text import Text
from rich.tree import Tree

from callboard.agents.thread import load_message
from callboard.cli.live import call_text
from callboard.cli.terminal import console, plain, say
from callboard.core.records import Run
from callboard.core.usage import Usage
from callboard.core.values import as_text, count, dumps, one_line
from callboard.models import Message, Prompt
from callboard.trace import Span

STATUS_STYLES = {
    **dict.fromkeys(["done", "finished"], "green"),
    **dict.fromkeys(["running", "waiting", "unfinished", "cancelled"], "yellow"),
    **dict.fromkeys(["stopped", "failed"], "red"),
}


def print_trace(run: Run, spans: list[Span], brief: bool) -> None:
    console.print(plain(f"{run.id}  ", "bold") + plain(run.status, STATUS_STYLES[run.status]))
    started = datetime.fromtimestamp(run.created_at)
    say(f"{run.app}, session {run.session}, started {started:%Y-%m-%d %H:%M:%S}")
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
            details.append(
                (f"answer by {answer['by']}" if answer["by"] else "answer", dumps(answer["value"]) + why)
            )
    if "until" in data:
        details.append(("until", f"{datetime.fromtimestamp(data['until']):%Y-%m-%d %H:%M:%S}"))
    if "error" in data:
        where = f" ({data['error']['where']})" if "where" in data["error"] else ""
        details.append(("error", data["error"]["text"] + where))
    elif span.type == "model" and "output" in data:
        reply = load_message(data["output"])
        details += [("thought", reply.reasoning)] if reply.reasoning else []
        details.append(("reply, cut off" if data.get("truncated") else "reply", _content(reply)))
    elif "output" in data and span.type != "ask":
        details.append((data["role"] if span.type == "message" else "output", data["output"]))
    return details


def _prompt_news(prompt: Prompt, earlier: Prompt | None) -> list[tuple[str, Any]]:
    """The whole prompt, less what it has in common with the one printed just before it."""
    earlier = earlier or Prompt()
    news: list[tuple[str, Any]] = [("system", prompt.system)] if prompt.system != earlier.system else []
    if prompt.tools != earlier.tools:
        news += [
            (f"tool {spec.name}", f"{spec.description} {dumps(spec.parameters)}".strip())
            for spec in prompt.tools
        ]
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
