"""A body in and a reply out, through the real wire and a real first engine, with no process or host between them."""

import json

from safeserve.checkpoint.folder import inspect
from safeserve.core.errors import RequestError
from safeserve.core.settings import Settings
from safeserve.engine import startup
from safeserve.ipc.messages import Model, Plan
from safeserve.wire import render
from safeserve.wire.dialects import tgi
from safeserve.wire.message import JSON, Incoming, Part
from safeserve.wire.parse import decode


class Local:
    def __init__(self, folder, plan=None, **chosen):
        checkpoint = inspect(folder)
        defaults = {"precision": "float32", "threads": 1, "cache_dir": f"{folder}-cache"}
        flags = {name: str(value) for name, value in (defaults | chosen).items()}
        self.settings = Settings(**checkpoint.chosen({}, flags))
        self.model = Model(checkpoint.root, self.settings)
        self.scheduler, ready = startup.start(self.model, plan or Plan("eager"), lambda: None)
        self.findings, self.traits = ready.findings, ready.findings.traits

    def send(self, body, content_type=JSON, **headers):
        body = body if isinstance(body, str) else json.dumps(body)
        headers = {"content-type": content_type} | {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            request = decode(Incoming({"body": Part(body.encode())}, headers), self.settings, self.traits.task)
            results = self._run(request.job())
            if self.traits.budgets:
                return tgi.reply(request, results, "id", self.settings.max_reply_bytes)
            return render.encode(request, results, self.settings.max_reply_bytes)
        except RequestError as error:
            return render.error_reply(error)

    def _run(self, job):
        if not job.texts:
            return []
        self.scheduler.add({1: job})
        while not (done := self.scheduler.step().outcomes):
            pass
        if isinstance(done[1], RequestError):
            raise done[1]
        return done[1].predictions

    def __call__(self, body, status=200, **options):
        reply = self.send(body, **options)
        assert reply.status == status, reply
        return json.loads(reply.body)
