"""What every part of a recipe is built from."""

from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1)]
NonNegative = Annotated[float, Meta(ge=0)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A mapping in the recipe. A subclass's `__post_init__` raises ValueError for settings that contradict."""


def doc(text: str) -> Meta:
    """A setting's description, for the JSON Schema and the recipe reference."""
    return Meta(description=text)
