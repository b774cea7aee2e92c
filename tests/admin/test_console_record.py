"""The console: what it shows of one record, and the actions on it."""

import base64
import re

import pytest
from playwright.sync_api import expect

from tests.support import Gate, answer, hang_up
from tests.support.console import settings
from tests.support.lookups import RULE, listing
from tests.support.operating import RecordsApi, complete, lose, old_record, plant

ROUTES = [
    {"match": "POST /pay", "name": "pay", "note": ["$.amount"], "keep_request": True},
    {"match": "POST /slow", "timeout": "1s"},
    {"match": "POST /asked", "timeout": "1s", "reconcile": RULE},
]


@pytest.fixture(scope="module")
def gateway(start_shared_gateway, backend):
    store = {"encryption_keys": [base64.b64encode(bytes(32)).decode()]}
    return start_shared_gateway(settings(backend, ROUTES, store=store, credential=[]))


@pytest.fixture(scope="module")
def api(gateway):
    return RecordsApi(gateway)


def test_the_evidence_is_shown_and_the_request_only_after_an_audit(console, gateway, backend, api, key):
    backend.on(key, answer(502, "the pool is empty"))
    headers = {"User-Agent": "till/3", "X-Forwarded-For": "192.0.2.7", "Authorization": "Bearer hush"}
    gateway.post("/pay?till=4", key, json={"amount": 5, "to": "Oslo"}, headers=headers)
    console.sign_in(gateway, record=api.search(key)[0]["id"])
    facts = {
        "Target": "POST /pay?till=4",
        "Request id": backend.only_call(key).header("X-Request-Id"),
        "Client address": "127.0.0.1",
        "Forwarded for": "192.0.2.7",
        "User agent": "till/3",
        "Last response or error": "the pool is empty",
    }
    for name, value in facts.items():
        expect(console.fact(name)).to_have_text(value)
    assert "Oslo" not in console.page.content()
    console.press("Show request…")
    console.confirm("Show request", "INC-9")
    expect(console["#record-result pre"]).to_contain_text("Oslo")
    expect(console[".history"]).to_contain_text(re.compile(r"Viewed by .*INC-9 \(saw the request\)"))
    assert "hush" not in console.page.content()
    console.press("Close")
    assert "Oslo" not in console.page.content()


def test_the_history_has_every_attempt_and_a_contradiction_stands_out(console, gateway, backend, api, key):
    backend.on(key, first := Gate())
    id = gateway.post("/slow", key).json["record"]
    console.sign_in(gateway, record=id)
    console.press("Release…")
    console.confirm("Release key", "INC-2", agree=True)
    expect(console["#record-result"]).to_contain_text("Released.")
    assert gateway.post("/slow", key).status == 201
    # Two events within a millisecond can be listed in either order, so the late response waits until this one shows.
    expect(console[".history li"].last).to_contain_text("It completed")
    first.open()
    steps = [
        "Attempt 1 started",
        "did not respond in time.*The client got outcome_unknown",
        "Released by.*INC-2",
        "Attempt 2 started",
        "It completed",
        "Contradicting response from backendAn earlier attempt got status 201.*attempt 1",
    ]
    expect(console[".history li"]).to_have_text([re.compile(step) for step in steps])
    expect(console["#record .notice.contradicted"]).to_be_in_viewport()
    expect(console.row(key)).to_have_class("contradicted")
    assert backend.effects(key) == 2


def test_resolve_gives_headers_and_an_empty_body(console, gateway, backend, key):
    console.sign_in(gateway, record=lose(gateway, backend, key))
    console.press("Resolve…")
    console.type("Status", "303")
    console.confirm("Resolve", agree=True)
    expect(console["#confirm-error"]).to_have_text("A 303 response needs a Location header.")
    console.type("Other headers", "Location /things/7")
    console.press("Resolve")
    expect(console["#confirm-error"]).to_contain_text("has no colon")
    console.type("Other headers", "Location: https://shop.test/things/7\n\nX-Till: 4\n")
    console.press("Resolve")
    expect(console["#record-result"]).to_contain_text("Resolved.")
    reply = gateway.post("/pay", key)
    assert (reply.status, reply.headers["Location"], reply.headers["X-Till"]) == (
        303,
        "https://shop.test/things/7",
        "4",
    )

    console.visit(record=lose(gateway, backend, key + "2"))
    console.press("Resolve…")
    expect(console.field("Other headers")).to_have_value("")
    console.type("Status", "200")
    console.confirm("Resolve", agree=True)
    expect(console["#confirm-error"]).to_contain_text("Give the body")
    console.tick("The body is empty")
    console.press("Resolve")
    expect(console["#record-result"]).to_contain_text("Resolved.")
    reply = gateway.post("/pay", key + "2")
    assert (reply.status, reply.body, reply.replayed) == (200, b"", True)


def test_the_reconcilers_candidate_is_shown_and_accepted(console, gateway, backend, key):
    backend.on(key, hang_up, *[listing({"key": key, "id": "first"}, {"key": key, "id": "second"})] * 20)
    console.sign_in(gateway, record=gateway.post("/asked", key).json["record"])
    second = console[".candidates li"].nth(1)
    console.tab_to(second.get_by_role("button", name="Show…"))
    assert "`" not in console["#record"].inner_text()
    console.keys.press("Enter")
    console.confirm("Show candidate")
    expect(console["#record-result"]).to_contain_text(re.compile('Candidate 2.*"second"', re.S))
    console.tab_to(second.get_by_role("button", name="Accept…"))
    console.keys.press("Enter")
    expect(console["#confirm-target"]).to_contain_text("Candidate 2")
    console.confirm("Accept", agree=True)
    expect(console["#record-result"]).to_contain_text("Resolved.")
    assert gateway.post("/asked", key).json["id"] == "second"


def test_a_completed_record_is_released_only_by_naming_its_state(console, gateway, backend, api, key):
    id = complete(gateway, backend, key, json={"amount": 5})
    console.sign_in(gateway, record=id)
    console.press("Redact…")
    expect(console["#confirm-text"]).to_contain_text("The key stays used")
    console.keys.press("Escape")
    console.press("Release…")
    console.confirm("Release completed record", agree=True)
    expect(console["#named-state"]).to_be_focused()
    console.keys.type("unknown\n")
    expect(console["#named-state:invalid"]).to_be_visible()
    assert api.show(id).json["state"] == "completed"
    console.keys.press("Control+a")
    console.keys.type("completed\n")
    expect(console["#record-state"]).to_contain_text("released")

    console.press("Redact…")
    expect(console["#confirm-text"]).to_contain_text("The key stays free")
    console.confirm("Redact")
    expect(console["#record-result"]).to_contain_text(re.compile("Redacted.*The key stays free"))
    assert (gateway.post("/pay", key, json={"amount": 5}).replayed, backend.effects(key)) == (False, 2)


def test_may_still_be_running_ends_when_that_time_has_passed(console, gateway, api, key):
    console.sign_in(gateway)
    [id] = plant(gateway, [recent := old_record(key, 0)])
    console.visit(record=id)
    expect(console["#record-details"]).to_contain_text("It may still be running")
    console.press("Release…")
    expect(console["#warning"]).to_contain_text("may still be running")
    plant(gateway, [old_record(key, 3600, attempt=recent.attempt)])  # an hour passes
    expect(console["#warning"]).to_be_hidden()
    expect(console["#confirm-text"]).to_contain_text("Only a check made after")
    expect(console["#record-details"]).not_to_contain_text("may still be running")
    console.confirm("Release key")
    expect(console["#record-state"]).to_contain_text("released")


def test_an_action_never_moves_to_a_newer_attempt_unseen(console, gateway, backend, api, key):
    def run_again():
        api.act("release", id, force=True, attempt=api.show(id).json["attempt"])
        lose(gateway, backend, key)

    id = lose(gateway, backend, key)
    console.sign_in(gateway, record=id)
    console.press("Release…")
    run_again()
    expect(console[".history"]).to_contain_text("Attempt 2 started")  # behind the dialog
    console.confirm("Release key", agree=True)
    expect(console["#record-result"]).to_contain_text("Not done. The record is now on a different attempt")
    assert api.show(id).json["state"] == "unknown"

    expect(console.button("Release…")).to_be_visible()
    run_again()
    expect(console["#record-changed"]).to_contain_text("The key has run again")
    expect(console["#record-actions button"]).to_have_text(["I have read the change"])
    console.press("I have read the change")
    expect(console.button("Release…")).to_be_visible()


def test_cancel_sends_nothing_and_is_not_offered_once_the_release_is_sent(console, gateway, api, key):
    [id] = plant(gateway, [old_record(key)])
    console.sign_in(gateway, record=id)
    with console.holding(f"**/{id}/release") as held:
        console.press("Release…")
        console.confirm("Cancel")
        console.press("Release…")
        assert held == []
        console.press("Release key")  # the reason is still there
        expect(console["#confirm-progress"]).to_have_text("Sent. It can no longer be cancelled.")
        expect(console.button("Cancel")).to_be_disabled()
        for _ in range(3):
            console.keys.press("Escape")
        expect(console["#confirm"]).to_be_visible()
        console.page.go_back()
        console.wait_until(lambda: held)
        held[0].continue_()
        expect(console["#record-result"]).to_contain_text("Released.")
    assert api.show(id).json["state"] == "released"
