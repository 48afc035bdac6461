"""Google's generateContent API."""

import base64
from urllib.parse import quote

from callboard.models.base import ModelError, RefusalError, UnavailableError
from callboard.models.hosted.failures import Failure
from callboard.models.hosted.history import UserTurn
from callboard.models.hosted.parts import Part
from callboard.models.hosted.prices import Tokens
from callboard.models.hosted.protocols.base import Exchange, count, merged, string
from callboard.models.messages import Json

# Gemini refuses a call without a signature, and takes this for one that it did not make.
UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()

_SIGNATURE = "thoughtSignature"
_REFUSALS = ("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED", "SPII", "ARMOR", "ESCALATION")
_MISHAPS = ("MALFORMED", "TOOL_CALL", "OTHER")  # another try usually goes better


class GeminiExchange(Exchange):
    def path(self) -> str:
        """Always v1beta, which alone has the aliases such as gemini-flash-latest."""
        name = self.endpoint.model
        if not name.startswith(("models/", "tunedModels/")):
            name = f"models/{name}"
        method = "streamGenerateContent?alt=sse" if self.stream else "generateContent"
        return f"/v1beta/{quote(name)}:{method}"

    def headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def body(self) -> Json:
        shaping, tools = self.shaping, self.tools("parametersJsonSchema")
        config = {
            "responseMimeType": "application/json" if shaping.schema or shaping.json_mode else None,
            "responseJsonSchema": shaping.schema,
            "stopSequences": self.stop or None,
            "temperature": self.options.temperature,
            "maxOutputTokens": self.options.max_tokens,
        }
        return {
            "contents": [_user(turn) if isinstance(turn, UserTurn) else _model(turn) for turn in self.turns],
            "systemInstruction": {"parts": [{"text": shaping.system}]} if shaping.system else None,
            "tools": [{"functionDeclarations": tools}] if tools else None,
            "generationConfig": merged({}, config) or None,
        }

    def read_whole(self, reply: Json) -> None:
        self.read_event(reply)
        self.complete = self.complete or bool(reply.get("candidates"))

    def read_event(self, event: Json) -> None:
        if blocked := (event.get("promptFeedback") or {}).get("blockReason"):
            raise Failure(RefusalError, f"The provider blocked the prompt ({blocked})")
        candidate: Json = next((each for each in event.get("candidates") or () if not each.get("index")), {})
        self._read_finish(string(candidate.get("finishReason")), string(candidate.get("finishMessage")))
        for piece in (candidate.get("content") or {}).get("parts") or ():
            self._read_part(piece)

    def read_end(self) -> None:
        for part in self.parts:
            if part.native.get("thought") and "text" in part.native:
                part.native = part.native | {"text": part.text}

    def _read_part(self, piece: Json) -> None:
        signed = {_SIGNATURE: piece[_SIGNATURE]} if piece.get(_SIGNATURE) else {}
        if call := piece.get("functionCall"):
            name, id_ = string(call.get("name")), string(call.get("id"))
            self.add(Part("call", "", signed, name, id_, call.get("args")))
        elif "text" not in piece:
            if "inlineData" not in piece:  # generated media has no place in a message
                self.add(Part("block", native=piece))
        elif piece.get("thought"):
            thought = self._continued(Part("block", native={"text": "", "thought": True, **signed}))
            thought.text += piece["text"]
        else:
            self.write(self._continued(Part("text", native=signed)), string(piece["text"]))

    def _continued(self, part: Part) -> Part:
        """Streamed pieces of one text are joined, but a signed part stays by itself."""
        last = self.parts[-1] if self.parts else None
        if last and (last.kind, last.native) == (part.kind, part.native) and _SIGNATURE not in part.native:
            return last
        return self.add(part)

    def _read_finish(self, reason: str, detail: str) -> None:
        if reason in ("", "FINISH_REASON_UNSPECIFIED"):
            return
        if reason not in ("STOP", "MAX_TOKENS", "CONTINUATION"):
            kind: type[ModelError] = ModelError
            if any(word in reason for word in _REFUSALS):
                kind = RefusalError
            elif any(word in reason for word in _MISHAPS):
                kind = UnavailableError
            raise Failure(kind, f"The reply ended with {reason}" + (f": {detail}" if detail else ""))
        self.truncated, self.complete = reason != "STOP", True

    def read_usage(self, value: Json) -> None:
        """Google leaves out a count that is zero."""
        usage = value.get("usageMetadata")
        if (prompt := count(usage, "promptTokenCount")) is None:
            return
        thoughts = count(usage, "thoughtsTokenCount") or 0
        self.tokens = Tokens(
            input=prompt + (count(usage, "toolUsePromptTokenCount") or 0),
            output=(count(usage, "candidatesTokenCount") or 0) + thoughts,
            cached=count(usage, "cachedContentTokenCount") or 0,
            reasoning=thoughts,
        )


def _user(turn: UserTurn) -> Json:
    pieces: list[Json] = []
    for call, result in turn.results:
        response = {"error" if result.is_error else "output": result.text}
        pieces.append({"functionResponse": {"id": call.id, "name": call.name, "response": response}})
    pieces += ({"inlineData": {"mimeType": file.media_type, "data": file.data}} for file in turn.files)
    return {"role": "user", "parts": [*pieces, {"text": turn.text}] if turn.text else pieces}


def _model(parts: list[Part]) -> Json:
    pieces: list[Json] = []
    first_call = next((part for part in parts if part.kind == "call"), None)
    for part in parts:
        if part.kind == "call":
            call = {"functionCall": {"id": part.id, "name": part.name, "args": part.arguments}}
            pieces.append(call | ({_SIGNATURE: UNSIGNED} if part is first_call else {}) | part.native)
        elif part.kind == "text" and (part.text or part.native):
            pieces.append({"text": part.text, **part.native})
        elif part.native:
            pieces.append(part.native)
    return {"role": "model", "parts": pieces}
