"""From text to a BERT checkpoint's tokens and back."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flight.errors import SetupError

_SENTENCE_BREAK = re.compile(r"[.!?][\"'”’)]*\s+|[。！？]")


@dataclass(frozen=True)
class Tokens:
    """A text without markers. Each token has its id, its (first, past last) character and its sentence."""

    ids: np.ndarray
    spans: np.ndarray
    sentences: np.ndarray


class Vocabulary:
    """A WordPiece tokenizer, whose first three unused entries mark start, end and sentence break."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        entries = tokenizer.get_vocab()
        unused = sorted(number for entry, number in entries.items() if re.fullmatch(r"\[unused\d+\]", entry))
        if len(unused) < 3:
            raise SetupError(
                f"The vocabulary of {name} has {len(unused)} entries like [unused0], and markers need 3. "
                "Check that its vocab.txt or tokenizer.json is there, or use another BERT."
            )
        self.start, self.end, self.sentence_break = unused[:3]
        self.pad, self.mask = tokenizer.pad_token_id, tokenizer.mask_token_id
        self.cls, self.sep = tokenizer.cls_token_id, tokenizer.sep_token_id
        self.size = max(entries.values()) + 1
        self.markers = torch.tensor([*unused[:3], self.pad, self.mask, self.cls, self.sep])
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Vocabulary":
        return self  # nothing changes it, and every client's module would copy the tokenizer

    def tokenize(self, text: str) -> Tokens:
        self._tokenizer.encode_special_tokens = True  # a "[SEP]" in the user's text is only text
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        spans = np.array(encoded.offsets, dtype=np.int32).reshape(-1, 2)
        breaks = [found.end() for found in _SENTENCE_BREAK.finditer(text)]
        sentences = np.searchsorted(breaks, spans[:, 0], side="right").astype(np.int32)
        return Tokens(np.array(encoded.ids, dtype=np.int32), spans, sentences)

    def words(self, text: str) -> str:
        """The text as the model sees it: in its case, with spaces around punctuation, but no word unknown."""
        normal = self._tokenizer.normalizer.normalize_str(text)
        return " ".join(word for word, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(normal))

    def decode(self, ids: Iterable[int]) -> str:
        """Generated tokens, without markers, in the form of `words`."""
        markers = set(self.markers.tolist())
        pieces = [self._tokenizer.id_to_token(number) or "" for number in ids if number not in markers]
        return "".join(piece[2:] if piece.startswith("##") else f" {piece}" for piece in pieces).strip()
