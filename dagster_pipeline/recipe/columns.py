"""The settings that say which raw field holds each part of a record."""

from typing import Annotated, Literal

from dagster_pipeline.recipe.section import Section, doc

Format = Literal["auto", "alpaca", "sharegpt", "openai", "prompt_completion", "text"]

USUAL_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}


class Columns(Section, frozen=True, kw_only=True):
    """A part that is not named here is looked for under its usual names, in any letter case."""

    prompt: Annotated[str | None, doc("The user's request (`instruction`, `prompt`).")] = None
    query: Annotated[str | None, doc("Text that follows the request on a new line (`input`).")] = None
    response: Annotated[str | None, doc("The reply (`output`, `completion`, `response`).")] = None
    history: Annotated[str | None, doc("Earlier [user, assistant] pairs.")] = None
    system: Annotated[str | None, doc("The system text.")] = None
    messages: Annotated[str | None, doc("The conversation (`messages`, `conversations`).")] = None
    tools: Annotated[str | None, doc("The tools on offer.")] = None
    chosen: Annotated[str | None, doc("The better reply of a pair.")] = None
    rejected: Annotated[str | None, doc("The worse reply of a pair.")] = None
    label: Annotated[str | None, doc("Whether the reply is good, for kto (`label`, `kto_tag`).")] = None
    text: Annotated[str | None, doc("The document, for pt and encode.")] = None
    text_pair: Annotated[str | None, doc("The second text, for encode.")] = None
    entity_spans: Annotated[str | None, doc("Character spans of entities, for encode with LUKE.")] = None
    images: Annotated[str | None, doc("Paths of images.")] = None
    videos: Annotated[str | None, doc("Paths of videos.")] = None
    audios: Annotated[str | None, doc("Paths of audio files.")] = None
    only: Annotated[bool, doc("Read the named parts alone, and look for no others.")] = False


class Tags(Section, frozen=True, kw_only=True):
    """The usual keys (`role` and `content`, `from` and `value`) and role names need no setting."""

    role: Annotated[str | None, doc("The key of a message's role.")] = None
    content: Annotated[str | None, doc("The key of a message's text.")] = None
    roles: Annotated[
        dict[str, Literal["system", "user", "assistant", "tool", "function_call"]],
        doc("What each other role name means, such as `{customer: user}`."),
    ] = {}
