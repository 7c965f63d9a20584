"""Runs the docs' examples. A block whose first line is `# name.py` or `# name.yaml` is a file."""

import re
import sys

import pytest
from job_harness import HERE, LAUNCH

ROOT = HERE.parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.host
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, launch, tmp_path):
    script = []
    for block in re.findall(r"^```(?:python|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if named := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            (tmp_path / named[1]).write_text(block)
        else:
            script.append(block)
    jobs = [[*LAUNCH, job] for job in tmp_path.glob("*.yaml")]
    commands = jobs + [[sys.executable, "-c", "\n".join(script)]] * bool(script)
    assert commands and all(launch(command).succeed() for command in commands)
