"""From a string of the form PREFIX:NAME to a model."""

import re
from collections.abc import Sequence
from typing import Any

from callboard.base.errors import CallboardError
from callboard.models.base import Model
from callboard.models.fallback import FallbackModel

_BARE_NAMES = {"gemini-": "google", "claude-": "anthropic", "gpt-": "openai"}


def load_model(spec: str | Model | Sequence[str | Model], **options: Any) -> Model:
    """The model that `spec` names. Nothing is read or contacted until the first call.

    A list is a fallback list: each model is tried in turn, and `options` apply to every name in it.
    """
    if isinstance(spec, str):
        return _named(spec.strip(), options)
    if isinstance(spec, Model):
        if options:
            raise CallboardError(f"{spec.name} is already loaded. Give its options where it is first loaded.")
        return spec
    if not isinstance(spec, list | tuple) or not spec:
        raise CallboardError("A model is a name of the form PREFIX:NAME, a Model, or a list of at least one.")
    if len(spec) > 1 and options.keys() & {"api_key", "headers"} and "base_url" not in options:
        raise CallboardError(
            "One api_key or set of headers for a whole list could reach the wrong provider. "
            "Call load_model for each entry, and list the results."
        )
    models = [each if isinstance(each, Model) else load_model(each, **options) for each in spec]
    return models[0] if len(models) == 1 else FallbackModel(models)


def _named(spec: str, options: dict[str, Any]) -> Model:
    prefix, colon, name = spec.partition(":")
    if colon and prefix == "local":
        from callboard.models.local import LocalModel

        return LocalModel(name, **options)

    from callboard.models.hosted.model import HostedModel
    from callboard.models.hosted.presets import MODEL_LISTS, PRESETS

    if colon and prefix in PRESETS:
        if not name:
            listed = f" The names are in {MODEL_LISTS[prefix]}" if prefix in MODEL_LISTS else ""
            raise CallboardError(
                f"{spec!r} names no model. Put the provider's name for it after the colon.{listed}"
            )
        return HostedModel(prefix, name, options)
    for start, provider in _BARE_NAMES.items():
        if spec.startswith(start):
            return HostedModel(provider, spec, options)
    shown = re.sub(r"//.*", "//…", spec)  # a URL given by mistake may hold a password
    maker = next((prefix for prefix in MODEL_LISTS if spec.lower().startswith(prefix)), None)
    names = f"For {maker}:NAME they are in {MODEL_LISTS[maker]}" if maker else "See docs/guide/models.md."
    raise CallboardError(
        f"Unknown model {shown!r}. Write PREFIX:NAME with one of {', '.join([*PRESETS, 'local'])}, "
        f"or a name that starts with {', '.join(_BARE_NAMES)}. Each provider lists its current names. {names}"
    )
