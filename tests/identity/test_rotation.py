"""Lists of caller methods, other services to ask, and the kinds of JWT that real issuers make."""

import contextlib
import select
import socket
import time

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from gateway.config import ConfigError
from tests.support import Backend, answer
from tests.support.issuer import AUDIENCE, Issuer, bearer, new_key

from .judging import configured

SHARED, OLD_SHARED = "s" * 32, "o" * 32
REFUSED = "caller_unverified"


@pytest.fixture(scope="module")
def issuers(authority):
    with contextlib.ExitStack() as stack:
        names = {"a": None, "b": None, "remote": authority.server_context("issuer.test")}
        yield {name: stack.enter_context(Issuer(tls=tls)) for name, tls in names.items()}


@pytest.fixture(scope="module")
def proxy(issuers):
    """An HTTPS proxy, and the only way to reach issuer.test."""

    def tunnel(call):
        with socket.create_connection(("127.0.0.1", issuers["remote"].port)) as far:
            call.send(b"HTTP/1.1 200 OK\r\n\r\n")
            other, call.ended = {call.socket: far, far: call.socket}, True
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    with Backend(tunnel) as running:
        yield running


@pytest.fixture(scope="module")
def directory():
    """Like oauth2-proxy and a userinfo endpoint. The credential `alice.1` is Alice's."""

    def script(call):
        credential = call.header("Authorization") or call.header("Cookie") or ""
        if "." not in credential:
            return call.answer(401)
        user = credential.replace("=", " ").split()[-1].partition(".")[0]
        if call.target == "/oauth2/auth":
            return call.answer(202, headers={"X-Auth-Request-User": user})
        return call.answer(200, json={"sub": user.partition("@")[0], "tenant_id": user.partition("@")[2]})

    with Backend(script) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(start_shared_gateway, backend, issuers, directory, proxy, authority):
    a, b = issuers["a"], issuers["b"]
    discovered = {"jwt": {"issuer": [a.url, b.url], "audience": AUDIENCE}}
    userinfo = {"ask": f"{directory.url}/userinfo", "id": "$.sub"}
    by_header = {"ask": f"GET {directory.url}/oauth2/auth", "id": {"header": "X-Auth-Request-User"}}
    callers = {
        "discovered": discovered,
        "misspelt": {"jwt": {"issuer": a.url + "/", "audience": AUDIENCE}},
        "google": a.caller(issuer=["https://accounts.google.com", "accounts.google.com"]),
        "shared": {"jwt": {"secret": [SHARED, OLD_SHARED]}},
        "remote": a.caller(jwks="https://issuer.test/jwks.json", issuer=issuers["remote"].url),
        "userinfo": userinfo,
        "by-header": by_header,
        "by-text": {"ask": "GET /account", "id": {"text": r'class="me" href="/users/(\d+)"'}},
        "several": [discovered, {"header": "X-Api-Key"}, by_header | {"when": "sid"}],
        "either": [discovered, userinfo],
    }
    routes = [{"match": f"POST /{name}", "caller": caller} for name, caller in callers.items()]
    env = {"HTTPS_PROXY": proxy.url, "https_proxy": proxy.url, "no_proxy": "", "SSL_CERT_FILE": authority.path}
    return start_shared_gateway({"upstream": backend.url, "routes": routes}, env=env)


@pytest.fixture
def fates(gateway, key):
    """What becomes of one key under each credential in turn. Text is a bearer token."""

    def send(target, *credentials):
        each = [bearer(one) if isinstance(one, str) else one for one in credentials]
        replies = [gateway.post(target, key, headers=headers) for headers in each]
        return [reply.code or ("replayed" if reply.replayed else "executed") for reply in replies]

    return send


def test_keys_are_discovered_and_each_issuer_has_its_own_callers(fates, issuers):
    a, b = issuers["a"], issuers["b"]
    tokens = [a.token(), a.token(), b.token(), b.token(iss=a.url), a.token(iss="https://other.test")]
    assert fates("/discovered", *tokens) == ["executed", "replayed", "executed", REFUSED, REFUSED]


def test_metadata_of_another_issuer_is_not_used_and_the_log_says_why(gateway, fates, issuers, key):
    assert fates("/misspelt", issuers["a"].token()) == ["upstream_unavailable"]
    assert "check the spelling of `issuer`" in gateway.wait_for_log(route="POST /misspelt", status=503)["cause"]


def test_two_spellings_of_an_issuer_name_the_same_caller(fates, issuers):
    tokens = [issuers["a"].token(iss=name) for name in ("https://accounts.google.com", "accounts.google.com", "google")]
    assert fates("/google", *tokens) == ["executed", "replayed", REFUSED]


def test_client_id_stands_in_only_for_a_missing_audience(fates, issuers):
    claims = [
        {"aud": None, "client_id": AUDIENCE},
        {"aud": None, "client_id": "x"},
        {"aud": "x", "client_id": AUDIENCE},
    ]
    assert fates("/discovered", *(issuers["a"].token(**one) for one in claims)) == ["executed", REFUSED, REFUSED]


def test_user_1_of_another_tenant_is_refused(fates, issuers):
    tokens = [issuers["a"].token("1", org_id=tenant) for tenant in "aab"]
    assert fates("/discovered", *tokens) == ["executed", "replayed", "credential_changed"]
    assert fates("/userinfo", "1@a.x", "1@a.y", "1@b.x") == ["executed", "replayed", "credential_changed"]


def test_a_shared_secret_verifies_only_its_own_tokens(fates, issuers):
    def signed(secret, **claims):
        return jwt.encode({"sub": "alice", "exp": time.time() + 60, **claims}, secret)

    assert fates("/shared", signed(OLD_SHARED), signed(SHARED)) == ["executed", "replayed"]
    others = [signed("x" * 32), signed(SHARED, aud="password-reset"), signed(SHARED, exp=1), issuers["a"].token()]
    assert fates("/shared", *others) == [REFUSED] * 4


def test_keys_are_fetched_through_https_proxy(fates, issuers, proxy):
    assert fates("/remote", issuers["remote"].token()) == ["executed"]
    assert [(call.method, call.target) for call in proxy.journal] == [("CONNECT", "issuer.test:443")]


@pytest.mark.parametrize("target", ["/userinfo", "/by-header"])
def test_another_service_names_the_caller(fates, target):
    assert fates(target, "alice.1", "alice.2", "bob.1", "revoked") == ["executed", "replayed", "executed", REFUSED]


def test_another_service_is_sent_only_credentials(fates, directory, key):
    fates("/userinfo", bearer(f"alice.{key}") | {"Host": "shop.test", "X-Note": "private", "Referer": "private"})
    sent = directory.only_call(key)
    assert (b"private" in sent.raw, sent.header("Host")) == (False, f"127.0.0.1:{directory.port}")


@pytest.mark.parametrize(("users", "fate"), [("7", "executed"), ("77", "executed"), ("78", REFUSED), ("", REFUSED)])
def test_a_page_must_name_exactly_one_caller(fates, backend, key, users, fate):
    backend.on(f"token-{key}", answer(200, "".join(f'<a class="me" href="/users/{user}">' for user in users)))
    assert fates("/by-text", f"token-{key}") == [fate]


def test_each_credential_goes_to_its_own_method(fates, issuers):
    credentials = [issuers["a"].token(), {"X-Api-Key": "alice"}, {"Cookie": "sid=alice.1"}]
    again = [issuers["a"].token(), {"X-Api-Key": "alice"}, {"Cookie": "sid=alice.2"}]
    assert fates("/several", *credentials, *again, {}) == ["executed"] * 3 + ["replayed"] * 3 + [REFUSED]


def test_a_bad_token_never_falls_back_to_another_method(fates, issuers, directory):
    bad = [issuers["a"].token(exp=1), issuers["a"].token(iss="https://other.test")]
    before = len(directory.journal)
    assert fates("/several", *(bearer(token) | {"X-Api-Key": "k"} for token in [*bad, "opaque"])) == [REFUSED] * 3
    assert (fates("/either", *bad), len(directory.journal)) == ([REFUSED] * 2, before)
    assert fates("/either", "alice.1", "alice.2") == ["executed", "replayed"]


@pytest.mark.parametrize(
    ("caller", "scope"),
    [
        (
            {"jwt": {"jwks": "https://a.test/k", "issuer": "https://a.test/", "audience": "x"}},
            "jwt https://a.test/ sub",
        ),
        ({"jwt": {"issuer": ["https://a.test/", "a.test"], "audience": "x"}}, "jwt https://a.test/ sub"),
        ({"ask": "get /me?x=1", "id": "$.user.id"}, "ask /me?x=1 $.user.id"),
        ([{"header": "X-Tenant"}, {"cookie": "sid"}], "header x-tenant"),
    ],
)
def test_existing_settings_keep_the_scope_that_names_their_records(caller, scope):
    assert configured(caller=caller).routes[0].caller.methods[0].scope == scope


PEM = new_key("ES256").public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
PUBLISHED = {"issuer": "https://a.test", "audience": "x"}


@pytest.mark.parametrize(
    ("caller", "words"),
    [
        ({"jwt": {"secret": PEM}}, "looks like a public key"),
        ({"jwt": {"secret": "".join(PEM.splitlines()[1:-1])}}, "looks like a public key"),
        ({"jwt": {"secret": "short"}}, "can be guessed"),
        ({"jwt": {"secret": SHARED, "jwks": "https://a.test/k"}}, "not both"),
        ({"jwt": {"secret": SHARED, "algorithms": ["HS256", "RS256"]}}, "none of those without it"),
        ({"jwt": PUBLISHED | {"algorithms": "HS256"}}, "with `secret`"),
        ({"jwt": {"issuer": "https://a.test"}}, "add `issuer` and `audience`"),
        ({"jwt": PUBLISHED | {"issuer": "a.test"}}, "add `jwks`"),
        ([{"jwt": {"secret": SHARED}}, {"jwt": {"secret": OLD_SHARED}}], "give each its `issuer`"),
        ([{"ask": "GET /me"}, {"cookie": "sid"}], "put it last"),
        ([{"header": "X-User", "cookie": "sid"}], "exactly one"),
        ([], "exactly one"),
        ({"ask": "https://user:hush@a.test/me"}, "remove the user"),
        ({"ask": "GET /me", "id": {"text": r"\d+"}}, "needs one group"),
        ({"ask": "GET /me", "id": {"text": "("}}, "not a regular expression"),
        ({"header": "X-User", "when": "sid"}, "works only with `ask`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(caller, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        configured(caller=caller)
    assert "hush" not in str(refusal.value) and SHARED not in str(refusal.value)
