"""`idemgw report`: reads request logs and says whether each route is safe to enforce.

`reading` parses the lines, `tally` counts them, `summary` judges the counts and `suggestions` proposes settings. `text`
and `page` display the summary.
"""

from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import fail

_NO_VERDICT = 2


def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", hidden=True)],  # or the help shows `<list[Path]>`
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an HTML page with charts.")] = None,
    tolerate: Annotated[
        float,
        typer.Option(metavar="PERCENT", min=0, max=100, help="The share of harmed requests that still counts as safe."),
    ] = 0,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 on warnings too.")] = False,
) -> None:
    """Read the gateway's logs and say whether each route is safe to enforce. Exits with status 1 if one is not.

    Each FILE is a JSON log, plain or gzip. Use - for stdin.
    """
    import msgspec

    from gateway.cli.report import page, text
    from gateway.cli.report.reading import UnusableLog, read_lines
    from gateway.cli.report.summary import summarise
    from gateway.cli.report.tally import Tally

    if html and html.resolve() in {file.resolve() for file in files}:
        fail(f"idemgw: --html would overwrite the log {html}; name another file", _NO_VERDICT)
    tally = Tally()
    try:
        tally.add_all(read_lines(files))
    except UnusableLog as error:
        fail(f"idemgw: {error}", _NO_VERDICT)
    if not tally.counts:
        fail(
            f"idemgw: none of the {tally.lines:,} lines is a request line from the gateway. It logs requests with "
            f"`log: {{format: json, requests: true}}`, for routes in shadow or enforce mode.",
            _NO_VERDICT,
        )
    summary = summarise(tally, tolerate)
    if html:
        try:
            html.write_text(page.render(summary), "utf-8")
        except OSError as error:
            fail(f"idemgw: cannot write {html}: {error.strerror}", _NO_VERDICT)
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(summary)))
    else:
        text.show(summary)
    if not summary.safe or (strict and summary.has_warnings):
        raise typer.Exit(1)
