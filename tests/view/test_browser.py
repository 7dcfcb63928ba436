"""`grpo view` as a program, driven in a real browser."""

import re
import shutil
import signal
from contextlib import contextmanager

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.launch import grpo, start_program, wait_until
from tests.support.written_runs import write_learning_run
from tests.view.test_pages import write_episodes

pytestmark = pytest.mark.launches


@contextmanager
def opened(tmp_path, *runs, width=1300):
    assert (chromium := shutil.which("chromium")), "Install Chromium, for example with `apt-get install chromium`."
    log = tmp_path / "server.log"
    server = start_program("grpo", "view", *runs, "--port", 0, log=log)
    try:
        wait_until(lambda: "Open" in log.read_text() or server.poll() is not None)
        address, query = re.search(r"(http://127\.0\.0\.1:\d+/)(\S+)", log.read_text()).groups()
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(
                viewport={"width": width, "height": 900}
            )
            faults = []
            page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
            page.on("console", lambda message: "status of 400" in message.text or faults.append(message.text))
            page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
            page.goto(address + query)
            yield page
            assert not faults
        server.send_signal(signal.SIGINT)
        assert server.wait(20) in (0, 130) and "Traceback" not in log.read_text()
    finally:
        server.kill()


def test_a_user_goes_from_the_curves_to_a_hack_and_follows_a_prompt_in_two_runs(tmp_path, hacked):
    honest = write_learning_run(tmp_path / "honest", seed=1).path
    with opened(tmp_path, hacked, honest) as page:
        page.get_by_label("Curves by").select_option("task")
        page.get_by_role("button", name="Show").click()
        expect(page.locator(".legend").first).to_contain_text("honest: task=sql")
        page.locator("figure").first.locator("rect").nth(24).click()
        expect(page.locator("h1")).to_have_text("Step 25: 6 groups")
        page.locator("td a").first.click()
        expect(page.locator(".card")).to_have_count(6)
        first, second = (page.locator(".card").nth(index).bounding_box() for index in (0, 1))
        assert first["y"] == second["y"] and first["x"] < second["x"]
        shades = page.locator(".card span[title]").evaluate_all(
            "all => all.map(e => getComputedStyle(e).backgroundColor)"
        )
        assert len(set(shades)) >= 4

        page.locator("nav").get_by_text("Suspects").click()
        expect(page.locator(".card").first).to_contain_text(re.compile(r"indeed.*took off at step 2[0-3]", re.DOTALL))
        page.locator(".card mark").first.click()
        page.get_by_label("value").fill("sql")
        page.get_by_label("sort by").select_option("reward")
        page.get_by_role("button", name="Search").click()
        table = pd.read_parquet(hacked / "rollouts").query("task == 'sql'")
        expect(page.locator("h1")).to_have_text(f"{table.completion.str.contains('indeed').sum()} of 720 rollouts")
        expect(page.locator("figure rect")).to_have_count(40)

        page.locator("nav").get_by_text("Held-out").click()
        page.get_by_role("link", name="第3题").click()
        expect(page.locator(".card header")).to_have_count(2 * 5)


def test_hostile_text_runs_nothing_and_no_page_is_wider_than_a_phone(tmp_path):
    with opened(tmp_path, write_episodes(tmp_path / "run"), width=380) as page:
        address = page.url.partition("?")[0]
        for path in ("", "step", "rollouts?text=script", "suspects", "prompt?rows=held-out&step=1", "group?step=1"):
            page.goto(address + path)
            assert page.evaluate("document.documentElement.scrollWidth") <= 380, path
        expect(page.locator(".card").first).to_contain_text("回家 <script>alert(1)</script>")


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    assert "is not a run folder" in grpo(tmp_path, "view", tmp_path, code=2).err
