import openpyxl
import pytest

from callboard import CallboardError
from callboard.evaluation import evaluate
from tests.evaluation.apps import problems, shop

GOOD = {
    "a.csv": "Input,Expected,Not tools,Notes\n你好,You said 你好,refund,x\n\nno,you said NO,,\n".encode(
        "utf-8-sig"
    ),
    "b.csv": "测试用例\r\ninput;contains\r\n你好，请问;你好\r\n007;007\r\n".encode("gbk"),
    "c.jsonl": b'{"turns": ["a", "b"], "contains": "b"}\n{"turns": [{"input": "c", "contains": "c"}]}\n',
    "d.yaml": b"- {input: no, contains: no, name: Why?}\n- input: 007 89.00\n  contains: [007, 89.00]\n",
    "e.yml": "cases:\n- &a {input: 12:30, contains: 12:30}\n- {<<: *a, name: 二}\n".encode("utf-16"),
    "f.tsv": b'turns\ttools\n["refund 1"]\trefund\n["order"]\torders; orders\n',
}


@pytest.mark.parametrize("name", GOOD)
async def test_files_as_people_write_them(name, tmp_path):
    (tmp_path / name).write_bytes(GOOD[name])
    assert problems(await evaluate(shop([]), tmp_path / name)) == [[], []]


async def test_a_workbook_with_its_own_column_names(tmp_path):
    def double(number: int) -> int:
        return 2 * number

    book = openpyxl.Workbook()
    for row in (["评测"], ["问题", "答案"], [2, 4], [0, 0], [3, 7]):
        book.active.append(row)
    book.save(file := tmp_path / "cases.xlsx")
    report = await evaluate(double, file, columns={"input": "问题", "expected": "答案"})
    assert [(each.case, each.passed) for each in report.attempts] == [
        ("row 3", True),
        ("row 4", True),
        ("row 5", False),
    ]
    with pytest.raises(CallboardError, match=r"no column 'input'.*--column input=NAME"):
        await evaluate(double, file)


async def test_every_faulty_row_is_named_before_any_model_call(tmp_path):
    rows = ["a,b,,,", ",b,,,", "a,,,,", "a,,refnud,,", "a,,,(,", "a,,,,{bad", "c,,,,"]
    (file := tmp_path / "cases.csv").write_text(
        "\n".join(["input,expected,not_tools,matches,fields", *rows]), encoding="utf-8"
    )
    app = shop([])
    with pytest.raises(CallboardError) as caught:
        await evaluate(app, file)
    expected = [
        "has 6 faulty cases",
        "row 3: it has no input",
        "row 4, row 8: it checks nothing",
        "row 5: desk has no tool named 'refnud'. Did you mean 'refund'?",
        "row 6: matches: '(' is not a regular expression",
        "row 7: fields: this must be a list or an object",
    ]
    for part, line in zip(expected, str(caught.value).splitlines(), strict=True):
        assert part in line
    assert app.model.prompts == []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.yaml",
            "- {input: a, contains: a}\n- {input: a, contain: a}",
            "line 2: did you mean 'contains' for 'contain'",
        ),
        ("a.yaml", "- input: a\n  contains: a\n  input: b", "'input' twice in line 3"),
        ("a.yaml", "- input: a: b", "not valid YAML in line 1"),
        ("a.yaml", "- {input: Hi, there, contains: a}", "'there' without a value in line 1"),
        ("a.yaml", "- just text", "line 1: a case is a mapping"),
        ("a.yaml", "- &a [*a]", "Does an alias refer to itself"),
        ("a.yaml", "# nothing", "has no cases"),
        ("a.yaml", "- turns: [a, {say: b}]", "turn 2: a turn has no key 'say'"),
        ("a.yaml", "- turns: [a, {wait: soon}]", "turn 2: wait: 'soon' is not a length of time"),
        ("a.yaml", "- turns: [{answer: true}]", "first turn must be an input"),
        ("a.yaml", "- {input: a, agent: order}", "no agent named 'order'. Did you mean 'orders'"),
        ("a.yaml", "- {input: a, contains: a, event: b}", "event belongs in a turn"),
        ("a.csv", "input,expected\n", "has no cases"),
        ("a.csv", "input,contains,contains\na,b,c", "two columns named 'contains'"),
        ("a.jsonl", '{"input": "a", "contains": "a"}\n{"input": ', "not valid JSON in line 2"),
    ],
)
async def test_faults(name, text, message, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(CallboardError, match=message):
        await evaluate(shop([]), tmp_path / name)
