import re
import runpy

import pytest
from markdown.extensions.toc import slugify

from tests.support.folders import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def exists(link, page=None):
    """Whether a link from the top of the repository names a file, and any anchor one of its headings."""
    name, _, anchor = link.partition("#")
    path = ROOT / name if name else page
    if not (anchor and path.is_file()):
        return path.exists()
    return anchor in [slugify(line, "-") for line in re.findall("^#+ (.*)", path.read_text("utf-8"), re.M)]


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert stale == [], "run python docs/write_reference.py"


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """`mkdocs build --strict` checks the pages in docs/."""
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text("utf-8"))
    assert [link for link in links if not exists(link, page)] == []


def test_the_code_cites_pages_that_exist():
    files = [path for top in ("runner", "conf") for path in (ROOT / top).rglob("*.*")]
    text = "".join(path.read_text("utf-8") for path in files if path.suffix in (".py", ".yaml"))
    assert [link for link in re.findall(r"docs/[\w-]+\.md[#\w-]*", text) if not exists(link)] == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")
    ] == []


def test_the_page_on_domains_shows_its_example_as_it_is():
    page, folder = (ROOT / "docs" / "new-domain.md").read_text("utf-8"), ROOT / "docs/examples/own_domain"
    code = (folder / "waves.py").read_text("utf-8")
    assert (
        "\n\n".join(re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
        == code[code.index("class ") :]
    )
    assert (folder / "conf/experiment/waves.yaml").read_text("utf-8") in page


def test_the_tutorial_quotes_the_new_project_as_it_is():
    page, folder = (ROOT / "docs" / "tutorial.md").read_text("utf-8"), ROOT / "runner/cli/template"
    code, config = re.findall(r"^```(?:py|yaml)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert code in (folder / "metrics.py").read_text("utf-8")
    assert config in (folder / "conf/experiment/NAME.yaml").read_text("utf-8")


def test_the_page_on_scale_shows_the_tested_job_script():
    assert (ROOT / "docs/examples/slurm/job.sh").read_text() in (ROOT / "docs/scale.md").read_text("utf-8")
