import os
import shutil
from itertools import pairwise, product

import pytest

from fedcip.cli import run
from fedcip_tracer.report import figures
from fedcip_tracer.report.html import render_report, write_report
from harness.crowd import crowded_report
from harness.federations import final_copy, history, received, trace
from tests.support.browser import chromium, overflows, watched_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_the_page_stands_alone_and_shows_what_the_verdict_rests_on(browser, federation, tmp_path):
    name, path = history(federation).cohorts[3].drawn[0], tmp_path / "report.html"
    files = [received(federation, name)[-1], final_copy(federation, name)]
    assert run(["trace", *map(str, files), "--federation", str(federation), "--report", str(path)]) == 0
    report = trace(federation, *files)
    with watched_page(browser) as page:
        page.goto(path.as_uri())
        assert page.fetched == [path.as_uri()] and not page.locator("script").count()
        text = page.inner_text("main")
        for fact in (
            report.summary,
            report.basis,
            report.ledger.head.hex(),
            *(x.sha256 for x in report.leaks),
        ):
            assert fact in text

        chart = page.locator(".scores").first
        line = chart.locator("line.threshold").first.evaluate("line => line.x1.baseVal.value")
        bars = chart.locator(".fill").evaluate_all("bars => bars.map(bar => bar.width.baseVal.value)")
        members = chart.locator("tbody th").all_inner_texts()
        assert sorted(members) == list(report.ledger.members)
        assert [member for member, bar in zip(members, bars, strict=True) if bar > line] == [name]


def test_the_picture_follows_the_ledger_and_the_verdict(marks_only):
    ledger = history(marks_only)
    files = received(marks_only, max(ledger.members, key=lambda name: len(received(marks_only, name))))[1:5]
    picture = figures.narrowing(report := trace(marks_only, *files))
    own = [len(trace(marks_only, file).candidates) for file in files]
    assert [step.left for step in picture.steps] == [10, *own, len(report.candidates)]
    for row in picture.rows:
        assert row.drawn == [cycle for cycle, cohort in ledger.cohorts.items() if row.name in cohort.drawn]
        assert (row.status == "Candidate") == (row.name in report.candidates)


def test_the_picture_gives_each_file_its_own_candidates(federation, marks_only):
    first, second, third = history(federation).cohorts[4].drawn[:3]
    early = [received(federation, name)[-1] for name in (first, second)]

    def rows(*files):
        picture = figures.narrowing(trace(federation, *files))
        return {row.name: (row.files, row.status) for row in picture.rows if row.standing != "out"}

    assert rows(*early) == {first: ([1], "Candidate for file 1"), second: ([2], "Candidate for file 2")}
    assert rows(early[0], final_copy(federation, third), final_copy(marks_only, first)) == {
        first: ([1], "Candidate for file 1"),
        third: ([2], "Named"),
    }


def test_only_a_named_verdict_is_drawn_as_an_accusation(browser, federation, marks_only):
    cohort = history(federation).cohorts[4].drawn
    early = [received(federation, name)[-1] for name in cohort[:2]]
    reports = {
        "sole-suspect": trace(federation, early[0]),
        "conflict": trace(federation, *early),
        "narrowed": trace(marks_only, final_copy(marks_only, "client-00")),
        "no-evidence": trace(federation, final_copy(marks_only, "client-00")),
    }
    with watched_page(browser) as page:
        for verdict, report in reports.items():
            page.set_content(render_report(report))
            assert page.inner_text("#verdict .badge") == verdict and report.basis in page.inner_text(
                "#verdict"
            )
            assert not page.locator("section:not(#glossary) .named").count()


def test_a_thousand_members_and_a_hundred_cycles_stay_readable(browser, tmp_path):
    report = crowded_report(is_named=True)
    write_report(path := tmp_path / "report.html", report)
    assert path.stat().st_size < 500_000
    with watched_page(browser) as page:
        page.goto(path.as_uri())
        assert page.inner_text(".members tbody th") == page.inner_text(".scores tbody th") == "client-999"
        assert page.locator(".members tbody tr").count() == figures.MOST_ROWS + 1
        for medium, width in product(("screen", "print"), (700, 1200)):
            page.emulate_media(media=medium)
            page.set_viewport_size({"width": width, "height": 800})
            for axis in page.locator(".axis").all():
                boxes = sorted(
                    axis.evaluate("a => [...a.children].map(t => [t.getBBox().x, t.getBBox().width])")
                )
                assert all(x + size <= next_x for (x, size), (next_x, _) in pairwise(boxes))
            assert not overflows(page)
        assert page.pdf(format="A4").count(b"/Type /Page\n") in range(2, 7)


def test_every_candidate_and_every_score_is_on_the_page_however_many():
    report = crowded_report(files=1)
    narrowing, _, scores = render_report(report).partition('id="scores"')
    assert len(report.candidates) == 500 and all(f">{name}<" in narrowing for name in report.candidates)
    assert all(f">{name}<" in scores for name in report.ledger.members)


def test_a_report_never_overwrites_a_suspect(federation, tmp_path, capsys):
    leak = shutil.copy(final_copy(federation, "client-00"), tmp_path / "leak.safetensors")
    for target, cause in ((leak, "ends in .html"), (tmp_path / "absent" / "report.html", "no folder")):
        assert run(["trace", str(leak), "--federation", str(federation), "--report", str(target)]) == 2
        assert cause in capsys.readouterr().err
    assert leak.read_bytes() == final_copy(federation, "client-00").read_bytes()


def test_a_file_whose_name_is_not_utf_8_is_reported(federation, tmp_path):
    leak = shutil.copy(final_copy(federation, "client-00"), tmp_path / os.fsdecode(b"le\xffak"))
    write_report(tmp_path / "report.html", trace(federation, leak))
    assert "le?ak" in (tmp_path / "report.html").read_text()
