"""Opens a report in headless Chromium. Any console message or network request fails the test."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM_PATH = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-sync"]
_READ_MARKERS_SCRIPT = """plot => [...plot.querySelectorAll(".scatterlayer .trace")].map(trace => {
    const { xaxis, yaxis } = plot._fullLayout;
    const positions = [...trace.querySelectorAll(".point")].map(marker => {
        const { e, f } = marker.transform.baseVal[0].matrix;
        return [xaxis.p2d(e), yaxis.p2d(f)];
    });
    return [trace.__data__[0].trace.name, positions];
})"""


@contextlib.contextmanager
def launch_browser():
    """Yield a Chromium browser, or skip the test if none is installed."""
    if CHROMIUM_PATH is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=_CHROMIUM_FLAGS)


@contextlib.contextmanager
def open_page(browser, path, width=1280):
    """Yield the page at `path` once all its plots are drawn."""
    url, errors = path.resolve().as_uri(), []

    def check_request(request):
        if request.url != url:
            errors.append(request.url)

    with browser.new_context(viewport={"width": width, "height": 900}) as context:
        page = context.new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("request", check_request)
        page.goto(url)
        page.wait_for_selector("body[data-status]")
        assert page.get_attribute("body", "data-status") == "complete", errors
        yield page
    assert not errors


def get_marker_positions(page, chart_id):
    """Return the rendered SVG markers' positions in data coordinates, by trace name."""
    return dict(page.locator(f"#{chart_id} .plot").evaluate(_READ_MARKERS_SCRIPT))


def get_traces(page, chart_id):
    """Return the traces that Plotly received, by name."""
    data = page.locator(f"#{chart_id} .plot").evaluate("plot => plot.data")
    return {trace.get("name"): trace for trace in data}


def get_table_rows(page, selector):
    """Return the text of each body cell under `selector`, by row."""
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
