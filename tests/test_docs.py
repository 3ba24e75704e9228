"""Each page's Python blocks run, in order, in one namespace and an empty folder."""

import re
from pathlib import Path

import pytest

from tests.darknet.files import DETECTOR, random_values, weights_bytes, write_cfg
from tilegrad.data._images.formats import fashion

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def yolo_files():
    """A detector of one layer stands in for the large download."""
    cfg = write_cfg(".", DETECTOR, "yolov3-tiny.cfg")
    cfg.with_suffix(".weights").write_bytes(weights_bytes(random_values(cfg)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [x for x in PAGES if BLOCK.search(x.read_text())], ids=lambda x: x.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fashion, "folder", lambda: fashion.SAMPLE)
    text = page.read_text()
    if "yolov3-tiny.weights" in text:
        yolo_files()
    names = {}
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(1))
        exec(compile("\n" * line + block[1], page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
