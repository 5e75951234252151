"""The noise of the two label-free text objectives. Draws come from torch's global generator."""

import torch
from torch import Tensor

from flight.text.vocabulary import Vocabulary

PICKED = 0.15
MASKED, RANDOM = 0.8, 0.1  # of the picked tokens; the rest stay
COVERED = 0.3
MEAN_SPAN = 3.0


def mask_tokens(ids: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """BERT's masking (Devlin et al., 2019) of (batch, length): the new ids, and which positions were picked.

    If chance picks none, the likeliest is, so that the loss is defined.
    """
    ordinary = ~torch.isin(ids, vocabulary.markers.to(ids.device))
    chance, fate = torch.rand(2, *ids.shape, device=ids.device)
    chance = chance.masked_fill(~ordinary, 1)
    picked = ordinary & ((chance < PICKED) | (chance == chance.min()))
    noisy = ids.masked_fill(picked & (fate < MASKED), vocabulary.mask)
    return torch.where(picked & (fate >= 1 - RANDOM), torch.randint_like(ids, vocabulary.size), noisy), picked


def shuffle_sentences(ids: Tensor, sentences: Tensor) -> Tensor:
    """One text's tokens with its sentences in random order. `sentences` numbers each token's."""
    return ids[torch.randperm(int(sentences.max()) + 1)[sentences].argsort(stable=True)]


def mask_spans(ids: Tensor, mask: int) -> Tensor:
    """BART's text infilling (Lewis et al., 2020) of one text: each covered span shrinks to one `mask`.

    Spans have Poisson lengths, never 0, do not overlap, and together cover `COVERED` of the tokens.
    """
    lengths: list[int] = []
    left = covered = round(COVERED * len(ids))
    while left:
        if length := min(left, int(torch.poisson(torch.tensor(MEAN_SPAN)))):
            lengths.append(length)
            left -= length
    # The result's positions are dealt at random to the spans and to the tokens that stay.
    widths = torch.tensor(lengths + [0] * (len(ids) - covered), dtype=torch.long)
    widths = widths[torch.randperm(len(widths))]
    taken = widths.clamp(min=1)
    return ids[taken.cumsum(0) - taken].masked_fill(widths > 0, mask)
