"""What a local model's name means, and where its file is kept."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from callboard.models.base import ModelError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
SMALLER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # for a hub that refuses the default
READY_MADE = {DEFAULT_MODEL: "ggml-org/SmolLM3-3B-GGUF"}  # a third of the download, and no conversion

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Source:
    """A GGUF file: the user's own, or one that is fetched from `repo` when first needed."""

    path: Path
    repo: str = ""
    variant: str = ""  # a quantisation, or the name of a file in the repository
    is_default: bool = False  # nobody named it, so a smaller model may stand in


def locate(name: str) -> Source:
    if not name:
        return replace(locate(DEFAULT_MODEL), is_default=True)
    path = Path(name).expanduser()
    if path.is_file():
        return Source(path.resolve())
    match = _HUB_NAME.fullmatch(name)
    if not match or match[1].lower().endswith(".gguf"):
        raise ModelError(
            f"There is no model file at {path.absolute()}. Give the path of a GGUF file, "
            f"or a Hugging Face name such as local:{DEFAULT_MODEL}."
        )
    folder = re.sub(r"[/:]", "--", name)
    return Source(cache_folder() / "models" / folder / "model.gguf", match[1], match[2] or "")


def cache_folder() -> Path:
    if chosen := os.environ.get("CALLBOARD_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base).expanduser() / "callboard"
