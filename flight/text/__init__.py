"""Text tasks on a BERT encoder-decoder. This is the optional extra `text`, and alone imports transformers."""

from importlib.util import find_spec

from flight.errors import SetupError
from flight.errors.types import type_exports

if find_spec("transformers") is None:
    raise SetupError(
        "Text models need Hugging Face transformers, which comes with flight's extra `text`. "
        "In flight's folder, run: pip install -e '.[text]'"
    )

from flight.text.answering import AnswerSet, QuestionAnswerer
from flight.text.bert import Bert
from flight.text.classification import LabelledSet, TextClassifier
from flight.text.generation import PairSet, TextGenerator
from flight.text.rows import read_rows

__all__ = [
    "AnswerSet",
    "Bert",
    "LabelledSet",
    "PairSet",
    "QuestionAnswerer",
    "TextClassifier",
    "TextGenerator",
    "read_rows",
]
type_exports(globals())
