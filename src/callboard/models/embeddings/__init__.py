"""Embeddings: `load_embedder` turns a name or a function into something that gives texts a vector."""

import os
import re
from typing import Any

from callboard.core.errors import CallboardError
from callboard.models.embeddings.base import Embedder, EmbedderSpec, FunctionEmbedder

__all__ = ["Embedder", "EmbedderSpec", "load_embedder"]


def load_embedder(spec: EmbedderSpec, **options: Any) -> Embedder:
    """The embedder that `spec` names. Nothing is read or contacted until the first call.

    `spec` is a Hugging Face name or a folder with an ONNX model, PREFIX:NAME for an OpenAI-style endpoint
    (which takes the options of `load_model`), a function from a list of texts to their vectors, or an
    `Embedder`.
    """
    if isinstance(spec, str) and (hosted := re.fullmatch(r"([a-z-]{2,}):(.*)", spec.strip())):
        from callboard.models.embeddings.endpoint import EndpointEmbedder

        return EndpointEmbedder(hosted[1], hosted[2], options)
    if options:
        raise CallboardError(
            f"Only an embeddings endpoint, such as openai:NAME, takes options like {next(iter(options))}."
        )
    if isinstance(spec, Embedder):
        return spec
    if isinstance(spec, str | os.PathLike) and str(spec).strip():
        from callboard.models.embeddings.onnx import OnnxEmbedder

        return OnnxEmbedder(str(spec).strip())
    if callable(spec) and not isinstance(spec, type):
        return FunctionEmbedder(spec)
    raise CallboardError(
        "An embedder is a Hugging Face name such as 'Xenova/all-MiniLM-L6-v2', an endpoint such as "
        "'openai:text-embedding-3-small', a function from a list of texts to their vectors, or an Embedder."
    )
