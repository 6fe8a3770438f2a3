"""Reading the programs out of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [*sorted((ROOT / "docs").rglob("*.md")), ROOT / "README.md"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text(), re.M | re.S)


def save_tutorial_programs(folder):
    page = "tutorial-library.md"
    names = re.findall(r"Save this (?:client )?as `(\w+\.py)`", PAGES[page].read_text())
    for name, program in zip(names, blocks(page, "python"), strict=True):
        (folder / name).write_text(program)
