"""The summary for a terminal."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gateway.cli.report.summary import Finding, Summary
from gateway.cli.terminal import escaped

_COLOURS = {"blocker": "red", "warning": "yellow"}


def show(summary: Summary) -> None:
    console = Console(highlight=False)
    console.print(Text(summary.source, "dim"), end="\n\n")
    for route in summary.routes:
        verdict = Text(route.verdict, "bold green" if route.safe else "bold red")
        console.print(Text.assemble((escaped(route.route), "bold"), "  ", verdict))
        console.print(Padding(Text(route.facts), (0, 0, 0, 2), expand=False))
        _show_findings(console, route.findings)
    if summary.unrouted:
        console.print(Text("No route", "bold"))
        _show_findings(console, [summary.unrouted])
    console.print(Text(summary.verdict, "bold green" if summary.safe else "bold red"))
    if summary.config:
        advice = "# Add these settings to your routes. Read the risk before you use one that is commented out."
        console.print(f"\n{advice}", soft_wrap=True)  # a wrapped comment would not be YAML
        for line in summary.config.splitlines():
            console.print(Text(line, "dim" if line.lstrip().startswith("#") else ""), soft_wrap=True)


def _show_findings(console: Console, findings: list[Finding]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", min_width=9, no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(Text(f"{finding.count:,}"), Text(finding.title), style=_COLOURS[finding.level])
        for detail in finding.details:
            count = (f" ({detail.count:,})", "dim")
            table.add_row("", Text.assemble((f"  {detail.about}: ", "dim"), escaped(detail.text), count))
        if finding.advice:
            table.add_row("", Padding(Text(finding.advice, "italic"), (0, 0, 0, 2)))
    if findings:
        console.print(table)
    console.print()
