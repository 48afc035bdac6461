import asyncio
import gzip
import json
import subprocess
import sys
import zlib
from collections import defaultdict
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import CallboardError, Workflow, tool
from callboard.patterns import route
from callboard.routing import ExampleRouter
from tests.helpers import ROOT

DATA = ROOT.parent / "shared" / "data" / "routing"
MINI_LM = "Xenova/all-MiniLM-L6-v2"
DESK = {
    "refund": ["I want my money back", "How do I return this?", "Please refund my order"],
    "shipping": ["Where is my parcel?", "When will it arrive?", "Track my delivery"],
    "account": ["I forgot my password", "Change my email address", "I can't log in"],
}
CHINESE = {
    "退款": ["我要退款", "怎么退货", "把钱退给我"],
    "物流": ["快递到哪了", "什么时候发货", "查一下物流"],
}


def bag_of_words(texts, floor=0):
    """A toy embedder. With a floor, every text is that much like every other."""
    vectors = []
    for text in texts:
        places = {zlib.crc32(word.encode()) % 997 for word in text.lower().replace("cash", "money").split()}
        size = ((1 - floor) / max(1, len(places))) ** 0.5
        vectors.append([floor**0.5, *(size * (place in places) for place in range(997))])
    return vectors


@pytest.mark.parametrize(
    ("examples", "text", "label"),
    [
        (DESK, "can I get a REFUND", "refund"),
        (DESK, "my parcel is late", "shipping"),
        (DESK, "I forgot my pasword", "account"),
        (DESK, "What is the capital of France?", None),
        (DESK, "where is the nearest volcano?", None),
        (DESK, " ", None),
        (CHINESE, "我想申请退款", "退款"),
        (CHINESE, "我的快递到哪里了", "物流"),
        (CHINESE, "今天天气怎么样", None),
        ({"refund": DESK["refund"]}, "refund me", "refund"),
        ({"refund": DESK["refund"]}, "good morning", None),
        ({"a": ["cancel it"], "b": ["cancel it"]}, "cancel it", None),
    ],
)
async def test_a_few_examples_are_enough_to_choose_or_decline(examples, text, label):
    assert (await ExampleRouter(examples).choose(text)).label == label


@given(
    st.lists(st.lists(st.text(min_size=1).filter(str.strip), min_size=1), min_size=1, max_size=4), st.text()
)
def test_a_threshold_of_zero_always_gives_a_label(groups, text):
    router = ExampleRouter({f"label {n}": group for n, group in enumerate(groups)}, threshold=0)
    choice = asyncio.run(router.choose(text))
    assert choice.label in router.labels
    assert 0 <= choice.confidence <= 1


async def test_confidence_does_not_depend_on_how_alike_an_embedder_finds_everything():
    for text in ("want cash back", "zebra crossing"):
        low = await ExampleRouter(DESK, bag_of_words).choose(text)
        high = await ExampleRouter(DESK, lambda texts: bag_of_words(texts, floor=0.7)).choose(text)
        assert high.label == low.label == ("refund" if "cash" in text else None)
        assert high.confidence == pytest.approx(low.confidence, abs=0.05)


async def test_it_learns_once_and_tries_again_after_a_failure():
    sizes = []

    def embed(texts):
        sizes.append(len(texts))
        if len(sizes) == 1:
            raise ConnectionError("down")
        return bag_of_words(texts)

    router = ExampleRouter(DESK, embed)
    assert (sizes, router.labels) == ([], ("refund", "shipping", "account"))
    with pytest.raises(ConnectionError):
        await router.choose("refund")
    await asyncio.gather(*(router.choose("refund") for _ in range(10)))
    assert sizes[2:] == [1] * 10


@pytest.mark.parametrize(
    "arguments",
    [({},), (["a"],), ({"a": "text"},), ({"a": []},), ({"a": [""]},), ({1: ["x"]},), (DESK, None, 50)],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(CallboardError, match=r"label|threshold"):
        ExampleRouter(*arguments)


def test_it_needs_no_extra_and_names_the_one_that_an_embedder_needs():
    code = f"""
import asyncio, sys
sys.modules.update(dict.fromkeys(["numpy", "onnxruntime", "tokenizers", "huggingface_hub"]))
from callboard.routing import ExampleRouter
for embedder in (None, {MINI_LM!r}):
    print(asyncio.run(ExampleRouter({DESK!r}, embedder).choose("refund me")).label)
"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.stdout == "refund\n"
    assert ".[embeddings]" in finished.stderr.splitlines()[-1]


@pytest.mark.skipif(not DATA.is_dir(), reason="the routing data is not in ../shared/data")
async def test_real_chinese_requests_are_routed_without_an_embedder():
    def rows(part):
        return map(
            json.loads, gzip.decompress((DATA / f"crosswoz-{part}.jsonl.gz").read_bytes()).splitlines()
        )

    examples = defaultdict(list)
    for row in rows("examples"):
        examples[row["label"]].append(row["text"])
    router = ExampleRouter({label: texts[:10] for label, texts in examples.items()}, threshold=0)
    assert fmean([(await router.choose(row["text"])).label == row["label"] for row in rows("cases")]) >= 0.97


@pytest.mark.local_model
async def test_embeddings_find_other_words_and_are_left_out_for_a_language_that_they_lack(caplog):
    router = ExampleRouter(DESK, MINI_LM)
    assert (await router.choose("the package never came")).label == "shipping"
    assert (await router.choose("What is the capital of France?")).label is None
    text = "我的快递怎么还没到"
    assert await ExampleRouter(CHINESE, MINI_LM).choose(text) == await ExampleRouter(CHINESE).choose(text)
    assert "does not know Chinese" in caplog.text


async def test_labels_that_differ_only_in_case_or_width_are_one():
    examples = {
        "Refund": ["Money back"],
        "ｒｅｆｕｎｄ ": ["I want to return it"],
        "track": ["Where is my parcel?"],
    }
    router = ExampleRouter(examples)
    assert router.labels == ("Refund", "track")
    assert (await router.choose("I want to return it")).label == "Refund"
    with pytest.raises(CallboardError, match="'Refund' and 'ｒｅｆｕｎｄ ' are one label"):
        route(router, dict.fromkeys(examples, len))
    with pytest.raises(CallboardError, match="'A' and 'ａ' are one label"):
        Workflow("twins", [("START", tool(lambda text: text, name="choose"), {"A": len, "ａ": abs})])
