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

import pytest

from callboard.models.base import ModelError
from callboard.models.local import LocalModel
from callboard.models.local.download import choose_gguf
from callboard.models.local.source import Source, locate

FETCH = """
from callboard.models.local.download import fetch
from callboard.models.local.source import locate
fetch(locate("maker/model"))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        listing = {
            "id": "maker/model",
            "sha": "a" * 40,
            "siblings": [{"rfilename": f} for f in self.server.files],
        }
        is_listing = self.path.startswith("/api/models/maker/model")
        body = json.dumps(listing).encode() if is_listing else self.server.files.get(name)
        self.send_response(404 if body is None else 200)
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
    with pytest.raises(ModelError, match=r"only the Llama architecture .* qwen3\. Name a GGUF repository"):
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


@pytest.mark.parametrize(
    ("variant", "chosen"), [("", "m-q4_k_m.gguf"), ("Q8_0", "m-q8_0.gguf"), ("m-f16.gguf", "m-f16.gguf")]
)
def test_a_sensible_file_is_chosen_unless_one_is_named(variant, chosen):
    files = ["README.md", "mmproj-q4_k_m.gguf", "m-f16.gguf", "m-q8_0.gguf", "m-q4_k_m.gguf"]
    assert choose_gguf(files, Source(Path(), "maker/model", variant)) == chosen
