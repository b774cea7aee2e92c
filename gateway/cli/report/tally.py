"""Counts log lines in bounded memory. Totals are exact. If there are too many details, the rare ones are dropped."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gateway.cli.report.kinds import KINDS, Level, kind_of
from gateway.cli.report.reading import Line, UnusableLog

NO_ROUTE = ""

_MOST_ROUTES = 10_000
_MOST_DETAILS = 50_000
_KEPT_FOR_EACH_TOPIC = 50
_LONGEST_TEXT = 200
_MOST_NAMES = 20
_MOST_PERIODS = 1500
_PERIOD_LENGTHS = [len(example) for example in ("2030-01-31T12:00", "2030-01-31T12", "2030-01-31", "2030-01", "2030")]
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d", re.ASCII)
_ID = re.compile(r"(?<=/)(?![vV]\d+(?:/|$)|oauth2|[23][a-z]+(?:/|$))[^/]*[\d@%][^/]*")


class Topic(NamedTuple):
    route: str
    kind: str
    about: str
    """Such as `differs` or `user agent`."""


class Tally:
    def __init__(self) -> None:
        self.lines = self.skipped = 0
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By route, then by kind."""
        self.modes: defaultdict[str, set[str]] = defaultdict(set)
        self.slowest_ms: defaultdict[str, float] = defaultdict(float)
        """By route, among the calls that ran past `timeout`."""
        self.periods: dict[str, Counter[Level | str]] = {}
        """Counts of each level and of duplicates, by time prefix. For a minute, the prefix is `2030-01-31T12:00`."""
        self._period_lengths = list(_PERIOD_LENGTHS)
        self._details: Counter[tuple[str, str, str, tuple[str, ...]]] = Counter()

    def add_all(self, lines: Iterable[Line | None]) -> None:
        """Raises UnusableLog."""
        for line in lines:
            self.lines += 1
            if line is None:
                self.skipped += 1
            elif line.event == "request" and line.route and (line.would_be or line.decision):
                route = line.route[:_LONGEST_TEXT]
                self.modes[route].add("shadow" if line.would_be else "enforce")
                self._add(route, kind_of(line), line)
            elif line.event == "key_ignored":
                self._add(NO_ROUTE, "key_ignored", line)

    def details(self) -> dict[Topic, list[tuple[tuple[str, ...], int]]]:
        """For each topic its values and their counts, the most common first."""
        found = defaultdict(list)
        for (route, kind, about, value), count in self._details.most_common():
            found[Topic(route, kind, about)].append((value, count))
        return found

    def _add(self, route: str, kind: str, line: Line) -> None:
        self.counts[route][kind] += 1
        level = KINDS[kind].level
        period = self.periods.get(line.time[: self._period_lengths[0]]) or self._new_period(line.time)
        period[kind if kind == "duplicate" else level] += 1
        if len(self.counts) > _MOST_ROUTES:
            raise UnusableLog(f"the logs name over {_MOST_ROUTES:,} routes; give the logs of one service at a time")
        if level == "ok":
            return
        if kind == "timeout":
            self.slowest_ms[route] = max(self.slowest_ms[route], line.backend_ms, line.duration_ms)
        for about, value in _details_of(kind, line):
            self._details[route, kind, about, value] += 1
        if len(self._details) > _MOST_DETAILS:
            self._forget_rare_details()

    def _new_period(self, time: str) -> Counter[str]:
        if not _TIME.match(time):
            return Counter()
        if len(self.periods) >= _MOST_PERIODS and len(self._period_lengths) > 1:
            del self._period_lengths[0]
            finer, self.periods = self.periods, {}
            for start, counts in finer.items():
                self.periods.setdefault(start[: self._period_lengths[0]], Counter()).update(counts)
        return self.periods.setdefault(time[: self._period_lengths[0]], Counter())

    def _forget_rare_details(self) -> None:
        """Each topic keeps its most common values, so that a flood of addresses cannot push out a rare refusal."""
        ranked = [
            (rank, (*topic, value), count)
            for topic, values in self.details().items()
            for rank, (value, count) in enumerate(values[:_KEPT_FOR_EACH_TOPIC])
        ]
        self._details = Counter({detail: count for _, detail, count in sorted(ranked)[: _MOST_DETAILS // 2]})


def _details_of(kind: str, line: Line) -> Iterator[tuple[str, tuple[str, ...]]]:
    if kind == "key_ignored":
        yield "request", (line.method[:20], _ID.sub("{id}", line.path[:_LONGEST_TEXT]))
    elif kind in ("success_blocked", "failure_replayed"):
        yield "stored status", (str(line.stored_status or line.status),)
    elif kind in ("unavailable", "other"):
        yield "error", ((line.would_be or line.decision)[:_LONGEST_TEXT],)
    if line.waived:
        yield "reason", (line.waived[:_LONGEST_TEXT],)
    if line.differs:
        names = [name[:_LONGEST_TEXT] for name in line.differs[:_MOST_NAMES]]
        yield "differs", (*names, "...") if len(line.differs) > _MOST_NAMES else tuple(names)
    if line.cause and kind not in ("timeout", "key_missing", "success_blocked"):
        yield "cause", (line.cause[:_LONGEST_TEXT],)
    if line.client or line.user_agent:
        yield "user agent", (line.user_agent[:_LONGEST_TEXT] or "(none)",)
        yield "address", (line.client[:_LONGEST_TEXT] or "(none)",)
