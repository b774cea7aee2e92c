"""Tables for the terminal, and the figures that several parts share."""

import math
import os
import platform
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 120)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.MARKDOWN)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    console.print(title, style="bold")
    console.print(table)


def machine() -> str:
    return f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def percentiles(latencies: Sequence[float]) -> dict[str, float]:
    """Milliseconds, from seconds, by nearest rank."""
    ranked = sorted(latencies)
    shares = {"p50_ms": 0.5, "p99_ms": 0.99, "max_ms": 1}
    return {name: ranked[math.ceil(len(ranked) * share) - 1] * 1e3 for name, share in shares.items()}


def show_latencies(title: str, cases: dict[str, dict[str, float]]) -> None:
    rows = ([name, *(f"{value:,.2f}" for value in figures.values())] for name, figures in cases.items())
    show(title, ["", "Median, ms", "p99, ms", "Worst, ms"], rows)
