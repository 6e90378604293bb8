"""An auditor at the tracer's pages."""

import shutil
from pathlib import Path

from harness.service import TOKEN


def launch(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"))


def log_in(page, auditor="auditor"):
    page.get_by_label("Your name").fill(auditor)
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Log in").click()


def open_case(page, tracer, title="Forum leaks", auditor="auditor"):
    page.goto(tracer.url)
    if "/login" in page.url:
        log_in(page, auditor)
    page.get_by_label("Title of a new case").fill(title)
    page.get_by_role("button", name="Open a case").click()
    page.wait_for_url("**/cases/*")


def press(page, button):
    """And wait until the page has the answer."""
    before = page.query_selector("main")
    page.get_by_role("button", name=button, exact=True).last.click()
    before.wait_for_element_state("hidden")


def choose(page, given):
    is_folder = isinstance(given, Path) and given.is_dir()
    page.get_by_label("A folder" if is_folder else "Files", exact=True).set_input_files(given)


def add(page, given, note=""):
    choose(page, given)
    page.get_by_label("Where they were found").fill(note)
    press(page, "Add to the case")
