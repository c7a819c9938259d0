"""A real first engine inside the test's own process, with no supervisor or host around it."""

import collections
import dataclasses
import itertools
import json

import numpy as np

from safeserve.checkpoint.folder import inspect
from safeserve.core.jobs import Job, Result
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.engine.main import start_engine
from safeserve.engine.tokens.token_lists import asks_for_tokens
from safeserve.ipc.messages import ModelSpec, Plan
from safeserve.service.hooks import Hooks
from safeserve.service.metrics import Metrics
from safeserve.service.service import Service
from safeserve.wire.message import JSON, Incoming, Part


class Engine:
    """Takes jobs. The keywords are settings."""

    def __init__(self, folder, plan=None, **chosen):
        self.folder, self.beats = folder, []
        checkpoint = inspect(folder)
        defaults = {"precision": "float32", "threads": 1, "cache_dir": f"{folder}-cache"}
        self.settings = Settings(**checkpoint.chosen({}, defaults | chosen))
        self.model = ModelSpec(checkpoint.root, self.settings)
        plan = plan or Plan("eager")
        self.scheduler, ready, _ = start_engine(self.model, plan, lambda: self.beats.append(None))
        self.startup_report, self.info = ready.startup_report, ready.info or ready.startup_report.info
        self.gpu = ready.gpu

    def run(self, jobs, every=1):
        """One job joins every so many steps. The outcomes come back by place, in the order that they were finished."""
        waiting, done, step = collections.deque(enumerate(jobs)), {}, 0
        while waiting or not self.scheduler.idle:
            if waiting and step % every == 0:
                self.scheduler.add(dict([waiting.popleft()]))
            done |= self.scheduler.step().outcomes
            step += 1
        return done


class _InProcessSupervisor:
    """What the service needs of a supervisor. A job is run when it is collected."""

    model_version, files_version, speed, pace = "local", "local", None, None

    def __init__(self, engine):
        self._engine, self._jobs, self._numbers = engine, {}, itertools.count(1)

    def wait_until_ready(self):
        return self._engine.info

    def submit(self, jobs, on_news):
        numbered = {next(self._numbers): job for job in jobs}
        self._jobs |= numbered
        return list(numbered)

    def collect(self, wanted, seconds):
        jobs = {number: self._jobs.pop(number) for number in wanted}
        return {number: self._run(job) for number, job in jobs.items()}

    def _run(self, job):
        if asks_for_tokens(job):
            return self._engine.scheduler.list_tokens(job)
        return self._engine.run([job])[0] if job.texts else Result([], 0)

    def cancel(self, number):
        self._jobs.pop(number, None)


class Local(Engine):
    """Takes bodies, through the real service."""

    def __init__(self, folder, plan=None, **chosen):
        super().__init__(folder, plan, **chosen)
        self.status = dataclasses.asdict(self.info)
        self._service = Service(_InProcessSupervisor(self), self.settings, Metrics(), Hooks(None))

    def send(self, body, content_type=JSON, route={}, **headers):  # noqa: B006
        """`route` holds what a host says about the request, by Incoming's names."""
        body = body if isinstance(body, str) else json.dumps(body)
        headers = {"content-type": content_type} | {name.replace("_", "-"): value for name, value in headers.items()}
        replies = self._service.open({"id": Incoming({"body": Part(body.encode())}, headers, **route)})
        return (replies or self._service.collect(None))["id"]

    def __call__(self, body, status=200, **options):
        reply = self.send(body, **options)
        assert reply.status == status, reply
        return json.loads(reply.body)


EVERY = ClassifyOptions(top_k=None, ranked=False)


class Classifier(Engine):
    """Takes texts."""

    def __call__(self, texts, options=EVERY):
        return self.run([Job(texts, [options] * len(texts))])[0]

    def scores(self, texts):
        return np.array([[score for _, score in each.scores] for each in self(texts).predictions])

    def best(self, texts):
        return [each.scores[0][0] for each in self(texts, ClassifyOptions()).predictions]
