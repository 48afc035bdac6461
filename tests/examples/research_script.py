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
        return {"sentence": sentences[0], "number": float(re.search(r"\d+", sentences[0])[0])}
    notes = re.findall(r"^(\d+)\. (.*)", request, re.MULTILINE)
    statements = [{"notes": [int(number)], "text": note} for number, note in notes]
    return {
        "title": "Smart coffee machines",
        "sections": [
            {"heading": "Market", "statements": statements[:2]},
            {"heading": "Outlook", "statements": statements[-2:]},
        ],
    }


def script(prompt):
    """For `ScriptedModel(script)`."""
    return reply(prompt.output_schema["properties"], prompt.messages[-1].text)
