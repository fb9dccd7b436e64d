"""check_page.py SCENE URL [ARGUMENT]: headless Chromium has a job's page open, as a user would.

Its caller, tests/cluster/page.rs, acts on the job after each line on stderr.
"""

import json
import re
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import Locator, Page, expect, sync_playwright

PATIENCE_MS = 60_000
LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PHONE = {"width": 360, "height": 740}
REPORT = Path("model/report.html").resolve()
LOSS = '[data-plot="loss"]'


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def state(page: Page, member: str) -> Locator:
    return page.locator(f'#members [data-key="{member}"] .pill')


def figure(page: Page, name: str, section: str = "figures") -> Locator:
    return page.locator(f'#{section} [data-key="{name}"] dd')


def summary() -> dict:
    return json.loads(Path("model/summary.json").read_text())


def refreshes(page: Page) -> None:
    step = figure(page, "step")
    expect(step).not_to_have_text(step.inner_text())


def axis(page: Page) -> list[float]:
    """The values at the loss's grid lines, which are drawn on a canvas."""
    return page.evaluate("plots.get('loss').levels")


def move_to(page: Page, share: float) -> None:
    area = page.locator(f"{LOSS} .u-over")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2, steps=3)


def check_stays_text(page: Page, column: str) -> None:
    expect(page.locator("#features")).to_have_text(f"Features: {column}")
    assert page.evaluate("window.ran") is None
    assert page.locator("script").count() == 2


def check_zoom_and_hover(page: Page) -> None:
    move_to(page, 0.2)
    page.mouse.down()
    move_to(page, 0.8)
    page.mouse.up()
    expect(page.locator("#to")).not_to_have_value("")
    zoom = [page.locator(end).input_value() for end in ("#from", "#to")]
    page.locator(f"{LOSS} button").click()
    for look_again in refreshes, Page.reload:
        look_again(page)
        expect(page.locator(f"{LOSS} button")).to_have_attribute("aria-pressed", "true")
        drawn = page.evaluate("plots.get('loss').chart.scales.x")
        assert [str(drawn["min"]), str(drawn["max"])] == zoom

    lines = [json.loads(line) for line in Path("model/metrics.jsonl").read_text().split("\n")[:-1]]
    losses = {line["step"]: line["loss"] for line in lines if line["kind"] == "train"}
    step = min(losses, key=lambda step: abs(2 * step - drawn["min"] - drawn["max"]))
    move_to(page, (step - drawn["min"]) / (drawn["max"] - drawn["min"]))
    key = page.locator(f"{LOSS} .key").first
    expect(key).to_have_text(re.compile(f"^train .* at {step:,}$"))
    assert abs(float(key.locator("b").inner_text()) / losses[step] - 1) < 1e-3
    page.locator(f"{LOSS} .u-over").dblclick()
    expect(page.locator("#all-steps")).to_be_disabled()


def check_selection(page: Page) -> None:
    address = page.locator("#members td").nth(1)
    for text in address, page.locator("#events span").last, figure(page, "step"):
        text.select_text()
        refreshes(page)
        assert text.evaluate("node => node.textContent === getSelection().toString().trim()")


def check_fits_a_phone(page: Page) -> None:
    page.set_viewport_size(PHONE)
    refreshes(page)
    overflows = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"
    assert page.locator("html, .card, .frame").evaluate_all(overflows) == 0
    expect(page.locator("#members .shares").first).to_be_visible()


def check_end(page: Page, phase: str, reason: str) -> None:
    """The page that was open says the same as the report, even when its process has gone."""
    expect(page.locator("#phase")).to_have_text(phase)
    page.wait_for_event("requestfailed", lambda request: request.url.endswith("/page.json"))
    report = page.context.new_page()
    report.goto(REPORT.as_uri())
    for shown in page, report:
        expect(shown.locator("#phase")).to_have_text(phase)
        expect(shown.locator("#notice")).to_contain_text(reason)
        expect(figure(shown, "step")).to_contain_text(f"{summary()['global_step']:,} of")
        expect(shown.locator("#members .good")).to_have_count(0)
        expect(shown.locator(f"{LOSS} canvas")).to_be_visible()


def training(page: Page, column: str) -> None:
    expect(state(page, "worker 1")).to_have_text("training")
    check_stays_text(page, column)
    rates = page.locator('[data-plot="learning rate"] .key')
    expect(rates).to_have_text([re.compile("^dense/kernel 0.01 "), re.compile("^bias 0.5 ")])
    expect(page.locator('[data-plot="accuracy"] .key')).to_contain_text("evaluator")
    refreshes(page)
    check_zoom_and_hover(page)
    say("the plots work")
    expect(state(page, "worker 1")).to_have_text("lost")
    expect(page.locator(f"{LOSS} .marks")).to_have_text("lost worker 1")
    check_selection(page)
    check_fits_a_phone(page)
    say("the page works")
    check_end(page, "stopped", "the same command resumes")
    check_stays_text(page.context.pages[-1], column)


def leaders(page: Page) -> None:
    def follows(leader: str) -> None:
        expect(page.locator("#notice")).to_have_text(re.compile(f"moved to .*leader, {leader}"))
        expect(page.locator("#phase")).to_have_text("training")
        expect(page.locator("#events")).to_contain_text(f"{leader} leads")
        expect(page.locator(f"{LOSS} button")).to_have_attribute("aria-pressed", "true")
        say(f"the page follows {leader}")

    expect(state(page, "worker 0")).to_have_text("training")
    page.locator(f"{LOSS} button").click()
    say("the page is open")
    expect(page.locator("#phase")).to_have_text("handed over")
    follows("worker 0")
    assert not REPORT.exists()
    expect(page.locator("#phase")).to_have_text("no answer")
    expect(page.locator("#notice")).to_contain_text("Other processes of the job are running")
    expect(page.locator(".stale")).to_be_visible()
    say("the page waits")
    follows("chief 0")
    expect(page.locator("#notice")).to_contain_text("status --model_dir")


def members(page: Page) -> None:
    backup = page.locator("#members tr", has_text="backup")
    expect(backup.locator(".shares")).to_be_visible()
    expect(backup.locator(".number")).to_be_empty()
    say("the page is open")
    expect(page.locator("#phase")).to_have_text("waiting for a shard")
    expect(page.locator("#members .pill")).to_have_text(["lost", "idle", "idle"])
    say("the page waits")
    expect(page.locator("#events")).to_contain_text("rolled back")
    expect(page.locator("#phase")).to_have_text("training")
    expect(page.locator("#events")).not_to_contain_text("lost worker", timeout=1000)


def finishing(page: Page) -> None:
    expect(page.locator("#phase")).to_have_text("waiting for a worker")
    say("the page is open")
    check_end(page, "finished", "evaluate.early_stopping")
    step, loss = summary()["best_step"], summary()["eval"]["loss"]
    assert step < summary()["global_step"]
    for shown in page.context.pages:
        expect(shown.locator("#result-title")).to_have_text(re.compile(f"kept model.*step {step},"))
        expect(figure(shown, "loss", "scores")).to_have_text(f"{loss:.4g}")
        expect(shown.locator(f"{LOSS} .key").last).to_have_text(f"eval {loss:.4g} at {step}, kept")


def diverging(page: Page) -> None:
    expect(page.locator("#phase")).to_have_text("waiting for a worker")
    say("the page is open")
    check_end(page, "failed", "The job failed")
    expect(page.locator("#notice")).to_contain_text(summary()["stop_reason"])
    page.locator(f"{LOSS} button").click()
    assert 0 < axis(page)[0] < axis(page)[-1] / 1e6


def converging(page: Page) -> None:
    """Of a report whose first steps have many times the loss of the rest."""
    top = axis(page)[-1]
    page.locator("#to").fill("20")
    page.locator("#to").press("Enter")
    assert axis(page)[-1] > 10 * top


def main(scene: str, url: str, *arguments: str) -> None:
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium"
    expect.set_options(timeout=PATIENCE_MS)
    requested: set[str] = set()
    errors: list[str] = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)
        context = browser.new_context()
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: requested.add(request.url))
        context.on("weberror", lambda error: errors.append(error.error.stack))
        page = context.new_page()
        page.goto(REPORT.as_uri() if url == "report" else url)
        scenes = training, leaders, members, finishing, diverging, converging
        try:
            {play.__name__: play for play in scenes}[scene](page, *arguments)
        finally:
            assert not errors, errors
    assert {urlsplit(url).hostname for url in requested} <= {"127.0.0.1", None}, requested


if __name__ == "__main__":
    main(*sys.argv[1:])
