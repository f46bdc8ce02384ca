"""The settings of the `encode` stage."""

from typing import Annotated

from dagster_pipeline.recipe.section import Section, doc


class Encode(Section, frozen=True, kw_only=True):
    """How the tokenizer is called on a text or a pair of texts."""

    add_special_tokens: Annotated[bool, doc("Add the tokens that the model expects around a text.")] = True
