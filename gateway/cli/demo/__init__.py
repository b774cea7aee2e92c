"""`idemgw demo`"""

from typing import Annotated

import typer

from gateway.cli.options import failing_on


class DemoError(Exception):
    pass


def demo(
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The address for clients. Default: port 8080, or a free one."),
    ] = None,
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The console's address. Default: port 8081, or a free one.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit after the tour.")] = False,
) -> None:
    """Run a short tour with a small refunds backend. It then keeps running, so that you can try it yourself."""
    import asyncio

    from gateway.cli.demo.session import run

    with failing_on(DemoError):
        asyncio.run(run(listen, admin_listen, once=once))
