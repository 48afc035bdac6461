"""A type as the arguments of a tool call, which must always be an object."""

from typing import Any

from pydantic import PydanticUserError, create_model

from callboard.core.errors import CallboardError
from callboard.core.signature import schema_of
from callboard.core.values import adapter, dumps


class Shape:
    """A type with fields is used as it is. Any other is wrapped, as in `{"result": ...}`."""

    def __init__(self, annotation: Any, key: str, what: str) -> None:
        try:
            if isinstance(annotation, dict):
                raise TypeError("it is a dict")
            self.own_schema = schema_of(annotation)
        except (PydanticUserError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise CallboardError(f"{what} must be a type, such as a Pydantic model ({cause}).") from None
        self._key = None if "properties" in self.own_schema else key
        fields: dict[str, Any] = {key: annotation}
        self._type = create_model(key, **fields) if self._key else annotation
        self.schema = schema_of(self._type) if self._key else self.own_schema

    def parse(self, arguments: dict[str, Any], context: Any = None) -> Any:
        value = adapter(self._type).validate_json(dumps(arguments), context=context)
        return getattr(value, self._key) if self._key else value
