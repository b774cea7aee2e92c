"""`idemgw doctor`"""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import ConfigFile, Namespace, StoreUrl, UpstreamUrl, failing_on, settings

if TYPE_CHECKING:
    from gateway.config import Config
    from gateway.store import Finding

_MARKS = {
    "ok": ("ok", "green"),
    "unknown": ("note", "cyan"),
    "warning": ("warning", "yellow"),
    "error": ("error", "bold red"),
}


def doctor(
    file: ConfigFile = None,
    upstream: UpstreamUrl = None,
    store: StoreUrl = None,
    namespace: Namespace = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 on warnings too.")] = False,
) -> None:
    """Test the connection to the store and the backends, and look for risky settings. Changes nothing."""
    import asyncio

    from gateway.cli.doctor.probes import probe_backends, probe_store
    from gateway.cli.doctor.risks import risks
    from gateway.config import ConfigError
    from gateway.config.certificates import tls_context
    from gateway.supervisor import StartupError, check_tracing_installed

    config = settings(file, upstream=upstream, store=store, namespace=namespace)
    with failing_on(ConfigError, StartupError):
        tls_context(config)
        check_tracing_installed(config)
    store_title = f"Store {config.store.location}, namespace {config.namespace}"
    levels = _print(config, store_title, asyncio.run(probe_store(config)))
    levels += _print(config, "Backends", asyncio.run(probe_backends(config)))
    levels += _print(config, "Settings", risks(config))
    counts = [f"{levels[level]} {level}{'s' * (levels[level] > 1)}" for level in ("error", "warning") if levels[level]]
    typer.echo(f"{' and '.join(counts) or 'No problems found'}.")
    if levels["error"] or (strict and levels["warning"]):
        raise typer.Exit(1)


def _print(config: "Config", title: str, findings: "list[Finding]") -> Counter[str]:
    """Returns how many there are of each level."""
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(width=7)
    table.add_column(min_width=15, no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        text = Text(config.hide(finding.text))
        if finding.fix and finding.level != "ok":
            text.append("\nFix: ", "bold").append(config.hide(finding.fix))
        table.add_row(Text(*_MARKS[finding.level]), Text(config.hide(finding.topic)), text)
    console = Console(highlight=False)
    console.print(Text(title, "bold"), soft_wrap=True)
    console.print(Padding(table, (0, 0, 0, 2), expand=False))
    console.print()
    return Counter(finding.level for finding in findings)
