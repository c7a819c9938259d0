"""Labels chunks on a Ray cluster, with Ray Data. The file and the journal stay on this machine."""

import contextlib
import itertools
import logging
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
import ray.data

from safeserve.archives.source import open_model
from safeserve.core.errors import FatalError
from safeserve.labelling.answers import answer, settings_for
from safeserve.labelling.columns import Columns
from safeserve.labelling.texts import Chunk
from safeserve.local.session import Session
from safeserve.tables.added import Added

_WINDOW = 512  # chunks in one dataset, which bounds this machine's memory


@dataclass(frozen=True)
class Work:
    model: str
    flags: Mapping[str, Any]
    parameters: Mapping[str, Any]
    digest: str  # of the model's files on this machine
    rows: int


class _Worker:
    """Its errors travel as results, since Ray would retry a failed start and bury the message in a traceback."""

    def __init__(self, work: Work) -> None:
        self._files, self._error = contextlib.ExitStack(), None
        try:
            source = self._files.enter_context(open_model(work.model, work.flags))
            self._session = Session(source, work.flags, settings_for(work.rows) | {"threads": 1})
            if self._session.identity.digest != work.digest:
                raise FatalError(f"{work.model} has other files there than on this machine.")
            self._columns = Columns(self._session.info, self._session.settings, work.parameters)
        except FatalError as error:
            self._error = FatalError(f"A Ray worker cannot load the model: {error}")

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        try:
            return {"cells": pickle.dumps(self._error or self._label(pickle.loads(row["chunk"])))}
        except FatalError as error:
            return {"cells": pickle.dumps(error)}

    def _label(self, chunk: Chunk) -> list[Added]:
        return list(map(self._columns.cells, answer(self._session, chunk, self._columns.parameters)))


def label(address: str, work: Work, chunks: Iterator[Chunk]) -> Iterator[list[Added]]:
    """A worker takes one GPU where the cluster has any, and otherwise one core."""
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise FatalError(f"Ray cannot be reached at {address}: {error}") from None
    try:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        while window := [{"chunk": pickle.dumps(chunk)} for chunk in itertools.islice(chunks, _WINDOW)]:
            resources = ray.cluster_resources()
            gpus = 0 if work.flags.get("device") == "cpu" else int(resources.get("GPU", 0))
            most = min(len(window), gpus or int(resources.get("CPU", 1)))
            labelled = ray.data.from_items(window, override_num_blocks=len(window)).map(
                _Worker,
                fn_constructor_args=[work],
                compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=most, max_size=most),
                num_cpus=1,
                num_gpus=min(gpus, 1),
            )
            for row in labelled.iter_rows():
                if isinstance(cells := pickle.loads(row["cells"]), FatalError):
                    raise cells
                yield cells
    finally:
        ray.shutdown()
