"""What the worker counts, for TorchServe's Prometheus endpoint.

TorchServe takes each update as a log line that its JVM parses. So we add up here, and hand over only the changes, at
most once a second. That is also why the latency histogram is made of counters.
"""

import bisect
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from safeserve.core.errors import Kind
from safeserve.core.jobs import Result
from safeserve.supervisor.supervisor import Status

ABANDONED = "abandoned"  # the outcome of a request whose caller left
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Series(NamedTuple):
    name: str
    label: tuple[str, str] | None = None


class Update(NamedTuple):
    series: Series
    value: float  # what a counter gained, or what a gauge is
    gauge: bool = False


class Metrics:
    def __init__(self, lost_workers: int = 0) -> None:
        """The host keeps what a worker had counted, but that worker's own end is left for its successor to count."""
        self._lost_workers = lost_workers
        self._lock = threading.Lock()
        # A series must exist before its first event, or a rate over it misses that event.
        self._outcomes = Counter(dict.fromkeys(["ok", ABANDONED, *(kind.label for kind in Kind)], 0))
        self._latencies = [0] * (len(_BUCKETS) + 1)
        self._seconds = 0.0
        self._texts = self._tokens = self._generated = self._truncated = 0
        self._reported: dict[Series, float] = {}

    def count_request(self, outcome: str, started: float) -> None:
        seconds = time.monotonic() - started
        with self._lock:
            self._outcomes[outcome] += 1
            self._latencies[bisect.bisect_left(_BUCKETS, seconds)] += 1
            self._seconds += seconds

    def count_result(self, result: Result) -> None:
        with self._lock:
            self._texts += len(result.predictions)
            self._tokens += result.input_tokens
            self._generated += result.generated_tokens
            self._truncated += sum(prediction.truncated for prediction in result.predictions)

    def updates(self, status: Status) -> Iterator[Update]:
        """What has changed since the last call."""
        with self._lock:
            counters = self._counters(status)
        modes = {Series("safeserve_mode", ("mode", mode)): mode == status["mode"] for mode in status["ladder"]}
        gauges = {**modes, Series("safeserve_open_requests"): status["open_requests"]}
        if version := status["model_version"]:
            gauges[Series("safeserve_model_info", ("model_version", version))] = 1
        for series, value in (counters | gauges).items():
            if value != self._reported.get(series):
                gauge = series in gauges
                yield Update(series, float(value) - (0 if gauge else self._reported.get(series, 0)), gauge)
                self._reported[series] = value

    def _counters(self, status: Status) -> dict[Series, float]:
        counters: dict[Series, float] = {
            Series("safeserve_texts_total"): self._texts,
            Series("safeserve_tokens_total"): self._tokens,
            Series("safeserve_generated_tokens_total"): self._generated,
            Series("safeserve_truncations_total"): self._truncated,
            Series("safeserve_restarts_total"): status["restarts"] + self._lost_workers,
            Series("safeserve_worker_restarts_total"): self._lost_workers,
            Series("safeserve_fallbacks_total"): sum(each["outcome"] != "passed" for each in status["attempts"]),
            Series("safeserve_request_seconds_sum"): round(self._seconds, 3),
            Series("safeserve_request_seconds_count"): sum(self._latencies),
        }
        for outcome, count in self._outcomes.items():
            counters[Series("safeserve_requests_total", ("outcome", outcome))] = count
        for place, bound in enumerate([*_BUCKETS, "Inf"]):
            counters[Series("safeserve_request_seconds_bucket", ("le", str(bound)))] = sum(self._latencies[: place + 1])
        return counters
