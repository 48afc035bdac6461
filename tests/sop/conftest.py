import pytest

from callboard import SOP
from callboard.testing import FakeClock

TICKET = """\
name: ticket
initial: NEW
case: {user_id: str, description: str}
states:
  NEW:
    next:
      - {when: "len(description) >= 20", do: classify_issue, to: CLASSIFIED}
      - {do: request_more_info, to: WAITING_USER_INPUT}
  WAITING_USER_INPUT:
    events:
      user_reply: {fields: [description], to: NEW}
  CLASSIFIED:
    next: [{do: assign_team, to: ASSIGNED}]
  ASSIGNED:
    every: {24h: {do: remind_lead}}
    events:
      resolved: {do: send_survey, to: RESOLVED}
  RESOLVED:
    events: {confirmed: {to: CLOSED}}
    after: {72h: {to: CLOSED}}
  CLOSED: {final: true}
"""


class Tickets:
    """The ticket procedure as a file, with actions that note their calls."""

    text = TICKET
    case = property(lambda _: {"user_id": "u1", "description": "The printer has been on fire since Monday"})

    def __init__(self, folder):
        self.path, self.done = folder / "ticket.yaml", []

        def classify_issue(description: str):
            self.done.append("classify_issue")
            return {"category": "fault" if "fire" in description else "other"}

        def noting(name):
            return lambda: self.done.append(name)

        names = ("request_more_info", "assign_team", "remind_lead", "send_survey")
        self.actions = {"classify_issue": classify_issue, **{name: noting(name) for name in names}}

    def sop(self, *replacements, **options):
        text = self.text
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        self.path.write_text(text, encoding="utf-8")
        return SOP.from_file(self.path, actions=self.actions, **options)


@pytest.fixture
def tickets(tmp_path):
    return Tickets(tmp_path)


@pytest.fixture
def clock():
    return FakeClock()
