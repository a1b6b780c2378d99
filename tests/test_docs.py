"""The manual's Python examples run, in order, in the demo's output directory."""

import doctest
import importlib
import re
import shutil
from pathlib import Path

import pytest

import aedfast
from aedfast.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PACKAGE = Path(aedfast.__file__).parent


def get_page_name(page):
    return page.name


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    with pytest.raises(SystemExit, match="0"):
        main(["demo", str(directory)])
    return directory


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=get_page_name
)
def test_examples_run(page, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "demo"))
    text, names = page.read_text("utf-8"), {"__name__": "example"}
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], page, "exec"), names)


def test_detection_example_passes_mypy(tmp_path):
    api = pytest.importorskip("mypy.api")
    example = EXAMPLE.search((ROOT / "docs/api.md").read_text("utf-8"))[1]
    assert "detector.scan(" in example
    (tmp_path / "example.py").write_text(example, "utf-8")
    *report, status = api.run(["--strict", "--follow-imports=silent", str(tmp_path / "example.py")])
    assert status == 0, report


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_link_targets_exist(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in aedfast.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_docstring_examples_pass():
    paths = [path for path in PACKAGE.rglob("*.py") if ">>>" in path.read_text("utf-8")]
    names = (".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths)
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
