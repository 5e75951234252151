"""Extractive question answering: the answer is a span of the context."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.functional.text import squad

from flight.errors import SetupError, check_count
from flight.text.bert import Bert
from flight.text.examples import Batch, TextSet, padded
from flight.text.model import TextModel
from flight.text.rows import Row

CANDIDATES = 20  # the best starts, and the best ends, of a window


class AnswerSet(TextSet):
    """A data set for `QuestionAnswerer`, in which each question is put before overlapping windows of its context.

    In a batch, `ids`, `segments` and `spans` have a row for each window, and `windows` says how many belong to each
    example. `spans` gives each token's characters in the context, or -1.

    Args:
        rows: The examples of the task "question_answering", from `read_rows`.
        bert: The pretrained model, whose vocabulary cuts the text into tokens.
        training: If true, an example is one window, with the `positions` of the answer's two ends. Otherwise it is a
            question with all its windows, which are chosen without looking at the answer, as scoring needs.
        max_tokens: The length of a window in tokens, markers included. A question gets at most half of it.
        assign_tokens: The longest input of the label-free objectives of ATC's Assign stage. By default it is
            `max_tokens`.
        stride: The tokens from the start of one window to the next, or fewer if that would leave a gap.
        all_windows: Whether to train on every window, with the first token as the answer if it holds none. By default
            only the window in which the answer is most central is used.
    """

    task = "question_answering"

    def __init__(
        self,
        rows: Sequence[Row],
        bert: Bert,
        *,
        training: bool,
        max_tokens: int = 128,
        assign_tokens: int | None = None,
        stride: int = 64,
        all_windows: bool = False,
    ) -> None:
        check_count("stride", stride)
        self.training, self.stride, self.all_windows = training, stride, all_windows
        super().__init__(rows, bert, max_tokens, assign_tokens)

    def _examples(self, row: Row) -> list[dict[str, Any]]:
        vocabulary, context = self.vocabulary, self._tokenize(row, "context")
        question = self._tokenize(row, "question").ids[: self.max_tokens // 2 - 2]
        lead = np.r_[vocabulary.cls, question, vocabulary.sep]
        room = self.max_tokens - len(lead) - 1
        step = min(self.stride, room)
        starts = list(range(0, max(len(context.ids) - room, 0) + step, step))

        def example(chosen: list[int], **entries: Any) -> dict[str, Any]:
            ids = [np.r_[lead, context.ids[at : at + room], vocabulary.sep].astype(np.int32) for at in chosen]
            return {**self._text(context), "ids": ids, "lead": len(lead), **entries}

        if not self.training:
            around = ((len(lead), 1), (0, 0))
            spans = [np.pad(context.spans[at : at + room], around, constant_values=-1) for at in starts]
            return [example(starts, spans=spans, context=row["context"], answer=row["answer"])]
        first, last = _answer_tokens(row, context.spans, room)
        holding = [at for at in starts if at <= first and last < at + room]
        if not holding:  # the answer lies across the edge of every window
            holding = [max(0, first - (room - (last - first + 1)) // 2)]
            starts += holding
        if not self.all_windows:
            starts = [max(holding, key=lambda at: min(first - at, at + room - 1 - last))]
        inside = {at: [first - at + len(lead), last - at + len(lead)] for at in holding}
        return [example([at], positions=inside.get(at, [0, 0])) for at in starts]

    def _collate(self, examples: list[dict[str, Any]]) -> Batch:
        ids = padded((window for example in examples for window in example["ids"]), self.vocabulary.pad)
        leads = torch.tensor([example["lead"] for example in examples for _ in example["ids"]])
        segments = (torch.arange(ids.shape[1]) >= leads[:, None]) & (ids != self.vocabulary.pad)
        batch: Batch = {"ids": ids, "segments": segments.long()}
        if self.training:
            return batch | {"positions": torch.tensor([example["positions"] for example in examples])}
        return batch | {
            "spans": padded((window for example in examples for window in example["spans"]), -1),
            "windows": [len(example["ids"]) for example in examples],
            "contexts": [example["context"] for example in examples],
            "answers": [example["answer"] for example in examples],
        }


def _answer_tokens(row: Row, spans: np.ndarray, room: int) -> tuple[int, int]:
    start = row["answer_start"]
    covered = np.flatnonzero((spans[:, 1] > start) & (spans[:, 0] < start + len(row["answer"])))
    if not 0 < len(covered) <= room:
        raise SetupError(
            f"{row.place}: the answer has {len(covered)} tokens, and a window has room for 1 to {room}. "
            "Raise max_tokens, or remove the row."
        )
    return int(covered[0]), int(covered[-1])


def best_span(logits: Tensor, spans: Tensor, longest: int) -> tuple[int, int]:
    """The characters of the best-scoring span in any window, or (0, 0) if no candidates make a span.

    `logits` (start, end) and `spans` (first, past last character; -1 outside the context) are
    (windows, length, 2).
    """
    scores, tokens = logits.masked_fill(spans < 0, -torch.inf).topk(min(CANDIDATES, logits.shape[1]), dim=1)
    lengths = tokens[:, None, :, 1] - tokens[:, :, None, 0] + 1
    totals = scores[:, :, None, 0] + scores[:, None, :, 1]
    totals = totals.masked_fill((lengths < 1) | (lengths > longest), -torch.inf)
    if totals.max() == -torch.inf:
        return 0, 0
    window, start, end = map(int, np.unravel_index(int(totals.argmax()), totals.shape))
    return int(spans[window, tokens[window, start, 0], 0]), int(spans[window, tokens[window, end, 1], 1])


class QuestionAnswerer(TextModel):
    """A text model that answers a question with a span of its context. It trains on an `AnswerSet`.

    It is scored by SQuAD's `exact_match` and `f1`, in percent.

    Args:
        bert: The pretrained model from which the encoder and the decoder start.
        answer_tokens: The length in tokens of the longest answer that it may predict.
        **options: What all text models take. `task_name` names the task, over whose clients scores are also averaged.
            `optimizer` is a function from the parameters to an optimiser, by default AdamW. `dropout` is the rate in
            the heads. `probe_tokens` is the longest item of ATC's synthetic probe set, and by default cuts nothing.
    """

    fastest_loop = "lean"

    def __init__(self, bert: Bert, *, answer_tokens: int = 30, **options: Any) -> None:
        check_count("answer_tokens", answer_tokens)
        if bert.config.type_vocab_size < 2:
            raise SetupError(
                f"{bert.name} cannot tell a question from its context: use a BERT with 2 segments."
            )
        super().__init__(bert, **options)
        self.head = nn.Linear(self.width, 2)
        self.answer_tokens = answer_tokens

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        """Return each token's logits for being the answer's start and end, of shape (windows, length, 2).

        Padding gets no probability, so a loss does not depend on what else is in its batch.

        Args:
            ids: The token ids, of shape (windows, length).
            segments: A tensor of the same shape, with 1 for the context's tokens and 0 elsewhere.
        """
        logits = self.head(self.states(ids, segments)).float()
        return logits.masked_fill((ids == self.vocabulary.pad)[..., None], -torch.inf)

    def task_loss(self, batch: Batch) -> Tensor:
        if "positions" not in batch:
            raise SetupError("Training needs the answers' positions: build the AnswerSet with training=True.")
        logits = self(batch["ids"], batch["segments"])
        return F.cross_entropy(logits.transpose(1, 2).flatten(0, 1), batch["positions"].flatten())

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        if "spans" not in batch:
            raise SetupError(
                "Questions are scored on all their windows: build the AnswerSet with training=False."
            )
        size = len(batch["windows"])  # long contexts must not multiply the memory that a batch needs
        pieces = zip(batch["ids"].split(size), batch["segments"].split(size), strict=True)
        logits = torch.cat([self(*piece) for piece in pieces]).cpu().split(batch["windows"])
        for example, spans in enumerate(batch["spans"].cpu().split(batch["windows"])):
            self._note_logits(logits[example].transpose(1, 2))
            start, end = best_span(logits[example], spans, self.answer_tokens)
            self.tested.append((batch["contexts"][example][start:end], batch["answers"][example]))

    def on_test_epoch_end(self) -> None:
        numbered = [(str(number), *pair) for number, pair in enumerate(self.tested)]
        predictions = [{"id": key, "prediction_text": text} for key, text, _ in numbered]
        truths: list[dict[str, Any]] = [{"id": key, "answers": {"text": [text]}} for key, _, text in numbered]
        for name, score in squad(predictions, truths).items():
            self._log_score(name, score)
