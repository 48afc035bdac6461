"""From a goal to a cited report, on the documents in RESEARCH_FOLDER or else on fictional samples."""

from typing import Annotated

from pydantic import BaseModel, Field

from callboard import Agent, Node
from callboard.patterns import Task, chain, orchestrate

from .report import writer
from .workers import analyst, open_folder, researcher, scout

Line = Annotated[str, Field(min_length=3, max_length=160)]


class Study(BaseModel):
    """A plan as a form. However it is filled in the plan is valid, which a small model needs."""

    questions: list[Line] = Field(min_length=2, max_length=4)
    competitors_question: Line
    figure: Annotated[str, Field(min_length=2, max_length=40)]

    @property
    def tasks(self) -> list[Task]:
        questions = dict.fromkeys(one for one in self.questions if one != self.competitors_question)
        return [
            *(
                Task(id=f"question_{number}", worker="researcher", brief=question)
                for number, question in enumerate(questions, 1)
            ),
            Task(id="competitors", worker="scout", brief=self.competitors_question, confirm=True),
            Task(
                id="analyses",
                worker="analyst",
                brief="What are the strength and the weakness of this company?",
                expects=self.figure,
                each="competitors",
            ),
            Task(id="chart", worker="analyst", brief="Chart the figures.", needs=["analyses"]),
        ]


manager = Agent(
    "manager",
    instruction="""\
You plan market research. Give short questions on the market, a question that asks for the competitors, \
and one figure by which to compare them. For example:

{"questions": ["How large is the market, and how fast does it grow?", "What do customers want?", \
"What are the trends?"], "competitors_question": "Who are the main competitors?", \
"figure": "market share"}""",
    output_schema=Study,
)
free_manager = Agent(
    "manager",
    instruction="You plan market research in few tasks. Ask the researcher two to four questions. "
    "Have the scout list the competitors, and a person confirm them. Have the analyst analyse each, then "
    "chart them. The report is written afterwards, so plan no task for it.",
)


def research(lead: Agent) -> Node:
    team = orchestrate(
        lead,
        [researcher, scout, analyst],
        writer=writer,
        approval=True,
        replan_on_edit=False,  # the analyses follow the edited list as they are
        name="team",
    )
    return chain(open_folder, team, name="research", description="Writes a cited market report on a goal.")


root_agent = research(manager)
free_form = research(free_manager)  # for a strong model: the manager draws the whole graph itself
