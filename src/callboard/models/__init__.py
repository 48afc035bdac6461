"""Language models: `load_model` turns a string into one."""

from callboard.journal.budget import Usage
from callboard.models.base import (
    AuthenticationError,
    ContextLengthError,
    Model,
    ModelError,
    QuotaError,
    RateLimitError,
    RefusalError,
    TruncationError,
    UnavailableError,
)
from callboard.models.embeddings import Embedder, load_embedder
from callboard.models.loading import load_model
from callboard.models.messages import File, Message, Prompt, Reply, ToolCall, ToolSpec

__all__ = [
    "AuthenticationError",
    "ContextLengthError",
    "Embedder",
    "File",
    "Message",
    "Model",
    "ModelError",
    "Prompt",
    "QuotaError",
    "RateLimitError",
    "RefusalError",
    "Reply",
    "ToolCall",
    "ToolSpec",
    "TruncationError",
    "UnavailableError",
    "Usage",
    "load_embedder",
    "load_model",
]
