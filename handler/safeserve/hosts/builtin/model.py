"""A model's name, and the version that answers to it.

Loading, loading again after an eviction, and changing version are one step: start an instance, wait until it has
answered, and only then give it the new requests. A request stays with the instance that it began on.
"""

import asyncio
import math
import time
import traceback

from safeserve.core.errors import FatalError, Kind, Refusal, RequestError
from safeserve.core.log import about_model, log
from safeserve.core.settings import Settings, layered
from safeserve.diagnostics.catalogue import describe, is_out_of_memory
from safeserve.hosts.builtin.instance import Instance
from safeserve.hosts.builtin.lanes import Lanes
from safeserve.hosts.builtin.memory import Memory
from safeserve.hosts.builtin.options import Options
from safeserve.hosts.builtin.roles import Role
from safeserve.hosts.builtin.version import Origin, Version, find_role, prepare, server_settings
from safeserve.supervisor.supervisor import Status

_RETRY_AFTER = 30.0  # seconds for which a model that failed is refused, without another start
_FIRST_UPDATE_RETRY, _LAST_UPDATE_RETRY = 5.0, 600.0  # The fault may be the machine's, such as a full disk.

Load = asyncio.Task[Refusal | None]  # Its result is the refusal, if memory had no room for now.


class ServedModel:
    def __init__(self, name: str, origin: Origin, options: Options, memory: Memory) -> None:
        self.name = name
        self.label = "" if options.single else name  # It starts its log lines.
        self.origin = origin  # the newest that is known
        self.version: Version | None = None  # the newest that has answered
        self.previous: Version | None = None  # Its last counts have yet to be scraped.
        self.error: str | None = None  # why it cannot serve
        self.update_error: str | None = None  # why the newest files did not take over
        self.lanes = Lanes()
        self._flags, self._defaults = layered(options.flags, options.own_flags.get(name, {})), options.defaults
        self._settings, self._memory = server_settings(self._flags), memory
        self.error_kind = Kind.UNAVAILABLE
        self._instance: Instance | None = None
        self._tried: Origin | None = None
        self._retry_at, self._retry_after = math.inf, _FIRST_UPDATE_RETRY  # for an update that failed
        self.failed_at = -math.inf
        self._waiting = 0
        self._gone: RequestError | None = None  # what a request gets once it has been removed
        self._loading: Load | None = None  # of the newest files
        self._reloading: Load | None = None  # of the proven version
        self._role: tuple[Origin, asyncio.Task[Role | None]] | None = None
        self._tidying: set[asyncio.Task[None]] = set()

    @property
    def instance(self) -> Instance | None:
        return self._instance if self._instance and not self._instance.retired else None

    @property
    def loading(self) -> bool:
        return any(task and not task.done() for task in (self._loading, self._reloading))

    @property
    def outdated(self) -> bool:
        return self.origin != self._tried or time.monotonic() > self._retry_at

    @property
    def is_unread(self) -> bool:
        return not (self.version or self.error or self.loading or (self._role and self._role[0] == self.origin))

    @property
    def settings(self) -> Settings:
        """Until it has been loaded, without those in its own files."""
        return self.version.settings if self.version else self._settings

    @property
    def can_serve(self) -> bool:
        """Whether it has answered, and still can. An evicted model can."""
        return self.instance.can_serve if self.instance else bool(self.version and not self.error)

    def status(self) -> Status:
        last = self.version.status if self.version else {"model_version": None}
        if instance := self.instance:
            return self._add_to_status(last) | {"memory": instance.memory}
        unloaded: Status = {
            "ready": False,
            "mode": None,
            "engine_pid": None,
            "trying": None,
            "open_requests": 0,
            "memory": 0,
        }
        unloaded |= {"workers": [], "gpu": None, "gpu_memory": 0, "graphs": 0}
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
        except Exception:
            self.load()  # It fails in the same way, and records the cause.
            return None

    async def ready(self) -> Instance:
        """The instance for a new request. It is loaded if need be. Raises RequestError."""
        self.look_for_failure()
        if not self.instance:
            await self._wait_for_load()
        if self._gone:
            raise self._gone.with_traceback(None)
        if not self.instance:
            raise RequestError(self.error_kind, f"The model cannot serve: {self.error}")
        return self.instance

    async def _wait_for_load(self) -> None:
        if self._waiting >= self._settings.max_open_requests:
            raise Refusal(f"{self._waiting:,} requests wait for {self.name} to load (max_open_requests).", 5)
        seconds, began = self._settings.request_timeout, time.monotonic()
        self._waiting += 1
        try:
            for step in (self.reload, self.load):  # The proven version does not wait for a newer one to be tried.
                if self.instance or self._gone:
                    return
                await asyncio.wait([task := step()], timeout=began + seconds - time.monotonic())
                if not task.done():
                    raise RequestError(
                        Kind.TIMEOUT, f"{self.name} did not load within {seconds:g} s (request_timeout)."
                    )
                if not self.instance and not task.cancelled() and (refusal := task.result()):
                    raise refusal.with_traceback(None)
        finally:
            self._waiting -= 1

    def look_for_failure(self) -> None:
        if (instance := self.instance) and instance.error:
            self._fail(FatalError(_with_its_own_path(instance.error, instance.version)))
            if instance.version.has_lost_files:  # Reading them again may mend that at once.
                self.failed_at = -math.inf
            instance.retire()

    def load(self) -> Load:
        """Takes up the newest files, unless they have been tried."""
        if self._loading is None or self._loading.done():
            self._loading = asyncio.create_task(self._load(self.origin))
        return self._loading

    def reload(self) -> Load:
        """Starts the proven version again, if there is one and it is not in memory."""
        if self._reloading is None or self._reloading.done():
            self._reloading = asyncio.create_task(self._reload())
        return self._reloading

    async def remove(self, gone: RequestError) -> None:
        """Returns once its open requests are answered, and its processes and its copies are gone."""
        self._gone = gone
        for task in filter(None, (self._loading, self._reloading)):
            task.cancel()
            await asyncio.wait([task])
        self._discard(self._instance, self.version)
        await asyncio.gather(*self._tidying)
        self.lanes.close()

    @property
    def _may_retry(self) -> bool:
        return time.monotonic() - self.failed_at > _RETRY_AFTER

    async def _reload(self) -> Refusal | None:
        about_model.set(self.label)
        if self._gone or self.instance or not self.version or not self._may_retry:
            return None
        if self.version.has_lost_files:
            log.warning("the files that it was served from are gone, so %s is read again", self.origin.address)
            self._tried = None
            return None
        try:
            self._instance, self.error = await self._start(self.version), None
        except Refusal as refusal:
            return refusal
        except Exception as error:
            self._fail(error)
            if self.origin.stamp is not None:  # Our copy may be what is at fault, so the store's files are read again.
                self._tried = None
        return None

    async def _load(self, origin: Origin) -> Refusal | None:
        about_model.set(self.label)
        if self._gone or (not self.outdated and not (self.error and self._may_retry and not self.version)):
            return None
        version, self._retry_at = None, math.inf
        if origin != self._tried:
            self._retry_after = _FIRST_UPDATE_RETRY
        try:
            version = await prepare(origin, self._flags, self._defaults, self._settings.start_timeout)
            if self.version and origin.stamp is None:  # Only a store may change a model's version.
                version.files_version = self.version.files_version
            self._take_over(await self._start(version))
            version = None
        except Refusal as refusal:  # Nothing is wrong with the files, so they are tried again.
            if self.version:
                self._reject(refusal)
            return refusal
        except Exception as error:
            self._reject(error)
        finally:
            self._discard(None, version)
        self._tried = origin
        return None

    def _take_over(self, instance: Instance) -> None:
        if self.version:
            names = (each.status["model_version"] for each in (instance.version, self.version))
            log.info("version %s has taken over from %s", *names)
        if self._reloading:
            self._reloading.cancel()
        self._discard(self._instance, self.version)
        self.previous, self.version, self._instance = self.version, instance.version, instance
        self.error, self.update_error, self.failed_at = None, None, -math.inf

    async def _start(self, version: Version) -> Instance:
        while True:
            instance = await self._memory.admit(self.name, version, lambda: bool(self._waiting))
            try:
                await instance.start(self._add_to_status)
                return instance
            except FatalError as error:
                await instance.retire()
                cause = _with_its_own_path(str(error), version)
                if not is_out_of_memory(error):
                    raise FatalError(cause) from None
            except BaseException:
                await instance.retire()
                raise
            if not instance.gpus:
                raise RequestError(Kind.NO_MEMORY, cause)
            await self._memory.after_full_gpu(self.name, instance.groups[0], cause)

    def _reject(self, error: Exception) -> None:
        if self.version is None or (not self.instance and self.version.has_lost_files):
            self._fail(error)
            return
        self._retry_at = time.monotonic() + self._retry_after
        self._retry_after = min(2 * self._retry_after, _LAST_UPDATE_RETRY)
        if (cause := _explained(error)) != self.update_error:
            self.update_error, staying = cause, self.version.status["model_version"]
            log.error("the new files are not served, and version %s stays: %s", staying, cause)

    def _fail(self, error: Exception) -> None:
        self.error, self.failed_at = _explained(error), time.monotonic()
        self.error_kind = error.kind if isinstance(error, RequestError) else Kind.UNAVAILABLE
        if self.label:  # A server's only model ends the server, which then gives the cause.
            before = about_model.set(self.label)
            log.error("the model cannot serve: %s", self.error)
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
    if version.has_lost_files and str(version.spec.folder) in message:
        return f"Files have been removed from {version.spec.folder}, from where {version.shown_folder} was served."
    return message.replace(str(version.spec.folder), version.shown_folder)
