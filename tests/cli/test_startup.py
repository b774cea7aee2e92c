"""A gateway that cannot start says why, and exits non-zero without a traceback."""

import pytest
from typer.testing import CliRunner

from gateway.cli.app import app
from tests.support import free_port, idemgw

UPSTREAM = "http://127.0.0.1:3000"  # never reached


def failure(gateway):
    assert gateway.start(wait=False).wait() != 0
    assert "Traceback" not in gateway.stdout + gateway.stderr
    return gateway.stderr


def test_a_wrong_config_is_reported_alike_by_serve_and_check(start_gateway):
    gateway = start_gateway(
        f"upstream: {UPSTREAM}\nroutes:\n  - match: POST /a\n    timout: 1s\n    ttl: 5", start=False
    )
    checked = gateway.cli("check")
    assert checked.returncode != 0
    for message in failure(gateway), checked.stderr:
        assert f"{gateway.config_file}:4: " in message
        assert f"{gateway.config_file}:5: " in message
        assert "`timeout`" in message
    assert not (gateway.directory / "idemgw.db").exists()


def test_check_needs_no_service_and_creates_no_store(start_gateway):
    for store in "sqlite:///idemgw.db", f"redis://127.0.0.1:{free_port()}":
        gateway = start_gateway({"upstream": UPSTREAM, "store": store}, start=False)
        assert gateway.cli("check").returncode == 0
        assert not (gateway.directory / "idemgw.db").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "upstream"), (["-c", "missing.yaml"], "missing.yaml"), (["--upstream", "localhost:3000"], "--upstream")],
)
def test_wrong_arguments(tmp_path, arguments, words):
    result = idemgw("serve", *arguments, cwd=tmp_path, env={"XDG_STATE_HOME": tmp_path})
    assert result.returncode != 0
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("listener", ["listen", "admin"])
def test_a_port_in_use(start_gateway, backend, listener):
    taken = f"127.0.0.1:{backend.port}"
    setting = {"listen": taken} if listener == "listen" else {"admin": {"listen": taken}}
    message = failure(start_gateway({"upstream": UPSTREAM, **setting}, start=False))
    assert taken in message
    assert "in use" in message


def test_a_second_gateway_does_not_share_the_port_of_the_first(start_gateway):
    first = start_gateway({"upstream": UPSTREAM})
    assert "in use" in failure(start_gateway({"upstream": UPSTREAM, "listen": first.listen}, start=False))


def test_an_unreachable_redis_is_named_without_its_password(start_gateway):
    address = f"127.0.0.1:{free_port()}"
    message = failure(start_gateway({"upstream": UPSTREAM, "store": f"redis://:hunter2@{address}"}, start=False))
    assert address in message
    assert "hunter2" not in message


def test_a_wrong_redis_password(start_gateway, start_redis):
    url = start_redis("--requirepass", "right").url.replace("//", "//:hunter2@")
    message = failure(start_gateway({"upstream": UPSTREAM, "store": url}, start=False))
    assert "password" in message.lower()
    assert "hunter2" not in message


def test_a_file_that_is_not_a_store_is_named_and_left_alone(start_gateway):
    gateway = start_gateway({"upstream": UPSTREAM, "store": "sqlite:///notes.txt"}, start=False)
    notes = gateway.directory / "notes.txt"
    notes.write_text("not a database\n" * 100)
    assert str(notes) in failure(gateway)
    assert notes.read_text() == "not a database\n" * 100


def test_a_store_that_cannot_be_created(start_gateway):
    gateway = start_gateway({"upstream": UPSTREAM, "store": "sqlite:///idemgw.yaml/records.db"}, start=False)
    assert "idemgw.yaml/records.db" in failure(gateway)


def test_an_upstream_ca_that_holds_no_certificate(start_gateway):
    gateway = start_gateway({"upstream": "https://127.0.0.1:3000", "upstream_ca": "ca.pem"}, start=False)
    (gateway.directory / "ca.pem").write_text("not a certificate")
    assert "ca.pem" in failure(gateway)


@pytest.mark.parametrize("with_file", [True, False], ids=["file", "no_file"])
def test_the_store_does_not_depend_on_the_working_directory(start_gateway, backend, key, tmp_path, with_file):
    flags = ["--upstream", backend.url, "--listen", "${LISTEN}", "--admin-listen", "${ADMIN_LISTEN}"]
    gateway = start_gateway({} if with_file else None, *flags)
    gateway.post("/a", key)
    gateway.kill()
    assert gateway.start(cwd=tmp_path).post("/a", key).replayed
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["", "report", "explain", "keys", "keys release"])
def test_the_help_shows_no_python_type_after_a_flag_or_a_list(command):
    shown = CliRunner().invoke(app, [*command.split(), "-h"]).stdout
    assert "Show this message" in shown
    assert "<bool>" not in shown
    assert "<list" not in shown


def test_keys_imports_nothing_that_only_serving_needs(start_gateway):
    """These would double the time that the command takes to start."""
    gateway = start_gateway({"upstream": UPSTREAM})
    done = idemgw("keys", "list", "-c", gateway.config_file, env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "apsw" in imported) == (0, True)
    assert imported & {"aiohttp", "jwt", "prometheus_client", "psycopg", "redis", "uvloop"} == set()
    assert imported & {"jsonpath_rfc9535", "multiprocessing", "urllib.request"} == set()
