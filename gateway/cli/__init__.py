"""The `idemgw` command. Each command imports what it needs when it runs, so that the others start quickly."""


def main() -> None:
    from gateway.cli.app import app  # not at the top: worker processes import this module too

    app(prog_name="idemgw")
