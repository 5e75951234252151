"""Run this module to rewrite docs/reference/."""

from pathlib import Path

from tools.api_pages import api_pages
from tools.settings_page import settings_page

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "docs" / "reference"


def pages() -> dict[str, str]:
    return {"settings.md": settings_page(ROOT / "conf"), **api_pages(ROOT)}


if __name__ == "__main__":
    texts = pages()
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.glob("*.md"):
        path.unlink()
    for name, text in texts.items():
        (FOLDER / name).write_text(text, encoding="utf-8")
