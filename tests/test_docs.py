import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ALL_PAGES = sorted(page for folder in (".", "docs", "benchmarks") for page in (ROOT / folder).glob("*.md"))
PAGES = [page for page in ALL_PAGES if "```python" in page.read_text()]


@pytest.mark.filterwarnings("error::fastbert.SlowPathWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples_run(page, hub, tmp_path, monkeypatch):
    """A page's examples run in order, and later ones may use the names of earlier ones."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    for example in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        for model in re.findall(r'"((?:google|google-bert|sentence-transformers)/[\w.-]+)"', example[1]):
            hub(model)
        # Blank lines make a traceback point at the page's own line.
        exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], page, "exec"), names)


def without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for page in ALL_PAGES:
        for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", without_code(page)):
            target = page.parent / (path or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []
