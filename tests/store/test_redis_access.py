"""Reaching Redis: TLS, the least ACL, and services that hide things."""

import re
from datetime import UTC, datetime, timedelta
from os import urandom
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from gateway.config import ConfigError
from gateway.store import StoreError
from tests.support import Authority, eventually
from tests.support.stores import opened, put
from tests.support.topologies import TOPOLOGIES, Cluster, Standalone

DOCUMENTED = (Path(__file__).parents[2] / "docs/redis.md").read_text().replace("\\\n", "")
ACL, SENTINEL_ACL = (line.split() for line in re.findall(r"^ACL SETUSER \S+ (.*)", DOCUMENTED, re.MULTILINE))
PEM = Encoding.PEM
LOGIN = "idemgw:PASSWORD"


def add_user(nodes, rules, *more):
    for node in nodes:
        node.admin.execute_command("ACL", "SETUSER", "idemgw", "reset", *rules, *more)


def refusal(gateway):
    gateway.start(wait=False)
    assert gateway.wait() != 0
    assert "Traceback" not in gateway.stderr and "PASSWORD" not in gateway.stderr + gateway.stdout
    return " ".join(gateway.stderr.split())


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_tls_with_client_certificates_and_the_documented_acl(
    start_gateway, backend, authority, tmp_path, key, topology
):
    shape = {"shards": 2} if topology == "cluster" else {}
    with TOPOLOGIES[topology](tmp_path, tls=authority, replicas=1, **shape) as redis:
        add_user(redis.nodes, ACL)
        store, servers = redis.store(LOGIN), redis.nodes
        if topology == "standalone":
            add_user(redis.nodes, [rule.replace("~idemgw:*", "~idemgw:default:*") for rule in ACL], "+select")
            store["url"] += "/3"
        if topology == "sentinel":
            add_user(redis.sentinels, SENTINEL_ACL)
            store["sentinel"] = {"master": redis.MASTER, "username": "idemgw", "password": "SENTINEL_PASSWORD"}
            servers = servers + redis.sentinels
        gateway = start_gateway({"upstream": backend.url, "store": store, "admin": {"token": "t" * 32}})
        for number in range(10):
            assert gateway.post("/pay", f"{key}-{number}").body == gateway.post("/pay", f"{key}-{number}").body
        assert backend.effects(key) == 10
        for state, count in (("unknown", 0), ("completed", 10)):
            page = gateway.admin.get(f"/api/records?state={state}", headers={"Authorization": f"Bearer {'t' * 32}"})
            assert len(page.json["records"]) == count
        for server in servers:
            assert server.admin.acl_log() == []
        for server in [*redis.primaries, *servers[len(redis.nodes) :]]:
            assert "idemgw" in {client["user"] for client in server.admin.client_list()}
        assert {line["topic"] for line in gateway.logs("store_check")} == {"persistence"}


@pytest.mark.parametrize(("left_out", "words"), [(["ca"], "certificate verify failed"), (["cert", "key"], "Redis at")])
def test_a_start_without_the_right_certificates(start_gateway, backend, authority, tmp_path, left_out, words):
    with Standalone(tmp_path, tls=authority) as redis:
        store = {name: value for name, value in redis.store().items() if name not in left_out}
        assert words in refusal(start_gateway({"upstream": backend.url, "store": store}, start=False))


async def test_store_ca_replaces_the_systems(authority, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    with Standalone(tmp_path, tls=authority) as redis:
        section = {name: value for name, value in redis.store().items() if name != "ca"}
        async with opened(tmp_path, section) as store:
            assert (await store.check()).reachable
        with pytest.raises(StoreError, match="certificate verify failed"):
            async with opened(tmp_path, section | {"ca": str(Authority(tmp_path).path)}):
                pass


async def starts(directory, section):
    async with opened(directory, section) as store:
        return (await put(store, urandom(16), claim=True)).swapped


def serve_with(node, cert, key):
    """From the next connection on. The test's own connection to it stays."""
    node.admin.config_set("tls-cert-file", str(cert), "tls-key-file", str(key))


async def test_nodes_that_announce_addresses_which_their_certificate_lacks(authority, tmp_path):
    with Cluster(tmp_path, shards=2, tls=authority) as redis:
        for node in redis.nodes:
            serve_with(node, *authority.issue("localhost"))
        section = redis.store(url=f"rediss://localhost:{redis.nodes[0].port}", nodes=[])
        with pytest.raises(StoreError, match=r"mismatch.*Set `store\.server_name`"):
            await starts(tmp_path, section)
        with pytest.raises(StoreError, match="mismatch"):
            await starts(tmp_path, section | {"server_name": "another.test"})
        assert await starts(tmp_path, section | {"server_name": "localhost"})


async def test_a_pinned_certificate_is_accepted_under_any_name_and_no_other_is(authority, tmp_path):
    stranger = Authority(tmp_path)
    (cert, key), (sibling, _) = stranger.issue("nameless"), stranger.issue("nameless")
    both = tmp_path / "both.pem"
    both.write_bytes((sibling.read_bytes() + cert.read_bytes()).replace(b"\n", b"\r\n"))
    with Standalone(tmp_path, tls=authority) as redis:
        serve_with(redis.primary, cert, key)
        section = {name: value for name, value in redis.store().items() if name != "ca"}
        for wrong in {}, {"pinned_cert": str(sibling)}, {"pinned_cert": str(stranger.path)}:
            with pytest.raises(StoreError, match=r"store\.pinned_cert"):
                await starts(tmp_path, section | wrong)
        for right in cert, both:
            assert await starts(tmp_path, section | {"pinned_cert": str(right)})


async def test_a_certificate_without_an_authority_key_identifier(authority, tmp_path):
    """As Memorystore's are. Python's default context refuses them from 3.13 on."""
    key = ec.generate_private_key(ec.SECP256R1())
    name, now, day = x509.Name.from_rfc4514_string("CN=old CA"), datetime.now(UTC), timedelta(days=1)
    for file, subject, extension in [
        ("ca.pem", name, x509.BasicConstraints(True, None)),
        ("cert.pem", x509.Name.from_rfc4514_string("CN=redis"), x509.SubjectAlternativeName([x509.DNSName("redis")])),
    ]:
        builder = x509.CertificateBuilder(name, subject, key.public_key(), len(file), now - day, now + day)
        (tmp_path / file).write_bytes(builder.add_extension(extension, False).sign(key, SHA256()).public_bytes(PEM))
    (tmp_path / "key.pem").write_bytes(key.private_bytes(PEM, PrivateFormat.PKCS8, NoEncryption()))
    with Standalone(tmp_path, tls=authority) as redis:
        serve_with(redis.primary, tmp_path / "cert.pem", tmp_path / "key.pem")
        assert await starts(tmp_path, redis.store(ca="ca.pem", server_name="redis"))


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"url": "mysql://db"}, "starts with one of sqlite://, redis://, rediss://"),
        ({"url": "sqlite://idemgw.db"}, "three slashes"),
        ({"url": "redis://db", "server_name": "db"}, "`server_name` needs a rediss:// URL"),
        ({"url": "sqlite:///a.db", "continue_without_replica": True}, "needs a redis:// or rediss:// URL"),
        ({"url": "redis://db", "continue_without_replica": True, "replica_acks": 0}, "fixes the number"),
        ({"url": "rediss://db", "pinned_cert": __file__}, "not a file of PEM certificates"),
        ({"url": "rediss://db", "pinned_cert": __file__, "ca": __file__}, "give only one"),
    ],
)
async def test_settings_that_cannot_work_are_refused(tmp_path, section, words):
    with pytest.raises(ConfigError, match=words):
        await starts(tmp_path, section)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_password_file_may_be_rewritten(start_gateway, backend, tmp_path, key, workers):
    with Standalone(tmp_path) as redis:
        admin, file = redis.primary.admin, tmp_path / "token"
        add_user(redis.nodes, ACL)
        file.write_text("PASSWORD\n")
        store = redis.store("idemgw", password={"file": str(file)})
        gateway = start_gateway({"upstream": backend.url, "store": store, "workers": workers})
        first = gateway.post("/pay", key)

        file.write_text("the next token\n")
        admin.execute_command("ACL", "SETUSER", "idemgw", "resetpass", ">the next token")
        gateway.wait_for_log("reloaded")
        for number in range(2):
            admin.client_kill_filter(user="idemgw")
            assert gateway.post("/pay", key).body == first.body
            assert gateway.post("/pay", f"{number}-{key}").status == 201
            if workers == 1:  # a moment in the middle of rewriting it
                file.write_text("")
        assert "next token" not in gateway.stdout + gateway.stderr


def test_a_missing_permission_is_named_at_the_start(start_gateway, backend, tmp_path):
    with Standalone(tmp_path) as redis:
        add_user(redis.nodes, ACL, "-zrem")
        gateway = start_gateway({"upstream": backend.url, "store": redis.store(LOGIN)}, start=False)
        assert "does not let this user run ZREM on idemgw:default:*" in refusal(gateway)


def test_a_replica_is_not_taken_for_the_primary(start_gateway, backend, tmp_path):
    with Standalone(tmp_path, replicas=1) as redis:
        gateway = start_gateway({"upstream": backend.url, "store": f"redis://{redis.nodes[1].address}"}, start=False)
        assert "is a replica" in refusal(gateway)


def test_a_service_that_hides_info_and_config_works_and_still_waits_for_replicas(start_gateway, backend, tmp_path, key):
    with Standalone(tmp_path, "--rename-command", "CONFIG", "", replicas=1) as redis:
        add_user(redis.nodes, ACL, "-info", "-cluster")
        gateway = start_gateway({"upstream": backend.url, "store": redis.store(LOGIN)})
        assert gateway.post("/pay", key).status == 201
        assert "will not say" in gateway.wait_for_log("store_check", topic="eviction")["message"]
        assert gateway.metric("idemgw_store_warning") == 0

        add_user(redis.nodes, ACL, "-info", "-wait")
        assert "refuses WAIT" in gateway.wait_for_log("store_check", topic="replicas", level="error")["message"]
        assert gateway.post("/pay", f"no-wait-{key}").code == "store_unavailable"

        add_user(redis.nodes, ACL, "-info")
        gateway.wait_for_log("store_recovered")
        redis.nodes[1].kill()
        assert gateway.post("/pay", f"alone-{key}").code == "store_unavailable"
        eventually(lambda: gateway.metric("idemgw_store_accepting_claims") == 0)
        assert gateway.post("/pay", key).replayed
        assert backend.effects(key) == 1


def test_without_info_eviction_is_found_through_config(start_gateway, backend, tmp_path):
    with Standalone(tmp_path, "--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru") as redis:
        add_user(redis.nodes, ACL, "-info", "+config|get")
        gateway = start_gateway({"upstream": backend.url, "store": redis.store(LOGIN)}, start=False)
        assert "noeviction" in refusal(gateway)


async def test_a_server_without_auth_does_not_get_the_password_into_the_error(tmp_path):
    """Redis quotes the arguments of a command that it does not know."""
    with Standalone(tmp_path, "--rename-command", "AUTH", "") as redis:
        with pytest.raises(StoreError, match="unknown command 'AUTH'") as refusal:
            async with opened(tmp_path, redis.store(LOGIN), serving=False):
                pass
        assert "PASSWORD" not in str(refusal.value)
