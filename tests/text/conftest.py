import itertools

import pytest

from tests.tiny_text import save_bert, write_rows

pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from flight.text import Bert

    return Bert(save_bert(tmp_path_factory.mktemp("bert")))


@pytest.fixture
def read(tmp_path):
    """Rows from dicts, by way of a file."""
    from flight.text import read_rows

    numbers = itertools.count()
    return lambda rows: read_rows(write_rows(tmp_path / f"{next(numbers)}.jsonl", rows))
