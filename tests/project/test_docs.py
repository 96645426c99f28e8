"""The manual is in step with the code, and its links lead somewhere."""

import re

import pytest
import yaml

from support.api_reference import api_reference
from support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_in(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def test_the_api_reference_is_up_to_date():
    assert (ROOT / "docs/api.md").read_text() == api_reference(), "Run `make docs`."


def test_the_api_reference_describes_every_argument():
    sections = re.split(r"^(?=`\.?\w+\(.*\)`$)", api_reference(), flags=re.MULTILINE)[1:]
    assert len(sections) > 30
    for call, text in (section.split("\n", 1) for section in sections):
        names = re.findall(r"[(,] ?\**(\w+)", call)
        assert [name for name in names if not re.search(rf"^\|[^|]*`{name}`", text, re.MULTILINE)] == [], call


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_within_the_project_is_dead(page):
    dead = [
        link
        for link, target, anchor in links_in(page)
        if not target.exists() or (anchor and anchor not in anchors_in(target))
    ]
    assert dead == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {target for _, target, _ in links_in(ROOT / "README.md")} == {ROOT / "README.md"}


def test_every_make_target_that_is_named_exists():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    texts = [path.read_text() for path in (*PAGES, ROOT / ".ci/run")]
    assert {name for text in texts for name in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)} <= targets


def test_the_workflow_runs_the_ci_script():
    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())
    assert (ROOT / workflow["jobs"]["test"]["steps"][-1]["run"]) == ROOT / ".ci/run"
