"""Attached files as the values of an event's or a new case's fields."""

from collections.abc import Sequence

from callboard.core.errors import CallboardError
from callboard.core.records import Artifact
from callboard.core.values import jsonable
from callboard.sop.fields import holds_files
from callboard.sop.reading import Json


def filled(owner: str, artifacts: Sequence[Artifact], listed: dict[str, Json]) -> Json:
    """Files fill the fields of type `file` in order, and one of type `list[file]` takes the rest."""
    files, values = jsonable(list(artifacts), "The files"), Json()
    for name, schema in listed.items():
        if files and (kind := holds_files(name, schema)):
            values[name], files = (files[0], files[1:]) if kind is dict else (files, [])
    if files:
        raise CallboardError(
            f"{owner} has no field for {files[0]['name']}. It needs one of type file or list[file]."
        )
    return values
