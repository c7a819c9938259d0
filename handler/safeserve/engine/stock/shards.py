"""The processes of an engine whose model is split by transformers' tensor parallelism.

The engine forks the other shards, so they are in its process group and end with it. All run the same start and probe.
After that the first one schedules, and tells the others each step. When one of them ends, it ends too.
"""

import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from safeserve.ipc.channel import Channel

T = TypeVar("T")
_GRACE_SECONDS = 2  # for the first shard to report a failure that all of them meet


class Shards:
    def __init__(self, count: int, rank: int, channels: list[Channel], meeting_place: str) -> None:
        self.count, self.rank, self._channels, self._meeting_place = count, rank, channels, meeting_place
        self._heard: list[Any] = []

    def gpu(self, worker: int, gpus: int) -> int:
        """Each worker has a group of neighbouring GPUs, as long as there are enough."""
        return worker % max(1, gpus // self.count) * self.count + self.rank

    def connect(self, device: str, gpu: int) -> None:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # They listen without any authentication.
            os.environ.setdefault(name, "lo")
        os.environ |= {"RANK": str(self.rank), "LOCAL_RANK": str(gpu), "WORLD_SIZE": str(self.count)}
        # transformers puts the shards on whatever this names, and has no option for it.
        vars(torch._C)["_get_accelerator"] = lambda *_: torch.device(device)
        distributed: Any = torch.distributed
        store = distributed.FileStore(self._meeting_place, self.count)
        backend = "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.count)

    def least(self, value: float) -> float:
        if self.rank:
            self._channels[0].send(value)
            return self.agree(value)
        return self.agree(min(value, *(channel.receive(wait=True)[0] for channel in self._channels)))

    def agree(self, value: T) -> T:
        """Every shard gets the first one's value."""
        if self.rank == 0:
            for channel in self._channels:
                channel.send(value)
            return value
        while not self._heard:
            self._heard = self._channels[0].receive(wait=True)
        return self._heard.pop(0)


def start(count: int, work: Callable[[Shards], T]) -> T:
    """Does the work in every shard, and returns the first one's result. No tensor may have been touched yet."""
    meeting_place = f"/proc/self/fd/{os.memfd_create('safeserve-shards')}"
    channels, pids = [], []
    for rank in range(1, count):
        ours, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            ours.close()
            _follow(work, Shards(count, rank, [Channel(theirs)], meeting_place))
        theirs.close()
        channels.append(Channel(ours))
        pids.append(pid)
    for pid in pids:
        threading.Thread(target=_end_with, args=[pid], daemon=True).start()
    return work(Shards(count, 0, channels, meeting_place))


def _follow(work: Callable[[Shards], object], shards: Shards) -> NoReturn:
    try:
        work(shards)
    except BaseException:
        time.sleep(_GRACE_SECONDS)
        traceback.print_exc()
    os._exit(1)


def _end_with(pid: int) -> None:
    """In the same way, so that the supervisor can tell a kill from a crash."""
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code < 0:
        os.kill(os.getpid(), signal.Signals(-code))
    os._exit(1)
