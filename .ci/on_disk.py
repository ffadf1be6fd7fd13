#!/usr/bin/env python3
"""Try the writer on one mounted disk: on_disk.py DIRECTORY [RACES]. `.ci/disks` runs this in its guest.

Every kind of write must succeed there. With RACES, that many runs then race a process that appends to the
index, and the lost lines are counted, each with the kind of run that lost it.
That is a measurement, and fails only if the index itself is gone.
"""

from __future__ import annotations

import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import memory_reach  # noqa: E402

INDEX = b"# Memory\n- [first](first.md)\n- ask before a release\n"
APPENDER = """
import os, random, sys, time
index, stop, longest_pause = sys.argv[1:]
print("ready", flush=True)
times = []
while not os.path.exists(stop):
    with open(index, "a") as file:
        file.write(f"- line {len(times)}.\\n")
    times.append(time.monotonic())
    time.sleep(random.uniform(0, float(longest_pause)))
print(*times)
"""


def new_folder(path: Path) -> Path:
    path.mkdir()
    (path / "MEMORY.md").write_bytes(INDEX)
    (path / "first.md").write_text("in the index\n")
    (path / "second.md").write_text("buried\n")
    return path


def try_every_write(folder: Path) -> None:
    archive = folder / "memory-archive-index.md"
    for description in "buried", "a longer description than before", "short":
        (folder / "second.md").write_text(description)
        memory_reach.archive(folder, apply=True)
        assert archive.read_text().endswith(f"- `second.md`: {description}\n")
        assert not memory_reach.check(folder).buried
    memory_reach.archive(folder, apply=True, undo=True)
    assert (folder / "MEMORY.md").read_bytes() == INDEX
    assert not archive.exists()

    archive.write_text("someone else's")
    memory_reach.archive(folder, apply=True, force=True)
    memory_reach.archive(folder, apply=True, undo=True)
    assert (folder / "MEMORY.md").read_bytes() == INDEX
    assert archive.read_text() == "someone else's"


def try_without_knowing_the_disk(folder: Path) -> None:
    """As on macOS, which has no mount table. The run may fail, but the index must be there, and as reported."""
    with mock.patch.multiple(memory_reach, disk_type=lambda _: None, take_lease=lambda _: False):
        try:
            archived = memory_reach.archive(folder, apply=True)
        except memory_reach.ReachError as failure:
            print(f"  without the mount table: {failure}")
            archived = failure.archived
    time.sleep(3)  # for the disk's cache to run out
    assert archived.changes[1].changed == ((folder / "MEMORY.md").read_bytes() != INDEX)


def race(folder: Path, runs: int) -> None:
    started = time.monotonic()
    memory_reach.archive(folder, apply=True)
    longest_pause = time.monotonic() - started  # so that most runs meet a line, and some get through
    stop = folder.parent.with_suffix(".stop")  # beside the disk, where no cache delays it
    command = [sys.executable, "-c", APPENDER, folder / "MEMORY.md", stop, str(longest_pause)]
    writes = []  # when each run ended that wrote the index, and which kind of run it was
    with subprocess.Popen(command, stdout=subprocess.PIPE) as appender:
        appender.stdout.readline()
        for kind in ["undo", "apply"] * (runs // 2):
            if writes_index(folder, undo=kind == "undo"):
                writes.append((time.monotonic(), kind))
        stop.touch()
        times = list(map(float, appender.stdout.read().split()))
    time.sleep(3)
    kept = set(map(int, re.findall(rb"- line (\d+)\.", (folder / "MEMORY.md").read_bytes())))
    lost_times = [moment for number, moment in enumerate(times) if number not in kept]
    blamed = [next((kind for end, kind in writes if end > moment), "neither") for moment in lost_times]
    print(f"  {runs} runs, {len(writes)} of which wrote the index: {len(blamed)} of {len(times)} lines lost {blamed}")


def writes_index(folder: Path, undo: bool) -> bool:
    try:
        archived = memory_reach.archive(folder, apply=True, undo=undo)
    except memory_reach.ReachError as failure:
        archived = failure.archived
    return bool(archived) and any(change.changed and change.file.endswith("MEMORY.md") for change in archived.changes)


def main(directory: str, races: str = "0") -> None:
    try_every_write(new_folder(Path(directory, "plain")))
    try_without_knowing_the_disk(new_folder(Path(directory, "unknown")))
    if int(races):
        race(new_folder(Path(directory, "race")), int(races))


if __name__ == "__main__":
    main(*sys.argv[1:])
