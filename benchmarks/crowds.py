"""Many callers at once, from one event loop, so that they take little from the server's cores."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import uvloop


class Outcome(NamedTuple):
    status: int  # 0: its caller gave up
    seconds: float


def message(path: str, body: bytes, content_type: str = "application/json", length: int | None = None) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body) if length is None else length}\r\n\r\n".encode() + body


async def _ask(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes) -> int:
    writer.write(request)
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    return int(head.split()[1])


def closed_loop(port: int, requests: Sequence[bytes], callers: int, seconds: float) -> list[Outcome]:
    """Each caller sends its next request when its last is answered."""
    outcomes, following = [], itertools.cycle(requests)

    async def call(deadline: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            while (began := time.monotonic()) < deadline:
                outcomes.append(Outcome(await _ask(reader, writer, next(following)), time.monotonic() - began))

    async def run() -> None:
        await asyncio.gather(*(call(time.monotonic() + seconds) for _ in range(callers)))

    uvloop.run(run())
    return outcomes


def rate_of(port: int, requests: Sequence[bytes], callers: int, seconds: float) -> float:
    """Answers a second, in a closed loop."""
    began = time.monotonic()
    outcomes = closed_loop(port, requests, callers, seconds)
    if failed := [each for each in outcomes if each.status != 200]:
        raise SystemExit(f"{len(failed)} patient callers' requests failed, such as {failed[0]}")
    return len(outcomes) / (time.monotonic() - began)


def open_loop(port: int, requests: Sequence[bytes], rate: float, seconds: float, patience: float) -> list[Outcome]:
    """Callers come at random moments, whatever has become of the others. They share a pool of connections."""
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def ask(request: bytes) -> int:
        while idle and (idle[-1][0].at_eof() or idle[-1][1].is_closing()):
            idle.pop()[1].close()
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        try:
            status = await _ask(reader, writer, request)
        except BaseException:
            writer.close()
            raise
        idle.append((reader, writer))
        return status

    async def call(request: bytes, at: float) -> Outcome:
        await asyncio.sleep(at)
        began, status = time.monotonic(), 0
        with contextlib.suppress(asyncio.TimeoutError, OSError, EOFError):
            status = await asyncio.wait_for(ask(request), patience)
        return Outcome(status, time.monotonic() - began)

    async def run() -> list[Outcome]:
        rng = random.Random(0)
        moments = [rng.uniform(0, seconds) for _ in range(round(rate * seconds))]
        outcomes = await asyncio.gather(*map(call, itertools.cycle(requests), moments))
        for _, writer in idle:
            writer.close()
        return outcomes

    return uvloop.run(run())
