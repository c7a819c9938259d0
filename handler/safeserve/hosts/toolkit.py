"""The hooks that SageMaker's Hugging Face and PyTorch inference toolkits call."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.hosts.jvm import contexts
from safeserve.hosts.jvm.worker import Worker
from safeserve.wire import render


class _Model:
    def __init__(self, model_dir: Path, context: Any) -> None:
        self._worker: Worker | FatalError
        try:
            # Given HF_MODEL_ID, the Hugging Face toolkit passes its own download. The PyTorch one passes the archive.
            self._worker = Worker(context, prefer_hub=(model_dir / "code").is_dir())
        except FatalError as error:  # MMS would swallow it, and the toolkit would answer 400 with some other cause.
            self._worker = error
        self._batch: object = None
        self._place = 0

    def transform(self, body: Any, context: Any) -> bytes:
        """The PyTorch toolkit calls this for each request of a batch in turn, without saying which."""
        self._place = self._place + 1 if context.request_ids is self._batch else 0
        self._batch = context.request_ids
        if isinstance(self._worker, FatalError):
            reply = render.error_reply(RequestError(Kind.UNAVAILABLE, f"The model cannot serve: {self._worker}"))
            contexts.describe_reply(context, self._place, reply)
            return reply.body
        return self._worker.batches.handle_one(body.encode() if isinstance(body, str) else body, context, self._place)


def model_fn(model_dir: str, context: Any = None) -> _Model:
    # The toolkits decode these types before calling us, and the PyTorch one answers a bad byte with a 500.
    for name in ("sagemaker_inference", "sagemaker_huggingface_inference_toolkit"):
        with contextlib.suppress(KeyError, AttributeError):
            sys.modules[f"{name}.content_types"].UTF8_TYPES.clear()
    # They would label every reply, errors too, with whatever the request's Accept said.
    context.set_response_content_type = lambda *_: None
    return _Model(Path(model_dir), context)


def transform_fn(model: _Model, input_data: Any, content_type: str, accept: str, context: Any = None) -> bytes:
    return model.transform(input_data, context)
