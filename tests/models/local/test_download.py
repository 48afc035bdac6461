"""Fetching, from a stand-in for Hugging Face on a loopback port."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest

from callboard.models.base import ModelError
from callboard.models.local import LocalModel
from callboard.models.local.download import choose_gguf
from callboard.models.local.source import DEFAULT_MODEL, READY_MADE, SMALLER_MODEL, Source, locate

FETCH = """
from callboard.models.local.download import fetch
from callboard.models.local.source import locate
fetch(locate("maker/model"))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        is_listing = self.path.startswith("/api/models/")
        repo = "/".join(self.path.removeprefix("/api/models").split("/")[1:3])
        files = {"maker/model": self.server.files, **self.server.others}.get(repo, {})
        listing = {"id": repo, "sha": "a" * 40, "siblings": [{"rfilename": f} for f in files]}
        body = json.dumps(listing).encode() if is_listing and files else files.get(name)
        self.send_response(self.server.refusal if body is None else 200)
        self.send_header("Content-Length", str(self.server.sizes.get(name, len(body or b""))))
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return body or b""

    def do_GET(self):
        body = self.do_HEAD()
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(body[:2])
        if self.path.endswith(".gguf"):
            self.server.halfway()
        self.wfile.write(body[2:])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.sizes, server.fetched = {"m-Q4_K_M.gguf": b"weights"}, {}, []
        server.others, server.refusal = {}, 404
        server.halfway = server.handle_error = lambda *_: None
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetching():
    return subprocess.Popen([sys.executable, "-c", FETCH], stderr=subprocess.PIPE, text=True)


def test_two_processes_download_once_and_leave_only_the_model(hub):
    said = "".join(process.communicate()[1] for process in [fetching(), fetching()])
    assert said.count("Downloading maker/model (") == hub.fetched.count("m-Q4_K_M.gguf") == 1
    path = locate("maker/model").path
    assert path.read_bytes() == b"weights"
    assert set(os.listdir(path.parent)) <= {"model.gguf", "lock"}


def test_a_killed_download_leaves_no_model_and_the_next_one_works(hub):
    hub.halfway = lambda: victim.kill()
    victim = fetching()
    victim.communicate()
    assert not locate("maker/model").path.exists()
    hub.halfway = lambda: None
    fetching().communicate()
    assert locate("maker/model").path.read_bytes() == b"weights"


async def test_a_cached_model_needs_no_network(hub):
    fetching().communicate()
    hub.fetched.clear()
    with pytest.raises(ModelError, match=r"Cannot load .* Delete it to download it again"):
        await LocalModel("maker/model").generate("hi")
    assert hub.fetched == []


async def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.files = {"config.json": b'{"model_type": "qwen3"}', "model.safetensors": b"weights"}
    with pytest.raises(ModelError, match=r"only Llama and SmolLM3 .* qwen3\. Name a GGUF repository"):
        await LocalModel("maker/model").generate("hi")
    assert "model.safetensors" not in hub.fetched


async def test_a_disk_that_is_too_small_is_noticed_first(hub):
    hub.sizes["m-Q4_K_M.gguf"] = 10**17
    with pytest.raises(ModelError, match=r"disk is too full .* GB free.*CALLBOARD_CACHE"):
        await LocalModel("maker/model").generate("hi")
    assert "m-Q4_K_M.gguf" not in hub.fetched


async def test_an_unknown_name_is_reported(hub):
    with pytest.raises(ModelError, match=r"refused maker/typo \(HTTP 404\)\. Check the name"):
        await LocalModel("maker/typo").generate("hi")


async def test_no_network_is_reported(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ModelError, match=r"Cannot download maker/model .* Check the network"):
            await LocalModel("maker/model").generate("hi")


def smollm3(weights):
    """A repository as SmolLM3's is laid out, with one matrix."""
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    sizes = "num_attention_heads num_hidden_layers max_position_embeddings intermediate_size vocab_size"
    config = {"model_type": "smollm3", "hidden_size": 256, "rms_norm_eps": 1e-6}
    steps = [{"type": "Split", "pattern": {"Regex": words}}, {"type": "ByteLevel"}]
    model = {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}
    tokenizer = {"pre_tokenizer": {"pretokenizers": steps}, "added_tokens": [], "model": model}
    entry = {"shape": weights.shape, "dtype": "F32", "data_offsets": [0, weights.nbytes]}
    header = json.dumps({"model.layers.0.mlp.up_proj.weight": entry}).encode()
    return {
        "config.json": json.dumps(config | dict.fromkeys(sizes.split(), 2)).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "chat_template.jinja": b"the template",
        "model.safetensors": len(header).to_bytes(8, "little") + header + weights.tobytes(),
    }


async def loaded_by(name):
    """The folder of the file that the engine was given, which is no real model."""
    with pytest.raises(ModelError, match="Cannot load the model") as raised:
        await LocalModel(name).generate("hi")
    return str(raised.value).split(os.sep)[-2].replace("--", "/")


async def test_the_default_comes_ready_made_where_the_hub_has_it(hub):
    hub.others = {READY_MADE[DEFAULT_MODEL]: hub.files, DEFAULT_MODEL: {"model.safetensors": b"large"}}
    assert await loaded_by("") == DEFAULT_MODEL
    assert locate("").path.read_bytes() == b"weights" and "model.safetensors" not in hub.fetched


async def test_the_default_is_converted_where_the_ready_file_is_refused(hub):
    weights = np.random.default_rng(0).normal(size=(16, 512)).astype("<f4")
    weights[0], weights[1] = 0, 0.5
    hub.others, hub.refusal = {DEFAULT_MODEL: smollm3(weights)}, 403
    assert await loaded_by("") == DEFAULT_MODEL
    built = gguf.GGUFReader(locate("").path)
    keys = ("general.architecture", "tokenizer.ggml.pre", "tokenizer.chat_template")
    assert [built.fields[key].contents() for key in keys] == ["smollm3", "smaug-bpe", "the template"]
    [tensor] = built.tensors
    plain = gguf.GGMLQuantizationType.Q4_0
    error = gguf.dequantize(tensor.data, tensor.tensor_type) - weights
    assert tensor.tensor_type.name == "Q4_K" and abs(error[:2]).max() < 0.01
    assert error.std() < 0.9 * (gguf.dequantize(gguf.quantize(weights, plain), plain) - weights).std()


async def test_a_smaller_model_stands_in_for_a_refused_default_but_not_for_a_named_one(hub, capfd):
    hub.others, hub.refusal = {SMALLER_MODEL: hub.files}, 403
    assert await loaded_by("") == SMALLER_MODEL
    assert f"Using the smaller {SMALLER_MODEL}" in capfd.readouterr().err
    with pytest.raises(ModelError, match=f"refused {DEFAULT_MODEL} "):
        await LocalModel(DEFAULT_MODEL).generate("hi")


async def test_in_an_outage_the_smaller_model_stands_in_only_if_it_is_here(hub):
    hub.others, hub.refusal = {SMALLER_MODEL: hub.files}, 500
    with pytest.raises(ModelError, match="Try later"):
        await LocalModel().generate("hi")
    await loaded_by(SMALLER_MODEL)
    assert await loaded_by("") == SMALLER_MODEL


@pytest.mark.parametrize(
    ("variant", "chosen"), [("", "m-q4_k_m.gguf"), ("Q8_0", "m-q8_0.gguf"), ("m-f16.gguf", "m-f16.gguf")]
)
def test_a_sensible_file_is_chosen_unless_one_is_named(variant, chosen):
    files = ["README.md", "mmproj-q4_k_m.gguf", "m-f16.gguf", "m-q8_0.gguf", "m-q4_k_m.gguf"]
    assert choose_gguf(files, Source(Path(), "maker/model", variant)) == chosen
