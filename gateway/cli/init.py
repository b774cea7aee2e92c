"""`idemgw init`"""

import json
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import fail

_EXAMPLE_UPSTREAM = "http://127.0.0.1:3000"


def init(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write. Use - to print it instead.")] = Path(
        "idemgw.yaml"
    ),
    upstream: Annotated[str, typer.Option(metavar="URL", help="The URL of your backend.")] = _EXAMPLE_UPSTREAM,
) -> None:
    """Write a commented starter configuration. Never overwrites a file."""
    from gateway.config.values import parse_origin

    try:
        origin = str(parse_origin(upstream))
    except ValueError as error:
        fail(f"idemgw: --upstream: {error}")
    if not origin.isprintable() or "$" in origin:  # the file would read it as a variable
        fail("idemgw: --upstream: the URL has a `$` or a control character")
    starter = files(__package__).joinpath("init.yaml").read_text("utf-8")
    text = starter.replace(json.dumps(_EXAMPLE_UPSTREAM), json.dumps(origin, ensure_ascii=False))
    if str(file) == "-":
        typer.echo(text, nl=False)
        return
    try:
        with file.open("x", encoding="utf-8") as output:
            output.write(text)
    except FileExistsError:
        fail(
            f"idemgw: {file} already exists and was not changed; choose another name, such as `idemgw init other.yaml`"
        )
    except OSError as error:
        fail(f"idemgw: cannot write {file}: {error.strerror}")
    name, shown = typer.format_filename(file), shlex.quote(typer.format_filename(file))
    typer.echo(
        f"Wrote {name}. Choose a `caller` and list your routes in it, then:\n"
        f"  idemgw check -c {shown}\n"
        f"  idemgw explain -c {shown} /payments -H 'Idempotency-Key: k1' --json '{{\"amount\": 25}}'\n"
        f"  idemgw serve -c {shown}"
    )
