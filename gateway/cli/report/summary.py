"""The verdict on each route. These values are also the output of `--json`."""

from collections import defaultdict

import msgspec

from gateway.cli.report.kinds import KINDS, Level, judged
from gateway.cli.report.suggestions import Suggestion, as_yaml, suggest
from gateway.cli.report.tally import NO_ROUTE, Tally

_MOST_DETAILS = 10
_MOST_ASIDE = 3
_WHO = ("user agent", "address")


class Detail(msgspec.Struct, frozen=True):
    about: str
    text: str
    count: int


class Finding(msgspec.Struct, frozen=True):
    kind: str
    level: Level
    count: int
    title: str
    advice: str
    details: list[Detail]


class RouteSummary(msgspec.Struct, frozen=True):
    route: str
    modes: list[str]
    safe: bool
    requests: int
    duplicates: int
    """Duplicates that enforcing stops without harm."""
    harmed: int
    """Requests with a finding whose level is `blocker`."""
    findings: list[Finding]

    @property
    def verdict(self) -> str:
        if "shadow" not in self.modes:
            return "Enforced, no requests harmed" if self.safe else "Enforced, and needs attention"
        return "Safe to enforce" if self.safe else "Not safe to enforce"

    @property
    def facts(self) -> str:
        stopped = "stopped" if "shadow" not in self.modes else "that enforcing stops"
        harmed = f", {self.harmed:,} harmed ({self.harmed / self.requests:.2%})" if self.harmed else ""
        facts = f"{counted(self.requests, 'request')}, {counted(self.duplicates, 'duplicate')} {stopped}{harmed}."
        if self.safe and not self.duplicates:
            facts += " No retry was seen, so these logs cannot show that retries are recognised."
        return facts


class Period(msgspec.Struct, frozen=True):
    start: str
    """In UTC: a minute or, for long logs, an hour, a day or more."""
    ok: int = 0
    duplicate: int = 0
    warning: int = 0
    blocker: int = 0


class Summary(msgspec.Struct, frozen=True):
    safe: bool
    lines: int
    skipped_lines: int
    routes: list[RouteSummary]
    unrouted: Finding | None
    suggestions: list[Suggestion]
    config: str
    timeline: list[Period]

    @property
    def has_warnings(self) -> bool:
        return bool(self.unrouted or any(route.findings for route in self.routes))

    @property
    def verdict(self) -> str:
        unsafe, total = sum(not route.safe for route in self.routes), len(self.routes)
        if not total:
            return "No-go: no request matched a guarded route."
        if unsafe:
            return f"No-go: {unsafe} of {counted(total, 'route')} {'is' if unsafe == 1 else 'are'} not safe to enforce."
        return f"Go: {'the route is' if total == 1 else f'all {total} routes are'} safe to enforce."

    @property
    def source(self) -> str:
        text = f"Read {counted(self.lines, 'line')}"
        if self.timeline:
            first, last = (period.start.replace("T", " ") for period in (self.timeline[0], self.timeline[-1]))
            text += f" from {first} to {last} UTC"
        return text + (
            f". Skipped {self.skipped_lines:,} that are damaged or not the gateway's." if self.skipped_lines else "."
        )


def summarise(tally: Tally, tolerated_percent: float) -> Summary:
    details: defaultdict[tuple[str, str], list[Detail]] = defaultdict(list)
    for (route, kind, about), values in tally.details().items():
        joiner = " " if about == "request" else ", "
        is_aside = about in _WHO and kind not in ("key_missing", "unguarded")
        shown = values[: _MOST_ASIDE if is_aside else _MOST_DETAILS]
        details[route, kind] += [Detail(about, joiner.join(value), count) for value, count in shown]

    def findings_of(route: str) -> list[Finding]:
        return [
            Finding(name, kind.level, count, kind.title, kind.advice, sorted(details[route, name], key=_order))
            for name in KINDS
            if (count := tally.counts[route][name]) and (kind := judged(name, tally.counts[route])).level != "ok"
        ]

    routes = []
    for route, modes in tally.modes.items():
        findings, requests = findings_of(route), tally.counts[route].total()
        harmed = sum(finding.count for finding in findings if finding.level == "blocker")
        routes.append(
            RouteSummary(
                route=route,
                modes=sorted(modes),
                safe=harmed * 100 <= requests * tolerated_percent,
                requests=requests,
                duplicates=tally.counts[route]["duplicate"],
                harmed=harmed,
                findings=findings,
            )
        )
    suggestions = suggest(tally)
    return Summary(
        safe=bool(routes) and all(route.safe for route in routes),
        lines=tally.lines,
        skipped_lines=tally.skipped,
        routes=sorted(routes, key=lambda route: (route.safe, -route.requests, route.route)),
        unrouted=next(iter(findings_of(NO_ROUTE)), None),
        suggestions=suggestions,
        config=as_yaml(suggestions),
        timeline=[Period(start, **counts) for start, counts in sorted(tally.periods.items())],
    )


def _order(detail: Detail) -> tuple[bool, bool, str]:
    """What happened, then who sent it."""
    return detail.about == "address", detail.about == "user agent", detail.about


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
