"""Names, options, keys, prices, and the user's own SDK client."""

import subprocess
import sys

import pytest

from callboard.base.errors import CallboardError
from callboard.models import AuthenticationError, ModelError, QuotaError, UnavailableError, load_model
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.presets import PRESETS
from tests.models.server import Response, chat, error
from tests.models.wire import HI, REPLIES


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("gemini-flash-latest", "google:gemini-flash-latest"),
        ("claude-sonnet-4-5", "anthropic:claude-sonnet-4-5"),
        ("gpt-5-mini", "openai:gpt-5-mini"),
        ("ollama:qwen3:8b", "ollama:qwen3:8b"),
        (["gpt-5", "deepseek:deepseek-flash"], "openai:gpt-5 | deepseek:deepseek-flash"),
    ],
)
def test_a_model_loads_without_a_key(spec, name):
    model = load_model(spec)
    assert model.name == name and load_model(model) is model


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("llama3", {}, r"Unknown model 'llama3'.*deepseek.*local.*claude-"),
        ("openai:", {}, "names no model"),
        ([], {}, "at least one"),
        (None, {}, "A model is a name"),
        (["gpt-5", "claude-opus-5"], {"api_key": "k"}, "wrong provider"),
        ("gpt-5", {"max_token": 5}, "Did you mean max_tokens"),
        ("gpt-5", {"concurrency": 0}, "concurrency must be a whole number, at least 1"),
        ("gpt-5", {"base_url": "localhost:8000"}, "base_url must be a URL"),
        ("gpt-5", {"output": "xml"}, "output must be one of 'schema'"),
        ("gpt-5", {"prices": {"input": 1}}, "prices must be like"),
        ("gpt-5", {"api_key": "密钥"}, "api_key must be"),
        ("gpt-5", {"extra_body": {"a": {1}}}, "JSON values"),
        ("gpt-5", {"client": object()}, "AsyncOpenAI"),
    ],
)
def test_a_mistake_is_named_when_loading(spec, options, message):
    with pytest.raises(CallboardError, match=message):
        load_model(spec, **options)


def test_loading_imports_nothing_slow_and_an_own_server_needs_no_sdk_or_price_list(server):
    program = """
import asyncio, sys
from callboard.models import load_model

def slow():
    return list(sys.modules.keys() & {"httpx2", "openai", "anthropic", "google.genai", "genai_prices"})

load_model(["gpt-5", "claude-opus-5", "gemini-flash-latest"])
print(slow())
asyncio.run(load_model("openai-chat:m", base_url=sys.argv[1]).generate("Hi"))
print(slow())
"""
    done = subprocess.run(
        [sys.executable, "-c", program, server.url], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["[]", "['httpx2']"]


@pytest.mark.parametrize(
    "prefix", [name for name, preset in PRESETS.items() if preset.url.startswith("https")]
)
def test_a_provider_gets_its_own_key_and_a_missing_one_is_named(prefix, monkeypatch):
    variable = PRESETS[prefix].key_variables[0]
    with pytest.raises(AuthenticationError, match=f"Set {variable}"):
        Endpoint(prefix, "m", {}).key()
    monkeypatch.setenv(variable, "secret\n")
    assert Endpoint(prefix, "m", {}).key() == "secret"


@pytest.mark.parametrize("prefix", PRESETS)
async def test_no_key_from_the_environment_goes_to_another_host(server, monkeypatch, prefix):
    for preset in PRESETS.values():
        for variable in preset.key_variables:
            monkeypatch.setenv(variable, "secret")
    server.script(REPLIES.get(prefix, chat)("Hello"))
    assert await server.model(f"{prefix}:m").generate("Hi") == "Hello"
    assert "secret" not in str(server.requests[0].headers)


def test_a_known_address_brings_its_providers_preset_and_a_lookalike_does_not(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("DEEPSEEK_API_KEY", "for-deepseek")
    known = Endpoint("openai-chat", "m", {"base_url": "https://api.deepseek.com/v1"})
    assert (known.key(), known.options.output) == ("for-deepseek", "json")
    assert Endpoint("openai-chat", "m", {"base_url": "https://api.openai.com.example.test"}).key() == ""


def test_openais_variables_may_point_at_another_provider(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://api.deepseek.com/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "paired")
    assert Endpoint("openai-chat", "m", {}).key() == "paired"


async def test_an_address_and_key_set_together_in_the_environment_are_read_at_the_first_call(
    server, monkeypatch
):
    model = load_model("vllm:m", retries=0)
    monkeypatch.setenv("VLLM_BASE_URL", f"{server.url}/v1/")
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert model.context_window is None and model._endpoint.host in server.url
    await model.complete(HI)
    request = server.requests[0]
    assert (request.path, request.headers["authorization"]) == ("/v1/chat/completions", "Bearer secret")


async def test_cost_comes_from_the_price_list_with_the_cache_priced_apart(server):
    from genai_prices import Usage, calc_price

    counts = {"input_tokens": 100, "cache_read_input_tokens": 2000, "cache_creation_input_tokens": 300}
    usage = counts | {"output_tokens": 50, "output_tokens_details": {"thinking_tokens": 20}}
    server.script(Response({"content": [], "usage": usage}))
    model = server.model("claude-sonnet-4-5")
    got = (await model.complete(HI)).usage
    listed = Usage(input_tokens=2400, cache_read_tokens=2000, cache_write_tokens=300, output_tokens=50)
    assert (got.input_tokens, got.cached_tokens, got.output_tokens, got.reasoning_tokens) == (
        2400,
        2000,
        50,
        20,
    )
    assert got.cost == float(calc_price(listed, "claude-sonnet-4-5", provider_id="anthropic").total_price) > 0
    assert model.priced and model.context_window >= 200_000


async def test_geminis_thoughts_count_as_output(server):
    counts = {"promptTokenCount": 9, "candidatesTokenCount": 2, "thoughtsTokenCount": 30}
    server.script(Response({"candidates": [{"finishReason": "STOP"}], "usageMetadata": counts}))
    usage = (await server.model("google:m").complete(HI)).usage
    assert (usage.output_tokens, usage.reasoning_tokens) == (32, 30)


async def test_own_prices_come_before_the_providers_figure(server):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_cache_hit_tokens": 400, "cost": 0.5}
    server.script(Response({"choices": [{"message": {}}], "usage": usage}))
    own = server.model(prices={"input": 2, "cached": 0.5, "output": 10})
    assert own.priced and (await own.complete(HI)).usage.cost == pytest.approx(0.0024)
    assert (await server.model().complete(HI)).usage.cost == 0.5


@pytest.mark.parametrize("spec", ["qwen:qwen3-max", "openai-chat:test", "deepseek:no-such-model"])
async def test_an_unknown_price_is_never_zero(server, spec):
    model = server.model(spec)
    assert (model.priced, model.context_window, (await model.complete(HI)).usage.cost) == (False, None, None)


def test_a_list_is_priced_if_all_are_and_has_the_smallest_window():
    small = load_model("vllm:a", context_window=4096)
    both = load_model([small, "gpt-5"])
    assert (both.priced, both.context_window) == (False, 4096)


def sdk_client(prefix, url):
    if prefix == "google":
        genai = pytest.importorskip("google.genai")
        client = genai.Client(
            vertexai=False, api_key="from-sdk", http_options={"base_url": url, "api_version": "v1beta"}
        )
        return client, client.aio.aclose
    if prefix == "anthropic":
        client = pytest.importorskip("anthropic").AsyncAnthropic(api_key="from-sdk", base_url=url)
    else:
        client = pytest.importorskip("openai").AsyncOpenAI(api_key="from-sdk", base_url=url)
    return client, client.close


@pytest.mark.parametrize("prefix", REPLIES)
async def test_an_sdk_client_sends_the_same_request_and_adds_no_retries(server, prefix):
    client, close = sdk_client(prefix, server.url)
    model, pieces = load_model(f"{prefix}:m", client=client, retries=1), []
    server.script(REPLIES[prefix]("Hello there"))
    await server.model(f"{prefix}:m").complete(HI, print)
    await model.complete(HI, pieces.append)
    direct, through_sdk = server.requests
    assert (through_sdk.path, through_sdk.body, "".join(pieces)) == (direct.path, direct.body, "Hello there")
    assert "from-sdk" in str(through_sdk.headers)

    for response, kind in ((error(503), UnavailableError), (error(402), QuotaError)):
        server.script(response)
        with pytest.raises(kind):
            await model.complete(HI)
    assert len(server.requests) == 2 + 2 + 1
    await close()


async def test_a_client_of_the_wrong_sdk_is_refused(server):
    client, close = sdk_client("openai", server.url)
    with pytest.raises(ModelError, match="from the anthropic SDK"):
        await load_model("claude-opus-5", client=client).complete(HI)
    await close()
