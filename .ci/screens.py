#!/usr/bin/env python3
"""Check that each `console` block of the README shows real output. With --print, show what that is.

The commands run in their order, in an 80-column terminal, on a synthetic home. In a block, a line that is
just `[...]` stands for any number of lines. It needs Linux.
"""

from __future__ import annotations

import os
import pty
import random
import re
import shutil
import string
import subprocess
import sys
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
SHOWN_HOME = "/home/me"
CLONE = "memory_reach"  # the directory in that home where the commands run
LAST_WRITTEN = datetime(2026, 3, 2, tzinfo=timezone.utc).timestamp()
API_BURIED = {
    "feedback_no_force_push.md": "Never force-push to a shared branch",
    "project_rate_limits.md": "The partner API allows 600 calls a minute",
    "reference_staging.md": "Where staging runs, and who has access",
}
SHOP_NOTES = {
    "invoices.md": "Invoices are numbered by year",
    "payments.md": "Refunds go through the old payment provider",
    "stock.md": "Stock is counted every Sunday night",
}


def slug(path: str | Path) -> str:
    return re.sub("[^A-Za-z0-9]", "-", str(path))


def add_project(
    home: Path, name: str, indexed: int, more_lines: str = "", more_notes: dict[str, str] | None = None
) -> None:
    project = home / "code" / name
    (project / ".git").mkdir(parents=True)
    os.utime(project / ".git", (0, 0))
    descriptions = {f"topic_{number}.md": f"What we know of topic {number}" for number in range(1, indexed + 1)}
    index = "".join(f"- [Topic]({note}): {description}\n" for note, description in descriptions.items())
    files = {"MEMORY.md": f"# Memory\n{index}{more_lines}"}
    for note, description in {**descriptions, **(more_notes or {})}.items():
        files[note] = f"---\ndescription: {description}\n---\n"
    folder = home / ".claude/projects" / slug(project) / "memory"
    folder.mkdir(parents=True)
    for file, text in files.items():
        (folder / file).write_text(text)
        os.utime(folder / file, (0, LAST_WRITTEN - 1))
    os.utime(folder / "MEMORY.md", (0, LAST_WRITTEN))


def fill_home(home: Path) -> None:
    add_project(home, "blog", 33)
    add_project(home, "api", 21, "- [Old plan](old_plan.md): how we meant to ship\n", API_BURIED)
    add_project(home, "trip", 230, "- Never book without asking\n")
    add_project(home, "shop", 22, "".join(f"- [Shop]({note})\n" for note in SHOP_NOTES), SHOP_NOTES)
    (home / "code/shop").rename(home / "code/store")
    shutil.copy(TOP / "memory_reach.py", home)
    shutil.copytree(TOP / ".example", home / CLONE / ".example")
    (home / "bin").mkdir()
    (home / "bin/memory-reach").symlink_to(home / "memory_reach.py")


def as_real(text: str, home: Path) -> str:
    return text.replace(SHOWN_HOME, str(home)).replace(slug(SHOWN_HOME), slug(home))


def run_in_terminal(command: str, home: Path) -> str:
    path = f"{home}/bin:{os.path.dirname(sys.executable)}:/usr/bin:/bin"
    environment = {"HOME": str(home), "PATH": path, "COLUMNS": "80", "NO_COLOR": "1", "TZ": "UTC"}
    ours, theirs = pty.openpty()
    output = b""
    streams = {"stdout": theirs, "stderr": theirs}
    with subprocess.Popen(as_real(command, home), shell=True, cwd=home / CLONE, env=environment, **streams):
        os.close(theirs)
        with suppress(OSError):  # which is how a terminal says that the other side has closed it
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    text = re.sub(r".*\r", "", output.decode().replace("\r\n", "\n"))  # a progress line is erased again
    return text.replace(str(home), SHOWN_HOME).replace(slug(home), slug(SHOWN_HOME))


def count_wrong_screens(home: Path) -> int:
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", (TOP / "README.md").read_text("utf-8"))
    screens = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks))
    assert screens, "the README shows no screen"
    wrong = 0
    for command, shown in screens:
        real = run_in_terminal(command, home)
        pattern = r"(?:.*\n)*".join(map(re.escape, shown.split("[...]\n")))
        is_right = re.fullmatch(pattern, real)
        if not is_right:
            wrong += 1
        if not is_right or "--print" in sys.argv:
            print(f"$ {command}\n{real}")
    print(f"{len(screens) - wrong} of {len(screens)} screens are as shown")
    return wrong


def main() -> int:
    home = Path("/tmp", "".join(random.choices(string.ascii_lowercase, k=3)))  # as long as SHOWN_HOME, to wrap alike
    home.mkdir()
    try:
        fill_home(home)
        return min(count_wrong_screens(home), 1)
    finally:
        shutil.rmtree(home)


if __name__ == "__main__":
    sys.exit(main())
