import json

import pytest

from flight.errors import SetupError
from flight.text import read_rows

ROWS = [{"text": "Café\u2028au lait\x85.", "label": 1}, {"text": "two\nlines", "label": 0}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
QUESTION = {"context": "𝒜 café", "question": "What?", "answer": "café", "answer_start": 2}


def saved(folder, content):
    (path := folder / "train.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n \t\n" + "\n\n".join(LINES) + "\n\n",
        "".join(f"\ufeff{line}\n" for line in LINES),
        *(
            (mark + "\r\n".join(LINES)).encode(encoding)
            for mark in ("", "\ufeff")
            for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        ),
        "\n".join(json.dumps({"id": 7, **row, "label": float(row["label"])}) for row in ROWS),
    ],
)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, content):
    rows = read_rows(saved(tmp_path, content))
    assert [row.values for row in rows] == ROWS
    assert [(row.task, type(row["label"])) for row in rows] == [("classification", int)] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a", "label": 1', "not valid JSON"),
        (b'["a", 1]', "not a JSON object"),
        (b'{"text": "a", "Label": 1}', "'label' is missing"),
        (b'{"text": "a", "label": "1"}', "whole number"),
        (b'{"text": "a", "label": -1}', "whole number"),
        (b'{"text": "a", "label": true}', "whole number"),
        (b'{"text": "a", "label": 1.5}', "whole number"),
        (b'{"text": "a", "label": NaN}', "whole number"),
        (b'{"text": "a", "label": 1, "label": 0}', "appears twice"),
        (b'{"text": " ", "label": 1}', "some text"),
        (b'{"text": null, "label": 1}', "some text"),
        (b'{"text": "\\ud83d", "label": 1}', "surrogate"),
        (b'{"text": "caf\xe9", "label": 1}', "UTF-8"),
    ],
)
def test_a_bad_row_is_reported_with_its_file_and_line(tmp_path, line, message):
    with pytest.raises(SetupError, match=rf"train\.jsonl, line 3: .*{message}"):
        read_rows(saved(tmp_path, LINES[0].encode() + b"\r\n\r\n" + line))


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8-sig", b"\xe9{}"), ("utf-16", b"\x00\xdc{\x00")])
def test_a_byte_order_mark_does_not_shift_the_line_of_a_bad_byte(tmp_path, encoding, bad):
    with pytest.raises(SetupError, match=r"line 3: not valid UTF-"):
        read_rows(saved(tmp_path, f"{LINES[0]}\n\n".encode(encoding) + bad))


def test_an_answer_must_be_at_its_offset_in_characters(tmp_path):
    assert read_rows(saved(tmp_path, json.dumps(QUESTION)))[0].task == "question_answering"
    with pytest.raises(SetupError, match=r"line 1: .*reads 'afé', not 'café'"):
        read_rows(saved(tmp_path, json.dumps(QUESTION | {"answer_start": 3})))


def test_keys_that_fit_two_tasks_or_none_are_not_guessed_at(tmp_path):
    path = saved(tmp_path, json.dumps(QUESTION | ROWS[0]))
    with pytest.raises(SetupError, match="classification and question_answering"):
        read_rows(path)
    assert read_rows(path, "classification")[0].values == ROWS[0]
    with pytest.raises(SetupError, match="fit no task"):
        read_rows(saved(tmp_path, '{"sentence": "a"}'))


def test_an_empty_or_missing_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"train\.jsonl holds no examples"):
        read_rows(saved(tmp_path, "\n"))
    with pytest.raises(SetupError, match=r"Cannot read .*other\.jsonl"):
        read_rows(tmp_path / "other.jsonl")
