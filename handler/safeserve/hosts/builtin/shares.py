"""How models share the server. Each may use what the others leave idle, and none can take it all.

Of what can be held, bytes and connections, a model may have as much as is still free. So one alone gets half, two get a
third each, and there is always some left for the next. Of what takes time, each has threads of its own for parsing, and
the cores are divided among those that are at work.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterable

from safeserve.core.errors import Refusal
from safeserve.hosts.builtin.instance import Instance
from safeserve.hosts.builtin.model import ServedModel

Owner = ServedModel | None  # None: the requests whose bodies have yet to say which model they are for
_UNCOUNTED_BYTES = 1 << 16  # of each body. uvicorn reads this much unasked, and the connections are bounded.
_USUAL_THRESHOLD = 10  # Python's: the collections of the middle generation before a full one
_BYTES_FOR_A_COLLECTION = 10_000  # Parsing this many sets off less than one collection of the middle generation.


class _Pool:
    def __init__(self, total: Callable[[], int]) -> None:
        self._total = total
        self._held: Counter[Owner] = Counter()
        self.used = 0

    def room(self, owner: Owner) -> float:
        """What it may add, so that it then holds as much as is free."""
        return (self._total() - self.used - self._held[owner]) / 2

    def add(self, owner: Owner, amount: int) -> None:
        self._held[owner] += amount
        self.used += amount
        if not self._held[owner]:
            del self._held[owner]


class Shares:
    def __init__(self, bytes_for_one: Callable[[], int], most_connections: Callable[[], int]) -> None:
        self.bytes, self.connections = _Pool(lambda: 2 * bytes_for_one()), _Pool(most_connections)

    def add_bytes(self, owner: Owner, amount: int) -> None:
        """A full collection stops every thread while it walks each parsed row, so it waits for large bodies to go."""
        self.bytes.add(owner, amount)
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, _USUAL_THRESHOLD + self.bytes.used // _BYTES_FOR_A_COLLECTION)


class Claim:
    """What one request holds."""

    def __init__(self, shares: Shares, owner: Owner) -> None:
        self._shares, self._owner = shares, owner
        self._bytes = self._connections = 0

    def count_bytes(self, arrived: int, expected: int) -> None:
        """Only what has arrived is held. As in admission, a body may take half of the room, so smaller ones fit too."""
        pool = self._shares.bytes
        self._shares.add_bytes(self._owner, -self._bytes)
        self._bytes = 0
        if pool.used and expected > _UNCOUNTED_BYTES and expected > pool.room(self._owner) / 2:
            message = f"The open requests' bodies leave this model no room for {expected:,} bytes (max_open_bytes)."
            raise Refusal(message, 1)
        self._bytes = max(0, arrived - _UNCOUNTED_BYTES)
        self._shares.add_bytes(self._owner, self._bytes)

    def settle_on(self, model: ServedModel, size: int) -> None:
        """For a whole request. Until then its connection can be closed to make room, and so does not count."""
        self.release()
        self._owner = model
        self.count_bytes(size, size)
        if self._shares.connections.room(model) < 1:
            raise Refusal("This model's requests have their share of the server's connections (ulimit -n).", 1)
        self._shares.connections.add(model, 1)
        self._connections = 1

    def release(self) -> None:
        self._shares.add_bytes(self._owner, -self._bytes)
        self._shares.connections.add(self._owner, -self._connections)
        self._bytes = self._connections = 0


def share_cores(instances: Iterable[Instance], starting: Instance | None = None) -> None:
    """`starting` is about to get a request. The others keep their shares until the next call without one."""
    working = [each for each in instances if each.open_requests or each is starting]
    for instance in [starting] if starting else working:
        instance.share_cores(1 / max(1, len(working)))
