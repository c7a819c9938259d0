"""Drives a stock Firefox, which Playwright cannot do, through its own WebDriver BiDi port."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from websockets.sync.client import connect

# Whatever it would ask of Mozilla's servers goes to a closed port on this machine. Loopback is never proxied.
_PREFERENCES = {
    "network.proxy.type": 1,
    **{f"network.proxy.{kind}": "127.0.0.1" for kind in ("http", "ssl")},
    **{f"network.proxy.{kind}_port": 9 for kind in ("http", "ssl")},
    **dict.fromkeys(("network.proxy.failover_direct", "network.proxy.allow_bypass"), False),
    **dict.fromkeys(("datareporting.healthreport.uploadEnabled", "toolkit.telemetry.enabled"), False),
}


class Tab:
    def __init__(self, socket, password):
        self._socket, self._password, self._numbers, self.prompts = socket, password, itertools.count(), 0
        self._call("session.new", capabilities={})
        self._context = self._call("browsingContext.create", type="tab")["context"]
        self._call("session.subscribe", events=["network.authRequired"])
        self._call("network.addIntercept", phases=["authRequired"])

    def visit(self, url):
        self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        found = self._call(
            "script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=False
        )
        return found["result"].get("value")

    def wait_for(self, expression):
        deadline = time.monotonic() + 60
        while not (value := self.evaluate(expression)):
            assert time.monotonic() < deadline, self.evaluate("document.body.innerText")
            time.sleep(0.1)
        return value

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": (number := next(self._numbers)), "method": method, "params": params}))
        return number

    def _call(self, method, **params):
        number = self._send(method, **params)
        while (message := json.loads(self._socket.recv(60))).get("id") != number:
            if message.get("method") == "network.authRequired":
                self.prompts += 1
                credentials = {"type": "password", "username": "anyone", "password": self._password}
                request = message["params"]["request"]["request"]
                self._send(
                    "network.continueWithAuth", request=request, action="provideCredentials", credentials=credentials
                )
        assert "result" in message, message
        return message["result"]


@contextlib.contextmanager
def firefox(password):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items()]
        Path(profile, "user.js").write_text("".join(lines))
        program = shutil.which("firefox-esr") or "firefox"
        command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            try:
                address = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
                with connect(f"{address}/session", proxy=None) as socket:
                    yield Tab(socket, password)
            finally:
                process.terminate()
