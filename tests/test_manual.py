"""Every link in the manual, and every mention of one of its pages elsewhere, leads somewhere."""

import re

from harness.processes import TESTS, run

ROOT = TESTS.parent


def tracked(*patterns):
    return [ROOT / name for name in run("git", "-C", ROOT, "ls-files", *patterns).splitlines()]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


def links():
    for page in tracked("*.md"):
        for link in re.findall(r"\]\(((?!https?:)[^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            yield page, (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page, target, anchor in links()
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_every_page_has_a_link_from_another():
    linked = {target for page, target, _ in links() if target != page}
    assert set(tracked("docs/*.md")) - linked == set()


def test_every_page_that_the_code_names_exists():
    found = run("git", "-C", ROOT, "grep", "-oE", r"docs/[a-z/-]+\.md").splitlines()
    assert [it for it in found if not (ROOT / it.partition(":")[2]).exists()] == []
