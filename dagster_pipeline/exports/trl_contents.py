"""What the conversations of an output hold, which decides the columns that TRL gets."""

from msgspec import Struct

from dagster_pipeline.exports.converted import Conversion
from dagster_pipeline.recipe.tokenizing import Stage
from dagster_pipeline.storage.store import Store, Unit

AS_TEXT = {"sanitize_control_tokens": True}  # how `apply_chat_template` is told to keep spelled tokens as text

_MESSAGE_EXTRAS = ("reasoning", "tool_calls", "tool_call_id", "name")


class Contents(Struct, frozen=True):
    """What the rows of the whole output have, as all its files must have the same columns.

    `extras` is whether a message has more than a role and content, and `literals` whether one spells a control token.
    """

    extras: bool
    tools: bool
    template_args: bool
    literals: bool


class Survey(Conversion, frozen=True):
    stage: Stage

    def run(self, store: Store) -> Unit:
        sides = ["messages.list.element"] + ["rejected"] * (self.stage != "ppo")
        table = self.table(store, [f"{s}.{f}" for s in sides for f in _MESSAGE_EXTRAS] + ["tools", "template_args"])
        messages = [table["messages"].combine_chunks().flatten(), *[table["rejected"] for _ in sides[1:]]]
        found = {"extras": [field for side in messages for field in side.flatten()]}
        found |= {name: [table[name]] for name in ("tools", "template_args")}
        return Unit({}, {name: any(c.null_count < len(c) for c in columns) for name, columns in found.items()})
