"""A shard of conversations, one row at a time: its records, their renderings and what was rejected."""

import datetime
from collections.abc import Iterable, Sequence
from functools import lru_cache

import msgspec
import pyarrow as pa

from dagster_pipeline.chat.dialect import PLACEHOLDER, Dialect
from dagster_pipeline.chat.examples import Policy, Rendering, Unusable, prepare
from dagster_pipeline.chat.marking import Conversation
from dagster_pipeline.chat.shapes import Shapes
from dagster_pipeline.chat.template import ChatTemplate, Refused
from dagster_pipeline.chat.tracing import Tracer
from dagster_pipeline.errors import BadRow
from dagster_pipeline.records import Record
from dagster_pipeline.rejects import Kind, Reject, excerpt
from dagster_pipeline.tokenizer.loaded import Tokenizer
from dagster_pipeline.tokenizing.drafts import Draft, encode_drafts
from dagster_pipeline.tokenizing.media import check_placeholders, expand
from dagster_pipeline.tokenizing.options import Options

_READ = ("messages", "rejected", "tools", "template_args", "media")


class Shard:
    """Only the rows that are asked for become Python objects. A row keeps the first reason that it is rejected for."""

    def __init__(self, records: pa.Table, tokenizer: Tokenizer, options: Options) -> None:
        self.records, self.tokenizer, self.options = records, tokenizer, options
        self.reasons: dict[int, tuple[Kind, str]] = {}
        settings, drop = options.settings, tuple(options.settings.drop)
        if options.stage == "sft":
            self.policy = Policy(settings.train_on, settings.turns, drop, settings.default_system)
        else:
            self.policy = Policy(
                None if options.stage == "ppo" else "last_turn", "whole", drop, settings.default_system
            )
        self._args = msgspec.json.encode(settings.template_args)
        self._control_tokens = frozenset(tokenizer.facts.control_tokens)
        self._decoded: dict[int, Record] = {}

    def decode(self, rows: Iterable[int]) -> list[Record]:
        rows = list(rows)
        if new := sorted(set(rows) - self._decoded.keys()):
            filled = [name for name in _READ if self.records[name].null_count < len(self.records)]
            values = self.records.select(filled).take(new).to_pylist()
            self._decoded.update(zip(new, msgspec.convert(values, list[Record]), strict=True))
        return [self._decoded[row] for row in rows]

    def shapes(self, record: Record, policy: Policy | None = None) -> Shapes:
        args = (self._args, record.template_args)
        tracer = _tracer(self.tokenizer.template, self._control_tokens, args, self.options.date, bool(record.media))
        return _shapes(tracer, policy or self.policy)

    def render(self, record: Record, conversation: Conversation, policy: Policy | None = None) -> list[Rendering]:
        """The examples of one of a record's conversations, ready to encode. Raises BadRow."""
        if record.media or self.tokenizer.facts.has_processor:
            check_placeholders(conversation, record.media or [], self.tokenizer)
        examples = self.shapes(record, policy).render(conversation)
        if self.options.settings.control_tokens == "parse":
            examples = [example._replace(literals=()) for example in examples]
        if not record.media:
            return examples
        for example in examples:  # each one gets all of the row's media paths in the output
            shown = prepare(conversation, policy or self.policy).messages[: example.length]
            if sum(len(PLACEHOLDER.findall(message.content)) for message in shown) < len(record.media):
                raise Refused("one of its examples would lack some of its media; set `tokenize.turns: whole`")
        return [expand(example, record.media, self.options.media_dir or ".", self.tokenizer) for example in examples]

    def draft(self, rows: Sequence[int]) -> pa.Table:
        """The draft table of some rows."""
        drafts = []
        for row, record in zip(rows, self.decode(rows), strict=True):
            try:
                examples = [example for side in sides(record) for example in self.render(record, side)]
            except BadRow as error:
                self.reject_for(row, error)
            else:
                drafts += [Draft(row, part, example) for part, example in enumerate(examples)]
        return self.encode(drafts)

    def encode(self, drafts: Sequence[Draft]) -> pa.Table:
        table, failures = encode_drafts(drafts, self.tokenizer.engine)
        for row, error in failures.items():
            self.reject_for(row, error)
        return table

    def reject(self, rows: Iterable[int], kind: Kind, reason: str) -> None:
        for row in rows:
            self.reasons.setdefault(int(row), (kind, reason))

    def reject_for(self, row: int, error: BadRow) -> None:
        kinds: dict[type, Kind] = {Refused: "refused", Unusable: "unusable"}
        self.reject([row], kinds.get(type(error), "malformed"), str(error))

    def rejects(self) -> list[Reject]:
        rows = sorted(self.reasons)
        return [Reject(row, *self.reasons[row], _excerpt(r)) for row, r in zip(rows, self.decode(rows), strict=True)]


def sides(record: Record) -> list[Conversation]:
    """The record's conversation, and for a pair the one that ends with the rejected reply."""
    messages = record.messages or []
    other = [] if record.rejected is None else [Conversation([*messages[:-1], record.rejected], record.tools)]
    return [Conversation(messages, record.tools), *other]


@lru_cache(maxsize=64)
def _tracer(
    template: ChatTemplate,
    control_tokens: frozenset[str],
    args: tuple[bytes, str | None],
    date: datetime.date,
    media: bool,
) -> Tracer:
    """`args` are the settings' template arguments and the row's, as JSON."""
    merged = msgspec.json.decode(args[0]) | msgspec.json.decode(args[1] or "{}")
    return Tracer(Dialect(template, merged, date, media), control_tokens)


@lru_cache(maxsize=64)
def _shapes(tracer: Tracer, policy: Policy) -> Shapes:
    return Shapes(tracer, policy)


def _excerpt(record: Record) -> str:
    return excerpt(" | ".join(f"{message.role}: {excerpt(message.content)}" for message in (record.messages or [])[:8]))
