"""What is counted for a model, for its host's Prometheus endpoint.

TorchServe takes each update as a log line that its JVM parses. So we add up here, and hand over only the changes, at
most once a second. That is also why the latency histogram is made of counters.
"""

import bisect
import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safeserve.core.errors import Kind
from safeserve.core.jobs import LabelScores, Result
from safeserve.supervisor.supervisor import Status

ABANDONED = "abandoned"  # the outcome of a request whose caller left
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SCORES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_LABELS = 1000  # Each is a series.


class Series(NamedTuple):
    name: str
    label: tuple[str, str] | None = None


class Update(NamedTuple):
    series: Series
    value: float  # what a counter gained, or what a gauge is
    gauge: bool = False


class _Histogram:
    def __init__(self, name: str, bounds: tuple[float, ...]) -> None:
        self._name, self._bounds = name, bounds
        self._counts, self._sum = [0] * (len(bounds) + 1), 0.0

    @property
    def count(self) -> int:
        return sum(self._counts)

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def counters(self) -> dict[Series, float]:
        found = {Series(f"{self._name}_sum"): round(self._sum, 3), Series(f"{self._name}_count"): self.count}
        for bound, count in zip([*self._bounds, "Inf"], itertools.accumulate(self._counts), strict=True):
            found[Series(f"{self._name}_bucket", ("le", str(bound)))] = count
        return found


class Metrics:
    def __init__(self, lost_workers: int = 0) -> None:
        """The host keeps what a worker had counted, but that worker's own end is left for its successor to count."""
        self._lost_workers = lost_workers
        self._lock = threading.Lock()
        # A series must exist before its first event, or a rate over it misses that event.
        self._outcomes = Counter(dict.fromkeys(["ok", ABANDONED, *(kind.label for kind in Kind)], 0))
        self._latencies = _Histogram("safeserve_request_seconds", _BUCKETS)
        self._scores = _Histogram("safeserve_score", _SCORES)
        self._labels: Counter[str] = Counter()
        self._texts = self._tokens = self._generated = self._truncated = self._unsure = 0
        self._reported: dict[Series, float] = {}

    @property
    def requests(self) -> int:
        return self._latencies.count

    def count_request(self, outcome: str, started: float) -> None:
        with self._lock:
            self._outcomes[outcome] += 1
            self._latencies.add(time.monotonic() - started)

    def count_result(self, result: Result, classified: Iterable[LabelScores]) -> None:
        best = [max(each.scores, key=lambda pair: pair[1]) for each in classified]
        with self._lock:
            self._texts += len(result.predictions)
            self._tokens += result.input_tokens
            self._generated += result.generated_tokens
            self._truncated += sum(prediction.truncated for prediction in result.predictions)
            self._unsure += sum(isinstance(each, LabelScores) and bool(each.unsure) for each in result.predictions)
            for label, score in best:
                if label in self._labels or len(self._labels) < _MOST_LABELS:
                    self._labels[label] += 1
                if 0 <= score <= 1:  # A regression's output is no probability.
                    self._scores.add(score)

    def updates(self, status: Status) -> Iterator[Update]:
        """What has changed since the last call."""
        gauges = self.gauges(status)
        for series, value in (self.counters(status) | gauges).items():
            if value != self._reported.get(series):
                gauge = series in gauges
                yield Update(series, float(value) - (0 if gauge else self._reported.get(series, 0)), gauge)
                self._reported[series] = value

    @staticmethod
    def gauges(status: Status) -> dict[Series, float]:
        modes = {Series("safeserve_mode", ("mode", mode)): mode == status["mode"] for mode in status["ladder"]}
        gauges = {**modes, Series("safeserve_open_requests"): status["open_requests"]}
        if version := status["model_version"]:
            gauges[Series("safeserve_model_info", ("model_version", version))] = 1
        return gauges

    def outcomes(self) -> dict[Series, float]:
        with self._lock:
            return {Series("safeserve_requests_total", ("outcome", name)): n for name, n in self._outcomes.items()}

    def counters(self, status: Status) -> dict[Series, float]:
        counters = self.outcomes()
        with self._lock:
            counters |= {
                Series("safeserve_texts_total"): self._texts,
                Series("safeserve_tokens_total"): self._tokens,
                Series("safeserve_generated_tokens_total"): self._generated,
                Series("safeserve_truncations_total"): self._truncated,
                Series("safeserve_unsure_total"): self._unsure,
                Series("safeserve_restarts_total"): status["restarts"] + self._lost_workers,
                Series("safeserve_worker_restarts_total"): self._lost_workers,
                Series("safeserve_fallbacks_total"): sum(each["outcome"] != "passed" for each in status["attempts"]),
                **self._latencies.counters(),
            }
            if self._labels:
                counters |= {Series("safeserve_labels_total", ("label", name)): n for name, n in self._labels.items()}
                counters |= self._scores.counters()
        return counters
