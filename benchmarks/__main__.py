"""Run benchmark suites, print their tables, and on request write them into docs/benchmarks.md."""

import argparse
import importlib
import os
import re
import time
from pathlib import Path

from benchmarks.harness import Table

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "benchmarks.md"


def suites() -> list[str]:
    """The modules here that have a `run` function."""
    return sorted(path.stem for path in FOLDER.glob("*.py") if "\ndef run(" in path.read_text())


def write(suite: str, tables: list[Table]) -> None:
    """Update the suite's tables on the page. To add one, put its heading between the suite's two marks."""
    page = PAGE.read_text()
    if part := re.search(f"(?<=<!-- {suite} -->\n).*(?=<!-- /{suite} -->)", page, re.DOTALL):
        shown = "\n".join(table.markdown() for table in tables if f"### {table.title}\n" in part[0])
        PAGE.write_text(f"{page[: part.start()]}{shown}\nSuite: `{suite}`\n{page[part.end() :]}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=["all", *suites()])
    parser.add_argument("--data", type=Path, required=True, help="the folder of benchmark data")
    parser.add_argument("--write", action="store_true", help="update the tables that docs/benchmarks.md shows")
    options = parser.parse_args()
    # The peers are installed with their bytecode. Without it, each new process would parse all our sources again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for suite in suites() if "all" in options.suites else options.suites:
        start, tables = time.monotonic(), []
        for table in importlib.import_module(f"benchmarks.{suite}").run(options.data):
            tables.append(table)
            print(table.markdown(), flush=True)
        print(f"({suite} took {time.monotonic() - start:.0f} s)\n", flush=True)
        if options.write:
            write(suite, tables)


if __name__ == "__main__":
    main()
