"""The figures of a run, and whether they prove anything."""

from collections import Counter
from collections.abc import Iterator

from chaos.checker import Violation
from chaos.history import ANSWERED, History

_FEWEST_ANSWERED = 0.25
_EXAMPLES = 5


def shortfalls(history: History, requests: int, faults: int) -> Iterator[str]:
    """A gateway that refuses everything breaks no rule, so a run must also have done enough."""
    outcomes = [request.outcome for request in history.requests if not request.sweep]
    if len(outcomes) < requests or len(history.faults) < faults:
        yield f"it stopped short of {requests:,} requests and {faults} faults"
    if sum(outcome in ANSWERED for outcome in outcomes) <= _FEWEST_ANSWERED * len(outcomes):
        yield f"no more than {_FEWEST_ANSWERED:.0%} of the requests were executed or replayed"


def figures(history: History) -> Iterator[str]:
    load = [request for request in history.requests if not request.sweep]
    answered = {request.intent.slot for request in load if request.outcome == "executed" and request.status < 400}
    unknown = {entry.slot for entry in history.unknowns}
    yield from _table("requests under faults", Counter(request.outcome for request in load))
    yield from _table("requests in the sweep", Counter(entry.outcome for entry in history.requests if entry.sweep))
    yield from _table("faults", Counter(fault.kind for fault in history.faults))
    yield _row("keys", len({request.intent.slot for request in history.requests}))
    yield _row("  with an effect", len({arrival.intent.slot for arrival in history.arrivals if arrival.acted}))
    yield _row("  released by the operator", len({release.slot for release in history.releases}))
    yield _row("  listed as unknown at the end", len(unknown))
    yield _row("    of which a client saw succeed", len(unknown & answered))


def findings(violations: list[Violation]) -> Iterator[str]:
    yield from _table("violations", Counter(violation.rule for violation in violations))
    shown: Counter[str] = Counter()
    for rule, slot, text in violations:
        shown[rule] += 1
        if shown[rule] <= _EXAMPLES:
            yield f"{rule}: {' '.join(slot) + ': ' if slot else ''}{text}"


def _table(title: str, counts: Counter[str]) -> Iterator[str]:
    yield _row(title, counts.total())
    yield from (_row(f"  {name}", count) for name, count in counts.most_common())


def _row(name: str, count: int) -> str:
    return f"{name:<36}{count:>10,}"
