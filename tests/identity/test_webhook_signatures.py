"""With `secret`, each scheme agrees with its vendor, and a signed time makes a captured delivery useless."""

import gzip
import json
import time
from urllib.parse import urlencode

import pytest
import svix
from django.utils.datastructures import MultiValueDict
from hypothesis import given, settings
from hypothesis import strategies as st
from shopify_app import ShopifyApp
from twilio.request_validator import RequestValidator

from tests.support.senders import (
    HOST,
    OLD_SECRET,
    SECRET,
    SENDERS,
    SIGNATURE_HEADERS,
    SIGNING_THE_TIME,
    WRONG_SECRET,
    as_svix,
    delivery,
    with_headers,
)


@pytest.fixture(scope="module")
def gateway(start_shared_gateway, backend):
    routes = [
        *({"match": f"POST /hooks/{name}", "webhook": name, "secret": [SECRET, OLD_SECRET]} for name in SENDERS),
        {"match": "POST /example", "webhook": "github", "secret": "It's a Secret to Everybody"},
        {"match": "POST /proxied", "webhook": "twilio", "secret": SECRET, "public_url": "https://public.test/in"},
        {"match": "POST /small", "webhook": "github", "secret": SECRET, "max_request": 10},
        {"match": ["POST a.test/shared", "POST b.test/shared"], "webhook": "stripe", "secret": SECRET},
        {"match": "POST /apps/{app}", "webhook": "stripe", "secret": SECRET},
        {"match": "POST /refined", "webhook": "slack", "secret": SECRET, "fingerprint": {"ignore": "$.try"}},
    ]
    return start_shared_gateway({"upstream": backend.url, "routes": routes})


@pytest.fixture
def deliver(gateway, key):
    return lambda sender, **options: gateway.post(
        f"/hooks/{sender}", **delivery(sender, f"/hooks/{sender}", key, **options)
    )


@pytest.mark.parametrize("sender", SENDERS)
def test_a_redelivery_signed_later_or_with_the_other_secret_is_replayed(deliver, backend, key, sender):
    first, again = deliver(sender, secret=OLD_SECRET, age=120), deliver(sender)
    assert (first.status, again.replayed, again.body) == (201, True, first.body)
    assert backend.effects(key) == 1


@pytest.mark.parametrize("sender", SENDERS)
def test_a_bad_signature_gets_401_and_neither_blocks_nor_reads_the_real_delivery(gateway, backend, key, sender):
    target = f"/hooks/{sender}"
    real = delivery(sender, target, key)
    forged = [
        delivery(sender, target, key, secret=WRONG_SECRET),
        real | {"body": real["body"].replace("note", "nota")},
        *(with_headers(real, {SIGNATURE_HEADERS[sender]: value}) for value in (None, "", b"\xff", "t=,v1=", "v1,")),
    ]
    for effects in (0, 1):
        replies = [gateway.post(target, **sent) for sent in forged]
        assert {(reply.status, reply.code) for reply in replies} == {(401, "signature_invalid")}
        assert backend.effects(key) == effects
        assert gateway.post(target, **real).status == 201


@settings(max_examples=60)
@given(st.sampled_from(SENDERS), st.lists(st.sampled_from([*"=,. 1\xe9", "t=", "v1", "v0", "sha256", "9" * 30])))
def test_any_malformed_signature_is_a_401(gateway, sender, pieces):
    sent = with_headers(delivery(sender, "/", "malformed"), {SIGNATURE_HEADERS[sender]: "".join(pieces)})
    assert gateway.post(f"/hooks/{sender}", **sent).code == "signature_invalid"


@pytest.mark.parametrize("sender", SIGNING_THE_TIME)
@pytest.mark.parametrize("age", [400, -400])
def test_a_signature_from_another_time_is_refused(deliver, backend, key, sender, age):
    assert "timestamp" in deliver(sender, age=age).json["detail"]
    assert not backend.calls(key)


@pytest.mark.parametrize(("sender", "template"), [("stripe", "v1=00,{},v0=00"), ("standard", "v1a,AA== {} v1,AA==")])
def test_one_good_signature_among_several_is_enough(gateway, key, sender, template):
    sent, name = delivery(sender, "/", key), SIGNATURE_HEADERS[sender]
    sent = with_headers(sent, {name: template.format(sent["headers"][name])})
    assert gateway.post(f"/hooks/{sender}", **sent).status == 201


def test_the_example_in_githubs_documentation(gateway, key):
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    headers = {"X-GitHub-Delivery": key, "X-Hub-Signature-256": signature}
    statuses = [gateway.post("/example", body=body, headers=headers).status for body in ("Hello, World!", "Hello!")]
    assert statuses == [201, 401]


@pytest.mark.parametrize("prefix", ["X-", ""])
@pytest.mark.parametrize(("secret", "is_good"), [(SECRET, True), (OLD_SECRET, True), (WRONG_SECRET, False)])
def test_shopifys_library_agrees(gateway, key, prefix, secret, is_good):
    sent = delivery("shopify", "/", key, secret=secret)
    sent["headers"] = {name.replace("X-", prefix): value for name, value in sent["headers"].items()}
    assert ShopifyApp("app", SECRET, OLD_SECRET).verify_webhook_req({"method": "POST", **sent}).ok == is_good
    assert gateway.post("/hooks/shopify", **sent).status == (201 if is_good else 401)
    assert gateway.post("/hooks/shopify", **sent).replayed == is_good


def from_twilio(gateway, target, url, fields=(), algorithm=None, body=None, **headers):
    form = MultiValueDict()
    for name, value in fields:
        form.appendlist(name, value)
    headers = {
        "Host": HOST,
        "Content-Type": "application/x-www-form-urlencoded" if body is None else "application/json",
        "X-Twilio-Signature": RequestValidator(SECRET).compute_signature(url, form, algorithm),
        **headers,
    }
    return gateway.post(target, body=urlencode(fields) if body is None else body, headers=headers).status


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.sampled_from(["To", "Body", "to", "é", "€", "😀"]), st.text(max_size=5)), max_size=6),
    st.sampled_from(["HMAC_SHA1", "HMAC_SHA256"]),
)
def test_twilios_library_agrees_on_any_form(gateway, fields, algorithm):
    assert from_twilio(gateway, "/hooks/twilio?a=%20", f"http://{HOST}/hooks/twilio?a=%20", fields, algorithm) == 201


@pytest.mark.parametrize(
    ("target", "url", "headers", "status"),
    [
        ("/hooks/twilio", f"https://{HOST}:443/hooks/twilio", {"X-Forwarded-Proto": "https"}, 201),
        ("/hooks/twilio", f"http://{HOST}/hooks/twilio", {"Host": f"{HOST}:8443"}, 201),
        ("/hooks/twilio", "http://outer.test/hooks/twilio", {"X-Forwarded-Host": "outer.test, inner.test"}, 201),
        ("/proxied", "https://public.test/in/proxied", {}, 201),
        ("/proxied", f"http://{HOST}/proxied", {}, 401),
        ("/hooks/twilio?added=1", f"http://{HOST}/hooks/twilio", {}, 401),
    ],
)
def test_twilio_signs_the_public_url(gateway, target, url, headers, status):
    assert from_twilio(gateway, target, url, [("To", "+1")], **headers) == status


@pytest.mark.parametrize(("size", "status"), [(1_000_000, 201), (1_100_000, 401)])
def test_a_form_far_larger_than_twilios_is_refused_before_it_is_parsed(gateway, size, status):
    assert from_twilio(gateway, "/hooks/twilio", f"http://{HOST}/hooks/twilio", [("Body", "x" * size)]) == status


def test_twilio_signs_json_by_its_hash_and_no_other_body_slips_by(gateway):
    target = "/hooks/twilio?bodySHA256=" + RequestValidator(SECRET).compute_hash('{"a":1}')
    assert from_twilio(gateway, target, f"http://{HOST}{target}", body='{"a":1}') == 201
    assert from_twilio(gateway, target, f"http://{HOST}{target}", body='{"a":2}') == 401
    assert from_twilio(gateway, "/hooks/twilio", f"http://{HOST}/hooks/twilio", body='{"a":2}') == 401


TARGETS = [
    *("/hooks/{}?again=1", "/hooks/{}?", "/HOOKS/{}", "//hooks/{}/", "/hooks/{};v=1", "/%68ooks/{}", "/x/../hooks/{}"),
    *(
        "/hooks%2F{}",
        "/hooks\\{}",
        "/x%2F..%2Fhooks/{}",
        "/hook%C5%BF/{}",
        "/hooks/{}/;x",
        "http://other.test/hooks/{}",
    ),
]
UNSIGNED = [
    *({"Host": host} for host in ("other.test", "127.0.0.1", "HOOKS.test.:81")),
    *({"Content-Type": kind} for kind in (None, "text/plain", "application/x-www-form-urlencoded", "multipart/x")),
    *({"Content-Encoding": coding} for coding in ("identity", "gzip", "br", "zstd", "deflate", "unknown")),
    *({name: "other.test"} for name in ("X-Forwarded-Host", "SOAPAction", "X-HTTP-Method-Override", "X-Badge")),
    {"Idempotency-Key": "mine", "Authorization": "Bearer mine", "Cookie": "a=1", "X-Slack-Retry-Num": "1"},
]


@pytest.mark.parametrize("sender", SIGNING_THE_TIME)
def test_a_captured_delivery_cannot_be_respelled_and_run_again(gateway, backend, key, sender):
    target, captured = f"/hooks/{sender}", delivery(sender, "/", key)
    assert gateway.post(target, **captured).status == 201
    assert [path for path in TARGETS if not gateway.post(path.format(sender), **captured).replayed] == []
    assert [one for one in UNSIGNED if not gateway.post(target, **with_headers(captured, one)).replayed] == []
    assert backend.effects(key) == 1


def test_a_captured_compressed_delivery_cannot_be_relabelled(gateway, backend, key):
    captured = delivery("standard", "/", key, body=gzip.compress(b'{"a":1}'))
    for coding in ("gzip", None):
        assert gateway.post("/hooks/standard", **with_headers(captured, {"Content-Encoding": coding})).status == 201
    assert backend.effects(key) == 1


def test_a_captured_delivery_cannot_be_given_another_id(gateway, backend, key):
    now = str(int(time.time()))
    captured = delivery("standard", "/", f"msg.{key}", body=f'{{"text":"a.{now}.b"}}')
    signed_at = captured["headers"]["webhook-timestamp"]
    split_again = {"webhook-id": f'msg.{key}.{signed_at}.{{"text":"a', "webhook-timestamp": now}
    assert gateway.post("/hooks/standard", **captured).status == 201
    for sent in (
        with_headers(captured, split_again) | {"body": 'b"}'},
        *(with_headers(captured, {"webhook-id": id}) for id in (None, f"{key}2", f'"msg.{key}"')),
        with_headers(captured, {"Connection": "webhook-id"}),
    ):
        assert gateway.post("/hooks/standard", **sent).code == "signature_invalid"
    assert backend.effects(key) == 1


def test_ignoring_a_field_keeps_the_protection(gateway, key):
    gateway.post("/refined", **delivery("slack", "/", key, **{"try": 1}))
    assert gateway.post("/Refined?x", **delivery("slack", "/", key, **{"try": 2})).replayed


def test_one_event_reaches_each_of_its_endpoints(gateway, backend, key):
    sent = delivery("stripe", "/", key)
    for target, host in [("/shared", "a.test"), ("/shared", "b.test"), ("/apps/1", HOST), ("/apps/2", HOST)]:
        assert not gateway.post(target, **with_headers(sent, {"Host": host})).replayed
        assert gateway.post(target, **with_headers(sent, {"Host": host.upper() + ":80"})).replayed
    assert backend.effects(key) == 4


@pytest.mark.parametrize("sender", ["github", "standard"])
def test_a_signed_body_that_is_too_deep_to_parse_is_not_lost(deliver, backend, key, sender):
    assert [deliver(sender, body="[" * 200 + "]" * 200).status for _ in range(2)] == [201, 201]
    assert backend.effects(key) == 1


def test_a_body_too_large_to_verify_is_not_forwarded(gateway, backend, key):
    assert gateway.post("/small", **delivery("github", "/", key)).code == "request_too_large"
    assert not backend.calls(key)


def test_a_slack_request_with_no_event_id_is_verified_and_forwarded(deliver, backend, key):
    body = json.dumps({"type": "url_verification", "challenge": key})
    statuses = [deliver("slack", body=body, secret=secret).status for secret in (SECRET, SECRET, WRONG_SECRET)]
    assert (statuses, backend.effects(key)) == ([201, 201, 401], 2)


@pytest.mark.parametrize("sender", SIGNING_THE_TIME)
def test_a_signed_id_runs_once_though_its_body_is_stamped_afresh(deliver, backend, key, sender):
    assert [deliver(sender, sent_at=attempt).replayed for attempt in range(3)] == [False, True, True]
    assert backend.effects(key) == 1


@pytest.mark.parametrize(("sender", "field"), [("stripe", "api_version"), ("slack", "api_app_id")])
def test_copies_of_one_event_for_two_subscriptions_at_one_url_both_run(deliver, sender, field):
    assert [deliver(sender, **{field: value}).replayed for value in "aba"] == [False, False, True]


def test_svix_headers_are_verified_and_name_the_same_record(gateway, backend, key):
    sent = delivery("standard", "/", key)
    svix.Webhook(SECRET).verify(sent["body"], as_svix(sent)["headers"])
    assert gateway.post("/hooks/standard", **as_svix(delivery("standard", "/", key, secret=WRONG_SECRET))).status == 401
    replies = [gateway.post("/hooks/standard", **one) for one in (as_svix(sent), as_svix(sent), sent)]
    assert [(reply.status, reply.replayed) for reply in replies] == [(201, False), (201, True), (201, True)]
    assert backend.effects(key) == 1


@pytest.mark.parametrize("name", ["svix-id", "svix_id", "webhook_id"])
def test_an_unsigned_id_beside_the_signed_one_is_refused(gateway, backend, key, name):
    assert gateway.post("/hooks/standard", **with_headers(delivery("standard", "/", key), {name: "x"})).status == 401
    assert not backend.calls(key)


@pytest.mark.parametrize(
    ("target", "body", "status"),
    [
        ("/hooks/slack", "ssl_check=1&token=abc", 201),
        ("/hooks/slack", "token=abc&ssl_check=1", 201),
        ("/hooks/slack", "ssl_check=1&token=abc&command=/deploy", 401),
        ("/hooks/slack?command=/deploy", "ssl_check=1&token=abc", 401),
        ("/hooks/stripe", "ssl_check=1&token=abc", 401),
    ],
)
def test_only_slacks_bare_certificate_check_may_be_unsigned(gateway, target, body, status):
    assert gateway.post(target, body=body).status == status
