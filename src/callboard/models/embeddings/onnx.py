"""Embeddings from an ONNX model on this machine, fetched from Hugging Face when first needed."""

import json
import os
import re
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from callboard.models.base import ModelError, require_for_model
from callboard.models.local.source import cache_folder

_EXAMPLE = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = ("onnx/model.onnx", "model.onnx")
_TOKENIZER, _POOLING = "tokenizer.json", "1_Pooling/config.json"
_MOST_TOKENS = 512
_BATCH = 32

_one_at_a_time = threading.Lock()  # a model already uses every core


def encode(name: str, texts: list[str]) -> list[list[float]]:
    vectors: dict[str, list[float]] = {}
    by_length = sorted(dict.fromkeys(texts), key=len)  # so that a batch needs little padding
    for start in range(0, len(by_length), _BATCH):
        batch = by_length[start : start + _BATCH]
        with _one_at_a_time:
            vectors.update(zip(batch, _encoder(name)(batch), strict=True))
    return [vectors[text] for text in texts]


class _Encoder:
    def __init__(self, folder: Path, weights: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as the library starts
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])

        # Set in the file's own format, which the library's 0.x and 1.x both read.
        settings = json.loads((folder / _TOKENIZER).read_bytes())
        cut = {"direction": "Right", "max_length": _MOST_TOKENS, "strategy": "LongestFirst", "stride": 0}
        settings |= {"padding": None, "truncation": settings.get("truncation") or cut}
        tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        pooling = json.loads((folder / _POOLING).read_bytes()) if (folder / _POOLING).exists() else {}
        self._first_token_only = bool(pooling.get("pooling_mode_cls_token"))

    def __call__(self, texts: list[str]) -> Any:
        import numpy

        encoded = [self._tokenizer.encode(text.encode(errors="replace").decode()).ids for text in texts]
        ids = numpy.zeros((len(texts), max(1, *map(len, encoded))), dtype=numpy.int64)
        mask = ids.copy()
        for row, tokens in enumerate(encoded):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        inputs = {each.name: offered[each.name] for each in self._session.get_inputs()}
        names = [each.name for each in self._session.get_outputs()]
        [output] = self._session.run(
            ["sentence_embedding" if "sentence_embedding" in names else names[0]], inputs
        )
        if output.ndim == 3:  # a vector for each token; their sum points the same way as their mean
            output = output[:, 0] if self._first_token_only else (output * mask[..., None]).sum(axis=1)
        return output.tolist()


@cache
def _encoder(name: str) -> _Encoder:
    require_for_model("embeddings", "onnxruntime", "tokenizers", "huggingface_hub")
    folder = Path(name).expanduser()
    if not folder.is_dir() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        folder = cache_folder() / "embedders" / name.replace("/", "--")
        if not _weights(folder):
            _download(name, folder)
    if not (weights := _weights(folder)):
        raise ModelError(
            f"There is no ONNX model at {folder.absolute()}. Give a folder with model.onnx and "
            f"{_TOKENIZER}, or a Hugging Face name such as {_EXAMPLE}."
        )
    try:
        return _Encoder(folder, weights)
    except Exception as error:  # neither library has a base for its errors
        raise ModelError(f"Cannot load {name}: {error}. Replace or delete the files in {folder}.") from error


def _weights(folder: Path) -> Path | None:
    return next((folder / file for file in _WEIGHTS if (folder / file).is_file()), None)


def _download(name: str, folder: Path) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    try:
        info = hub.model_info(name, timeout=30)
        files = {file.rfilename for file in info.siblings or ()}
        weights = next((file for file in _WEIGHTS if file in files), None)
        if weights is None or _TOKENIZER not in files:
            raise ModelError(
                f"{name} has no model.onnx with a {_TOKENIZER}. Use one that has, like {_EXAMPLE}."
            )
        size = hub.get_hf_file_metadata(hub.hf_hub_url(name, weights, revision=info.sha)).size or 0
        print(
            f"Downloading {name} ({size / 1e6:.0f} MB) from Hugging Face, once, into {folder}",
            file=sys.stderr,
        )
        # The weights come last, and appear whole, so that they show that the download is complete.
        for file in (_TOKENIZER, _POOLING, f"{weights}_data", weights):
            if file in files:
                hub.hf_hub_download(name, file, revision=info.sha, local_dir=folder)
    except ModelError:
        raise
    except Exception as error:  # the hub's client has no common base for network faults
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"Cannot download {name} into {folder}: {cause.rstrip('.')}. Check the name and the network, "
            "set HF_ENDPOINT to a mirror, or give a folder that holds the model."
        ) from error
