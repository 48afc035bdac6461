"""Turns a Llama-architecture model in safetensors files into one quantised GGUF file."""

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

_QUANTISATIONS = {"Q4_0": Kind.Q4_0, "Q5_0": Kind.Q5_0, "Q8_0": Kind.Q8_0, "F16": Kind.F16}
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_BLOCK = 32  # weights that share one scale

Json = dict[str, Any]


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
        if config.get("model_type") != "llama" or config.get("quantization_config"):
            kind = "quantised weights" if config.get("quantization_config") else config.get("model_type")
            raise self._unsupported(f"only the Llama architecture can be converted, and it has {kind}")
        if not options.get("chat_template"):
            raise ModelError(f"{self.repo} has no chat template. Choose a chat or instruct model.")
        if (variant := source.variant.upper() or "Q4_0") not in _QUANTISATIONS:
            raise ModelError(f"{self.repo} can be converted to {', '.join(_QUANTISATIONS)}, not {variant}.")
        self.kind = _QUANTISATIONS[variant]
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config.get("num_key_value_heads") or self.heads
        self.writer = gguf.GGUFWriter(None, "llama")
        self._describe_network()
        self._describe_tokenizer(tokenizer, options)

    def write(self, weights: list[Path], target: Path) -> None:
        """One tensor at a time, so that memory holds no more than the largest."""
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.config["num_hidden_layers"])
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
            self.writer.write_tensor_data(gguf.quantize(self._values(tensor), self._kind_of(tensor)))
        self.writer.close()

    def _kind_of(self, tensor: _Tensor) -> Kind:
        if len(tensor.shape) == 1 or tensor.shape[-1] % _BLOCK:
            return Kind.F32
        is_vocabulary = "embed_tokens" in tensor.name or "lm_head" in tensor.name
        return Kind.Q8_0 if is_vocabulary and self.kind != Kind.F16 else self.kind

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
        steps = " ".join(str(step.get("type")) for step in splitter.get("pretokenizers", [splitter]))
        family = {"Digits ByteLevel": "smollm", "ByteLevel": "gpt-2"}.get(steps)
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


def _index(file: Path) -> list[_Tensor]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return [
        _Tensor(name, tuple(entry["shape"]), entry["dtype"], file, 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
    ]
