"""`idemgw demo`"""

from typing import Annotated

import typer

from gateway.cli.options import failing_on


class DemoError(Exception):
    pass


def demo(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where clients connect. Default: 8080, or any free port.")
    ] = None,
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The console. Default: 8081, or any free port.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit after the tour.")] = False,
) -> None:
    """Run the gateway before a small refunds backend, show what it does, and stay up to be tried."""
    import asyncio

    from gateway.cli.demo.session import run

    with failing_on(DemoError):
        asyncio.run(run(listen, admin_listen, once=once))
