"""The bodies and bare replies of TorchServe's Hugging Face example."""

import ast
import warnings
from typing import Any

from safeserve.core.jobs import AnswerSpans, LabelScores, Prediction, expect
from safeserve.core.options import QuestionOptions, SamplingParams
from safeserve.wire.message import Record

_LONGEST_LITERAL = 200_000  # characters; Python's parser takes a hundred times that in memory


def literal(text: str) -> dict[str, Any] | None:
    """The example reads a body as Python, so its clients send single quotes, and a tuple for a target."""
    if len(text) > _LONGEST_LITERAL:
        return None
    try:
        with warnings.catch_warnings():  # They would quote the text.
            warnings.simplefilter("ignore")
            value = ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    if not isinstance(value, dict) or not value.keys() <= {"text", "question", "context", "target"}:
        return None
    return value if all(isinstance(each, str) for key, each in value.items() if key != "target") else None


def takes(value: Any, default: Record) -> bool:
    """Whether this JSON is in one of the example's forms. With Captum on, it wants a target beside every text."""
    if not isinstance(value, dict):
        return False
    if isinstance(default.options, QuestionOptions):
        return value.keys() - {"target"} == {"question", "context"}
    return "text" in value if isinstance(default.options, SamplingParams) else value.keys() == {"text", "target"}


def bare_reply(prediction: Prediction) -> str:
    if isinstance(prediction, AnswerSpans):
        return prediction.spans[0]["answer"]
    label, _ = expect(LabelScores, prediction).scores[0]
    return label
