import re
import runpy

import pytest

from tests.support.folders import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_config.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run python docs/write_config.py"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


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


def test_the_page_on_scale_shows_the_tested_job_script():
    assert (ROOT / "docs/examples/slurm/job.sh").read_text() in (ROOT / "docs/scale.md").read_text("utf-8")
