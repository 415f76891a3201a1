import base64
import io
import re
import shutil

import numpy as np
import pytest
from picture_files import save
from PIL import Image
from playwright.sync_api import sync_playwright

from himamba_cli.pictures import compare

NAME = "<b>$x&.jpg"


@pytest.fixture
def write_page(himamba, trivial_weights, tmp_path):
    def call():
        tags = Image.Exif()
        tags.update({271: "SecretMaker", 274: 6})
        source = save(tmp_path / NAME, exif=tags, comment="SecretComment")
        assert himamba("upscale", source, "--compare", "-m", trivial_weights, "--backend", "reference").status == 0
        return tmp_path / "<b>$x&_x4.jpg.html"

    return call


def embedded(page):
    return [base64.b64decode(text) for text in re.findall(r'base64,([^"]+)', page.read_text())]


def test_the_page_holds_upright_pixels_and_nothing_private(write_page, tmp_path):
    page = write_page()
    assert [Image.open(io.BytesIO(data)).size for data in embedded(page)] == [(24, 32), (96, 128)]
    for data in (page.read_bytes(), *embedded(page)):
        assert b"Secret" not in data and bytes(tmp_path) not in data


def test_of_a_huge_output_the_middle_is_shown(write_page, monkeypatch):
    monkeypatch.setattr(compare, "LONGEST_SIDE", 100)
    assert [Image.open(io.BytesIO(data)).size for data in embedded(write_page())] == [(24, 25), (96, 100)]


def test_the_slider_and_zoom_work_in_a_browser(write_page):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    path, trouble = write_page(), []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 600, "height": 500})
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.goto(path.as_uri())
        assert page.inner_text("h1") == "<b>$x&_x4.jpg"
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [24, 96]

        page.evaluate("document.getElementById('before').style.filter = 'brightness(0)'")

        def shows_before():
            row = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))[150]
            return [not row[x].any() for x in (200, 400)]

        assert shows_before() == [True, False]
        page.mouse.move(300, 300)
        page.mouse.down()
        page.mouse.move(500, 300)
        page.mouse.up()
        assert shows_before() == [True, True]
        page.keyboard.press("ArrowLeft")
        assert page.get_attribute("#slider", "aria-valuenow") == "81"

        page.click("#actual")
        assert page.locator("#after").bounding_box()["width"] == 96
        page.mouse.move(200, 200)
        page.mouse.wheel(0, -1000)
        page.wait_for_function("() => document.getElementById('after').width > 600")
        zoomed = page.locator("#after").bounding_box()
        page.mouse.down()
        page.mouse.move(170, 160)
        panned = page.locator("#after").bounding_box()
        assert panned == page.locator("#before").bounding_box() and panned["y"] == pytest.approx(
            zoomed["y"] - 40, abs=1
        )
    assert not trouble
