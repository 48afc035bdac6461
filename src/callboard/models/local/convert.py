"""Turns a Llama or SmolLM3 model in safetensors files into one quantised GGUF file."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from tqdm import tqdm  # type: ignore[import-untyped]

from callboard.models.base import ModelError
from callboard.models.local.source import Source
from callboard.models.messages import Json

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "smollm3": gguf.MODEL_ARCH.SMOLLM3}
_QUANTISATIONS = {kind.name: kind for kind in (Kind.Q4_K, Kind.Q4_0, Kind.Q5_0, Kind.Q8_0, Kind.F16)}
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How a tokenizer splits text, and llama.cpp's name for that.
_SPLITTERS = {"Digits ByteLevel": "smollm", "ByteLevel": "gpt-2", f"{_LLAMA_3_WORDS} ByteLevel": "smaug-bpe"}
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_BLOCK = 32  # weights that share one scale
_GROUP = 8  # blocks whose scales share one scale, in Q4_K


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path
    offset: int

    def read(self) -> NDArray[np.float32]:
        raw = np.fromfile(self.file, _STORED_AS[self.dtype], math.prod(self.shape), offset=self.offset)
        # NumPy has no BF16, which is the upper half of a float32.
        wide = (raw.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else raw
        return wide.astype(np.float32, copy=False).reshape(self.shape)


class Conversion:
    """Built from a repository's small files, so that what cannot be converted is refused early."""

    def __init__(self, source: Source, config: Json, tokenizer: Json, options: Json) -> None:
        self.repo, self.config = source.repo, config
        if config.get("model_type") not in _ARCHITECTURES or config.get("quantization_config"):
            kind = "quantised weights" if config.get("quantization_config") else config.get("model_type")
            raise self._unsupported(f"only Llama and SmolLM3 models can be converted, and it has {kind}")
        if not options.get("chat_template"):
            raise ModelError(f"{self.repo} has no chat template. Choose a chat or instruct model.")
        if (variant := source.variant.upper() or "Q4_K") not in _QUANTISATIONS:
            raise ModelError(f"{self.repo} can be converted to {', '.join(_QUANTISATIONS)}, not {variant}.")
        self.kind = _QUANTISATIONS[variant]
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config.get("num_key_value_heads") or self.heads
        self.writer = gguf.GGUFWriter(None, config["model_type"])
        self._describe_network()
        self._describe_tokenizer(tokenizer, options)

    def write(self, weights: list[Path], target: Path) -> None:
        """One tensor at a time, so that memory holds no more than the largest."""
        architecture = _ARCHITECTURES[self.config["model_type"]]
        names = gguf.get_tensor_name_map(architecture, self.config["num_hidden_layers"])
        tensors = [tensor for file in weights for tensor in _index(file) if "inv_freq" not in tensor.name]
        for tensor in tensors:
            name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
            if name is None or tensor.dtype not in _STORED_AS:
                raise self._unsupported(f"its tensor {tensor.name} ({tensor.dtype}) is of an unknown kind")
            kind = self._kind_of(tensor)
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            self.writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kind)
        self.writer.write_header_to_file(target)
        self.writer.write_kv_data_to_file()
        self.writer.write_ti_data_to_file()
        for tensor in tqdm(tensors, unit="tensor", leave=False, disable=None):
            values, kind = self._values(tensor), self._kind_of(tensor)
            self.writer.write_tensor_data(_q4_k(values) if kind == Kind.Q4_K else gguf.quantize(values, kind))
        self.writer.close()

    def _kind_of(self, tensor: _Tensor) -> Kind:
        if len(tensor.shape) == 1 or tensor.shape[-1] % _BLOCK:
            return Kind.F32
        is_vocabulary = "embed_tokens" in tensor.name or "lm_head" in tensor.name
        if is_vocabulary and self.kind != Kind.F16:
            return Kind.Q8_0
        fits = self.kind != Kind.Q4_K or self.config["hidden_size"] % 256 == tensor.shape[-1] % 256 == 0
        return self.kind if fits else Kind.Q4_0

    def _values(self, tensor: _Tensor) -> NDArray[np.float32]:
        values = tensor.read()
        heads = {"q_proj": self.heads, "k_proj": self.kv_heads}.get(tensor.name.split(".")[-2])
        if heads is None:
            return values
        # Transformers rotates the two halves of each head against each other; ggml rotates neighbours.
        return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)

    def _describe_network(self) -> None:
        config, writer = self.config, self.writer
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            raise self._unsupported("it scales its rotary embeddings")
        head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        writer.add_name(self.repo)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(head_size)
        writer.add_value_length(head_size)
        writer.add_rope_dimension_count(head_size)
        writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10_000))
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    def _describe_tokenizer(self, tokenizer: Json, options: Json) -> None:
        writer = self.writer
        splitter = tokenizer.get("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers", [splitter])
        family = _SPLITTERS.get(
            " ".join(str(s.get("pattern", {}).get("Regex", s.get("type"))) for s in steps)
        )
        if family is None:
            raise self._unsupported("its tokenizer is of an unknown kind")
        added = {token["content"]: token for token in tokenizer["added_tokens"]}
        ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
        by_id = {number: text for text, number in ids.items()}
        tokens = [by_id.get(number, f"[unused{number}]") for number in range(self.config["vocab_size"])]

        def token_type(text: str) -> gguf.TokenType:
            if text in added:
                return gguf.TokenType.CONTROL if added[text]["special"] else gguf.TokenType.USER_DEFINED
            return gguf.TokenType.NORMAL if text in ids else gguf.TokenType.UNUSED

        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(family)
        writer.add_token_list(tokens)
        writer.add_token_types([token_type(text) for text in tokens])
        writer.add_token_merges(
            [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
        )
        for key, add in (("bos_token", writer.add_bos_token_id), ("eos_token", writer.add_eos_token_id)):
            if token := options.get(key):
                add(ids[token if isinstance(token, str) else token["content"]])
        writer.add_add_bos_token(bool(options.get("add_bos_token")))
        writer.add_chat_template(options["chat_template"])

    def _unsupported(self, why: str) -> ModelError:
        return ModelError(f"Cannot convert {self.repo}: {why}. Name a GGUF repository of it, or a GGUF file.")


def _q4_k(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """The gguf package can read this form but not write it. It is as small as Q4_0, and loses less."""
    groups = values.reshape(-1, _GROUP, _BLOCK)
    pieces = np.array_split(groups, max(1, len(groups) // 512))  # that stay in the processor's cache
    return np.concatenate([_q4_k_groups(piece) for piece in pieces]).reshape(len(values), -1)


def _q4_k_groups(weights: NDArray[np.float32]) -> NDArray[np.uint8]:
    """A weight is `step * level - offset`, with 4 bits for a level and 6 for a block's step and offset."""

    def levels(values: Any, step: Any, top: int) -> Any:
        return np.rint(values / np.where(step > 0, step, np.inf)).clip(0, top)

    x = np.ascontiguousarray(weights.T)  # NumPy sums fastest over the first axis
    offset, mean = -x.min(0).clip(max=0), x.mean(0)
    step = (x.max(0) + offset) / 15
    for _ in range(2):  # least squares
        level = levels(x + offset, step, 15)
        centred = level - (middle := level.mean(0))
        spread = (centred * centred).sum(0)
        step = np.where(spread > 0, (centred * x).sum(0) / spread.clip(min=1e-9), step)
        offset = (step * middle - mean).clip(min=0)
    both = np.stack([step, offset])
    units = (both.max(1, keepdims=True) / 63).astype(np.float16)
    counts = levels(both, units.astype(np.float32), 63)
    step, offset = counts * units
    level = levels(x + offset, step, 15).T.astype(np.uint8)
    low, high = np.split(counts.astype(np.uint8), 2, axis=1)
    scales = np.concatenate([*(low | high >> 4 << 6), high[0] & 15 | high[1] << 4]).T
    nibbles = (level[:, 0::2] | level[:, 1::2] << 4).reshape(len(level), -1)
    return np.concatenate([np.ascontiguousarray(units[:, 0].T).view(np.uint8), scales, nibbles], axis=1)


def _index(file: Path) -> list[_Tensor]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return [
        _Tensor(name, tuple(entry["shape"]), entry["dtype"], file, 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
    ]
