import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_jobs import make_job, qa, sums

from finetune.checks import Finding, run_checks
from finetune.data.collate import Layout, place_step
from finetune.previews import charts, write_previews
from finetune.previews.tensors import tensor_map

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">{{ 7 * 7 }}&amp;"


def page(job, findings=None, flat=True):
    write_previews(Path("run"), job, run_checks(job) if findings is None else findings, Layout(flat, 4096))
    return Path("run/preview.html").read_text(encoding="utf-8")


def test_the_page_has_each_kind_of_example_and_every_link_leads_somewhere_on_it():
    text = page(make_job([*sums(60), qa("a", None), sums(60)[7]], valid=[qa("b", "cafÃ©")], step=2))
    assert re.findall(r'name="group" value="([^"]+)"', text) == [
        "flagged", "step 1", "step 2", "shortest", "longest", "random",
    ]  # fmt: skip
    targets = {f"#{each}" for each in re.findall(r' id="([^"]+)"', text)}
    assert set(re.findall(r'(?:href|src)="([^"]*)"', text)) <= targets
    for source in ("data.jsonl:62", "held.jsonl:1"):
        [card] = re.findall(f'<a href="#([^"]+)">{source}</a>', text)
        assert re.search(f'id="{card}"[^>]*>\\s*<header>\\s*<h3>{source}<', text)
    assert "<span>data.jsonl:61</span>" in text and "will not start" in text


@pytest.mark.parametrize("share", [False, True])
def test_the_page_says_when_examples_share_their_start(share):
    job = make_job([qa(f"{'Be brief. ' * 9}{number}?", " Yes.") for number in range(3)])
    write_previews(Path("run"), job, [], Layout(True, 4096, share))
    text = Path("run/preview.html").read_text(encoding="utf-8")
    assert ("computed once" in text, "none can see another" in text) == (share, not share)
    assert text.count("shared with an earlier example") == 2 * share


def test_the_page_stays_under_2_mb_whatever_the_data():
    rows = [qa(f"{n}\n", "\"'" * (1500 if n < 60 else 1)) for n in range(600)]
    job = make_job(rows, batch_size=600, max_steps=50_000, step=50_000)
    named = [{"source": f"data.jsonl:{n + 1}", "detail": '"' * 300} for n in range(50)]
    findings = [Finding(f"check-{n}", "warning", 10**6, "message", "fix", named) for n in range(3000)]
    text = page(replace(job, facts={"model": "<" * 10**6}), findings, flat=False)
    assert len(text.encode()) < 2_000_000
    assert "tokens not shown" in text and "of 600 sequences are drawn" in text
    assert "2,936 more are in run.json" in text


@pytest.mark.parametrize("flat", [True, False])
def test_the_map_of_a_step_marks_exactly_the_targets_in_the_tensors(flat):
    job, layout = make_job(sums(12)), Layout(flat, 4096)
    [batch] = tensor_map(place_step(job.data.train, np.arange(12), layout), 100)
    drawn = np.zeros(batch.shape, bool)
    for segments, _ in batch.rows:
        for segment in segments:
            for start, length in segment.trained:
                drawn[segment.sequence.row, segment.sequence.start + start :][:length] = True
    tensors = layout.collate([job.data.train.part(index) for index in range(12)])
    assert np.flatnonzero(drawn).tolist() == (tensors["target_positions"] + 1).tolist()
    assert sum(padding_start for _, padding_start in batch.rows) == job.data.train.lengths.sum()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 5000), min_size=1), st.integers(0, 20_000))
def test_a_histogram_counts_every_length_within_its_plot(lengths, room):
    chart = charts.histogram(np.array(lengths), max(lengths) + room)
    assert sum(int(bar.label.split(": ")[1]) for bar in chart.bars) == len(lengths)
    assert all(bar.left + bar.width <= (chart.limit_place or 100) + 0.02 and bar.height <= 100 for bar in chart.bars)


def test_a_long_curve_keeps_its_spike_and_skips_what_is_not_a_number():
    values = np.ones(50_000)
    values[[31_337, 5]] = 5, np.nan
    points = charts.line_chart({"loss": (range(1, 50_001), values)}).lines["loss"].split()
    assert len(points) <= charts.MOST_POINTS
    assert "62.68,0.00" in points and points[-1] == "100.00,80.00" and "nan" not in "".join(points)


@pytest.mark.parametrize("values", [[0.0], [5e-5], [0.0, 0.0], [float("nan")]])
def test_a_curve_of_next_to_nothing_still_has_axes(values):
    chart = charts.line_chart({"rate": (range(1, len(values) + 1), values)})
    assert len(chart.x.ticks) > 1 and len(chart.y.ticks) > 1


# The page admits no script but its own, so it is driven from a frame around it, at a phone's width.
DRIVER = """<meta charset="utf-8"><iframe src="run/preview.html" width="360"></iframe><pre></pre><script>
const frame = document.querySelector("iframe");
frame.onload = () => {
  const page = frame.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  const shown = () => all(".example h3").filter((name) => name.offsetParent).map((name) => name.textContent);
  const search = (text) => {
    page.getElementById("search").value = text;
    page.getElementById("search").dispatchEvent(new Event("input", { bubbles: true }));
    return shown();
  };
  const seen = { texts: all(".example .tokens").map((each) => each.textContent) };
  seen.overflow = page.documentElement.scrollWidth;
  seen.phrase = search("WHAT IS 3 and");
  seen.pattern = search(".*");
  seen.emoji = search("世界 🎉");
  seen.marked = all(".hit").map((each) => each.textContent).join("");
  all(".hit")[0].dispatchEvent(new PointerEvent("pointerover", { bubbles: true }));
  seen.tip = page.getElementById("tip").textContent;
  page.querySelector(".finding a").click();
  seen.afterLink = shown().length;
  page.querySelector("[value=flagged]").click();
  seen.flagged = shown();
  Object.assign(seen, { title: page.title, elements: all("script, img").length, body: page.body.textContent });
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


@pytest.mark.browser
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_in_a_browser_search_works_and_the_users_text_stays_text(tmp_path):
    job = make_job([*sums(5), qa("Say it.\n", "你好，世界 🎉!"), qa("Code?\n", MARKUP), qa("Code?\n", "<img src=x>")])
    finding = Finding("mojibake", "warning", 1, MARKUP, MARKUP, [{"source": "data.jsonl:7", "detail": MARKUP}])
    page(replace(job, facts={"model": MARKUP}), [finding])
    Path("driver.html").write_text(DRIVER, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [CHROMIUM, *(f"--{each}" for each in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, (tmp_path / "driver.html").as_uri()], capture_output=True, check=True, timeout=120)
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom.stdout.decode())[1]))

    assert (seen["title"], seen["elements"]) == ("Preview of data.jsonl", 1)
    assert f"Code?\n{MARKUP}</s>" in seen["texts"] and seen["body"].count(MARKUP) == 6
    assert (seen["phrase"], seen["pattern"], seen["emoji"]) == (["data.jsonl:4"], [], ["data.jsonl:6"])
    assert seen["marked"] == "世界 🎉"
    assert seen["tip"] == f"ids {' '.join(map(str, job.tokenizer.encode('世')))} · trained"
    assert (seen["afterLink"], seen["flagged"]) == (8, ["data.jsonl:7"])
    assert seen["overflow"] <= 360
