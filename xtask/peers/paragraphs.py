"""Usage: paragraphs.py FOLDER PATTERN

Prints the text of each paragraph in the HTML pages that match, one to a line.
"""

import sys
from html.parser import HTMLParser
from pathlib import Path


class Paragraphs(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.words: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "p":
            self.words = []

    def handle_data(self, data: str) -> None:
        self.words.append(data)

    def handle_endtag(self, tag: str) -> None:
        if tag == "p":
            print(" ".join("".join(self.words).split()))


if __name__ == "__main__":
    for page in sorted(Path(sys.argv[1]).glob(sys.argv[2])):
        Paragraphs().feed(page.read_text())
