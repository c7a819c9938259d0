"""Looks after a server's models between requests: the first loads, the store, the memory and their health."""

import asyncio
import traceback
from collections.abc import Callable

from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.diagnostics.catalogue import describe
from safeserve.hosts.builtin.models import Models
from safeserve.hosts.builtin.options import Options
from safeserve.hosts.builtin.shares import share_cores
from safeserve.hosts.builtin.store import Store
from safeserve.hosts.builtin.version import Origin

_LOOK_EVERY = 0.5


class Keeper:
    def __init__(self, options: Options) -> None:
        self.models = Models(options)
        self.draining = False
        self._options = options
        self._named = [self.models.add(name, Origin(model)) for name, model in options.models.items()]
        self._store = Store(options.store, self.models) if options.store else None
        self._loaded = False

    async def load(self) -> None:
        """The models of the command line, so that the port opens once they have answered. Of a store, one."""
        if self._store:
            await self._store.look()
        await asyncio.gather(*(model.load() for model in self._named))
        for model in self.models:
            if not any(each.version for each in self.models):
                await asyncio.wait([model.load()])  # The model may leave the store meanwhile.
        if not self._store and not self._options.model_root and not any(model.version for model in self._named):
            raise FatalError(self._named[0].error if self._options.single else "None of the models can serve.")
        self._loaded = True

    async def watch(self, on_look: Callable[[Models], None] = lambda _: None) -> None:
        """Raises FatalError once the server's only model cannot serve. Nothing else ends it."""
        last_trouble = ""
        while not (self._options.single and self._loaded and self._named[0].error):
            await asyncio.sleep(_LOOK_EVERY)
            try:
                on_look(self.models)
                await self._look()
                last_trouble = ""
            except Exception as error:
                if describe(error) != last_trouble:
                    log.error("a look at the models failed, and is tried again: %s", last_trouble := describe(error))
                    if not isinstance(error, OSError):
                        traceback.print_exc()
        fatal = FatalError(self._named[0].error)
        await asyncio.sleep(_LOOK_EVERY)  # for the replies that say so
        raise fatal

    async def _look(self) -> None:
        for model in self.models:
            model.look_for_failure()
        share_cores(self.models.memory.instances)
        if self._store and self._store.has_been_read and not self.draining:
            await self._store.look()
        if self._loaded and not self._options.model_root and not self._options.single:
            self._keep_one_proven()
        await self.models.memory.measure()

    def _keep_one_proven(self) -> None:
        """While the ping fails, no request comes that would load a model, or try a failed one again."""
        models = list(self.models)
        if models and not any(model.can_serve or model.loading or model.instance for model in models):
            oldest = min(models, key=lambda model: model.failed_at)
            oldest.reload()
            oldest.load()
