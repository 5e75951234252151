"""A pretrained BERT, loaded once, from which every client's networks start."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import transformers
from torch import nn
from transformers.models.bert.modeling_bert import BertOnlyMLMHead, BertPooler

from flight.core.seeding import seeded
from flight.errors import SetupError
from flight.text.vocabulary import Vocabulary

PUBLISHED = "google/bert_uncased_L-2_H-128_A-2"

logger = logging.getLogger(__name__)


class Bert:
    """A pretrained BERT, loaded once, from which the text models and their data sets are built.

    What the checkpoint lacks, such as cross-attention, is drawn from torch's generator as a network is built.

    Args:
        name: The name of a BERT on the Hugging Face Hub, or a folder with its config, weights and vocabulary.
    """

    def __init__(self, name: str | os.PathLike[str] = PUBLISHED) -> None:
        self.name = name = os.path.expanduser(name)
        try:
            with _quiet(), seeded(0):
                self.config = transformers.AutoConfig.from_pretrained(name)
                if self.config.model_type != "bert":
                    raise ValueError(f"it is a {self.config.model_type} model")
                tokenizer = transformers.AutoTokenizer.from_pretrained(name)
                model, found = transformers.BertForPreTraining.from_pretrained(name, output_loading_info=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise SetupError(
                f"Cannot load model.pretrained={name}: {str(error).splitlines()[0].rstrip('.')}. "
                "Name a BERT on the Hugging Face Hub, or a folder with its config, weights and vocabulary."
            ) from error
        missing = set(found["missing_keys"])
        if lost := sorted(key for key in missing if key.startswith(("bert.embeddings.", "bert.encoder."))):
            raise SetupError(f"The checkpoint {name} lacks {lost[0]}. Use a whole BERT.")
        if any(key.startswith("cls.predictions.transform.") for key in missing):
            logger.warning(
                f"{name} has no masked-language-model head, so that head starts untrained and the synthetic "
                "set's tokens will be poor unless Assign is long. A checkpoint from pretraining has one."
            )
        self.vocabulary = Vocabulary(tokenizer, name)
        if self.vocabulary.size > self.config.vocab_size:
            raise SetupError(
                f"{name} has {self.vocabulary.size} tokens but {self.config.vocab_size} embeddings. "
                "Use the vocabulary that belongs to these weights."
            )
        self._weights = {
            key: t.float().clone() for key, t in model.state_dict().items() if key not in missing
        }

    def check_length(self, name: str, tokens: int) -> None:
        """Refuse a length for which this BERT has too few positions. This is for flight's own use.

        Args:
            name: What the message calls the setting.
            tokens: The length in tokens.
        """
        if tokens > (most := self.config.max_position_embeddings):
            raise SetupError(f"{name}={tokens}, but {self.name} has {most} positions. Use {most} or fewer.")

    def encoder_decoder(self) -> Any:
        """Return a new encoder without its pooler, joined to a separate causal decoder that has BERT's output head."""
        causal = deepcopy(self.config)
        causal.is_decoder = causal.add_cross_attention = True
        encoder = self._load(transformers.BertModel(deepcopy(self.config), add_pooling_layer=False), "bert.")
        decoder = self._load(transformers.BertLMHeadModel(causal), "")
        with _quiet():
            return transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder)

    def pooler(self) -> nn.Module:
        """Return a new copy of BERT's pooler, which maps the first token's state to a vector for the whole text."""
        return self._load(BertPooler(self.config), "bert.pooler.")

    def mlm_head(self) -> nn.Module:
        """Return a new copy of BERT's head for masked tokens, with a copy of the embeddings as its output layer."""
        head = BertOnlyMLMHead(self.config)
        head.predictions.decoder.bias = head.predictions.bias  # one tensor under two names, as in BERT
        return self._load(head, "cls.")

    def _load(self, module: nn.Module, prefix: str) -> nn.Module:
        names = [name for name in module.state_dict() if prefix + name in self._weights]
        module.load_state_dict({name: self._weights[prefix + name] for name in names}, strict=False)
        return module


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back transformers' table of missing weights, which flight checks itself, and its progress bars."""
    settings = transformers.utils.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()
