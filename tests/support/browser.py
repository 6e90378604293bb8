"""A page in the system's Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from harness.browser import launch


@contextmanager
def chromium():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        yield launch(playwright)


@contextmanager
def watched_page(browser, **options):
    """`page.fetched` lists what it asked for. A script's error, a dialog or a blocked load fails the test."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(60_000)
        page.fetched = []
        page.on("request", lambda request: page.fetched.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert not faults


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
