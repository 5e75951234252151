import subprocess
import sys

import pytest
import torch
import transformers

from flight.core.sharing import shared_names, tensors_under
from flight.errors import SetupError
from flight.text import Bert, TextClassifier
from tests.tiny_text import save_bert


def test_encoder_pooler_and_mlm_head_are_the_checkpoints(bert):
    original, model = (
        transformers.BertForPreTraining.from_pretrained(bert.name),
        TextClassifier(bert, 2).eval(),
    )
    ids = torch.tensor([[5, 9, 7, 12, 6]])
    torch.testing.assert_close(model.mlm_head(model.states(ids)), original(ids).prediction_logits)
    torch.testing.assert_close(model.pooler(model.states(ids)), original.bert(ids).pooler_output)


def test_the_decoder_is_the_checkpoint_with_new_cross_attention_and_is_not_tied_to_the_encoder(bert):
    original = transformers.BertForPreTraining.from_pretrained(bert.name).state_dict()
    model = TextClassifier(bert, 2)
    for name, value in model.seq2seq.decoder.state_dict().items():
        assert "crossattention" in name or torch.equal(value, original[name])
    parts = (model.seq2seq.encoder, model.seq2seq.decoder, model.mlm_head)
    places = [parameter.data_ptr() for part in parts for parameter in part.parameters()]
    assert len(set(places)) == len(places)


def test_contrast_shares_the_encoder_alone_and_paths_match_whole(bert):
    model = TextClassifier(bert, 2)
    assert shared_names(model) == {
        name for name, _ in model.seq2seq.encoder.named_parameters("seq2seq.encoder")
    }
    assert not any("pooler" in name for name in shared_names(model))
    assert "mlm_head.predictions.decoder.weight" in tensors_under(model, ["mlm_head"])
    assert not any(name.startswith("mlm_head") for name in tensors_under(model, ["seq2seq.decoder"]))


def test_words_survive_the_round_trip_and_markers_in_the_text_are_only_text(bert):
    vocabulary = bert.vocabulary
    tokens = vocabulary.tokenize("The Cafés, here. Red?")
    assert vocabulary.decode(tokens.ids.tolist()) == vocabulary.words("The Cafés, here. Red?")
    assert vocabulary.words("The Cafés, unheard") == "the cafes , unheard"
    assert tokens.sentences.tolist() == [0, 0, 0, 0, 0, 0, 1, 1]
    assert vocabulary.pad not in vocabulary.tokenize("a [PAD] cat").ids


def test_a_checkpoint_without_an_mlm_head_is_pointed_out(tmp_path, caplog):
    Bert(save_bert(tmp_path, "BertModel"))
    assert "no masked-language-model head" in caplog.text


def test_what_is_no_usable_bert_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot load model\.pretrained"):
        Bert(tmp_path / "nowhere")
    with pytest.raises(SetupError, match="unused0"):
        Bert(save_bert(tmp_path / "plain", unused=2))
    transformers.GPT2Config().save_pretrained(tmp_path / "other")
    with pytest.raises(SetupError, match="gpt2 model"):
        Bert(tmp_path / "other")


def test_without_transformers_the_message_says_how_to_install_it():
    code = "import sys; sys.modules['transformers'] = None; import flight.text"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr
    assert "SetupError" in error
    assert "pip install -e '.[text]'" in error
