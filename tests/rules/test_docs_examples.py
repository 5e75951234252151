import pytest

from tests.test_docs import ROOT, blocks


@pytest.mark.parametrize("page", ["client-rules.md", "personalisation.md"])
def test_the_pages_examples_train(page):
    namespace, results = {}, []
    for block in blocks(ROOT / "docs" / page, "python"):
        exec(block, namespace)
        results += [namespace.pop("result")] if "result" in namespace else []
    assert results
    assert all(result.metrics["update/norm"].iloc[-1] > 0 for result in results)
