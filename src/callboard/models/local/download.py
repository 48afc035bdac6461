"""Fetches a model from Hugging Face into the cache, where it appears whole or not at all."""

import errno
import json
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock, Timeout
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

from callboard.models.base import ModelError
from callboard.models.local.convert import Conversion
from callboard.models.local.source import READY_MADE, SMALLER_MODEL, Source, locate

_QUANTISATIONS = ("Q4_K_M", "Q4_0", "Q4_K_S", "Q5_K_M", "Q6_K", "Q8_0")  # the preferred one first
_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


def fetch_or_stand_in(source: Source) -> Source:
    """The smaller model stands in for the default if the hub refuses that, or it is all that can be had."""
    try:
        fetch(source)
    except ModelError as error:
        smaller = locate(SMALLER_MODEL)
        if not source.is_default or not (_is_refusal(error) or smaller.path.exists()):
            raise
        _say(
            f"{error}\nUsing the smaller {smaller.repo}, which makes many more mistakes with tools. "
            f"Name it as local:{smaller.repo} to skip this attempt."
        )
        if not smaller.path.exists():
            fetch(smaller)
        return smaller
    return source


def fetch(source: Source) -> None:
    """Make `source.path` exist. Whatever a killed attempt had downloaded is used again."""
    folder = source.path.parent
    scratch = folder / "partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            _say(f"Waiting for another process to finish downloading {source.repo}.")
            held = lock.acquire()
        with held:
            if not source.path.exists():
                _publish(_build(source, scratch), source.path)
            shutil.rmtree(scratch, ignore_errors=True)
    except ModelError:
        raise
    except Exception as error:  # the hub's client has no common base for network faults
        raise ModelError(_explain(error, source)) from error


def choose_gguf(files: list[str], source: Source) -> str:
    models = sorted((f for f in files if f.endswith(".gguf") and "mmproj" not in f.lower()), key=len)
    wanted = [source.variant] if source.variant else [*_QUANTISATIONS, ".gguf"]
    found = [f for part in wanted for f in models if part.lower() in f.lower()]
    if not found:
        raise ModelError(f"{source.repo} has no GGUF file like {source.variant!r}: {', '.join(models)}.")
    if _SHARD.search(found[0]):
        raise ModelError(
            f"{found[0]} in {source.repo} is split into several files. Download them into one folder, "
            "and give the path of the first as local:PATH."
        )
    return found[0]


class _Repository:
    """One revision of a repository, and the folder that its files are downloaded to."""

    def __init__(self, source: Source, scratch: Path) -> None:
        info = hub.model_info(source.repo, timeout=30)
        self.name, self.revision, self.scratch = source.repo, info.sha, scratch
        self.files = [file.rfilename for file in info.siblings or ()]

    def get(self, file: str) -> Path:
        return self._already_here(file) or Path(
            hub.hf_hub_download(self.name, file, revision=self.revision, local_dir=self.scratch)
        )

    def get_weights(self, files: list[str], room_to_convert: float = 0.0) -> list[Path]:
        """Announce the download, and refuse it at once if the disk cannot hold it."""
        folder = self.scratch.parent
        sizes = {file: self._size(file) for file in files}
        missing = sum(size for file, size in sizes.items() if not self._already_here(file))
        needed = missing + room_to_convert * sum(sizes.values())
        if shutil.disk_usage(folder).free < needed:
            raise OSError(errno.ENOSPC, f"it needs {needed / 1e9:.1f} GB free")
        if missing:
            _say(f"Downloading {self.name} ({missing / 1e9:.2f} GB) from Hugging Face, once, into {folder}")
            enable_progress_bars()
        return [self.get(file) for file in files]

    def _already_here(self, file: str) -> Path | None:
        """The file in the cache that other Hugging Face programs share, which is left as it is."""
        path = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def _size(self, file: str) -> int:
        return hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self.revision)).size or 0


def _build(source: Source, scratch: Path) -> Path:
    if source.repo in READY_MADE and not source.variant:
        try:
            return _build(replace(source, repo=READY_MADE[source.repo]), scratch)
        except Exception as error:
            if not _is_refusal(error):
                raise
            _say(f"This hub has no ready GGUF file of {source.repo}, so its weights will be converted.")
    disable_progress_bars()  # until the weights: the other files are small
    repository = _Repository(source, scratch)
    scratch.mkdir(exist_ok=True)
    built = scratch / "built"
    weights = [f for f in repository.files if re.fullmatch(r"model[^/]*\.safetensors", f)]
    if not weights and any(file.endswith(".gguf") for file in repository.files):
        [path] = repository.get_weights([choose_gguf(repository.files, source)])
        return path if path.is_relative_to(scratch) else Path(shutil.copyfile(path, built))
    if not weights or "config.json" not in repository.files:
        raise ModelError(f"{source.repo} holds neither a GGUF file nor a safetensors language model.")
    texts = {f: repository.get(f).read_text(encoding="utf-8") for f in _SETTINGS if f in repository.files}
    config, tokenizer, options = (json.loads(texts.get(file, "{}")) for file in _SETTINGS[:3])
    options["chat_template"] = texts.get("chat_template.jinja") or options.get("chat_template")
    conversion = Conversion(source, config, tokenizer, options)  # refuses before the large download
    paths = repository.get_weights(weights, room_to_convert=0.55)
    _say(f"Converting {source.repo} to GGUF.")
    conversion.write(paths, built)
    return built


def _publish(built: Path, target: Path) -> None:
    with built.open("r+b") as file:
        os.fsync(file.fileno())
    built.replace(target)


def _status(error: BaseException | None) -> int:
    """What the hub answered, or 0. Its client reports a refused file as a failed connection."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code
    return _status(error.__cause__) if error else 0


def _is_refusal(error: Exception) -> bool:
    return _status(error) in (401, 403, 404, 410, 451)


def _explain(error: Exception, source: Source) -> str:
    folder = source.path.parent
    if status := _status(error):
        advice = "Check the name; a private or gated model needs HF_TOKEN." if status < 429 else "Try later."
        return f"Hugging Face refused {source.repo} (HTTP {status}). {advice}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"The disk is too full for {source.repo} in {folder}: {error.strerror}. "
            "Free some space, or set CALLBOARD_CACHE to a folder on another disk."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot write to {folder}: {error.strerror}. Set CALLBOARD_CACHE to a writable folder."
    cause = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"Cannot download {source.repo} from {constants.ENDPOINT}: {cause}. Check the network, "
        "set HF_ENDPOINT to a mirror, or give a GGUF file as local:PATH."
    )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
