"""All the models of a server, and which of them a request is for."""

import asyncio
from collections.abc import Collection, Iterator, Mapping

from safeserve.builtin.memory import Memory
from safeserve.builtin.model import Model
from safeserve.builtin.roles import Role
from safeserve.builtin.version import Origin
from safeserve.core.errors import Kind, RequestError, Stopping

_MOST_NAMED = 10  # in a message
_HOW_TO_NAME = 'Name one by "model" in the body, by ?model=NAME, or by a path that starts with /predictions/NAME.'


class Models:
    def __init__(self, flags: Mapping[str, str], memory: Memory, single: bool) -> None:
        """With `single`, there is one model for the server's whole life."""
        self.memory, self.single = memory, single
        self._flags = flags
        self._models: dict[str, Model] = {}
        self._leaving: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[Model]:
        return iter(list(self._models.values()))

    def find(self, name: str) -> Model | None:
        return self._models.get(name)

    def add(self, name: str, origin: Origin) -> Model:
        self._models[name] = Model(name, origin, self._flags, self.memory, "" if self.single else name)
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

    def named(self, name: str) -> Model:
        if model := self._models.get(name):
            return model
        raise RequestError(Kind.NOT_FOUND, f"No model has that name. {self._listing()}", name)

    async def suiting(self, roles: Collection[Role]) -> Model:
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
