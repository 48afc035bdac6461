"""The engine's process: fetches the model if need be, then runs llama.cpp's server until its parent ends.

It reads one line of JSON settings from stdin, and writes one to stdout: its port, or an error.
"""

import json
import os
import re
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from callboard.models.base import ModelError
from callboard.models.local.source import Source

_PROMPT_CACHE_MIB = 2048  # holds the prompts of a team's agents, so that none is read twice
_ERRORS_ONLY = 1


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    parent_watch = threading.Thread(target=_exit_with_parent)
    parent_watch.start()
    report = os.fdopen(os.dup(1), "w", encoding="utf-8")
    source = Source(Path(settings["path"]), settings["repo"], settings["variant"], settings["is_default"])
    try:
        if source.repo and not source.path.exists():
            from callboard.models.local.download import fetch_or_stand_in

            source = fetch_or_stand_in(source)
        server = _start(source, settings)
        outcome = {"port": int(server.listening_address.rpartition(":")[2]), "repo": source.repo}
    except Exception as error:
        outcome = {"error": str(error) if isinstance(error, ModelError) else repr(error)}
    print(json.dumps(outcome), file=report, flush=True)
    parent_watch.join()


def _exit_with_parent() -> None:
    """The pipe closes however the parent ends, even by kill -9."""
    sys.stdin.read()
    os._exit(0)


def _start(source: Source, settings: dict[str, Any]) -> Any:
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = str(source.path)
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [settings["key"]]
    params.ui = params.endpoint_slots = params.warmup = False
    params.n_ctx = settings["context_window"]
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.slot_prompt_similarity = 0  # or an agent's prompt is lost to another's that starts alike
    # Calls often repeat what came before, and a CPU checks a guessed token in half the time of writing one.
    # So half the guesses must be right, which takes a match of four tokens.
    params.speculative.types = [xllamacpp.common_speculative_type.COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE]
    params.speculative.ngram_simple.size_n, params.speculative.ngram_simple.size_m = 4, 3
    params.chat_template = settings["chat_template"]
    params.verbosity = _ERRORS_ONLY
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"] or _cores()
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        if not any("GPU" in device["type"].name for device in xllamacpp.get_device_info()):
            # On a CPU, flash attention cuts the speed of writing by a third.
            params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
        try:
            return xllamacpp.Server(params)
        except RuntimeError as error:
            log.seek(0)
            raise ModelError(_explain(log.read().decode(errors="replace"), source)) from error


def _cores() -> int:
    """Past eight threads, memory sets the pace and more of them only get in each other's way."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores if cores <= 4 else min(max(cores // 2, 4), 8)


def _explain(log: str, source: Source) -> str:
    first = next((line for line in re.sub(r"\x1b\[\d*m", "", log).splitlines() if line.strip()), "")
    cause = first.partition(": ")[2].strip() or "llama.cpp gave no reason"
    advice = "Delete it to download it again." if source.repo else "Check that it is a whole GGUF file."
    return f"Cannot load the model {source.path}: {cause}. {advice}"


if __name__ == "__main__":
    main()
