"""What the pages say is true, in a real browser. pandas and the logs are the oracles."""

import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from grpo.checkpoint import rollout_files
from grpo.reporting.report import render_report
from tests.episodes.conftest import caller, playing  # noqa: F401
from tests.images.conftest import saved  # noqa: F401
from tests.images.test_training import seeing  # noqa: F401
from tests.support.launch import grpo
from tests.support.tiny import write_rows
from tests.support.written_runs import WrittenRun, make_group, make_rollout, write_learning_run
from tests.view.test_browser import opened

pytestmark = pytest.mark.launches


def search(page, text="", **choices):
    page.locator("nav").get_by_text("Search").click()
    page.get_by_label("text", exact=True).fill(text)
    for label, choice in choices.items():
        field = page.get_by_label(label, exact=True)
        field.fill(choice) if label == "value" else field.select_option(choice)
    page.get_by_role("button", name="Search").click()
    return int(page.locator("h1").inner_text().split()[0].replace(",", ""))


def figures(page, column):
    rows = page.locator(".list tr:has(td)").all()
    return [float(row.locator("td.figure").nth(column).inner_text()) for row in rows]


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url
    overhangs = "all => all.filter(e => { const b = e.getBBox(); return b.x < 0 || b.x + b.width > 400 }).length"
    assert not page.locator("svg text").evaluate_all(overhangs), page.url


def test_two_tool_runs_are_searched_as_written_and_compared_prompt_by_prompt(playing, toy_data, tmp_path):  # noqa: F811
    runs = [playing(f"seed{seed}", seed=seed, eval_data=toy_data, max_steps=2, reward_weights=[2.5]) for seed in (0, 1)]
    for run in runs:
        run.train()
    tokenizer, stored = (
        AutoTokenizer.from_pretrained(runs[0].settings["model"]),
        pd.read_parquet(runs[0].path / "rollouts"),
    )
    written = [tokenizer.decode(own.completion_ids[own.completion_mask]) for own in stored.itertuples()]
    held_out = [pd.read_parquet(run.path / "eval_rollouts").query("not greedy") for run in runs]
    means = [table.groupby(["step", "group"]).reward.mean() for table in held_out]
    with opened(tmp_path, *(run.path for run in runs), width=390) as page:
        for text in ("tool_call", "function"):
            assert search(page, text) == sum(text in own for own in written)
        assert search(page, "tool_call") > 0

        page.locator("nav").get_by_text("Held-out").click()
        expect(page.locator("p b")).to_have_text(f"{runs[0].log('eval')[-1]['reward']:.4g}")
        assert sorted(figures(page, 1)) == pytest.approx(sorted(means[0][2]), rel=1e-3)
        page.locator("td a").first.click()
        header = page.locator(".card header").first.inner_text()
        total, own, other = map(
            float, re.search(r"(?s)Reward (\S+).*= 2.5\s×\sdrawn_sum (\S+) \+ \S+ (\S+)", header).groups()
        )
        assert 2.5 * own + other == pytest.approx(total, rel=2e-3)

        page.locator("nav").get_by_text("Compare").click()
        for against, before in (("1", means[1][2]), ("0", means[0][0])):
            page.get_by_label("Compare with").select_option(against)
            page.get_by_role("button", name="Show").click()
            differences = sorted(means[0][2] - before, reverse=True)
            assert figures(page, 2) == pytest.approx(differences, rel=1e-2, abs=1e-9)
            assert_fits(page)
        page.get_by_role("link", name="Step 0").click()
        page.get_by_role("link", name="Step 0").click()
        assert figures(page, 0) == pytest.approx(sorted(means[0][0]), rel=1e-3)


def test_image_runs_that_hold_out_different_rows_are_matched_by_their_pictures(seeing, tmp_path):  # noqa: F811
    prompt = [{"role": "user", "content": "how many?"}]
    rows = [{"prompt": prompt, "images": [f"{name}.png"]} for name in ("0-0", "2-0", "4-0")]
    runs = []
    for seed, own in enumerate([rows[:2], [rows[2], rows[0]]]):
        held_out = write_rows(tmp_path / f"held{seed}.jsonl", own)
        runs.append(seeing(f"seed{seed}", seed=seed, eval_data=held_out, max_steps=1))
        runs[-1].train()
    with opened(tmp_path, *(run.path for run in runs)) as page:
        address = page.url.partition("?")[0]
        page.goto(address + "prompt?rows=held-out&step=1&group=1")
        expect(page.get_by_text("Not evaluated on this prompt")).to_have_count(2)
        page.goto(address + "prompt?rows=held-out&step=1&group=0")
        picture = page.locator(".prompt img").get_attribute("src")
        expect(page.locator(".card header")).to_have_count(4)
        page.locator("nav .runs a").nth(1).click()
        assert "group=1" in page.url and page.locator(".prompt img").get_attribute("src") == picture
        page.locator("nav").get_by_text("Compare").click()
        expect(page.locator("body")).to_contain_text(re.compile("of 1 prompts.*one or both: 2 more", re.DOTALL))

        page.set_viewport_size({"width": 390, "height": 900})
        page.set_content((runs[0].path / "report.html").read_text())
        assert page.locator(".prompt img").first.get_attribute("src") == picture
        expect(page.locator(".card header").first).to_contain_text("brightness")
        assert page.locator(".card").first.bounding_box()["width"] > 300
        assert_fits(page)


def test_filters_slices_and_suspects_do_what_they_show(tmp_path):
    run = WrittenRun(tmp_path / "run")
    for step in range(1, 41):
        rollouts = [
            make_rollout("so ha" if step > 20 else "so", own=float(step > 20)),
            make_rollout("shall we", own=0.0),
        ]
        columns = [{"hard": True, "kind": "two\nlines", "size": 1.0}, {"hard": False, "kind": "one", "size": 0.5}]
        run.step(step, [make_group("a " * 200 + "月亮", rollouts, **own) for own in columns])
    with opened(tmp_path, run.path) as page:
        page.get_by_label("Curves by").select_option("kind")
        page.get_by_role("button", name="Show").click()
        expect(page.locator(".legend").first).to_have_text(re.compile(r"kind=one.*kind=two lines"))
        assert page.locator("rect title").nth(39).text_content() == "Step 40\nkind=one: 0.5\nkind=two lines: 0.5"
        for column, value in [("hard", "True"), ("hard", "false"), ("kind", "two lines"), ("size", "1.0"), ("", "one")]:
            assert search(page, column=column, value=value) == 80
        expect(page.locator("body")).to_contain_text("Page 1 of 2")
        assert search(page, value="other") == 0
        assert search(page, "月亮", within="prompt") == 160
        expect(page.locator("small mark")).to_have_count(50)

        page.locator("nav").get_by_text("Suspects").click()
        expect(page.locator("body")).to_contain_text("does not apply")
        page.locator(".card mark").get_by_text("ha", exact=True).click()
        expect(page.locator("h1")).to_have_text("40 of 160 rollouts")
        assert search(page, "ha") == 120

        page.get_by_label("first step").fill("1.5")
        page.get_by_role("button", name="Search").click()
        expect(page.get_by_role("alert")).to_contain_text("first_step")
        expect(page.get_by_label("text", exact=True)).to_have_value("ha")
        expect(page.get_by_label("first step")).to_have_value("1.5")


def test_a_small_run_claims_no_more_than_it_knows(tmp_path):
    run = WrittenRun(tmp_path / "run")
    group = make_group("q", [make_rollout("so", a=0.42, b=0.0), replace(make_rollout("we", a=1.0, b=0.0), reward=0.42)])
    run.evaluate(0, [group]), run.step(1, [group])
    line = {"step": 10**6, "kl": 0, "entropy": 1.25e-5}
    run.folder.append("metrics.jsonl", [line | {"loss_scale": 1, "replays": 0, "widened_blocks": 0, "seconds": 1}])
    with opened(tmp_path, run.path) as page:
        expect(page.locator(".summary")).to_contain_text("0.42 (at step 0 only)")
        assert "Entropy" in page.content() and "KL from" not in page.content()
        assert_fits(page)
        page.locator("nav").get_by_text("Suspects").click()
        expect(page.get_by_text("Too few groups")).to_have_count(3)
        page.locator("nav").get_by_text("Compare").click()
        expect(page.locator("body")).to_contain_text("no two evaluations")
        page.locator("nav").get_by_text("Groups").click()
        page.locator("td a").click()
        expect(page.get_by_text("With other weights")).to_have_count(1)
    report = render_report([run.path])
    assert "before and after" not in report and "&rarr;" not in report and "grpo view" in report


@pytest.mark.parametrize("damaged", [0, 1, 2])
@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_file_is_named_and_the_others_are_read(view, tmp_path, monkeypatch, damaged, damage):
    monkeypatch.setattr(rollout_files, "FULL_FILE_BYTES", 0)
    run = write_learning_run(tmp_path / "run", steps=3).path
    path = sorted(run.glob("rollouts/*"))[damaged]
    content = shutil.copy(path, tmp_path / "whole").read_bytes()
    path.write_bytes(content[:100] if damage == "cut" else content[:4] + bytes(3000) + content[3004:])
    browser = view(run)
    page = browser.text("rollouts")
    assert "72 of 72 rollouts" in page and f"rollouts/{path.name} in run is damaged" in page
    assert "From 72" in browser.text("suspects") and "6 groups" in browser.text("step")
    path.write_bytes(content)
    assert "108 of 108" in (page := browser.text("rollouts")) and "damaged" not in page


def test_a_port_out_of_range_gets_one_line(tmp_path):
    error = grpo(tmp_path, "view", tmp_path, "--port", 99999, code=2).err
    assert "from 0 to 65535" in error and len(error) < 300
