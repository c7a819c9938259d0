"""Injects faults under load on TorchServe or the built-in server, and checks every reply against its own request.

Faults of the device come from the tests' fake GPU, which runs on the CPU.
"""

import argparse
import contextlib
import functools
import itertools
import json
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

import harness
from harness import Server, wait_for

FAKES = Path(__file__).parent.parent / "tests/support/faults"
POISON = "volcano"  # a single token, which no other text may hold
_PATIENCE = 45.0  # seconds without a right answer, after which a server counts as broken for good

Judge = Callable[[harness.Call], bool]


@dataclass
class Damage:
    faults: int = 0
    requests: int = 0
    lost: int = 0
    wrong: int = 0
    pause: float = 0.0
    stuck: bool = False  # it needed a restart by hand

    def __str__(self) -> str:
        pause = "never recovered" if self.stuck else f"{self.pause:.1f} s"
        return f"{self.faults} | {self.lost + self.wrong} of {self.requests:,} | {pause}"


@dataclass
class Target:
    server: Server
    plain: bool = False
    faults: Path = Path()
    poison_id: int = 0
    model: Path = Path()

    def engine(self, other_than: int | None = None) -> psutil.Process:
        """The process that holds the model."""
        if self.plain:
            return wait_for(
                lambda: (p := self.server.find("model_service_worker")) and p.pid != other_than and p, 60, "it"
            )
        return psutil.Process(
            wait_for(lambda: (p := self.server.status().get("engine_pid")) != other_than and p, 60, "it")
        )

    def process(self, name: str) -> psutil.Process:
        return wait_for(lambda: self.server.find(name), 900, name)

    def settle(self) -> None:
        if self.plain:
            wait_for(lambda: self.server.post({"inputs": "ready?"}).status == 200, 300, "the plain handler")
        else:
            self.server.wait(900, settled=True)

    def once(self, fault: str) -> None:
        (self.faults / fault).touch()
        wait_for(lambda: not (self.faults / fault).exists(), 60, fault)


Fault = Callable[[Target], None]


def kill(target: Target) -> None:
    target.engine().kill()


def freeze(target: Target) -> None:
    target.engine().send_signal(signal.SIGSTOP)


def kill_twice(target: Target) -> None:
    first = target.engine()
    first.kill()
    target.engine(other_than=first.pid).kill()


def kill_during_the_switch(target: Target) -> None:
    """The engine that serves, while its successor is being probed. A first kill brings that switch about."""
    kill(target)
    time.sleep(0.5)
    target.process("safeserve-fast")
    target.process("safeserve-eager").kill()


def kill_the_builder(target: Target) -> None:
    builder = target.process("safeserve-build")
    time.sleep(3)
    builder.kill()


def kill_the_compiler(target: Target) -> None:
    def compiling_the_model() -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            compiler = target.server.find("cc1plus")
            return compiler if compiler and any("kernel" in part for part in compiler.cmdline()) else None
        return None

    wait_for(compiling_the_model, 900, "the C++ compiler").kill()


def sticky_error(target: Target) -> None:
    target.once("sticky")


def out_of_memory(target: Target) -> None:
    target.once("oom-once")


def poison_request(target: Target) -> None:
    (target.faults / "poison").write_text(str(target.poison_id))
    reply = target.server.post({"inputs": f"{POISON} {time.monotonic()}"})  # new each time, so not refused unseen
    (target.faults / "poison").unlink()
    if reply.status < 500:
        raise AssertionError(f"the request that crashes the model got {reply}")


def spinning_replacement(target: Target) -> None:
    (target.faults / "spin").touch()
    (killed := target.engine()).kill()
    wait_for(lambda: target.server.status().get("engine_pid") not in (None, killed.pid), 600, "the next but one engine")


def replaced_files(target: Target) -> None:
    """Other weights are written over the model's own, as cp does it, and then the engine has to be replaced."""
    from safetensors.numpy import load_file, save

    path = target.model / "model.safetensors"
    original, other = path.read_bytes(), save({name: -tensor for name, tensor in load_file(path).items()})
    path.write_bytes(other)
    try:
        time.sleep(1)
        kill(target)
        time.sleep(1)
        target.settle()
        time.sleep(1)
    finally:
        path.write_bytes(original)


def killed_worker(target: Target) -> None:
    target.process("model_service_worker").kill()


def burst(port: int, count: int, body: bytes) -> list[harness.Response]:
    def post(_: int) -> harness.Response:
        with contextlib.closing(harness.Client(port, timeout=600)) as client:
            return client.post(body)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(post, range(count)))


def large_bodies(target: Target) -> None:
    """Thirty of 5.9 MB at once. Their texts are cut, so that those which are admitted are soon done."""
    replies = burst(target.server.port, 30, json.dumps({"inputs": ["my card " * 14_700] * 50}).encode())
    if lost := [reply for reply in replies if reply.status not in (200, 429, 503, 507)]:
        raise AssertionError(f"{len(lost)} large bodies were neither answered nor refused, such as {lost[0]}")


def flood(port: int, body: dict[str, object], seconds: float, callers: int = 60) -> list[harness.Response]:
    """Callers who give up after a second, and try again."""
    deadline = time.monotonic() + seconds

    def call(_: int) -> list[harness.Response]:
        replies = []
        with contextlib.closing(harness.Client(port, timeout=1)) as client:
            while time.monotonic() < deadline:
                replies.append(client.post(body))
        return replies

    with ThreadPoolExecutor(callers) as pool:
        return [reply for replies in pool.map(call, range(callers)) for reply in replies]


def impatient_callers(target: Target) -> None:
    body = {"inputs": ["why has my new card not come yet, and where is my refund?"] * 64}
    replies, ended = flood(target.server.port, body, 15), time.monotonic()
    reply, waited = target.server.post(body), time.monotonic() - ended
    answered = sum(each.status == 200 for each in replies)
    print(f"Impatient callers: {answered} of {len(replies)} answered. The next got a {reply.status} in {waited:.1f} s.")


def inflict(target: Target, fault: Fault, clients: int, texts: Sequence[str], right: Judge) -> Damage:
    with harness.load(target.server.port, clients, texts) as calls:
        wait_for(lambda: len(calls) > clients, 120, "traffic")
        fault(target)
        struck = time.monotonic()
        try:
            wait_for(
                lambda: sum(call.started > struck and call.response.status == 200 for call in calls) > 2 * clients,
                _PATIENCE,
                "recovery",
            )
            stuck = False
        except TimeoutError:
            stuck = True
    answered = [call for call in calls if call.response.status == 200]
    pause = max(later - then for then, later in itertools.pairwise(sorted(call.ended for call in answered)))
    if stuck:
        kill(target)
    return Damage(1, len(calls), len(calls) - len(answered), sum(not right(call) for call in answered), pause, stuck)


def _total(parts: list[Damage]) -> Damage:
    sums = (sum(getattr(part, name) for part in parts) for name in ("faults", "requests", "lost", "wrong"))
    return Damage(*sums, max(part.pause for part in parts), any(part.stuck for part in parts))


def _judge(model: Path, texts: list[str]) -> tuple[Judge, int]:
    """Whether a reply is setfit's for that very text; and the poison's token id."""
    from setfit import SetFitModel

    reference = SetFitModel.from_pretrained(str(model))
    expected = dict(zip(texts, reference.predict_proba(texts, as_numpy=True), strict=True))

    def right(call: harness.Call) -> bool:
        [answer], scores = call.response.json(), expected[call.text]
        score = scores[reference.labels.index(answer["label"])]
        return abs(answer["score"] - score) <= 0.02 and score >= scores.max() - 0.04

    return right, reference.model_body.tokenizer.convert_tokens_to_ids(POISON)


@contextlib.contextmanager
def _target(model: Path, plain: bool, fake_gpu: bool, poison_id: int, flags: list[str]) -> Iterator[Target]:
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        model = shutil.copytree(model, home / "model")
        env = {"PYTHONPATH": str(FAKES.resolve()), "FAULTS_DIR": scratch} if fake_gpu else {}
        if fake_gpu:
            flags = [*flags, "--compile=cuda-graphs,eager", "--precision=float32", "--batch-tokens=128"]
        if plain:
            server = harness.plain_setfit(model, home, 1, 16, 5, env)
        else:
            server = harness.safeserve(model, home, "--threads=1", f"--cache-dir={home}/cache", *flags, env=env)
        with server:
            yield Target(server, plain, home, poison_id, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a SetFit folder")
    parser.add_argument("--texts", type=Path, required=True, help="a CSV with a text column, or a text per line")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="of each fault, for safeserve")
    parser.add_argument("--server", choices=["torchserve", "builtin"], default="torchserve")
    parser.add_argument("--no-plain", action="store_true", help="leave out the plain handler")
    options = parser.parse_args()
    model = options.model.resolve()
    texts = [row["text"] for row in harness.read_rows(options.texts) if POISON not in row["text"].lower()][::8]
    right, poison_id = _judge(model, texts)
    strike = functools.partial(inflict, clients=options.clients, texts=texts, right=right)

    results: dict[str, dict[bool, list[Damage]]] = {}

    def run(
        faults: list[Fault], *flags: str, plain: bool = False, fake_gpu: bool = False, first: Sequence[Fault] = ()
    ) -> None:
        """On a new server with an empty cache. The `first` faults strike before it has settled."""
        with _target(model, plain, fake_gpu, poison_id, [f"--server={options.server}", *flags]) as target:
            for fault in [*first, *faults * (1 if plain else options.rounds)]:
                target.server.wait() if fault in first else target.settle()
                results.setdefault(fault.__name__, {}).setdefault(plain, []).append(strike(target, fault))

    of_processes, of_devices = [kill, kill_twice, freeze], [sticky_error, out_of_memory, poison_request]
    of_workers = [killed_worker] if options.server == "torchserve" else []
    run([*of_processes, replaced_files, large_bodies, impatient_callers, *of_workers])
    run([kill_during_the_switch], "--compile=aot,eager", first=[kill_the_builder, kill_the_compiler])
    run([*of_devices, spinning_replacement], fake_gpu=True)
    if not options.no_plain:
        run(of_processes, plain=True)
        run(of_devices, plain=True, fake_gpu=True)

    print("| Fault | Times | safeserve: lost or wrong | Longest pause | Times | Plain: lost or wrong | Longest pause |")
    print("|---" * 7 + "|")
    for name, by_server in results.items():
        theirs = _total(by_server[True]) if True in by_server else "| |"
        print(f"| {name.replace('_', ' ')} | {_total(by_server[False])} | {theirs} |")
    ours = _total([damage for by_server in results.values() for damage in by_server[False]])
    # TorchServe fails the requests that a worker holds when it dies.
    excused = sum(
        min(damage.lost, options.clients) for damage in results.get(killed_worker.__name__, {}).get(False, [])
    )
    if ours.lost > excused or ours.wrong or ours.stuck:
        raise SystemExit("safeserve lost a request, or answered one wrongly.")


if __name__ == "__main__":
    main()
