import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([\w/]+\.md)\)", page.read_text())
    ]
    assert {link.resolve() for link in links} == {page.resolve() for page in pages[1:]}
