"""What the data sets of all text tasks have in common."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flight.core.describe import content_hash
from flight.errors import SetupError, check_count
from flight.text.bert import Bert
from flight.text.rows import Row
from flight.text.vocabulary import Tokens

Batch = dict[str, Any]
FEWEST_TOKENS = 8


def padded(sequences: Iterable[Any], value: int) -> Tensor:
    """(sequences, longest) integers."""
    rows = [torch.as_tensor(sequence, dtype=torch.long) for sequence in sequences]
    return pad_sequence(rows, batch_first=True, padding_value=value)


class TextSet:
    """Tokenised examples that serve whole batches, padded to their longest member.

    Beside its task's entries a batch has `text`, the bare tokens that the label-free objectives read, and
    `sentences`, the number of each one's sentence or -1 under padding.

    Args:
        max_tokens: The longest input of the task, markers included. Longer ones are cut.
        assign_tokens: The same for the label-free objectives. By default `max_tokens`.
    """

    task: ClassVar[str]

    def __init__(self, rows: Sequence[Row], bert: Bert, max_tokens: int, assign_tokens: int | None) -> None:
        self.max_tokens = max_tokens
        self.assign_tokens = max_tokens if assign_tokens is None else assign_tokens
        for name in ("max_tokens", "assign_tokens"):
            check_count(name, getattr(self, name), FEWEST_TOKENS)
            bert.check_length(name, getattr(self, name))
        if odd := next((row for row in rows if row.task != self.task), None):
            raise SetupError(
                f"{odd.place} is a row of {odd.task}, and {type(self).__name__} takes {self.task}."
            )
        self.vocabulary = bert.vocabulary
        self.examples = [example for row in rows for example in self._examples(row)]

    def _examples(self, row: Row) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _collate(self, examples: list[dict[str, Any]]) -> Batch:
        raise NotImplementedError

    def _tokenize(self, row: Row, key: str) -> Tokens:
        tokens = self.vocabulary.tokenize(row[key])
        if not len(tokens.ids):
            raise SetupError(
                f"{row.place}: {key} has only invisible characters. Give text, or remove the row."
            )
        return tokens

    def _text(self, tokens: Tokens) -> dict[str, np.ndarray]:
        room = self.assign_tokens - 2
        return {"text": tokens.ids[:room].copy(), "sentences": tokens.sentences[:room].copy()}

    def _input(self, tokens: Tokens) -> np.ndarray:
        return np.r_[self.vocabulary.cls, tokens.ids[: self.max_tokens - 2], self.vocabulary.sep].astype(
            np.int32
        )

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.examples[index]

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        """Join examples into a batch, padded to its longest member. It is the `collate_fn` for a DataLoader.

        Args:
            examples: Items of this data set.
        """
        return {
            "text": padded((example["text"] for example in examples), self.vocabulary.pad),
            "sentences": padded((example["sentences"] for example in examples), -1),
            **self._collate(examples),
        }

    def get_batch(self, indices: Tensor) -> Batch:
        """Return a whole batch at once. flight calls it for each batch, instead of reading items.

        Args:
            indices: A tensor with the examples' places in this data set.
        """
        return self.collate([self.examples[index] for index in indices.tolist()])

    def fingerprint(self) -> str:
        """Return a hash of the tokenised examples, by which a run knows its data again."""
        return content_hash(
            self.max_tokens, *(part for example in self.examples for part in example.values())
        )
