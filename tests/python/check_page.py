"""check_page.py URL REPORT COLUMN: headless Chromium watches a job, then opens its report.

Its caller kills worker 1 and then stops the leader, each after a line on stderr.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

PATIENCE_MS = 30_000
LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
LOSS_CURVE = '[data-plot="loss"] polyline.train.raw'
WORKER_STATE = '[data-member="worker 1"] .pill'


def check_stays_text(page: Page, column: str) -> None:
    expect(page.locator("#features")).to_have_text(f"Features: {column}")
    assert page.evaluate("window.ran") is None
    assert page.locator("script").count() == 2


def watch(page: Page, url: str, column: str) -> None:
    page.goto(url)
    curve = page.locator(LOSS_CURVE)
    for _ in range(2):
        expect(curve).not_to_have_attribute("points", curve.get_attribute("points") or "")
    expect(page.locator(WORKER_STATE)).to_have_text("training")
    check_stays_text(page, column)
    print("the plots move", file=sys.stderr)
    expect(page.locator(WORKER_STATE)).to_have_text("lost")
    expect(page.locator("#events")).to_contain_text("lost worker 1")
    print("the worker is lost", file=sys.stderr)
    expect(page.locator("#phase")).to_have_text("no answer")


def main(url: str, report: str, column: str) -> None:
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium"
    expect.set_options(timeout=PATIENCE_MS)
    requested: list[str] = []
    errors: list[str] = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY).new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.message))
        watch(page, url, column)

        page.goto(report)
        expect(page.locator("#phase")).to_have_text("stopped")
        expect(page.locator(WORKER_STATE)).to_have_text("lost")
        expect(page.locator(LOSS_CURVE)).to_be_visible()
        check_stays_text(page, column)
    assert set(requested) == {url, f"{url}page.json", report}, set(requested)
    assert not errors, errors


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve().as_uri(), sys.argv[3])
