"""Real Chromium, found on PATH or named by the variable CHROMIUM."""

import os
import shutil
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect, sync_playwright

from helpers.playground import PHONE_VIEWPORT, assert_no_horizontal_overflow
from helpers.viewer_files import serve_viewer_app, write_rollouts

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    assert executable, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=[*OFFLINE_FLAGS, "--no-proxy-server"])


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a CSP violation, a dialog or a cross-origin request."""
    context = browser.new_context(
        viewport={"width": 1280, "height": 800}, permissions=["clipboard-read", "clipboard-write"]
    )
    page, errors, origins = context.new_page(), [], set()

    def record_console_error(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    page.on("console", record_console_error)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    context.close()
    assert not errors and len(origins) == 1


@pytest.fixture
def save_screenshot(page):
    """Save a screenshot in the directory $SCREENSHOTS, if that variable is set."""
    output_directory = os.environ.get("SCREENSHOTS")
    return lambda name, **options: (
        output_directory and page.screenshot(path=f"{output_directory}/{name}.png", **options)
    )


@pytest.fixture
def check_layouts(page, save_screenshot):
    """Check that the page fits a phone and a desktop window, and save a screenshot of each."""

    def check_layouts(name):
        original_size = page.viewport_size
        for suffix, size in (("narrow", PHONE_VIEWPORT), ("wide", original_size)):
            page.set_viewport_size(size)
            assert_no_horizontal_overflow(page)
            save_screenshot(f"{name}-{suffix}")

    return check_layouts


@pytest.fixture
def host(gym_serve):
    return lambda *plugins, **options: gym_serve(plugins, **options)


@pytest.fixture
def markup():
    return '<b id="bold">x</b><img src="missing.png" onerror="alert(1)"></pre>&amp;'


@pytest.fixture
def serve_viewer():
    """Serve the viewer from a thread, which is far cheaper than `gym-host view`, and return its URL."""
    with start_blocking_portal() as portal, ExitStack() as stack:
        yield lambda *paths: stack.enter_context(portal.wrap_async_context_manager(serve_viewer_app(*paths)))


@pytest.fixture
def view_rollouts(page, serve_viewer, tmp_path):
    return lambda *rollouts: page.goto(serve_viewer(write_rollouts(tmp_path / "out.jsonl", *rollouts)))
