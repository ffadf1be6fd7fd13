#!/usr/bin/env python3
"""Time whole runs of memory_reach.py against a floor that starts Python and reads every note.

A benchmark, not a test: it prints figures and judges none. It needs Linux or macOS.
"""

from __future__ import annotations

import argparse
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

TOOL = str(Path(__file__).resolve().parent.parent / "memory_reach.py")
FLOOR = """
import argparse, os
parser = argparse.ArgumentParser()
parser.add_argument("folder")
for entry in os.scandir(parser.parse_args().folder):
    with open(entry.path, "rb") as file:
        file.read().decode("utf-8", "replace")
"""
TOPICS = "billing search queue login export upload metrics backup routing quota locale audit".split()  # noqa: SIM905
FILLER = "we it on for if so but must only then with that was broke until should keep first — every".split()  # noqa: SIM905
NEAR_MISSES = ["README.md", "lib/jobs/worker.py", "dry-run", "2026-03-02", "pool_size", "opt-in"]
KINDS = ["feedback", "project", "reference", "user"]


def write_folder(folder: Path, scale: int) -> int:
    """47 notes at step 1 and, for each unit of scale, 509 at step 2, 500 at step 3 and 151 with no route."""
    rng = random.Random(scale)
    vocabulary = TOPICS + FILLER + NEAR_MISSES
    tiers = [
        ["_".join([rng.choice(KINDS), *rng.sample(TOPICS, 2), f"{depth}n{number}"]) for number in range(size)]
        for depth, size in enumerate([47, 509 * scale, 500 * scale, 151 * scale])
    ]

    def text(length: int) -> str:
        return " ".join(rng.choices(vocabulary, k=length))

    def entries(stems: list[str]) -> str:
        return "\n".join(f"- [{text(2)}]({stem}.md): {text(8)}" for stem in stems)

    folder.mkdir()
    (folder / "MEMORY.md").write_text(f"# Memory\n{entries(tiers[0])}\n", "utf-8")
    for depth, tier in enumerate(tiers):
        for number, stem in enumerate(tier):
            body = entries(tiers[depth + 1][number::5]) if depth < 2 and number < 5 else text(380)
            links = ", ".join(f"[[{other}]]" for other in rng.sample(tier, 3)).replace("_", "-")
            front = f"name: {stem.replace('_', '-')}\ndescription: {text(20)}\nmetadata:\n  type: project"
            (folder / f"{stem}.md").write_text(f"---\n{front}\n---\n{body}\nSee {links}\n", "utf-8")
    return sum(map(len, tiers))


def measure(arguments: list[str], expected_exit: int) -> tuple[float, float]:
    """Seconds and peak megabytes of one process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    elapsed = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expected_exit:
        sys.exit(f"{arguments} exited {process.returncode}, not {expected_exit}")
    return elapsed, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def compare(folder: str, notes: int, runs: int) -> float:
    """Print one folder's rows, and return the time of `check`. The jobs take turns, to share any noise."""
    jobs = {
        "floor": (["-c", FLOOR, folder], 0),
        "check": ([TOOL, "check", folder], 1),
        "archive": ([TOOL, "archive", folder], 0),
    }
    rounds = [{name: measure(*job) for name, job in jobs.items()} for _ in range(runs + 1)][1:]
    times = {name: median(each[name][0] for each in rounds) for name in jobs}
    for name, seconds in times.items():
        peak = max(each[name][1] for each in rounds)
        print(f"{notes:>8,}  {name:<8}{seconds * 1000:>8,.0f} ms{seconds / times['floor']:>7.2f} x{peak:>6.0f} MB")
    return times["check"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scales", nargs="*", type=int, default=[1, 10, 100])
    parser.add_argument("--runs", type=int, default=9)
    args = parser.parse_args()
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, medians of {args.runs}")
    print(f"{'notes':>8}  {'work':<8}{'time':>11}{'/ floor':>9}{'peak':>9}")
    checks = []
    for scale in args.scales:
        # Written by another process, since a child's peak memory starts from its parent's.
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
            folder = Path(scratch, "memory")
            checks.append(compare(str(folder), pool.submit(write_folder, folder, scale).result(), args.runs))
    for step in range(1, len(checks)):
        print(
            f"check, scale {args.scales[step]} against {args.scales[step - 1]}: {checks[step] / checks[step - 1]:.1f} x"
        )


if __name__ == "__main__":
    main()
