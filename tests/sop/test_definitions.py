"""Reading a definition, and the faults that are found before it runs."""

import json
import re
from importlib.resources import files

import pytest
import yaml
from jsonschema import Draft202012Validator

from callboard import SOP, CallboardError
from callboard.sop.guards import holds
from tests.helpers import ROOT, python

SCHEMA = Draft202012Validator(json.loads(files("callboard.sop").joinpath("schema.json").read_text("utf-8")))
CLOSING = "    events: {confirmed: {to: CLOSED}}\n    after: {72h: {to: CLOSED}}"


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("to: ASSIGNED", "to: ASIGNED", 13, "no state ASIGNED. Did you mean ASSIGNED?"),
        ("initial: NEW", "initial: new", 2, "Did you mean NEW?"),
        ("do: send_survey", "do: send_survy", 17, "no action send_survy. Did you mean send_survey?"),
        ("len(description)", "len(descripton)", 7, "Did you mean description?"),
        ("len(description)", "urgency", 7, "Declare it under `case`"),
        ("len(description)", "description.upper()", 7, "no methods"),
        ("len(description)", "description.__class__", 7, "does more than compare"),
        ("len(description)", "9 ** 9 ** 9", 7, "does more than compare"),
        (">= 20", "=> 20", 7, "not an expression"),
        ("    every:", "    evrey:", 15, "Unknown key `evrey`. Did you mean every?"),
        ("    events: {confirmed", "    on: {confirmed", 19, "Did you mean events?"),
        ("{confirmed:", '{"":', 19, "Expected a name"),
        ("72h", "72", 20, "72 is not a duration"),
        ("72h", "3 weeks", 20, "s, m, h or d"),
        ("{do: remind_lead}", "{do: remind_lead, to: NEW}", 15, "To leave it, use `after`"),
        ("user_id: str", "user_id: strr", 3, "Did you mean str?"),
        ("user_id: str", "user_id: list[str]", 3, "Put quotes round"),
        ("  CLOSED: {final: true}", "  CLOSED: {final: true}\n  NEW: {final: true}", 22, "already at line 5"),
        (
            "  CLOSED: {final: true}",
            "  CLOSED: {final: true}\n  LOST: {next: NEW}",
            22,
            "LOST is unreachable",
        ),
        ("{final: true}", "{final: true, next: NEW}", 21, "is final"),
        ("{final: true}", "{}", 4, "No state is final"),
        ("[description], to: NEW", "[description], to: WAITING_USER_INPUT", 9, "has no way to an end"),
        ("{do: request_more_info, ", '{when: "true", ', 6, "stuck in NEW"),
        ('when: "len(description) >= 20", ', "", 8, "never tried"),
        ("[{do: assign_team, to: ASSIGNED}]", "[{do: assign_team}]", 13, "`to` is missing"),
        ("to: ASSIGNED}]", "to: CLASSIFIED}]", 12, "CLASSIFIED → CLASSIFIED is an automatic loop"),
        (CLOSING, "    next: [{when: user_id, to: RESOLVED}, {to: CLOSED}]", 18, "automatic loop"),
        (CLOSING, "    decide: {choices: {ok: CLOSED}, deadline: 1h}", 19, "what happens at the deadline"),
        (CLOSING, "    judge: {choices: {ok: CLOSED}, agent: send_survey}", 19, "not an Agent"),
        ("    events:\n      resolved", "   events:\n      resolved", 16, "Check the indentation"),
        ("initial: NEW", "initial: NEW\ndescription: Note: this", 3, "Put quotes round"),
        ("    every:", "\tevery:", 15, "not tabs"),
        ("initial: NEW", "initial： NEW", 3, "ASCII punctuation"),
        ("initial: NEW", "initial: !!python/object/apply:os.getcwd []", 2, "tag"),
        ("initial: NEW", "initial: NEW\nx-a: &a [*a]", 3, "alias"),
        ("initial: NEW", "initial: NEW\nx-a: {<<: 5}", 3, "merges what is no mapping"),
        ("initial: NEW", "initial: NEW\ndescription: 退款退款退款退款\x01", 3, "control character"),
    ],
)
def test_a_fault_is_reported_with_its_line_and_a_fix(tickets, old, new, line, said):
    with pytest.raises(CallboardError, match=rf"ticket.yaml, line {line}: .*{re.escape(said)}"):
        tickets.sop((old, new))


def test_faults_come_together_and_in_python_name_their_place():
    states = {
        "A": {"next": [{"when": lambda: True, "to": "B"}, {"do": "nothing", "to": "C"}]},
        "B": {"final": 1},
    }
    with pytest.raises(CallboardError) as refusal:
        SOP("s", initial="A", states=states)
    places = re.findall(r"- (\S+):", str(refusal.value))
    assert places == ["states.A.next[0].when", "states.A.next[1].do", "states.A.next[1].to", "states.B.final"]


def test_what_is_only_doubtful_gets_a_warning(tickets):
    tickets.actions["assign_team"] = lambda userid: None
    looping = tickets.sop(("[{do: assign_team", "[{when: category == 'other', to: NEW}, {do: assign_team"))
    unset, loop = looping.outline().warnings
    assert "line 13: assign_team takes userid, which nothing sets. Did you mean user_id?" in unset
    assert "NEW, CLASSIFIED can loop without waiting" in loop


def test_a_guard_may_read_what_an_action_returns(tickets):
    tickets.sop(("[{do: assign_team", "[{when: category == 'other', to: CLOSED}, {do: assign_team"))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b"- a\n- b", "Expected keys such as name"),
        (b"a: 1\n---\nb: 2", "line 3: The file holds a second document"),
        (b"#" * 2_000_000, "larger than 1 MB"),
        (b"[" * 5000, "too deeply|40 levels deep. Flatten"),  # a newer libyaml refuses it first
        ("\nname: 退款".encode("gbk"), "not UTF-8 text at line 2. Save it as UTF-8"),
        (b"name: \x01", "control character"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4, "Save it as UTF-8"),
        (
            "\n".join(["a0: &a0 x", *(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]" for n in range(12))]).encode(),
            "large",
        ),
        (None, "Cannot read"),
    ],
    ids=range(10),
)
def test_a_file_that_is_no_procedure_is_refused(tmp_path, content, said):
    if content is not None:
        (tmp_path / "s.yaml").write_bytes(content)
    with pytest.raises(CallboardError, match=said):
        SOP.from_file(tmp_path / "s.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_names_are_read_as_they_are_written(tmp_path, runner_for, encoding):
    text = """\
name: 退款申请
initial: on
x-shared: &way {to: 007}
states:
  on:
    events: {no: {<<: *way, set: {国家: NO, 时间: 12:30}}, yes: *way}
  007: {final: yes}
"""
    (tmp_path / "s.yaml").write_text(text, encoding=encoding, newline="\r\n")
    runner = runner_for(SOP.from_file(tmp_path / "s.yaml"))
    result = await runner.send((await runner.run()).run_id, "no")
    assert (runner.app, result.state, result.output) == ("退款申请", "007", {"国家": "NO", "时间": "12:30"})


@pytest.mark.parametrize(
    "guard",
    [
        "order.items[0] == 'pen' and order.missing == null",
        "lower(strip(name)) in ['ann', 'bob'] and not unset",
        "1 < 金额 * 2 <= max(4, 9) and matches(name, ' A.*')",
    ],
)
def test_what_a_guard_can_say(guard):
    assert holds(guard, {"order": {"items": ["pen"]}, "name": " Ann", "金额": 2}, ["unset"])


def test_a_guard_does_not_take_a_missing_field_for_false():
    with pytest.raises(CallboardError, match="reads blocked, which this case does not have"):
        holds("not blocked", {})


def test_the_schema_for_editors_agrees_with_the_reader(tickets):
    Draft202012Validator.check_schema(SCHEMA.schema)
    pages = [ROOT / "docs/guide/sop.md", *ROOT.glob("docs/guide/sop/*.md")]
    manual = re.findall(r"^```yaml\n(.*?)^```", "".join(p.read_text("utf-8") for p in pages), re.S | re.M)
    bundled = [path.read_text("utf-8") for path in ROOT.glob("src/callboard/examples/*/flow.yaml")]
    for text in (tickets.text, *bundled, *manual):
        given = yaml.safe_load(text)
        SCHEMA.validate(given if "states" in given else {"name": "s", "initial": "s", "states": given})
    for old, new in [("every", "evrey"), ("72h", "3 weeks"), ("do:", "does:"), ("initial: NEW", "")]:
        assert not SCHEMA.is_valid(yaml.safe_load(tickets.text.replace(old, new)))


def test_importing_callboard_loads_neither_yaml_nor_simpleeval():
    code = "import sys; from callboard import SOP; print({'yaml', 'simpleeval'} & set(sys.modules))"
    assert python("-c", code).communicate()[0].strip() == "set()"
