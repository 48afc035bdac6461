"""A scripted model for `research`. It keeps no memory, so it suits restarts."""

import re

STUDY = {
    "questions": ["How large is the market?", "What do customers want?"],
    "competitors_question": "Who are the main competitors?",
    "figure": "market share",
}


def reply(fields, request):
    """The answer to `request`, given the names of the fields that are asked for."""
    text = request.partition("\n\nQuestion")[0].removeprefix("Text: ")
    sentences = re.split(r"(?<=\.) ", text)
    if "questions" in fields:
        return STUDY
    if "sentences" in fields:
        return {"sentences": [*sentences[:2], "Sales doubled to 99 billion dollars."]}
    if "companies" in fields:
        return {"companies": ["Brewlark", "Kettlefox", "Morrowcup", "Nowhere Ltd"]}
    if "strength" in fields:
        return {word: next((one for one in sentences if word in one), "Unknown.") for word in fields}
    if "number" in fields:
        return {"number": fields["number"]["enum"][0]}
    notes = re.findall(r"^(\d+)\. (.*)", request, re.MULTILINE)
    statements = [{"notes": [int(number)], "text": note} for number, note in notes]
    if "heading" in fields:
        return {"heading": request.rpartition("Question: ")[2], "statements": statements[:2]}
    return {"title": "Smart coffee machines", "summary": statements[-1]}


def script(prompt):
    """For `ScriptedModel(script)`."""
    return reply(prompt.output_schema["properties"], prompt.messages[-1].text)
