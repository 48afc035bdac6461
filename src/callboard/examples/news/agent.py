"""A news desk. Code decides the path and checks the work; models translate, summarise and find names."""

from typing import Literal

from pydantic import BaseModel, Field

from callboard import Agent, Context, Event, Join, Workflow, tool
from callboard.patterns import chain, gate

from .articles import SUFFIXES, is_english, missing_numbers, read_article

# `callboard run` attaches a file of these kinds that its operator names. Nobody else's text is ever a path.
attach_suffixes = SUFFIXES


class Entities(BaseModel):
    people: list[str] = Field(max_length=8)
    organisations: list[str] = Field(max_length=8)
    places: list[str] = Field(max_length=8)


@tool(repeatable=True)
async def load_article(source: str, ctx: Context) -> Event[Literal["english", "foreign"], str]:
    """Take the article's text, an attached text file, or a sample's name."""
    text = read_article(source, [await ctx.read_artifact(file) for file in await ctx.artifacts()])
    return Event(route="english" if is_english(text) else "foreign", output=text)


@tool(repeatable=True)
def check_translation(translation: str, input: str) -> str | None:
    """Feedback for the translator, or None if the translation may pass."""
    if not is_english(translation):
        return "This is not English. Translate every sentence into English."
    if missing := missing_numbers(input, translation):
        return f"The translation leaves out these numbers: {', '.join(missing)}."
    return None


@tool(repeatable=True)
def write_report(summarise: str, extract: Entities, ctx: Context) -> str:
    translation = ctx.outputs.get("translate")
    article = (translation or ctx.outputs["load_article"]).casefold()
    lines = [f"Summary: {summarise.strip()}", ""]
    for kind, names in extract:
        found = [name for name in dict.fromkeys(names) if name.strip() and name.casefold() in article]
        lines.append(f"{kind.capitalize()}: {', '.join(found) or 'none'}")
    return "\n".join([*lines, "", f"Translation: {translation.strip()}"] if translation else lines)


translator = Agent(
    "translator",
    instruction="Translate the user's text into English. Reply with the English translation only.",
)
translate = chain(translator, gate(check_translation, repairs=1), name="translate")
summarise = Agent(
    "summarise", instruction="Summarise the user's news article in one short sentence. Add nothing to it."
)
extract = Agent(
    "extract",
    instruction="List the people, organisations and places that the article names. Copy each name exactly.",
    output_schema=Entities,
)

root_agent = Workflow(
    name="news",
    description="Translates a news article into English, summarises it and lists the names in it.",
    edges=[
        ("START", load_article, {"foreign": translate, "english": (summarise, extract)}),
        (translate, (summarise, extract), Join("analysed"), write_report),
    ],
)
