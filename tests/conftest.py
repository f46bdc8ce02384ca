"""Fixtures that tests of several parts share."""

import pytest
from hypothesis import settings

from samples import MODEL

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    """The transformers tokenizer that ids are compared with."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)
