"""SageMaker's side of the container contract, as AWS documents it, around the image's real entry point."""

import contextlib
import hashlib
import signal
import tarfile

import builtin
import harness
from harness import free_port
from paths import ROOT

_HEALTHY_WITHIN, _KILLED_AFTER = 480, 30  # seconds


def _unpack(archive, folder):
    """With the least kind modes that the owner can still read."""
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o400)


class Container:
    def __init__(self, server, home):
        self.server, self._home = server, home
        self.loaded, self.evictions = [], 0  # of a multi-model endpoint, the least recently used first

    def call(self, path, body=None, method=None, **headers):
        return builtin.call(
            self.server, path, body, method, {name.replace("_", "-"): text for name, text in headers.items()}
        )

    def invoke(self, body, **headers):
        return self.call("/invocations", body, **headers)

    def transform(self, lines, megabytes):
        """A batch transform that splits by line, and asks the container for its limits first."""
        asked = self.call("/execution-parameters")
        limit = 2**20 * min(megabytes, asked.json()["MaxPayloadInMB"] if asked.status == 200 else 6)
        batches = [b""]
        for line in lines:
            if len(batches[-1]) + len(line) > limit:
                batches.append(b"")
            batches[-1] += line
        kind = "application/jsonlines"
        return [self.call("/invocations", each, **{"Content-Type": kind, "Accept": kind}) for each in batches]

    def invoke_model(self, archive, body):
        """Loads the model if need be, and unloads others for as long as the container says 507."""
        name = hashlib.sha256(archive.name.encode()).hexdigest()[:32]
        if name in self.loaded:
            self.loaded.remove(name)
        else:
            if not (folder := self._home / "models" / name / "model").exists():
                _unpack(archive, folder)
            while (reply := self.call("/models", {"model_name": name, "url": str(folder)})).status == 507:
                assert self.call(f"/models/{self.loaded.pop(0)}", method="DELETE").status == 200
                self.evictions += 1
            assert reply.status == 200, reply
        self.loaded.append(name)
        assert {each["modelName"] for each in self.call("/models").json()["models"]} == set(self.loaded)
        return self.call(f"/models/{name}/invoke", body, X_Amzn_SageMaker_Target_Model=archive.name)

    def stop(self):
        family = self.server.family()
        self.server.process.send_signal(signal.SIGTERM)
        code = self.server.process.wait(_KILLED_AFTER)
        harness.wait_for(lambda: not harness.alive(family), 5, "every process to end")
        return code


@contextlib.contextmanager
def started(home, archive, java, *flags, **env):
    """Without an archive, it is a multi-model endpoint. Only the address differs from SageMaker's own command."""
    port = free_port()
    if archive:
        _unpack(archive, home / "model")
    env |= {"SAGEMAKER_BASE_DIR": str(home), "SAGEMAKER_BIND_TO_PORT": str(port), "TMPDIR": str(home)}
    env |= {"PATH": f"{harness.BIN}:/usr/bin:/bin" if java else str(harness.BIN)}
    env |= {} if archive else {"SAGEMAKER_MULTI_MODEL": "true"}
    with harness.Server([ROOT / "scripts/container", "serve", "--bind=127.0.0.1", *flags], port, home, env) as server:
        harness.wait_for(lambda: server.get("/ping").status == 200 or server.process.poll(), _HEALTHY_WITHIN, "a ping")
        assert server.process.poll() is None, server.log
        yield Container(server, home)
