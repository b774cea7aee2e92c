"""Headless Chromium, from PATH. Import both fixtures into a test module and take `page`:

    from tests.support.browser import browser, page  # noqa: F401

Playwright's synchronous API keeps an event loop running in the test's thread, so the browser lives for one module
only, and that module can have no async tests and no `asyncio.run` (call it through `in_background`).
"""

import contextlib
import shutil

import pytest

from .timing import PATIENCE

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need chromium on PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=path, args=_FLAGS)) as running,
    ):
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A tab with cookies and storage of its own."""
    with contextlib.closing(browser.new_context(viewport={"width": 1280, "height": 800})) as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()
