"""From one text to another, such as a summary or a question."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics.functional.text import bleu_score, rouge_score
from transformers import GenerationConfig

from flight.errors import SetupError, check_count, check_range
from flight.text.bert import Bert
from flight.text.examples import Batch, TextSet, padded
from flight.text.model import TextModel
from flight.text.rows import Row

ROUGES = ("rouge1", "rouge2", "rougeL")


class PairSet(TextSet):
    """A data set of texts with a target text each, such as a summary, for `TextGenerator`.

    Its batches hold the input `ids`, the `targets` as tokens, and the uncut targets as `references`.

    Args:
        rows: The examples of the task "generation", from `read_rows`.
        bert: The pretrained model, whose vocabulary cuts the text into tokens.
        max_tokens: The longest input of the task in tokens, markers included. Longer ones are cut.
        assign_tokens: The same limit for the label-free objectives of ATC's Assign stage. By default it is
            `max_tokens`.
        target_tokens: The longest target that is trained on, in tokens and with its markers. Longer ones are cut.
    """

    task = "generation"

    def __init__(
        self,
        rows: Sequence[Row],
        bert: Bert,
        *,
        max_tokens: int = 128,
        assign_tokens: int | None = None,
        target_tokens: int = 64,
    ) -> None:
        check_count("target_tokens", target_tokens, 3)
        bert.check_length("target_tokens", target_tokens)
        self.target_tokens = target_tokens
        super().__init__(rows, bert, max_tokens, assign_tokens)

    def _examples(self, row: Row) -> list[dict[str, Any]]:
        vocabulary, source, target = (
            self.vocabulary,
            self._tokenize(row, "source"),
            self._tokenize(row, "target"),
        )
        body = np.insert(target.ids, np.flatnonzero(np.diff(target.sentences)) + 1, vocabulary.sentence_break)
        framed = np.r_[vocabulary.start, body[: self.target_tokens - 2], vocabulary.end].astype(np.int32)
        return [
            {**self._text(source), "ids": self._input(source), "target": framed, "reference": row["target"]}
        ]

    def _collate(self, examples: list[dict[str, Any]]) -> Batch:
        return {
            "ids": padded((example["ids"] for example in examples), self.vocabulary.pad),
            "targets": padded((example["target"] for example in examples), self.vocabulary.pad),
            "references": [example["reference"] for example in examples],
        }


class TextGenerator(TextModel):
    """A text model that writes one text from another. It trains on a `PairSet`.

    It is scored in percent by the F measures `rouge1`, `rouge2` and `rougeL`, and by corpus `bleu` up to 4-grams.

    Args:
        bert: The pretrained model from which the encoder and the decoder start.
        label_smoothing: The label smoothing of the training loss.
        beams: The number of beams in decoding. With 1, decoding is greedy.
        length_penalty: Beams are compared by their log-probability divided by their length to this power.
        no_repeat_ngram: No run of this many tokens is generated twice. With 0, any may be.
        min_new_tokens: The fewest tokens that are generated.
        max_new_tokens: The most tokens that are generated.
        **options: What all text models take. `task_name` names the task, over whose clients scores are also averaged.
            `optimizer` is a function from the parameters to an optimiser, by default AdamW. `dropout` is the rate in
            the heads. `probe_tokens` is the longest item of ATC's synthetic probe set, and by default cuts nothing.
    """

    fastest_loop = "lean"

    def __init__(
        self,
        bert: Bert,
        *,
        label_smoothing: float = 0.1,
        beams: int = 1,
        length_penalty: float = 1.0,
        no_repeat_ngram: int = 0,
        min_new_tokens: int = 1,
        max_new_tokens: int = 64,
        **options: Any,
    ) -> None:
        check_range("label_smoothing", label_smoothing, 0, 1)
        check_count("beams", beams)
        check_range("length_penalty", length_penalty, 0)
        check_count("no_repeat_ngram", no_repeat_ngram, 0)
        check_count("min_new_tokens", min_new_tokens, 0)
        check_count("max_new_tokens", max_new_tokens, max(1, min_new_tokens))
        bert.check_length("max_new_tokens", max_new_tokens)
        if beams == 1 and length_penalty != 1:
            raise SetupError(
                f"length_penalty={length_penalty} does nothing with one beam: raise beams, or use 1."
            )
        super().__init__(bert, **options)
        self.label_smoothing = label_smoothing
        # Kept apart from the model's configuration, where transformers 5 refuses them.
        self.decoding = GenerationConfig(
            do_sample=False,
            num_beams=beams,
            length_penalty=float(length_penalty),
            no_repeat_ngram_size=no_repeat_ngram,
            min_new_tokens=min_new_tokens,
            max_new_tokens=max_new_tokens,
            decoder_start_token_id=self.vocabulary.start,
            eos_token_id=self.vocabulary.end,
            pad_token_id=self.vocabulary.pad,
        )

    def task_loss(self, batch: Batch) -> Tensor:
        return self.sequence_loss(batch["ids"], batch["targets"], self.label_smoothing)

    def generate(self, ids: Tensor) -> list[str]:
        """Return the text that the model writes for each input.

        Args:
            ids: The inputs' token ids, of shape (batch, length).
        """
        visible = (ids != self.vocabulary.pad).long()
        generated = self.seq2seq.generate(ids, attention_mask=visible, generation_config=self.decoding)
        return [self.vocabulary.decode(row) for row in generated.tolist()]

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        references = map(self.vocabulary.words, batch["references"])
        with self.seq2seq.decoder.cls.register_forward_hook(lambda _, __, logits: self._note_logits(logits)):
            self.tested += zip(self.generate(batch["ids"]), references, strict=True)

    def on_test_epoch_end(self) -> None:
        predictions, references = [text for text, _ in self.tested], [[text] for _, text in self.tested]
        scores = rouge_score(predictions, references, normalizer=_without_punctuation, rouge_keys=ROUGES)
        for name in ROUGES:
            self._log_score(name, 100 * scores[f"{name}_fmeasure"])
        self._log_score("bleu", 100 * bleu_score(predictions, references))


def _without_punctuation(text: str) -> str:
    """ROUGE's usual form for ASCII. That form would erase the letters of other scripts, and score them 0."""
    return re.sub(r"[\W_]+", " ", text.lower())
