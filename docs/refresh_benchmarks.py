"""Put the tables that a benchmark has printed into `benchmarks.md`.

    python3 bootstrap.py -s bench > output.txt
    python3 docs/refresh_benchmarks.py output.txt

Each table replaces the one under the same `###` heading. The prose, and the figures that
the README repeats, are left for you to update.
"""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).with_name("benchmarks.md")
SECTION = re.compile(r"^### (.+)\n((?:(?!##).*\n)*)", re.MULTILINE)
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
BASE_TIME = re.compile(r"^(?:A plain step|The first) takes .* ms\.$", re.MULTILINE)


def refresh(page, output):
    """The new page, and the printed headings that the page lacks."""
    output = output.replace(" (1.00-1.00)", "").replace("0e+00", "0")
    printed = dict(SECTION.findall(output + "\n"))

    def renewed(section):
        text = section[0]
        source = printed.pop(section[1], "")
        for part in TABLE, BASE_TIME:
            old, new = part.search(text), part.search(source)
            if old and new:
                text = text[: old.start()] + new[0] + text[old.end() :]
        return text

    return SECTION.sub(renewed, page), list(printed)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    output = Path(sys.argv[1]).read_text(encoding="utf-8")
    page, unplaced = refresh(PAGE.read_text(encoding="utf-8"), output)
    PAGE.write_text(page, encoding="utf-8")
    for heading in unplaced:
        print(f"{PAGE.name} has no heading `### {heading}`.")
