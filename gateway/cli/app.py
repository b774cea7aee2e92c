"""The commands, put together."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from gateway import __version__
from gateway.cli.check import check
from gateway.cli.demo import demo
from gateway.cli.doctor import doctor
from gateway.cli.explain import TwoRequests, explain
from gateway.cli.init import init
from gateway.cli.keys import keys
from gateway.cli.report import report
from gateway.cli.serve import serve


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _leave_flags_bare(self, ctx)
        return super().parse_args(ctx, args)


def _leave_flags_bare(command: Any, context: typer.Context) -> None:
    """Otherwise the help shows `<bool>` after each flag, as if it took a value."""
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    for inner in command.commands.values() if isinstance(command, TyperGroup) else ():
        _leave_flags_bare(inner, context)


app = typer.Typer(
    cls=_Commands,
    help="A reverse proxy that makes any HTTP backend safe to retry.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, secrets among them
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve)
app.command()(demo)
app.command()(init)
app.command()(check)
app.command()(doctor)
app.command(cls=TwoRequests)(explain)
app.command()(report)
app.add_typer(keys, name="keys")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"idemgw {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
