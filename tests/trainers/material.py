"""Rows for each stage, and a tiny random model to train on them."""

import random

import torch
import transformers

from samples import chats, sentence


def documents(count, words=30):
    rng = random.Random(0)
    return [{"text": f"Note {number}. {sentence(rng, rng.randint(1, words))}"} for number in range(count)]


def pairs(count):
    return [
        {"prompt": f"Which cloth is {n}?", "chosen": f"Twill {n}, I think.", "rejected": "No."} for n in range(count)
    ]


def verdicts(count):
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if n % 2 else "rejected"], "label": bool(n % 2)}
        for n, row in enumerate(pairs(count))
    ]


ROWS = {"pt": documents, "sft": chats, "dpo": pairs, "kto": verdicts, "ppo": chats}


def tiny_model(family="llama", head=transformers.AutoModelForCausalLM, **settings):
    """For the `small_tokenizer`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = transformers.AutoConfig.for_model(family, num_key_value_heads=2, **sizes, **tokens, **settings)
    return head.from_config(config)
