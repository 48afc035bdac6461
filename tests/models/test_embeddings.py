import math
import os
import subprocess
import sys
import threading

import pytest

from callboard import CallboardError
from callboard.models import AuthenticationError, Embedder, ModelError, load_embedder
from tests.models.server import Response, error

MINI_LM = "Xenova/all-MiniLM-L6-v2"


def lengths_reversed(body):
    data = [{"index": index, "embedding": [len(text), 4]} for index, text in enumerate(body["input"])]
    return Response({"data": data[::-1]})


async def test_a_function_runs_off_the_loop_and_its_vectors_are_scaled():
    threads = []

    def count(texts):
        threads.append(threading.current_thread())
        return [(len(text), 4) for text in texts]

    assert await load_embedder(count).embed(["退款吧", ""]) == [[0.6, 0.8], [0, 1]]
    assert threads != [threading.current_thread()]


async def test_an_async_function_and_an_embedder_are_accepted():
    async def constant(texts):
        return [[2] for _ in texts]

    embedder = load_embedder(constant)
    assert isinstance(embedder, Embedder)
    assert load_embedder(embedder) is embedder
    assert await embedder.embed(["a"]) == [[1]]
    assert await embedder.embed([]) == []


@pytest.mark.parametrize("vectors", [None, [[1]], [[1], [1, 2]], [[], []], [1, 2], [[math.nan], [1]]])
async def test_bad_vectors_are_refused(vectors):
    with pytest.raises(ModelError, match=r"one list of numbers|NaN"):
        await load_embedder(lambda texts: vectors).embed(["a", "b"])


@pytest.mark.parametrize("spec", [None, "", 3, "anthropic:x", "openai:", "http://user:secret@127.0.0.1"])
def test_a_bad_spec_names_the_choices(spec):
    with pytest.raises(CallboardError, match="openai") as caught:
        load_embedder(spec)
    assert "secret" not in str(caught.value)


async def test_one_text_is_not_taken_for_a_list_of_letters():
    with pytest.raises(CallboardError, match="list of texts"):
        await load_embedder(list).embed("hello")


async def test_an_endpoint_is_asked_in_batches_and_retried(server):
    server.script(error(503), lengths_reversed)
    embedder = load_embedder("openai:small", base_url=server.url, api_key="a-secret")
    vectors = await embedder.embed(["退款吧"] + ["four"] * 70)
    assert len(vectors) == 71
    assert vectors[0] == [0.6, 0.8]
    assert [len(body["input"]) for body in server.bodies] == [64, 64, 7]
    assert server.requests[0].path == "/embeddings"
    assert server.requests[0].headers["authorization"] == "Bearer a-secret"


async def test_an_endpoints_errors_are_typed_and_hide_the_key(server):
    embedder = load_embedder("vllm:small", base_url=server.url, api_key="a-secret")
    server.script(error(401, "a-secret is wrong"))
    with pytest.raises(AuthenticationError, match=r"\*\*\* is wrong"):
        await embedder.embed(["a"])
    server.script(Response({"hello": 1}))
    with pytest.raises(ModelError, match="hello"):
        await embedder.embed(["a"])


async def test_a_folder_without_a_model_is_reported_at_the_first_call(tmp_path):
    embedder = load_embedder(tmp_path)
    with pytest.raises(ModelError, match="no ONNX model"):
        await embedder.embed(["a"])


@pytest.mark.local_model
async def test_a_hugging_face_model_embeds_and_then_needs_no_network(server):
    texts = ["I want my money back", "Please refund me", "Is it raining?", "", "退款" * 2000]
    vectors = await load_embedder(MINI_LM).embed(texts)
    likeness = [sum(a * b for a, b in zip(vectors[0], other, strict=True)) for other in vectors]
    assert likeness[0] == pytest.approx(1)
    assert likeness[1] > 0.5 > likeness[2]
    assert (await load_embedder(MINI_LM).embed(texts[:1]))[0] == pytest.approx(vectors[0], abs=1e-5)

    code = f"import asyncio, callboard.models as m; asyncio.run(m.load_embedder({MINI_LM!r}).embed(['a']))"
    environment = {**os.environ, "HF_ENDPOINT": server.url}  # which serves no model
    again = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (again.returncode, again.stderr) == (0, "")


async def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModelError, match=r'needs onnxruntime.*pip install "\.\[embeddings\]"'):
        await load_embedder("./model").embed(["退款"])
