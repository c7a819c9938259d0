"""Does what the manual at ac84f5f shows, and returns what came of it."""

import contextlib
import csv
import json
import subprocess
from pathlib import Path

from release import user
from release.ac84f5f import calls
from release.calls import A, B

STORED = Path(__file__).parent / "stored"
_AUTHORIZED = {"Authorization": f"Bearer {calls.KEY}"}


@contextlib.contextmanager
def _built_in_server(home):
    port = user.free_port()
    models = [STORED / "router", *(user.STORED / "models" / name for name in calls.SERVED)]
    flags = [f"--port={port}", f"--api-key={calls.KEY}", "--compile=off", "--threads=1"]
    with (home / "log").open("w") as log:
        server = subprocess.Popen([user.COMMAND, "serve", *models, *flags], env=user.environment(home), stderr=log)
    try:
        user.wait_for(lambda: server.poll() is not None or user.fetch(port, "GET", "/ping")[0].status == 200)
        assert server.poll() is None, (home / "log").read_text()
        yield port
    finally:
        server.terminate()
        server.wait(60)


def routes(home):
    with _built_in_server(home) as port:
        replies = [
            user.send(port, call | {"headers": call["headers"] | _AUTHORIZED}, path) for path, call in calls.ROUTES
        ]
        replies.append(user.send(port, calls.ROUTES[0][1], calls.ROUTES[0][0]))  # without the key
        reports = {path: json.loads(user.fetch(port, "GET", path, headers=_AUTHORIZED)[1]) for path in calls.REPORTS}
    return {"replies": replies, "keys": {path: sorted(user.keys(each)) for path, each in reports.items()}}


def loaded(model, **settings):
    """The answers of `safeserve.load`, and the status."""
    import safeserve

    with safeserve.load(model, **settings) as router:
        assert isinstance(router, safeserve.Model)
        return [router.predict([A, B], top_k=2), router.predict(A, attributions=True)], router.status()


def evaluated(home):
    figures = user.report(home, "eval", STORED / "router", STORED / "tickets.csv", "--json")
    return {name: figures[name] for name in ("accuracy", "macro_f1", "calibration_error", "temperature", "threshold")}


def rows(path):
    with path.open(newline="") as file:
        return [row | {"score": float(row["score"])} for row in csv.DictReader(file)]
