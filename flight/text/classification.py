"""One label for each text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_accuracy

from flight.errors import check_count
from flight.text.bert import Bert
from flight.text.examples import Batch, TextSet, padded
from flight.text.model import TextModel
from flight.text.rows import Row


class LabelledSet(TextSet):
    """A data set of texts with one label each, for `TextClassifier`. Its batches hold `ids` and `labels`.

    Args:
        rows: The examples of the task "classification", from `read_rows`.
        bert: The pretrained model, whose vocabulary cuts the text into tokens.
        max_tokens: The longest input of the task in tokens, markers included. Longer ones are cut.
        assign_tokens: The same limit for the label-free objectives of ATC's Assign stage. By default it is
            `max_tokens`.
    """

    task = "classification"

    def __init__(
        self, rows: Sequence[Row], bert: Bert, *, max_tokens: int = 128, assign_tokens: int | None = None
    ) -> None:
        super().__init__(rows, bert, max_tokens, assign_tokens)

    def _examples(self, row: Row) -> list[dict[str, Any]]:
        tokens = self._tokenize(row, "text")
        return [{**self._text(tokens), "ids": self._input(tokens), "label": row["label"]}]

    def _collate(self, examples: list[dict[str, Any]]) -> Batch:
        return {
            "ids": padded((example["ids"] for example in examples), self.vocabulary.pad),
            "labels": torch.tensor([example["label"] for example in examples]),
        }


class TextClassifier(TextModel):
    """A text model with a linear head on the pooled first token. It trains on a `LabelledSet`.

    It is scored by its accuracy `top1`, in percent.

    Args:
        bert: The pretrained model from which the encoder and the decoder start.
        classes: The number of classes. Labels count from 0.
        dropout: The dropout rate in the heads. The encoder and the decoder keep the checkpoint's.
        **options: What all text models take. `task_name` names the task, over whose clients scores are also averaged.
            `optimizer` is a function from the parameters to an optimiser, by default AdamW. `dropout` is the rate in
            the heads. `probe_tokens` is the longest item of ATC's synthetic probe set, and by default cuts nothing.
    """

    fastest_loop = "lean"

    def __init__(self, bert: Bert, classes: int, *, dropout: float = 0.1, **options: Any) -> None:
        check_count("classes", classes, 2)
        super().__init__(bert, dropout=dropout, **options)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(self.width, classes))
        self.classes = classes

    def forward(self, ids: Tensor) -> Tensor:
        """Return the logits, of shape (batch, classes).

        Args:
            ids: The token ids, of shape (batch, length).
        """
        return self.head(self.pooler(self.states(ids)))

    def task_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self(batch["ids"]), batch["labels"])

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        logits = self._note_logits(self(batch["ids"]))
        self.tested += zip(logits.argmax(dim=1).tolist(), batch["labels"].tolist(), strict=True)

    def on_test_epoch_end(self) -> None:
        predictions, labels = torch.tensor(self.tested).T
        self._log_score("top1", 100 * multiclass_accuracy(predictions, labels, self.classes, average="micro"))
