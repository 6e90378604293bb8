"""A page in the system's Chromium."""

import os
import shutil
import socket
import subprocess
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


@contextmanager
def behind_tls(upstream, folder):
    """The address of a Caddy in front of it, with a certificate of its own making."""
    if not shutil.which("caddy"):
        pytest.skip("needs Caddy: apt-get install caddy")
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"https://127.0.0.1:{free.getsockname()[1]}"
    options = "admin off\nskip_install_trust\nauto_https disable_redirects\ndefault_bind 127.0.0.1"
    (folder / "Caddyfile").write_text(
        f"{{\n{options}\n}}\n{url} {{\ntls internal\nreverse_proxy {upstream}\n}}\n"
    )
    home = {"HOME": str(folder), "PATH": os.environ["PATH"]}
    with subprocess.Popen(["caddy", "run"], cwd=folder, env=home, stderr=subprocess.PIPE, text=True) as caddy:
        try:
            assert any("certificate obtained" in line for line in caddy.stderr)
            yield url
        finally:
            caddy.kill()
