"""The page, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import quantizer
from tests.support import detectors
from tests.support.net import Net

HOSTILE = '</td><script>document.title = "run"</script><img src=x>"&'
# Clicks the heading of the depth twice, and writes down what the page then holds.
PROBE = """<script>
const depths = () => [...document.querySelectorAll(".layers tbody tr")].map(row => +row.cells[0].textContent);
const orders = [0, 1].map(() => (document.querySelector(".layers th button").click(), depths()));
addEventListener("load", () => document.body.dataset.found = JSON.stringify({
  orders,
  title: document.title,
  names: [...document.querySelectorAll(".layers td[title]")].map(cell => cell.title),
  thumbnails: [...document.images].map(image => image.naturalWidth),
  ranges: document.querySelectorAll(".histogram rect").length,
  dots: document.querySelectorAll(".chart circle").length,
}));
</script>"""
# Writes down where each box lies on the screen, as fractions of its picture.
BOX_PROBE = """<script>
addEventListener("load", () => document.body.dataset.found = JSON.stringify(
  [...document.querySelectorAll(".view")].map(view => {
    const image = view.querySelector("img"), {x, y, width, height} = image.getBoundingClientRect();
    const boxes = [...view.querySelectorAll(".box")].map(box => box.getBoundingClientRect()).map(
      r => [(r.left - x) / width, (r.top - y) / height, (r.right - x) / width, (r.bottom - y) / height]);
    return {title: view.querySelector("figcaption").textContent, width: image.naturalWidth, boxes};
  })));
</script>"""
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


@pytest.fixture(scope="module")
def page():
    net = Net()
    x = net.conv(net.input(1, 5, 5, 3), 4, name=HOSTILE)
    for _ in range(10):
        x = net.conv(x, 4)
    model, images = net.build(x), np.random.default_rng(0).integers(256, size=(9, 5, 5, 3), dtype=np.uint8)
    return quantizer.compare(
        model, quantizer.quantize(model, images, effort="fast").to_bytes(), images, device="litert"
    ).to_html()


def test_the_page_is_one_file_and_names_stay_text(page):
    assert HOSTILE not in page and HOSTILE in html.unescape(page)
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def in_browser(page, probe, tmp_path):
    (tmp_path / "page.html").write_text(page.replace("</body>", f"{probe}</body>"), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "page.html").as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r'data-found="([^"]*)"', document)[1]))


@needs_chromium
def test_boxes_are_drawn_on_their_objects(tmp_path):
    images, (truth,) = detectors.scenes(1)
    page = quantizer.compare(*[detectors.yolov8()] * 2, images, layers=False, device="litert").to_html()
    views = in_browser(page, BOX_PROBE, tmp_path)
    assert [(view["title"], view["width"]) for view in views] == [("float", 64), ("quantized", 64)]
    for view in views:
        misses = np.abs(64 * np.array(view["boxes"]) - truth[:, None, 1:]).max(2)
        assert misses.shape == (3, 3) and misses.min(1).max() < 1


@needs_chromium
def test_it_renders_and_sorts(page, tmp_path):
    found = in_browser(page, PROBE, tmp_path)
    assert found["orders"] == [list(range(12)), list(range(11, -1, -1))]
    assert (found["title"], HOSTILE in found["names"]) == ("Quantization report: float", True)
    assert (found["thumbnails"], found["ranges"], found["dots"]) == ([5] * 8, 12, 12)
