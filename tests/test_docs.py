import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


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
