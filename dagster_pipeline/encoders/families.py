"""The tokenizer families that can be named together with a bare vocabulary file."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dagster_pipeline.errors import TokenizerError, TokenloomError, suggest
from dagster_pipeline.extras import require


class Family(NamedTuple):
    """A class, the usual names of its files with the vocabulary first, and its departures from the class's defaults."""

    class_name: str
    files: tuple[str, ...]
    defaults: Mapping[str, Any] = {}


_BPE = ("vocab.json", "merges.txt")
_BERT = Family("BertTokenizer", ("vocab.txt",))
_ROBERTA = Family("RobertaTokenizer", _BPE)
_OPT = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>", "add_bos_token": True}

FAMILIES: dict[str, Family] = {
    "bart": _ROBERTA,
    "basic": Family("BasicTokenizer", ("vocab.txt",)),
    "bert": _BERT,
    "chatglm": Family("ChatGLMTokenizer", ("ice_text.model",)),
    "codegen": Family("CodeGenTokenizer", _BPE),
    "ernie": _BERT,
    "gpt": Family("OpenAIGPTTokenizer", _BPE),
    "gpt2": Family("GPT2Tokenizer", _BPE),
    "longformer": _ROBERTA,
    "luke": Family("LukeTokenizer", (*_BPE, "entity_vocab.json")),
    "megatronbert": _BERT,
    "mobilebert": _BERT,
    "nezha": _BERT,
    "opt": Family("GPT2Tokenizer", _BPE, _OPT),
    "roberta": _ROBERTA,
    "t5": Family("T5Tokenizer", ("spiece.model",)),
    "tinybert": _BERT,
    "uie": _BERT,
    "xlm": Family("XLMTokenizer", _BPE),
}


def find_family(name: str) -> Family:
    """The family called `name`, which may be spelled as `MegatronBertTokenizer` or `megatron-bert` too."""
    key = re.sub(r"[-_ ]|tokenizer$", "", name.lower())
    if key not in FAMILIES:
        raise TokenizerError(f"There is no tokenizer family '{name}'. {suggest(key, FAMILIES)}")
    return FAMILIES[key]


def load_family(family: str, path: str, **options: Any) -> Any:
    """A `transformers` tokenizer from a vocabulary file, a folder or a model's name. `options` go to its class."""
    import transformers

    chosen = find_family(family)
    return getattr(transformers, chosen.class_name).from_pretrained(path, **{**chosen.defaults, **options})
