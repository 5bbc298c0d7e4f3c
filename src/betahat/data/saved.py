"""Checked access to a saved document, which may be damaged or written by a stranger."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from betahat import __version__
from betahat.arrays import Array, frozen
from betahat.data.write import PathLike, write_text
from betahat.errors import BetahatError
from betahat.notes import Advice, Note

T = TypeVar("T")

FORMAT = "betahat"
VERSION = 2
# Version 1 saved a note as its sentences alone. These are the openings of those that had effects.
_VERSION_1_NOTES = {
    "A search chose these terms on these same rows": "searched",
    "The two-way clustered covariance had negative eigenvalues": "clipped_covariance",
}
_NOTE_FIELDS = ("code", "text", "remedy", "typed")


class DamageError(Exception):
    """A part of a saved document is absent or has the wrong form."""


class Saved:
    """One JSON object. Each accessor returns a field of the stated form or raises `DamageError`."""

    def __init__(self, fields: Any, name: str = "the file") -> None:
        if not isinstance(fields, dict):
            raise DamageError(f"{name} is not an object")
        self._fields = fields

    def __contains__(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def names(self) -> list[str]:
        return list(self._fields)

    def get(self, name: str, kind: type[T]) -> T:
        value = self._fields.get(name)
        if type(value) is not kind:
            raise DamageError(f"`{name}` is absent or malformed")
        if isinstance(value, str):
            value.encode()  # JSON can spell half of a surrogate pair
        return value

    def part(self, name: str) -> Saved:
        return Saved(self._fields.get(name), f"`{name}`")

    def parts(self, name: str) -> list[Saved]:
        return [Saved(item, f"an item of `{name}`") for item in self.get(name, list)]

    def texts(self, name: str) -> tuple[str, ...]:
        return tuple(Saved({name: item}).get(name, str) for item in self.get(name, list))

    def notes(self, name: str) -> tuple[Note, ...]:
        return tuple(map(_note, self.get(name, list)))

    def number(self, name: str, *, finite: bool = True) -> float:
        return float(self.array(name, finite=finite))

    def array(self, name: str, *shape: int | None, finite: bool = True) -> Array:
        """Numbers of this shape, in which None stands for any length."""
        try:
            values = np.array(self._fields[name], float)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise DamageError(f"`{name}` is absent or is not made of numbers") from None
        if not values.size and len(shape) > values.ndim:
            values = values.reshape([0, *(length or 0 for length in shape[1:])])
        fits = len(shape) == values.ndim and all(
            length in (None, found) for length, found in zip(shape, values.shape, strict=True)
        )
        check_field(fits and (not finite or np.isfinite(values).all()), name)
        return frozen(values)


def _note(item: Any) -> Note:
    if isinstance(item, str):
        codes = (code for opening, code in _VERSION_1_NOTES.items() if item.startswith(opening))
        item = {"code": next(codes, "saved"), "text": item, "remedy": "", "typed": ""}
    code, text, *remedy = (Saved(item, "a note").get(name, str) for name in _NOTE_FIELDS)
    return Note(code, text, Advice(*remedy))


def check_field(condition: Any, name: str) -> None:
    """Refuse a saved file as damaged unless its field `name` meets the condition."""
    if not condition:
        raise DamageError(f"`{name}` does not agree with the rest")


def _encodable(value: Any) -> Any:
    """JSON has no NaN or infinity, so those are written as text."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist() if np.isfinite(value).all() else _encodable(value.tolist())
    if isinstance(value, Note):
        parts = value.code, value.text, value.remedy, value.remedy.typed
        return dict(zip(_NOTE_FIELDS, parts, strict=True))
    if isinstance(value, dict):
        return {name: _encodable(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_encodable(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_document(path: PathLike, model: str, fields: dict[str, Any]) -> None:
    """Write a model of the named kind, one field to a line."""
    header = {"format": FORMAT, "version": VERSION, "written_by": __version__, "model": model}
    lines = (
        f" {json.dumps(name)}: {json.dumps(_encodable(value), ensure_ascii=False)}"
        for name, value in (header | fields).items()
    )
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def read_document(path: PathLike, build: Callable[[Saved], T]) -> T:
    """Build a model from a saved document. Any fault in it becomes one clear error."""
    if not isinstance(path, (str, os.PathLike)):
        raise BetahatError(f"Give the path of a saved fit, not a {type(path).__name__}.")
    name = os.fspath(path)
    try:
        content = Path(name).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BetahatError(
            f"The saved fit `{name}` cannot be read: {cause}. Check the path."
        ) from None
    try:
        document = Saved(json.loads(content))
        check_field(document.get("format", str) == FORMAT, "format")
        if (version := document.get("version", int)) <= VERSION:
            check_field(version >= 1, "version")
            with np.errstate(all="ignore"):
                return build(document)
    except (DamageError, ValueError, RecursionError, OverflowError) as error:
        cause = "it is not complete JSON" if isinstance(error, json.JSONDecodeError) else error
        raise BetahatError(
            f"`{name}` is damaged or is not a saved fit: {str(cause).splitlines()[0].rstrip('.')}. "
            "Fit the model and save it again."
        ) from None
    raise BetahatError(
        f"`{name}` has format version {version}, and this betahat reads up to {VERSION}. "
        "Upgrade betahat."
    )
