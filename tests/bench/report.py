"""Turns results into Markdown and JSON."""

import dataclasses
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from statistics import median

from bench import Detail, Figure, require


def number(value: float) -> str:
    """Whole from 100 up, and with three digits below."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(lines: list[dict[str, float | str]]) -> str:
    cells = [list(lines[0]), ["---"] * len(lines[0])]
    cells += [[cell if isinstance(cell, str) else number(cell) for cell in line.values()]
              for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _figure_cells(figure: Figure, is_first: bool) -> dict[str, float | str]:
    more = " as much" if figure.is_growth else ""

    def amount(value: float) -> str:
        return number(value) + ("" if figure.unit == "%" else " ") + figure.unit

    def target(value: float) -> str:
        return amount(value) if figure.is_limit else f"{value:g}×{more}"

    bound = "over " if figure.peer_was_stopped else ""
    verdict = ("**missed**" if not figure.reaches(figure.must)
               else "aim met" if figure.reaches(figure.aim) else "must met")
    return {"what": figure.what if is_first else "", "on": figure.case,
            "farstack": amount(median(figure.measured)),
            "peer": bound + amount(median(figure.peer)),
            "ratio": f"{bound}{number(figure.ratio)}×{more}",
            "must": target(figure.must), "aim": target(figure.aim), "verdict": verdict}


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    perf = subprocess.run(["perf", "version"], capture_output=True, text=True).stdout.split()[-1]
    kernel = re.match(r"\d+\.\d+", platform.release())[0]
    return (f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
            f"with Linux {kernel} and perf {perf}")


def results(items: list[Figure | Detail]) -> str:
    parts = [f"Measured on {_machine()}.\n"]
    figures = [item for item in items if isinstance(item, Figure)]
    if figures:
        groups = [[figure for figure in figures if figure.what == what]
                  for what in dict.fromkeys(figure.what for figure in figures)]
        parts.append(table([_figure_cells(figure, figure is group[0])
                            for group in groups for figure in group]))
    details = [item for item in items if isinstance(item, Detail)]
    for title in dict.fromkeys(detail.title for detail in details):
        parts += [f"### {title}\n", table([each.cells for each in details if each.title == title])]
    return "\n".join(parts)


def as_json(items: list[Figure | Detail], facts: dict[str, dict[str, float]]) -> str:
    return json.dumps({"machine": _machine(), "facts": facts,
                       "results": [dataclasses.asdict(item) for item in items]}, indent=1) + "\n"


def fill(page: Path, sections: dict[str, str]) -> None:
    """Replaces what stands between <!-- begin NAME --> and <!-- end NAME -->."""
    text = page.read_text()
    for name, content in sections.items():
        before, begin, rest = text.partition(f"<!-- begin {name} -->\n")
        _, end, after = rest.partition(f"<!-- end {name} -->\n")
        require(begin and end, f"{page} lacks the comments that begin and end '{name}'")
        text = f"{before}{begin}\n{content}\n{end}{after}"
    page.write_text(text)
