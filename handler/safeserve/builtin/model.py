"""A model's name, and the version that answers to it.

Loading, loading again after an eviction, and changing version are one step: start an instance, wait until it has
answered, and only then give it the new requests. A request stays with the instance that it began on.
"""

import asyncio
import math
import time
import traceback
from collections.abc import Mapping

from safeserve.builtin.instance import Instance
from safeserve.builtin.memory import Memory
from safeserve.builtin.roles import Role
from safeserve.builtin.version import Origin, Version, find_role
from safeserve.core.errors import FatalError, Kind, Refusal, RequestError
from safeserve.core.log import about_model, log
from safeserve.core.settings import Settings
from safeserve.diagnostics.catalogue import describe
from safeserve.supervisor.supervisor import Status

_RETRY_AFTER = 30.0  # seconds for which a model that failed is refused, without another start


class Model:
    def __init__(self, name: str, origin: Origin, flags: Mapping[str, str], memory: Memory, label: str) -> None:
        """`label` starts its log lines."""
        self.name, self.label = name, label
        self.origin = origin  # the newest that is known
        self.version: Version | None = None  # the newest that has answered
        self.previous: Version | None = None  # Its last counts have yet to be scraped.
        self.error: str | None = None  # why it cannot serve
        self.update_error: str | None = None  # why the newest files did not take over
        self._flags, self._memory = flags, memory
        self._instance: Instance | None = None
        self._tried: Origin | None = None
        self.failed_at = -math.inf
        self._waiting = 0
        self._removed = False
        self._loading: asyncio.Task[RequestError | None] | None = None
        self._role: tuple[Origin, asyncio.Task[Role | None]] | None = None
        self._tidying: set[asyncio.Task[None]] = set()

    @property
    def instance(self) -> Instance | None:
        return self._instance if self._instance and not self._instance.retired else None

    @property
    def loading(self) -> bool:
        return self._loading is not None and not self._loading.done()

    @property
    def outdated(self) -> bool:
        return self.origin != self._tried

    @property
    def can_serve(self) -> bool:
        """Whether it has answered, and still can. An evicted model can."""
        return self.instance.can_serve if self.instance else bool(self.version and not self.error)

    def status(self) -> Status:
        last = self.version.status if self.version else {"model_version": None}
        if instance := self.instance:
            return self._add_to_status(last) | {"memory": instance.memory}
        unloaded = {"ready": False, "mode": None, "engine_pid": None, "trying": None, "open_requests": 0, "memory": 0}
        return self._add_to_status(last | unloaded) | {"error": self.error}

    def _add_to_status(self, status: Status) -> Status:
        state = "serving" if self.instance else "loading" if self.loading else "failed" if self.error else "unloaded"
        return status | {"name": self.name, "state": state, "update_error": self.update_error}

    async def role(self) -> Role | None:
        """None if its files cannot be read."""
        if self.version:
            return self.version.role
        if self._role is None or self._role[0] != self.origin:
            self._role = (self.origin, asyncio.create_task(self._find_role()))
        return await asyncio.shield(self._role[1])

    async def _find_role(self) -> Role | None:
        try:
            return await asyncio.to_thread(find_role, self.origin, self._flags)
        except Exception:  # A request that names the model gets the cause.
            return None

    async def ready(self, settings: Settings) -> Instance:
        """The instance for a new request. It is loaded if need be. Raises RequestError."""
        self.look_for_failure()
        if self.instance:
            return self.instance
        if self._waiting >= settings.max_open_requests:
            raise Refusal(f"{self._waiting:,} requests wait for {self.name} to load (max_open_requests).", 5)
        self._waiting += 1
        try:
            await asyncio.wait([loading := self.load()], timeout=settings.request_timeout)
        finally:
            self._waiting -= 1
        if self.instance:
            return self.instance
        if self._removed:
            raise RequestError(Kind.NOT_FOUND, f"The model {self.name} has been removed.")
        if not loading.done():
            message = f"{self.name} did not load within {settings.request_timeout:g} s (request_timeout)."
            raise RequestError(Kind.TIMEOUT, message)
        if refusal := loading.result():
            raise refusal.with_traceback(None)
        raise RequestError(Kind.UNAVAILABLE, f"The model cannot serve: {self.error}")

    def look_for_failure(self) -> None:
        if (instance := self.instance) and instance.error:
            self._fail(_with_its_own_path(instance.error, instance.version))
            instance.retire()

    def load(self) -> "asyncio.Task[RequestError | None]":
        """Has the newest version that works in memory. The result is the refusal, if memory had no room."""
        if self._loading is None or self._loading.done():
            self._loading = asyncio.create_task(self._load())
        return self._loading

    async def remove(self) -> None:
        """Returns once its open requests are answered, and its processes and its copies are gone."""
        self._removed = True
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        self._discard(self._instance, self.version)
        await asyncio.gather(*self._tidying)

    async def _load(self) -> RequestError | None:
        about_model.set(self.label)
        if self._removed:
            return None
        may_retry, refusal = time.monotonic() - self.failed_at > _RETRY_AFTER, None
        if self.outdated or (may_retry and not self.version):
            refusal = await self._take_up(self.origin)
        if self.version and not self.instance and may_retry:
            try:
                self._instance, self.error = await self._start(self.version), None
            except RequestError as error:
                return error
            except Exception as error:
                self._fail(_explained(error))
        return refusal

    async def _take_up(self, origin: Origin) -> RequestError | None:
        version = None
        try:
            version = await asyncio.to_thread(Version, origin, self._flags)
            instance = await self._start(version)
        except BaseException as error:
            self._discard(None, version)
            if isinstance(error, Refusal):  # Nothing is wrong with the files, so they are tried again.
                return error
            if not isinstance(error, Exception):
                raise
            self._tried = origin
            self._reject(_explained(error))
            return error if isinstance(error, RequestError) else None
        if self.version:
            log.info(
                "version %s has taken over from %s", *(each.status["model_version"] for each in (version, self.version))
            )
        self._discard(self._instance, self.version)
        self.previous, self.version, self._instance = self.version, version, instance
        self._tried, self.error, self.update_error, self.failed_at = origin, None, None, -math.inf
        return None

    async def _start(self, version: Version) -> Instance:
        instance = await self._memory.admit(self.name, version, lambda: bool(self._waiting) or self.loading)
        try:
            await instance.start(self._add_to_status)
        except FatalError as error:
            await instance.retire()
            raise FatalError(_with_its_own_path(str(error), version)) from None
        except BaseException:
            await instance.retire()
            raise
        return instance

    def _reject(self, cause: str) -> None:
        if self.version is None:
            self._fail(cause)
            return
        self.update_error = cause
        log.error("the new files are not served, and version %s stays: %s", self.version.status["model_version"], cause)

    def _fail(self, cause: str) -> None:
        self.error, self.failed_at = cause, time.monotonic()
        if self.label:  # A server's only model ends the server, which then gives the cause.
            before = about_model.set(self.label)
            log.error("the model cannot serve: %s", cause)
            about_model.reset(before)

    def _discard(self, instance: Instance | None, version: Version | None) -> None:
        retiring = instance.retire() if instance else None

        async def tidy() -> None:
            if retiring:
                await retiring
            if version:
                await asyncio.to_thread(version.close)

        self._tidying.add(task := asyncio.create_task(tidy()))
        task.add_done_callback(self._tidying.discard)


def _explained(error: Exception) -> str:
    if isinstance(error, RequestError):
        return error.message
    if isinstance(error, FatalError | OSError):
        return str(error)
    traceback.print_exception(error)
    return f"safeserve failed with {describe(error)}. Please report it."


def _with_its_own_path(message: str, version: Version) -> str:
    """The user knows the model by its own folder or archive, and not by our copy."""
    return message.replace(str(version.spec.folder), version.shown_folder)
