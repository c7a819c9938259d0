"""All the models of a server, and which of them a request is for."""

import asyncio
import resource
from collections.abc import Collection, Iterator

from safeserve.core import machine
from safeserve.core.errors import Kind, RequestError, Stopping
from safeserve.hosts.builtin.memory import Memory
from safeserve.hosts.builtin.model import ServedModel
from safeserve.hosts.builtin.options import Options
from safeserve.hosts.builtin.roles import Role
from safeserve.hosts.builtin.version import Origin

_MOST_NAMED = 10  # in a message
_SHARE_OF_THE_MEMORY = 0.8  # the default limit, of what is free at the start
_OWN_FILES, _WORKERS_FILES = 128, 16  # descriptors. The server's own include those for the next models to start.
_HOW_TO_NAME = 'Name one by "model" in the body, by ?model=NAME, or by a path that starts with /predictions/NAME.'


class Models:
    def __init__(self, options: Options) -> None:
        limit = options.memory_limit or int(_SHARE_OF_THE_MEMORY * machine.free_memory())
        self.memory, self.single = Memory(limit, evicts=not options.model_root), options.single
        self.warnings: list[str] = []  # about the store
        self._options = options
        self._most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._models: dict[str, ServedModel] = {}
        self._leaving: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(list(self._models.values()))

    @property
    def only(self) -> ServedModel | None:
        return next(iter(self._models.values())) if self.single else None

    def most_connections(self) -> int:
        workers = sum(each.version.settings.workers for each in self.memory.instances)
        return max(self._most_files - _OWN_FILES - _WORKERS_FILES * workers, self._most_files // 8)

    def find(self, name: str) -> ServedModel | None:
        return self._models.get(name)

    def add(self, name: str, origin: Origin) -> ServedModel:
        self._models[name] = ServedModel(name, origin, self._options, self.memory)
        return self._models[name]

    def remove(self, name: str) -> "asyncio.Task[None]":
        gone = RequestError(Kind.NOT_FOUND, f"The model {name} has been removed.")
        self._leaving.add(task := asyncio.create_task(self._models.pop(name).remove(gone)))
        task.add_done_callback(self._leaving.discard)
        return task

    async def close(self) -> None:
        for instance in self.memory.instances:
            instance.retire(wait=False)
        # They keep their names, so that a late caller is told to try again, and not that the model does not exist.
        await asyncio.gather(*self._leaving, *(model.remove(Stopping("The server is stopping.", 1)) for model in self))

    def named(self, name: str) -> ServedModel:
        if model := self.only if self._options.any_path else self._models.get(name):
            return model
        raise RequestError(Kind.NOT_FOUND, f"No model has that name. {self._listing()}", name)

    async def suiting(self, roles: Collection[Role]) -> ServedModel:
        """For a request that names none: the one model whose role fits. With no roles, any fits."""
        models = list(self)
        if len(models) == 1:  # If it does not fit, its own refusal names the right route.
            return models[0]
        if not models:
            raise RequestError(Kind.NOT_FOUND, self._listing())
        fitting = []
        for model in sorted(models, key=lambda each: each.version is None):  # Reading an archive's role is slow.
            if not roles or await model.role() in roles:
                fitting.append(model)
            if len(fitting) > 1:
                raise RequestError(Kind.INVALID_PARAMETER, f"Several models fit. {_HOW_TO_NAME} {self._listing()}")
        if fitting:
            return fitting[0]
        here = dict.fromkeys([await model.role() for model in models])
        instead = "".join(f" A {role.noun} answers at {role.routes}." for role in here if role)
        wanted = " or a ".join(role.noun for role in roles)
        raise RequestError(Kind.NOT_SUPPORTED, f"The request needs a {wanted}, and the server has none.{instead}")

    def _listing(self) -> str:
        names = sorted(self._models)
        more = f", and {len(names) - _MOST_NAMED:,} more at /v1/models" if len(names) > _MOST_NAMED else ""
        return f"The models are: {', '.join(names[:_MOST_NAMED])}{more}." if names else "The server has no models."
