"""The manual agrees with the repository: its links, its source paths and its generated page."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "tests/golden/README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_DIRECTORIES = (
    ".ci",
    "benchmarks",
    "common",
    "deploy",
    "docs",
    "examples",
    "experiments",
    "proto",
    "salt_client",
    "salt_server",
    "tests",
)
SOURCE_PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, SOURCE_DIRECTORIES))})/[\w./-]*[\w/]")

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read_prose(page: Path) -> str:
    """Return the page without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page: Path) -> list[str]:
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(page: Path) -> list[str]:
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)) if "://" not in link]


def is_resolvable(link: str, page: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@for_each_page
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in list_relative_links(page) if not is_resolvable(link, page)] == []


@for_each_page
def test_source_paths_exist(page):
    text = page.read_text(encoding="utf-8")
    modules = [name.replace(".", "/") for name in re.findall(r"python -m ([\w.]+)", text)]
    assert [path for path in SOURCE_PATH.findall(text) if not (ROOT / path).exists()] == []
    assert [module for module in modules if not (ROOT / module).is_dir() and not (ROOT / f"{module}.py").exists()] == []


def test_pages_cited_in_source_files_exist():
    paths = [ROOT / "Makefile", *(path for name in SOURCE_DIRECTORIES for path in (ROOT / name).rglob("*"))]
    missing_pages = [
        (path, citation)
        for path in paths
        if path.is_file() and path.suffix != ".pyc"
        for citation in re.findall(rb"docs/[\w-]+\.md", path.read_bytes())
        if not (ROOT / citation.decode()).exists()
    ]
    assert missing_pages == []


def test_readme_links_to_every_page():
    linked_pages = {ROOT / link.partition("#")[0] for link in list_relative_links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked_pages


def test_cli_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_cli.py"))
    assert generator["PAGE_PATH"].read_text(encoding="utf-8") == generator["render_page"](), "Run `make docs`."
