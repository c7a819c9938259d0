"""The service over a real supervisor and real engines, with no host."""

import json
import os

from safeserve.checkpoint.folder import inspect
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelSpec
from safeserve.service.hooks import Hooks
from safeserve.service.metrics import Metrics
from safeserve.service.service import Service
from safeserve.supervisor.supervisor import Supervisor
from safeserve.wire.message import JSON, Incoming, Part


class Served:
    def __init__(self, folder, **flags):
        flags = {"compile": "off", "precision": "float32"} | flags
        settings = Settings(**inspect(folder).chosen(os.environ, {name: str(each) for name, each in flags.items()}))
        self.supervisor, self.metrics = Supervisor(ModelSpec(folder, settings)), Metrics()
        self.service = Service(self.supervisor, settings, self.metrics, Hooks(None))

    def close(self):
        self.supervisor.close()

    def open(self, name, body, content_type=JSON):
        body = body if isinstance(body, str) else json.dumps(body)
        incoming = Incoming({"body": Part(body.encode())}, {"content-type": content_type})
        return self.service.open({name: incoming}).get(name)

    def ask(self, body, content_type=JSON):
        return self.open("asked", body, content_type) or self.service.collect(None)["asked"]

    def signal_engine(self, number):
        os.kill(self.supervisor.status()["engine_pid"], number)

    def outcomes(self):
        updates = self.metrics.updates(self.supervisor.status())
        return {label[1]: value for (name, label), value, _ in updates if name == "safeserve_requests_total" and value}
