import math
from dataclasses import replace

import pytest
import torch

from flight import Federation, LocalTraining, SetupError
from flight.aggregators import Local
from flight.aggregators.atc import ATC
from flight.aggregators.atc.aggregator import PROBE
from flight.core import Callback
from flight.models import Optimizer
from flight.text import AnswerSet, LabelledSet, PairSet, QuestionAnswerer, TextClassifier, TextGenerator
from flight.text.answering import best_span
from tests.tiny_text import made_up

LOCAL = LocalTraining(steps=1, batch_size=8, loop="lean", keep_optimizer=True)
CONTEXT = "a hen was here. " * 6 + "The  Cafés, red fox. " + "a dog was here. " * 3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def whole(data):
    return data.get_batch(torch.arange(len(data)))


def scores(model, tested):
    logged = {}
    model.log, model.tested = logged.__setitem__, tested
    model.on_test_epoch_end()
    return {name: float(value) for name, value in logged.items()}


def question(answer):
    return {"context": CONTEXT, "question": "What?", "answer": answer, "answer_start": CONTEXT.index(answer)}


@pytest.mark.parametrize("stride", [3, 7, 500])
@pytest.mark.parametrize("answer", ["a hen", "Cafés, red fox", "here. The  Cafés,", "dog was here. a dog"])
def test_a_training_window_holds_the_answer_at_its_positions(bert, read, answer, stride):
    batch = whole(AnswerSet(read([question(answer)]), bert, training=True, max_tokens=12, stride=stride))
    (ids,), ((first, last),) = batch["ids"], batch["positions"]
    assert len(ids) <= 12
    assert bert.vocabulary.decode(ids[first : last + 1].tolist()) == bert.vocabulary.words(answer)
    assert batch["segments"][0].tolist() == [0] * 4 + [1] * (len(ids) - 4)
    assert bert.vocabulary.decode(batch["text"][0].tolist()) == "a hen was here . a hen was here ."


def test_with_all_windows_those_without_the_answer_point_at_the_first_token(bert, read):
    data = AnswerSet(read([question("fox")]), bert, training=True, max_tokens=15, stride=10, all_windows=True)
    assert whole(data)["positions"].tolist() == [[0, 0]] * 3 + [[9, 9]] + [[0, 0]] * 2


def test_an_answer_too_long_for_a_window_is_reported_with_its_line(bert, read):
    with pytest.raises(SetupError, match=r"line 2: the answer has \d+ tokens"):
        AnswerSet(read([question("fox"), question(CONTEXT[:40])]), bert, training=True, max_tokens=12)


def test_an_answer_is_cut_from_the_original_context_in_whichever_window(bert, read):
    data = AnswerSet(
        read([question("a hen"), question("fox")]), bert, training=False, max_tokens=12, stride=2
    )
    batch, model = whole(data), QuestionAnswerer(bert)
    assert torch.equal(*batch["ids"].chunk(2))  # the windows do not give the answer away
    ends = torch.tensor(bert.vocabulary.tokenize("the fox").ids)
    model.forward = lambda ids, segments: (ids[..., None] == ends).float()
    model.on_test_epoch_start()
    model.test_step(batch, 0)
    assert model.tested == [("The  Cafés, red fox", "a hen"), ("The  Cafés, red fox", "fox")]


def test_a_span_runs_forwards_within_the_context_and_is_not_too_long():
    spans = torch.tensor([[[-1, -1], [0, 1], [2, 3], [4, 5], [6, 7]]])
    logits = torch.tensor([[[99.0, 99], [5, 0], [0, 4], [6, 0], [0, 2]]])
    assert best_span(logits, spans, longest=30) == (0, 3)
    assert best_span(logits, spans, longest=1) == (4, 5)


def test_scores_are_those_worked_out_by_hand(bert):
    assert scores(TextClassifier(bert, 3), [(0, 0), (0, 0), (0, 0), (0, 1)]) == {"top1": 75}
    answers = scores(QuestionAnswerer(bert), [("The Fox.", "fox"), ("red fox", "fox"), ("", "fox")])
    assert answers == pytest.approx({"exact_match": 100 / 3, "f1": (100 + 200 / 3) / 3})
    generated = scores(TextGenerator(bert), [("a b c d e", "a b c d кот")])
    bleu = 100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    assert generated == pytest.approx({"rouge1": 80, "rouge2": 75, "rougeL": 80, "bleu": bleu})
    assert set(scores(TextGenerator(bert), [("", "a b")]).values()) == {0}


def test_the_generation_loss_is_the_librarys_and_ignores_padding(bert, read):
    rows = read([{"source": "a cat", "target": "Red. What?"}, {"source": "the dog is here", "target": "hen"}])
    batch, model = whole(PairSet(rows, bert)), TextGenerator(bert, label_smoothing=0).eval()
    vocabulary, targets = bert.vocabulary, batch["targets"]
    assert targets[0, [0, 3, -1]].tolist() == [vocabulary.start, vocabulary.sentence_break, vocabulary.end]
    total = 0
    for ids, target in zip(batch["ids"], targets, strict=True):
        ids, target = ids[ids != vocabulary.pad][None], target[target != vocabulary.pad]
        for length in range(1, len(target)):  # token by token, so that nothing later can be seen
            logits = model.seq2seq(ids, decoder_input_ids=target[None, :length]).logits[0, -1]
            total -= logits.log_softmax(dim=0)[target[length]].item()
    assert model.task_loss(batch).item() == pytest.approx(total / 8, rel=1e-5)


def test_generation_settings_reach_the_search(bert, read):
    ids = whole(PairSet(read(made_up("generation", 3)), bert))["ids"]
    settings = {
        "beams": 3,
        "length_penalty": 2,
        "no_repeat_ngram": 1,
        "min_new_tokens": 6,
        "max_new_tokens": 6,
    }
    model = TextGenerator(bert, **settings).eval()
    model.vocabulary = type("Raw", (), {"pad": bert.vocabulary.pad, "decode": staticmethod(set)})
    assert [len(tokens) for tokens in model.generate(ids)] == [7] * 3


def clients(bert, read, count=24, lr=0.01):
    options = {"optimizer": Optimizer("adamw", lr=lr, weight_decay=0), "probe_tokens": 8}
    makers = [
        lambda: TextClassifier(bert, 4, task_name="colours", **options),
        lambda: QuestionAnswerer(bert, task_name="answers", **options),
        lambda: TextGenerator(bert, task_name="questions", max_new_tokens=6, **options),
    ]

    def sets(seed, training):
        return [
            LabelledSet(read(made_up("classification", count, seed)), bert),
            AnswerSet(
                read(made_up("question_answering", count, seed)), bert, training=training, max_tokens=32
            ),
            PairSet(read(made_up("generation", count, seed)), bert, max_tokens=32, target_tokens=8),
        ]

    return lambda client: makers[client](), sets(0, True), sets(1, False)


@pytest.mark.slow
def test_every_task_is_learnt(bert, read):
    make, train, test = clients(bert, read, count=64)
    local = replace(LOCAL, steps=80, batch_size=16)
    federation = Federation(
        make, train, aggregator=Local(), local=local, client_test_data=test, progress=False
    )
    first, last = (row for _, row in federation.fit(rounds=1).metrics.iterrows())
    for name in ("colours/test/top1", "answers/test/exact_match", "questions/test/rougeL"):
        assert first[f"task/{name}"] < 50
        assert last[f"task/{name}"] > 90


def run(bert, read, rounds, callbacks=(), output=None, **changes):
    make, train, _ = clients(bert, read)
    settings = {"assign_rounds": 2, "objective_order": "cycle", "groups": 2, "top_k": 2, "probe_size": 4}
    federation = Federation(
        make,
        train,
        aggregator=ATC(**settings | changes),
        local=LOCAL,
        callbacks=callbacks,
        output=output,
        progress=False,
    )
    return federation.fit(rounds=rounds)


def differing(first, second, client):
    """The parts of a client's model in which two results differ."""
    a, b = (result.client_model(client).state_dict() for result in (first, second))
    return {name.removeprefix("seq2seq.").split(".")[0] for name in a if not torch.equal(a[name], b[name])}


def test_each_objective_trains_its_own_parts(bert, read):
    one, two = (run(bert, read, rounds) for rounds in (1, 2))
    assert two.metrics["atc/objective"].tolist()[1:] == ["mlm", "denoising"]
    assert differing(one, two, 1) == {"encoder", "decoder"}
    assert differing(one, run(bert, read, 1, assign_steps=2), 1) == {"encoder", "mlm_head"}
    assert two.metrics["train/loss"].tolist()[1:] == pytest.approx(
        [math.log(bert.vocabulary.size)] * 2, abs=1.5
    )


def test_the_contrastive_term_reaches_decoder_and_contrast_head_and_not_the_encoder(bert, read):
    plain, contrasted = (run(bert, read, 4, contrast_weight=weight) for weight in (0, 1))
    assert contrasted.metrics["train/contrastive_loss"].iloc[-1] > 0
    for client in range(3):
        assert differing(plain, contrasted, client) == {"decoder", "contrast_head"}


def test_circles_of_one_are_local_training(bert, read):
    make, train, _ = clients(bert, read)
    local = replace(LOCAL, steps=2, schedule="linear", warmup=0.1, clip_norm=1.0)
    alone, circles = (
        Federation(make, train, aggregator=aggregator, local=local, progress=False).fit(rounds=3)
        for aggregator in (Local(), ATC(assign_rounds=0, top_k=1, contrast_weight=0))
    )
    # Not the weights: Adam magnifies the rounding in those that have no effect, such as a key's bias.
    for name in (f"client/{client}/train/loss" for client in range(3)):
        assert circles.metrics[name][1:].tolist() == pytest.approx(alone.metrics[name][1:].tolist(), rel=1e-4)


def test_questions_built_for_scoring_cannot_be_trained_on(bert, read):
    batch = whole(AnswerSet(read([question("red fox")]), bert, training=False, max_tokens=32))
    with pytest.raises(SetupError, match="training=True"):
        QuestionAnswerer(bert).task_loss(batch)


def test_the_synthetic_set_comes_from_the_assign_models(bert, read):
    class Look(Callback):
        def on_round_end(self, round):
            self.probe = round.run.store.get(0, PROBE)

    run(bert, read, 3, [look := Look()], groups=3, primary_share=1 / 3)
    assigned, (_, train, _) = run(bert, read, 2, groups=3), clients(bert, read)
    models, expected = [assigned.client_model(client) for client in range(3)], torch.zeros(4, 8, 16)
    for model, data in zip(models, train, strict=True):
        for item in range(4):
            batch = data.get_batch(torch.tensor([item]))
            segments = batch.get("segments", 0 * batch["ids"])[:, :8]
            states = model.seq2seq.encoder(batch["ids"][:, :8], token_type_ids=segments).last_hidden_state[0]
            expected[item, : len(states)] += states.detach() / 3
    torch.testing.assert_close(look.probe[0], expected)
    heads = [model.mlm_head.state_dict() for model in models]
    models[0].mlm_head.load_state_dict({name: sum(head[name] for head in heads) / 3 for name in heads[0]})
    assert torch.equal(look.probe[1], models[0].mlm_head(expected).argmax(dim=2))


@pytest.mark.slow
def test_a_text_run_resumes_exactly_in_either_stage(bert, read, tmp_path, monkeypatch):
    monkeypatch.setattr("flight.aggregators.atc.aggregator.mixing_picture", lambda *_: None)
    monkeypatch.setattr("flight.Round.log_picture", lambda *_: None)
    for rounds in (1, 3, 4):
        resumed = run(bert, read, rounds, output=tmp_path / "run")
    whole_run = run(bert, read, 4)
    assert not any(differing(whole_run, resumed, client) for client in range(3))


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize("task", ["classification", "question_answering", "generation"])
def test_a_head_whose_logits_are_not_finite_has_no_score(bert, read, task, broken):
    rows = read(made_up(task, 3))
    model, data = {
        "classification": lambda: (TextClassifier(bert, 4), LabelledSet(rows, bert)),
        "question_answering": lambda: (QuestionAnswerer(bert), AnswerSet(rows, bert, training=False)),
        "generation": lambda: (TextGenerator(bert, beams=2, max_new_tokens=3), PairSet(rows, bert)),
    }[task]()
    if broken:
        next(model.seq2seq.encoder.parameters()).data.fill_(math.nan)
    model.eval().on_test_epoch_start()
    with torch.no_grad():
        model.test_step(whole(data), 0)
    assert {math.isnan(value) for value in scores(model, model.tested).values()} == {broken}
