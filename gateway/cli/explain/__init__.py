"""`idemgw explain`"""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from gateway.cli.options import ConfigFile, Namespace, UpstreamUrl, fail, failing_on, settings

_SECOND = "second request"


class TwoRequests(TyperCommand):
    """As in curl, `--next` starts the flags of another request."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--next" in args:
            at = args.index("--next")
            args, ctx.meta[_SECOND] = args[:at], args[at + 1 :]
        return super().parse_args(ctx, args)


def _flag(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, rich_help_panel="The request")


def explain(
    context: typer.Context,
    url: Annotated[list[str] | None, typer.Argument(metavar="URL", hidden=True)] = None,
    config: ConfigFile = None,
    upstream: UpstreamUrl = None,
    namespace: Namespace = None,
    method: Annotated[str | None, _flag("--request", "-X", metavar="METHOD", help="The method. Default: POST.")] = None,
    header: Annotated[
        list[str] | None, _flag("--header", "-H", metavar="LINE", help="A header. `Name:` alone removes it.")
    ] = None,
    data: Annotated[
        list[str] | None, _flag("--data", "--data-binary", "-d", metavar="BODY", help="The body, or @FILE.")
    ] = None,
    json: Annotated[str | None, _flag("--json", metavar="BODY", help="A JSON body, or @FILE.")] = None,
    cookie: Annotated[str | None, _flag("--cookie", "-b", metavar="A=1;B=2", help="Cookies.")] = None,
    user: Annotated[str | None, _flag("--user", "-u", metavar="USER:PASSWORD", help="Basic authentication.")] = None,
    file: Annotated[str | None, _flag("--file", metavar="FILE", help="A raw HTTP request. Use - for stdin.")] = None,
    peer: Annotated[
        str | None, _flag("--peer", metavar="IP", help="The client's address. Default: the first of trusted_proxies.")
    ] = None,
) -> None:
    """Show how the gateway would treat a sample request, or whether a second one would be replayed.

    Give a path or a full URL, and curl's flags. After --next, give only what differs in the second request:

    idemgw explain -c FILE /payments -H 'Idempotency-Key: k1' -d amount=25 --next -d amount=26

    The requests are not sent, and the store is not opened. A `jwt` or `ask` caller is really looked up.
    """
    import asyncio
    import ipaddress

    from gateway.cli.explain.findings import examine
    from gateway.cli.explain.samples import BadSample, Sample, from_flags
    from gateway.cli.explain.text import show

    each = [context.params]
    if (rest := context.meta.pop(_SECOND, None)) is not None:
        if "--next" in rest:
            fail("idemgw: explain compares two requests; give --next once")
        each.append(context.command.make_context(context.info_name, rest, context.parent).params)
    options = {name: value for flags in each for name, value in flags.items() if value}
    loaded = settings(
        config or options.get("config"), **{name: options.get(name) for name in ("upstream", "namespace")}
    )
    peer = str(loaded.trusted_proxies[0].network_address) if loaded.trusted_proxies else "127.0.0.1"
    sample, requests = Sample(), []
    with failing_on(BadSample):
        for flags in each:
            sample, peer = from_flags(flags, sample), flags["peer"] or peer
            try:
                ipaddress.ip_address(peer)
            except ValueError:
                fail("idemgw: --peer takes an IP address, such as 10.0.0.7")
            requests.append((sample.request(peer), sample.body))
    with failing_on(OSError):  # an `upstream_ca` that holds no certificate
        show(asyncio.run(examine(loaded, requests)), loaded)
