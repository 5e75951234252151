"""A tiny, randomly initialised BERT and made-up text for it, so that tests need no network."""

import json
import random

import torch

ANIMALS = ["cat", "dog", "fox", "hen"]
COLOURS = ["red", "blue", "green", "grey"]
WORDS = [
    *ANIMALS,
    *COLOURS,
    "the",
    "a",
    "is",
    "was",
    "what",
    "here",
    "cafe",
    "##s",
    "кот",
    ".",
    "?",
    ",",
    "[",
    "]",
]


def save_bert(folder, kind="BertForPreTraining", positions=128, unused=3):
    import transformers

    entries = ["[PAD]", *(f"[unused{n}]" for n in range(unused)), "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.BertConfig(
        vocab_size=len(entries),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=positions,
        initializer_range=0.2,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, kind)(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # or a bias that failed to load would go unnoticed
                parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(entries) + "\n", encoding="utf-8")
    return folder


def made_up(task, count, seed=0):
    generator, rows = random.Random(seed), []
    for _ in range(count):
        animal, colour = generator.choice(ANIMALS), generator.choice(COLOURS)
        before, after = ("a hen was here. " * generator.randrange(2) for _ in range(2))
        text = f"{before}The {animal} is {colour}. {after}".strip()
        start = text.index(colour)
        rows.append(
            {
                "classification": {"text": text, "label": COLOURS.index(colour)},
                "question_answering": {
                    "context": text,
                    "question": "What?",
                    "answer": colour,
                    "answer_start": start,
                },
                "generation": {"source": text, "target": f"What is {colour}?"},
            }[task]
        )
    return rows


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path
