"""Headings for a table that also has columns named by the user."""

from __future__ import annotations

from collections.abc import Container


def unused(heading: str, taken: Container[str]) -> str:
    """The heading, with underscores added until it differs from those `taken`."""
    while heading in taken:
        heading += "_"
    return heading
