"""What can be told from the console's files, without a browser."""

import re

from tests.helpers import ROOT

STATIC = ROOT / "src/callboard/web/static"
SCRIPTS = {path: path.read_text(encoding="utf-8") for path in STATIC.rglob("*.js")}


def test_every_text_has_its_chinese_with_the_same_blanks():
    used = {text for source in SCRIPTS.values() for text in re.findall(r'\bt\(\s*"(.*?)"', source)}
    source = (STATIC / "js/ui/chinese.js").read_text(encoding="utf-8")
    chinese = dict(re.findall(r'^  "(.*?)":\s+"(.*)",$', source, re.MULTILINE))
    assert used == chinese.keys()
    for english, text in chinese.items():
        assert set(re.findall(r"{\w+}", english)) == set(re.findall(r"{\w+}", text))


def test_no_script_turns_text_into_markup_or_code():
    sinks = r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser|srcdoc|\beval\(|new Function"
    assert len(SCRIPTS) > 20
    assert [name for name, source in SCRIPTS.items() if re.search(sinks, source)] == []
