"""Measures how long the report of a very long search takes to write and to open.

Usage: python benchmarks/page.py RUN [--candidates 5000]

RUN is a finished CA-NAS search. Its exploration events are repeated, with new IDs and with noise on
the latencies and errors, until the log has --candidates candidates. Needs Chromium on the PATH.
"""

import argparse
import copy
import json
import shutil
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
from outside import run_edgenas
from playwright.sync_api import sync_playwright

REPEAT_COUNT = 5
# Records when each selector first matches, on the browser's clock.
OBSERVER_SCRIPT = """window.firstMatchMs = {};
new MutationObserver(() => {
    for (const selector of ["#pareto .annotation", "body[data-status=complete]"])
        if (document.querySelector(selector)) firstMatchMs[selector] ??= performance.now();
}).observe(document, { subtree: true, childList: true, attributeFilter: ["data-status"] });"""
SELECTION_SCRIPT = """async () => {
    const startMs = performance.now();
    findElement("#faster").click();
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - startMs;
}"""


def count_candidates(events):
    return sum(event["event"] == "candidate" for event in events)


def repeat_exploration(exploration, target_count):
    """Yield noisy copies of `exploration` until there are `target_count` candidates in total."""
    rng, candidate_count = np.random.default_rng(0), count_candidates(exploration)
    duration_s = exploration[-1]["elapsed_s"] - exploration[0]["elapsed_s"]
    for repeat in count(1):
        for event in copy.deepcopy(exploration):
            event["elapsed_s"] += repeat * duration_s
            if event.get("genotype"):
                event["genotype"].append(repeat)
            if event.get("latency"):
                event["latency"]["p50"] *= rng.lognormal(0, 0.1)
            if event["event"] == "beliefs":
                event["candidates"] = candidate_count
            if event["event"] == "candidate":
                if candidate_count >= target_count:
                    return
                event["score"]["error"] = min(event["score"]["error"] * rng.lognormal(0, 0.1), 1)
                event["id"] = target_count + candidate_count
                candidate_count += 1
            yield event


def extend_search(events, target_count):
    """Return `events` with an exploration of `target_count` candidates."""
    kinds = [event["event"] for event in events]
    start, end = kinds.index("ladder") + 1, kinds.index("explored")
    return [*events[:end], *repeat_exploration(events[start:end], target_count), *events[end:]]


def measure_browser_times_s(playwright, page_path):
    """Return the seconds to the first plot, to the last plot, and to select a candidate."""
    with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page()
        page.add_init_script(OBSERVER_SCRIPT)
        page.goto(page_path.as_uri())
        page.wait_for_function("() => Object.keys(firstMatchMs).length == 2", polling=500)
        times_ms = [*page.evaluate("Object.values(firstMatchMs)"), page.evaluate(SELECTION_SCRIPT)]
        return np.array(times_ms) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--candidates", type=int, default=5000)
    arguments = parser.parse_args()
    lines = (arguments.run / "events.jsonl").read_text().splitlines()
    original_events = [json.loads(line) for line in lines]
    print("| Candidates | MB | Writing | To the first plot | To the last | Selecting |")
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        log_path, page_path = Path(directory, "events.jsonl"), Path(directory, "report.html")
        for events in (original_events, extend_search(original_events, arguments.candidates)):
            log_path.write_text("".join(f"{json.dumps(event)}\n" for event in events))
            times_s = []
            for _ in range(REPEAT_COUNT):
                start_s = time.perf_counter()
                run_edgenas("report", log_path, "--out", page_path)
                write_s = time.perf_counter() - start_s
                times_s.append([write_s, *measure_browser_times_s(playwright, page_path)])
            columns = np.percentile(times_s, [50, 0, 100], axis=0).T
            print(
                f"| {count_candidates(events):,} | {page_path.stat().st_size / 1e6:.1f} |",
                *("{:.2f} ({:.2f} to {:.2f}) |".format(*column) for column in columns),
            )


if __name__ == "__main__":
    main()
