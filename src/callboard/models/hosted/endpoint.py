"""One model at one address: its preset, the environment and the user's options, put together."""

import copy
import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from callboard.base.options import is_url
from callboard.models.base import AuthenticationError, ModelError
from callboard.models.hosted.presets import FAMILIES, MODEL_LISTS, PRESETS, Preset
from callboard.models.options import Options, is_header_text

_SHORTEST_SECRET = 6  # hiding a placeholder key such as "x" would only garble messages


class Endpoint:
    def __init__(self, prefix: str, model: str, given: Mapping[str, Any]) -> None:
        preset = PRESETS[prefix]
        self.model = model
        self.protocol = preset.protocol
        usual_url = os.environ.get(preset.url_variable, "").strip() or preset.url
        url = given.get("base_url") or str(getattr(given.get("client"), "base_url", usual_url))
        if not is_url(url):
            raise ModelError(f"{preset.url_variable} must be a URL such as {preset.url}.")
        self.url = urlsplit(url)
        self.host = self.url.netloc.rpartition("@")[2]

        # An address and a key that were both set in the environment belong together.
        owner = next((each for each in (preset, *PRESETS.values()) if self._belongs_to(each)), None)
        is_usual = is_url(usual_url) and urlsplit(usual_url)[:2] == self.url[:2]
        self._key_variables = preset.key_variables if is_usual else ()
        if prefix == "openai-chat" and owner and owner.protocol == "chat":
            preset = owner
        self._is_official = self._belongs_to(preset)
        self._key_variables += preset.key_variables if self._is_official else ()
        self.price_list = preset.price_list
        lists = (place for name, place in MODEL_LISTS.items() if PRESETS[name].url == preset.url)
        self.model_list = next(lists, "")
        rules = preset.options
        if preset.price_list == "openai" and not self._is_official and not re.match(r"gpt-\d|o\d", model):
            # Someone else's server that speaks this protocol: assume only what most such servers do.
            rules, self.price_list, self.model_list = {}, "", ""

        options: dict[str, Any] = {}
        for pattern, changes in FAMILIES.items():
            if re.search(pattern, model, re.IGNORECASE):
                options |= changes
        for pattern, changes in rules.items():
            if re.match(pattern, model):
                options |= changes
        if prefix == "openai-chat" and not self._is_official:
            options.pop("output_with_tools", None)  # a gateway may enforce a schema from the first token
        self.options = Options(**{**options, **given})

        # Signatures mean something only to their issuer, and a router fronts several issuers.
        vendor = model.partition("/")[0] if "/" in model else ""
        self.issuer = " ".join(filter(None, (prefix, "" if self._is_official else self.url.hostname, vendor)))

    def changed(self, options: Mapping[str, Any]) -> "Endpoint":
        if not options:
            return self
        other = copy.copy(self)
        other.options = dataclasses.replace(self.options, **options)
        return other

    def key(self) -> str:
        """Empty for a server that may need none."""
        key = self._found_key()
        if not is_header_text(key):
            raise AuthenticationError(
                f"{self._key_variables[0]} holds characters that no key has. Set it again."
            )
        if not key and self._is_official and not self.options.headers:
            raise AuthenticationError(f"{self.host} needs an API key. {self.key_advice()}")
        return key

    def key_advice(self) -> str:
        variable = f"Set {self._key_variables[0]}, or pass" if self._key_variables else "Pass"
        return f"{variable} api_key to load_model."

    def redact(self, text: str) -> str:
        """Servers and HTTP libraries repeat credentials in their errors."""
        secrets = [self._found_key(), getattr(self.options.client, "api_key", None) or ""]
        secrets += [word for value in self.options.headers.values() for word in value.split()[-1:]]
        secrets += [value for _, value in parse_qsl(self.url.query)]
        secrets += [unquote(self.url.password or self.url.username or "")]
        for secret in secrets:
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text

    def _found_key(self) -> str:
        from_environment = next(filter(None, map(os.environ.get, self._key_variables)), "")
        return (self.options.api_key or from_environment).strip()

    def _belongs_to(self, preset: Preset) -> bool:
        return any(f".{self.url.hostname}".endswith(f".{domain}") for domain in preset.domains)
