"""People copy the files in deploy/, so they must be safe as they are and name this release."""

import re

import pytest

from gateway import __version__
from gateway.config import load
from tests.support.deployment import DEPLOY, ROOT, read_yaml


@pytest.mark.parametrize("name", ["compose/gateway/idemgw.yaml", "kubernetes/idemgw.yaml", "systemd/idemgw.yaml"])
def test_no_example_lets_a_key_go_while_the_backend_may_still_act(name):
    routes = load(DEPLOY / name, {}, {}).routes
    assert {(route.late, route.on_unknown) for route in routes} == {(300, "hold")}


@pytest.mark.parametrize("name", ["compose/compose.yaml", "compose/postgres.yaml"])
def test_compose_gives_each_read_only_gateway_a_disk_for_uploads(name):
    compose = read_yaml(name)
    gateways = [service for service in compose["services"].values() if "build" in service]
    assert [(service["read_only"], "uploads:/tmp" in service["volumes"]) for service in gateways] == [(True, True)] * 2
    assert compose["volumes"]["uploads"] is None


def test_the_image_tag_and_the_changelog_name_this_version():
    tags = {image["name"]: image["newTag"] for image in read_yaml("kubernetes/kustomization.yaml")["images"]}
    newest = re.search(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert tags["idemgw"] == newest == __version__
