"""The encoder-decoder under every text task, with its label-free objectives and its side of the probe set."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn import functional as F

from flight.core.logits import decisive
from flight.errors import check_choice, check_count
from flight.models.base import MakeOptimizer
from flight.models.multitask import contrast_head
from flight.models.optimizer import Optimizer
from flight.text.bert import Bert
from flight.text.corruption import mask_spans, mask_tokens, shuffle_sentences
from flight.text.examples import Batch, padded


class TextModel(LightningModule):
    """The model of Dong et al. (2022), less the task's head, which a subclass adds last.

    It trains on its task while `objective` is None, and otherwise on the one of `objectives` so named.

    Args:
        task_name: Scores are also averaged over the clients that have the same one.
        dropout: In the heads. The encoder and the decoder keep the checkpoint's.
        probe_tokens: The longest item of the synthetic set. By default the inputs are not cut.
    """

    objectives = ("mlm", "denoising")
    shared_modules = ("seq2seq.encoder",)
    _finite = True
    assign_modules = ("pooler", "seq2seq.decoder", "mlm_head")

    def __init__(
        self,
        bert: Bert,
        *,
        task_name: str = "text",
        optimizer: MakeOptimizer | None = None,
        dropout: float = 0.1,
        probe_tokens: int | None = None,
    ) -> None:
        super().__init__()
        if probe_tokens is not None:
            check_count("model.probe_tokens", probe_tokens, 2)
        self.vocabulary = bert.vocabulary
        self.width: int = bert.config.hidden_size
        self.seq2seq = bert.encoder_decoder()
        self.pooler = bert.pooler()
        self.mlm_head = bert.mlm_head()
        self.contrast_head = contrast_head(self.width, dropout)
        self.task_name = task_name
        self.make_optimizer = optimizer or Optimizer("adamw", lr=5e-4, weight_decay=0.01)
        self.probe_tokens = probe_tokens
        self.objective: str | None = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters())

    def task_loss(self, batch: Batch) -> Tensor:
        """Return the loss of the model's own task. `training_step` calls it unless `ATC` has assigned an objective.

        Args:
            batch: A batch from the task's data set.
        """
        raise NotImplementedError

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self.objective is None:
            loss = self.task_loss(batch)
        else:
            check_choice("objective", self.objective, self.objectives)
            loss = self._mlm(batch) if self.objective == "mlm" else self._denoising(batch)
        self.log("train/loss", loss, batch_size=len(batch["text"]))
        return loss

    def states(self, ids: Tensor, segments: Tensor | None = None) -> Tensor:
        """Return the output of the encoder's last layer, of shape (batch, length, width).

        Args:
            ids: The token ids, of shape (batch, length).
            segments: Each token's segment, 0 or 1, in the same shape. By default all are 0.
        """
        visible = ids != self.vocabulary.pad
        return self.seq2seq.encoder(ids, attention_mask=visible, token_type_ids=segments).last_hidden_state

    def sequence_loss(self, ids: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the decoder's cross-entropy on target texts, when it is given their true earlier tokens.

        Args:
            ids: The inputs' token ids, of shape (batch, length).
            targets: The targets' token ids, each beginning with the start marker, which is not predicted.
            smoothing: The label smoothing.
        """
        hidden = self._decode(targets[:, :-1], self.states(ids), ids != self.vocabulary.pad)
        real = targets[:, 1:] != self.vocabulary.pad
        logits = self.seq2seq.decoder.cls(hidden[real])  # the vocabulary is the costly layer, so skip padding
        return F.cross_entropy(logits, targets[:, 1:][real], label_smoothing=smoothing)

    def _decode(self, ids: Tensor, states: Tensor, visible: Tensor | None = None) -> Tensor:
        # Padding comes last, so the causal mask already hides it from every real token.
        return self.seq2seq.decoder.bert(
            ids, encoder_hidden_states=states, encoder_attention_mask=visible, use_cache=False
        ).last_hidden_state

    def _framed(self, texts: list[Tensor], first: int, last: int) -> Tensor:
        rows = (torch.cat([torch.tensor([first]), text, torch.tensor([last])]) for text in texts)
        return padded(rows, self.vocabulary.pad).to(self.device)

    def _mlm(self, batch: Batch) -> Tensor:
        ids = self._framed([text for text, _ in _texts(batch)], self.vocabulary.cls, self.vocabulary.sep)
        noisy, picked = mask_tokens(ids, self.vocabulary)
        states = self.seq2seq.encoder(noisy, attention_mask=ids != self.vocabulary.pad).last_hidden_state
        return F.cross_entropy(self.mlm_head(states[picked]), ids[picked])

    def _denoising(self, batch: Batch) -> Tensor:
        vocabulary, texts = self.vocabulary, _texts(batch)
        noisy = [mask_spans(shuffle_sentences(*text), vocabulary.mask) for text in texts]
        targets = self._framed([text for text, _ in texts], vocabulary.start, vocabulary.end)
        return self.sequence_loss(self._framed(noisy, vocabulary.cls, vocabulary.sep), targets)

    def probe_inputs(self, batch: Batch) -> Tensor:
        """Return the encoder's states of a batch. `ATC` calls it once, to blend its synthetic probe set from them.

        They have the shape (batch, length, width), with zeros under padding.

        Args:
            batch: A batch from the client's training data.
        """
        ids, segments = batch["ids"][:, : self.probe_tokens], batch.get("segments")
        states = self.states(ids, None if segments is None else segments[:, : self.probe_tokens])
        return states * (ids != self.vocabulary.pad)[..., None]

    def complete_probe(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return blended states with the likeliest token at each position. `ATC` calls it once, on the server.

        Args:
            states: The blend of the clients' `probe_inputs`, of shape (items, length, width).
        """
        return states, torch.stack([self.mlm_head(item).argmax(dim=1) for item in states])

    def represent(self, states: Tensor, ids: Tensor) -> Tensor:
        """Return the vectors that `ATC` compares between clients in its Contrast stage, of shape (items, width).

        The encoder plays no part in them, so the contrastive loss does not reach it.

        Args:
            states: The states of some items of the probe set, as `complete_probe` returned them.
            ids: The token ids of the same items.
        """
        return self.contrast_head(self._decode(ids, states)).mean(dim=1)

    def on_test_epoch_start(self) -> None:
        self.tested: list[tuple[Any, Any]] = []  # (prediction, truth) for each example
        self._finite = True

    def _note_logits(self, logits: Tensor) -> Tensor:
        """Logits (..., choices) that a prediction is about to be made from."""
        self._finite = self._finite and decisive(logits)
        return logits

    def _log_score(self, name: str, value: Tensor) -> None:
        """A model whose outputs were not finite has no score."""
        self.log(name, value if self._finite else torch.nan)


def _texts(batch: Batch) -> list[tuple[Tensor, Tensor]]:
    """Each example's tokens and their sentence numbers, on the CPU and without padding."""
    pairs = zip(batch["text"].cpu(), batch["sentences"].cpu(), strict=True)
    return [(text[sentences >= 0], sentences[sentences >= 0]) for text, sentences in pairs]
