"""The README's first lines of Python work as they are written."""

from tests.test_docs import ROOT, blocks


def test_the_first_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,) = blocks(ROOT / "README.md", "python")
    exec(block, namespace := {})
    accuracy = namespace["result"].metrics["test/top1"]
    assert accuracy.iloc[0] < 20 < 80 < accuracy.iloc[-1]
