import pytest
import torch

from flight.text.corruption import mask_spans, mask_tokens, shuffle_sentences


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_masking_has_berts_proportions_and_spares_markers(bert):
    vocabulary, word = bert.vocabulary, bert.vocabulary.size - 1
    ids = torch.tensor([vocabulary.cls, *[word] * 100, vocabulary.sep, vocabulary.pad]).repeat(1000, 1)
    noisy, picked = mask_tokens(ids, vocabulary)
    assert not picked[ids != word].any()
    assert torch.equal(noisy[~picked], ids[~picked])
    assert picked.sum() / 100_000 == pytest.approx(0.15, abs=0.005)
    by_chance = 0.1 / vocabulary.size
    assert (noisy[picked] == vocabulary.mask).float().mean() == pytest.approx(0.8 + by_chance, abs=0.01)
    assert (noisy[picked] == word).float().mean() == pytest.approx(0.1 + by_chance, abs=0.01)


def test_even_a_single_token_is_picked(bert):
    ids = torch.tensor([[bert.vocabulary.cls, bert.vocabulary.size - 1]])
    assert all(mask_tokens(ids, bert.vocabulary)[1].tolist() == [[False, True]] for _ in range(10))


def test_sentences_move_whole():
    orders = {
        tuple(shuffle_sentences(torch.arange(5), torch.tensor([0, 0, 1, 1, 1])).tolist()) for _ in range(20)
    }
    assert orders == {(0, 1, 2, 3, 4), (2, 3, 4, 0, 1)}


def test_spans_cover_three_tenths_and_shrink_to_one_mask():
    noisy = mask_spans(torch.arange(10_000), mask=-1)
    kept = noisy[noisy >= 0]
    assert len(kept) == 7000
    assert (kept.diff() > 0).all()
    assert (noisy.diff()[(noisy[1:] >= 0) & (noisy[:-1] >= 0)] == 1).all()  # every gap has its mask
    assert 3000 / (noisy < 0).sum() == pytest.approx(3.157, abs=0.15)  # the mean of Poisson(3) without zeros
    assert mask_spans(torch.tensor([5]), mask=-1).tolist() == [5]
