"""The page, as a real browser lays it out."""

import re
from pathlib import Path

import pytest

from tests.report.conftest import HOSTILE

CENTRE = "node => { const box = node.getBoundingClientRect(); return box.y + box.height / 2 }"


def show(browser, store, **settings):
    store.report("report.html")
    page, events = browser.new_page(offline=True, **settings), []
    page.on("request", lambda request: events.append(request.url))
    for event in ("console", "dialog", "pageerror"):
        page.on(event, events.append)
    page.goto(address := Path("report.html").absolute().as_uri())
    assert events == [address]
    return page


def luminance(colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def style(page, selector, name):
    return page.eval_on_selector(selector, f"node => getComputedStyle(node).{name}")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 375)])
def test_the_verdict_comes_first_and_the_chart_tells_the_truth(browser, store, scheme, width):
    page = show(browser, store, color_scheme=scheme, viewport={"width": width, "height": 700})

    assert page.inner_text("h1").startswith("v1 ships")
    assert page.locator("h1").bounding_box()["y"] < 200
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    ground = luminance(style(page, "header", "backgroundColor"))
    assert (ground < 0.1) == (scheme == "dark")
    for selector in ("h1", ".soft", ".key .pill"):
        dim, bright = sorted((ground, luminance(style(page, selector, "color"))))
        assert (bright + 0.05) / (dim + 0.05) > 4.5
    budget, gate = page.eval_on_selector("#budget line", CENTRE), store.show().change.gate
    assert page.eval_on_selector(f'.mark[data-step="{gate.step:g}"] circle', CENTRE) >= budget
    heights = page.eval_on_selector_all(".mark.witness", "nodes => nodes.map(n => n.y.baseVal.value)")
    line = page.eval_on_selector("#budget line", "node => node.y1.baseVal.value")
    assert (len(heights), max(heights) <= line) == (len(gate.witnesses), True)


def test_hostile_text_is_shown_and_not_obeyed(browser, hostile):
    page = show(browser, hostile, viewport={"width": 375, "height": 700})
    assert page.locator("script, img, a").count() == 0
    assert page.title().startswith("Accept")
    text = page.inner_text("#anchors")
    assert (HOSTILE[0] in text, r"\x1b[2J" in text) == (True, True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
