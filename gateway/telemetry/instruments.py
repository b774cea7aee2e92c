"""Counters, gauges and histograms as plain numbers, and Prometheus' text format.

prometheus-client's own take a lock for each observation, need a folder of files to add up several processes, and are
slow to print thousands of series. Here each worker hands its changes to the supervisor, which adds them to its own.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

Labels = tuple[str, ...]
Changes = list[tuple[str, Labels, list[float]]]
"""For each series that changed: its metric's name, its label values, and what `take` gave."""


class Series:
    """One combination of label values."""

    def __init__(self, name: str, labels: list[str]) -> None:
        self.changed = True
        self.value: float = 0
        self._start = _line_start(name, labels)

    def take(self) -> list[float]:
        """In a worker: returns what has not yet been sent to the supervisor."""
        taken, self.value = self.value, 0
        return [taken]

    def merge(self, worker: int, taken: list[float]) -> None:
        self.value += taken[0]

    def forget(self, worker: int) -> None:
        """Called when a worker has exited. Counters keep what it counted."""

    def text(self) -> str:
        return f"{self._start}{self.value}\n"


class Count(Series):
    def inc(self, amount: float = 1) -> None:
        self.value += amount
        self.changed = True


class Level(Series):
    def __init__(self, name: str, labels: list[str], combine: Callable[[list[float]], float]) -> None:
        super().__init__(name, labels)
        self._combine = combine
        self._by_worker: dict[int, float] = {}

    def set(self, value: float) -> None:
        if value != self.value:
            self.value, self.changed = +value, True  # the sign turns True into 1

    def take(self) -> list[float]:
        return [self.value]

    def merge(self, worker: int, taken: list[float]) -> None:
        self._by_worker[worker] = taken[0]

    def forget(self, worker: int) -> None:
        self._by_worker.pop(worker, None)

    @property
    def combined(self) -> float:
        """Over all processes."""
        return self._combine([self.value, *self._by_worker.values()])

    def text(self) -> str:
        return f"{self._start}{self.combined}\n"


class Distribution(Series):
    """`value` is the sum of the observations."""

    def __init__(self, name: str, labels: list[str], bounds: Sequence[float]) -> None:
        super().__init__(f"{name}_sum", labels)
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        limits = [*(_number(bound) for bound in bounds), "+Inf"]
        self._bucket_starts = [_line_start(f"{name}_bucket", [*labels, f'le="{limit}"']) for limit in limits]
        self._count_start = _line_start(f"{name}_count", labels)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.value += value
        self.changed = True

    def take(self) -> list[float]:
        counts, self._counts = self._counts, [0] * len(self._counts)
        return [*super().take(), *counts]

    def merge(self, worker: int, taken: list[float]) -> None:
        super().merge(worker, taken)
        self._counts = [mine + int(theirs) for mine, theirs in zip(self._counts, taken[1:], strict=True)]

    def text(self) -> str:
        buckets = zip(self._bucket_starts, accumulate(self._counts), strict=True)
        lines = "".join([f"{start}{count}\n" for start, count in buckets])
        return f"{lines}{self._count_start}{sum(self._counts)}\n{super().text()}"


S = TypeVar("S", bound=Series, covariant=True)


class Metric(Generic[S]):
    def __init__(
        self, kind: str, name: str, text: str, label_names: Labels, make: Callable[[str, list[str]], S]
    ) -> None:
        self.label_names = label_names
        self.series: dict[Labels, S] = {}
        self.heading = f"# HELP {name} {text}\n# TYPE {name} {kind}\n"
        self._name = name
        self._make = make

    def labels(self, *values: str) -> S:
        """Returns the series, and creates it with the value 0 on first use."""
        if (series := self.series.get(values)) is None:
            labels = [f'{name}="{_escape(value)}"' for name, value in zip(self.label_names, values, strict=True)]
            series = self.series[values] = self._make(self._name, labels)
        return series

    def clear(self) -> None:
        self.series.clear()


class Registry:
    """All the metrics of one process. Only the event loop's thread may make a series or read them."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric[Series]] = {}

    def counter(self, name: str, text: str, *labels: str) -> Metric[Count]:
        return self._add("counter", name, text, labels, Count)

    def gauge(self, name: str, text: str, *labels: str, combine: Callable[[list[float]], float] = sum) -> Metric[Level]:
        """`combine` merges the values of all processes into one."""
        return self._add("gauge", name, text, labels, lambda name, labels: Level(name, labels, combine))

    def histogram(self, name: str, text: str, *labels: str, bounds: Sequence[float]) -> Metric[Distribution]:
        return self._add("histogram", name, text, labels, lambda name, labels: Distribution(name, labels, bounds))

    def take_changes(self) -> Changes:
        changes = []
        for name, metric in self.metrics.items():
            for labels in [labels for labels, series in metric.series.items() if series.changed]:
                series = metric.series[labels]
                series.changed = False
                changes.append((name, labels, series.take()))
        return changes

    def merge(self, worker: int, changes: Changes) -> None:
        for name, labels, taken in changes:
            self.metrics[name].labels(*labels).merge(worker, taken)

    def forget(self, worker: int) -> None:
        for metric in self.metrics.values():
            for series in metric.series.values():
                series.forget(worker)

    def text(self) -> str:
        return "".join(
            metric.heading + "".join([series.text() for series in metric.series.values()])
            for metric in self.metrics.values()
        )

    def _add(self, kind: str, name: str, text: str, labels: Labels, make: Callable[[str, list[str]], S]) -> Metric[S]:
        metric = Metric(kind, name, text, labels, make)
        self.metrics[name] = metric
        return metric


def _line_start(name: str, labels: Iterable[str]) -> str:
    joined = ",".join(labels)
    return f"{name}{{{joined}}} " if joined else f"{name} "


def _number(bound: float) -> str:
    """A bound is a label, so it keeps the spelling of Prometheus' own clients: 1.0, and 2.097152e+06."""
    return repr(float(bound)) if bound < 1e6 else f"{bound:e}"


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
