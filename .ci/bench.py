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
from typing import NamedTuple

TOOL = str(Path(__file__).resolve().parent.parent / "memory_reach.py")
FLOOR = """
import argparse, os
parser = argparse.ArgumentParser()
parser.add_argument("folder")
for entry in os.scandir(parser.parse_args().folder):
    with open(entry.path, "rb") as file:
        file.read().decode("utf-8", "replace")
"""
TOPICS = ["billing", "search", "queue", "login", "export", "upload", "metrics", "backup", "routing", "quota", "locale"]
FILLER = ["we", "it", "on", "for", "if", "so", "but", "must", "only", "then", "with", "that", "was", "broke", "until"]
FILLER += ["should", "keep", "first", "—", "every", "release", "customer", "`npm run`", "again", "#218"]
NEAR_MISSES = ["README.md", "lib/jobs/worker.py", "dry-run", "2026-03-02", "pool_size", "opt-in"]
TYPES = ["feedback", "project", "reference", "user"]
HUBS = 5  # at each of the first two steps, this many notes name all those of the next


class Run(NamedTuple):
    seconds: float
    megabytes: float


class Generator:
    """Text like that of real notes: many identifiers that occur once, phrases for names, and dead wikilinks."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)

    def word(self) -> str:
        if self.rng.random() > 0.03:
            return self.rng.choice(TOPICS + FILLER + NEAR_MISSES)
        separator = self.rng.choice("-_")
        identifier = separator.join(
            [*self.rng.sample(TOPICS, self.rng.randint(1, 2)), f"{self.rng.randrange(65536):x}"]
        )
        return self.rng.choice([identifier, f"`{identifier}`", f"lib/{identifier}.go", f"({identifier})"])

    def words(self, count: int) -> str:
        return " ".join(self.word() for _ in range(count))

    def stems(self, count: int, tier: int) -> list[str]:
        stems = []
        for number in range(count):
            stems.append("_".join([self.rng.choice(TYPES), *self.rng.sample(TOPICS, 2), f"{tier}n{number}"]))
        return stems

    def entries(self, stems: list[str]) -> str:
        return "\n".join(f"- [{self.words(2)}]({stem}.md): {self.words(8)}" for stem in stems)

    def note(self, stem: str, body: str, neighbours: list[str]) -> str:
        links = self.rng.sample(neighbours, 3)
        if self.rng.random() < 0.1:
            links.append("still_to_write")
        see_also = ", ".join(f"[[{link}]]" for link in links).replace("_", "-")
        name = self.words(self.rng.randint(3, 9))
        if self.rng.random() < 0.2:  # in public folders, one name in five is its note's stem
            name = stem.replace("_", "-")
        fields = f"name: {name}\ndescription: {self.words(20)}\nmetadata:\n  type: project"
        return f"---\n{fields}\n---\n\n{body}\n\nSee {see_also}\n"


def write_folder(folder: Path, scale: int) -> int:
    """47 notes at step 1 and, for each unit of scale, 509 at step 2, 500 at step 3 and 151 with no route."""
    generator = Generator(scale)
    sizes = [47, 509 * scale, 500 * scale, 151 * scale]
    tiers = [generator.stems(size, tier) for tier, size in enumerate(sizes)]
    tiers[0][-1] = "user_name"
    folder.mkdir()
    (folder / "MEMORY.md").write_text(f"# Memory\n{generator.entries(tiers[0])}\n", "utf-8")
    for tier, stems in enumerate(tiers):
        for number, stem in enumerate(stems):
            if tier < 2 and number < HUBS:
                body = generator.entries(tiers[tier + 1][number::HUBS])
            else:
                body = "\n\n".join(generator.words(90) for _ in range(4))
            (folder / f"{stem}.md").write_text(generator.note(stem, body, stems), "utf-8")
    return sum(sizes)


def measure(arguments: list[str], expected_exit: int, home: Path) -> Run:
    """One process. `-S` keeps whatever is installed on this machine out of the figures."""
    environment = {**os.environ, "HOME": str(home), "CLAUDE_CONFIG_DIR": str(home / ".claude")}
    command = [sys.executable, "-S", *arguments]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expected_exit:
        sys.exit(f"{arguments} exited {process.returncode}, not {expected_exit}")
    peak_bytes = usage.ru_maxrss
    if sys.platform != "darwin":
        peak_bytes *= 1024
    return Run(seconds, peak_bytes / 1e6)


def compare(folder: Path, notes: int, runs: int) -> None:
    """Print one folder's rows. The jobs take turns, and each is divided by the floor of its own turn."""
    jobs = {
        "floor": (["-c", FLOOR, str(folder)], 0),
        "--version": ([TOOL, "--version"], 0),
        "check": ([TOOL, "check", str(folder)], 1),
        "check --hook": ([TOOL, "check", str(folder), "--hook"], 0),
        "archive": ([TOOL, "archive", str(folder)], 0),
    }
    turns = [{name: measure(*job, folder.parent) for name, job in jobs.items()} for _ in range(runs + 1)]
    del turns[0]  # it warms the disk cache
    for name in jobs:
        milliseconds = 1000 * median(turn[name].seconds for turn in turns)
        ratio = median(turn[name].seconds / turn["floor"].seconds for turn in turns)
        peak = max(turn[name].megabytes for turn in turns)
        print(f"{notes:>8,}  {name:<14}{milliseconds:>8,.0f} ms{ratio:>7.2f} x{peak:>6.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scales", nargs="*", type=int, default=[1, 10])
    parser.add_argument("--runs", type=int, default=15)
    args = parser.parse_args()
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, medians of {args.runs}")
    print(f"{'notes':>8}  {'work':<14}{'time':>11}{'/ floor':>9}{'peak':>9}")
    for scale in args.scales:
        # Written by another process, since a child's peak memory starts from its parent's.
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
            folder = Path(scratch, "memory")
            notes = pool.submit(write_folder, folder, scale).result()
            compare(folder, notes, args.runs)


if __name__ == "__main__":
    main()
