#!/usr/bin/env python3
"""Find the notes that have drifted out of reach in Claude Code's memory, and bring them back.

    memory_reach.py check --all              audit every memory folder on this machine
    memory_reach.py archive FOLDER           preview the fix
    memory_reach.py archive FOLDER --apply   carry it out (add --undo to take it back)

Claude Code, "the client" below, loads only the top of a folder's index, MEMORY.md. A note that this top part
names is at step 1, and a note that a step-1 file names is at step 2. Any other note is buried. The fix is the
archive, a file that lists such notes, and the pointer ("our line"), one index line that links to the archive.

Terms that the code uses everywhere:
    cut        where the client stops loading an index: after 200 lines, or at a size of 25,000
    place      a memory folder, with what the machine says about it: whose it is, and what loads it
    loader     what loads an index: a project's conversation, a subagent, or only an import in a CLAUDE.md
    slug       a project's path with dashes for all but letters and digits, which names its folder under projects/
    stranded   said of a folder that nothing loads: it has no index, memory is off, or another folder is used
    stray      a folder that a project has left behind, or may have, and whose notes belong in its present folder
    orphan     a folder under projects/ whose project is not on this machine; it may be guessed to be a stray

What it reads:
  - In a memory folder: the index, the archive, every note, their dates and modes, where its symlinks lead, and
    our own backups. A hook also reads the index of its conversation.
  - To find folders: the client's settings files (managed, each profile's and project); a project's `.git` file
    and the `commondir` and `gitdir` files that it leads to; the names in the client's directory, in other
    profiles (.claude*) and on the way to each project (for a very long path, also below that); and the
    dates of a project's top-level files. It sees whether a transcript exists, and reads none.
  - To see what is imported: your CLAUDE.md and rules/; the CLAUDE.md, .claude/CLAUDE.md and CLAUDE.local.md,
    or else AGENTS.md, and the .claude/rules/ of each directory that holds a project or an index; and the
    .md files that those import. Nothing of them is printed but a path.
  - For memory that a project may have left behind: every file in that folder, to compare it with the
    project's, and in other memory folders the names, the symlinks, and any note of the same name.
  - Whether a path that a note or the index spells out exists, but not what that file holds.
  - A baseline or listing that you name, a hook's event on stdin, and before a write Linux's mount table.
  - Environment variables: the client's own (CLAUDE_*), home, PATH, and the terminal's width, colour
    and encoding.

What it changes, and only under `archive --apply`:
  - It creates, replaces or removes memory-archive-index.md, and one pointer line in MEMORY.md. If
    another program appends to the index just as it is replaced, that text is appended to the new one.
    If the archive is a symlink, a removal takes both the link and its target.
  - It first copies each file that it changes to .memory-reach-backups/, which gets the folder's owner and
    a .gitignore. It prunes those copies to each file's first and newest ten, and renames one that undo
    used. What --force replaced, what another program wrote too late, and lines that leave the archive and
    cannot be made again are kept there for good.
  - It writes through a temporary file, .memory-reach-temporary, which gets the old file's mode and
    owner and is renamed over it. If the file is a symlink, that happens beside its target. If a rename
    fails and leaves no file, it writes the old one again.
  - It gives the archive a mode that is no more open than those of the notes that it quotes.
  - It writes in place instead on Windows, on an SMB share that Linux has mounted, and to an index whose
    hard links, mode or owner a rename would lose.
  - It locks the folder against other runs: on Windows, with the file .memory-reach-lock.

A clone or a zip file can bring symlinks to any file. So in a folder that is not plainly the user's own (see
`is_users_own`), a note that is a symlink is never quoted, an index that is a symlink is changed only by undo or
with --force, and an archive that is a symlink is never changed.

No other file is written. Commands that it prints, such as `cp`, are for you to run: nothing here starts
a process or opens a socket.

The file has three parts. Part 1 holds all that writes, in its four sections called "Writing", and only
`archive` leads there. It can be audited alone, as a part uses only the parts above it. The exceptions are
these calls from Part 1 into Part 2, which only reads:
    is_users_own       whether a folder's symlinks can be trusted
    place_to_work_on   which folder a caller means, and what loads it

Each part and each section has a banner with exactly this title:

Part 1, one folder: audit it and repair it
    Limits and fixed names
    Public types
    The job: check, archive, the cut, the walk and the plan
    Writing: the lock, the refusals and the one writer
    Writing: one file at a time
    Writing: backups
    Writing: all that differs between platforms
    Errors, retries and counting
    Reading a folder
    A note's frontmatter (pure): read line by line, since many real notes are not valid YAML
    Names and links: which files a text names
    The archive's text: what we write
    The archive's text: whose each line is
    Who may read the archive
    The pointer line, and the preview of a plan
    Findings: their wording
    Findings: the index's links
    Findings: the cut and the files
    The client's ways (pure): how it reads an index and what it drops, as measured
Part 2, the machine: where the folders are, and what loads them
    The client's ways: projects and their slugs
    The client's ways: settings
    The client's ways: an index that CLAUDE.md imports
    The client's ways: which folder a conversation uses
    The client's ways: how a folder loads
    The client's ways: every folder on the machine
    Memory that a project left behind: which folders those are
    Memory that a project left behind: what one folder has and another lacks
    Memory that a project left behind: the steps that are still open
    What a person means by a path
Part 3, the program: reports, hooks and the command line
    Baselines and listings
    Why a note is where it is
    Reports: what was asked, and what came of it
    Reports: the screen, and rows that fit it
    Reports: commands and requests to paste
    Reports: `check` on one folder
    Reports: `check` on several folders
    Reports: memory that a project left behind
    Reports: the whole of `check`, and what to type next
    Reports: `archive`
    Reports: JSON
    Reports: hooks
    Command line: the arguments
    Command line: the job for each folder
    Command line: what a run is about, and all that it gathers
    Command line: output, exit codes and `main`
"""

from __future__ import annotations

import sys

# Pythons before 3.8 stop parsing at the next line, and print it with its comment.
if (PYTHON := sys.version_info) < (3, 9):  # memory_reach.py needs Python 3.9 or newer
    raise SystemExit(f"memory_reach.py needs Python 3.9 or newer, and this is {PYTHON.major}.{PYTHON.minor}")

# A hook runs this file at every start, so what few runs need is imported where it is used.
import argparse
import errno
import os
import posixpath
import re
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial
from glob import escape, glob
from io import BytesIO, TextIOWrapper
from itertools import dropwhile, filterfalse, islice, takewhile
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn, TextIO, TypeVar
from unicodedata import category, east_asian_width, normalize

__all__ = [
    "Archived",
    "Audit",
    "Counts",
    "Finding",
    "IndexSize",
    "Outcome",
    "Place",
    "PlanDetails",
    "Problem",
    "Reach",
    "ReachError",
    "Route",
    "Spot",
    "archive",
    "check",
    "find_folders",
    "main",
]
__version__ = "0.9.0"

########################################################################################
# Part 1, one folder: audit it and repair it
########################################################################################

# ======================================================================================
# Limits and fixed names
# ======================================================================================


MIB = 1024 * 1024
MAX_LINES = 200  # the client loads this many lines of the index,
MAX_SIZE = 25_000  # and this many UTF-16 units, documented as bytes,
MAX_INDEX = 4 * MIB  # and nothing at all of a project's index that is larger than this
NEAR_LINES = 180  # at 90% of either limit we warn
NEAR_SIZE = 22_500
REACH = 2  # a note more steps away than this is buried
ONE_READ = 60_000  # bytes; an estimate of the 25,000 tokens that one Read call returns

MAX_NOTES = 200_000
MAX_DEPTH = 32
MAX_SCAN = 16 * MIB  # bytes of one note that are scanned for names
MAX_FILE = 256 * MIB  # bytes of a file that is read whole: index, archive, listing, baseline
MAX_PATH = 4096  # longer text cannot be a path
MAX_NAME = 1000  # longer text is no note's name, so it is not normalised
MAX_FRONTMATTER = 64 * 1024
MAX_DESCRIPTION = 140
KEEP_BACKUPS = 10  # routine backups kept of each file, besides its first

LOCK_WAIT = 10.0  # seconds to wait for another run of this tool
BUSY_WAIT = 1.0  # seconds to wait for another program to close a file
CACHE_WAIT = 2.0  # seconds for which a network disk may still show a file that it has deleted

# Users' folders hold these names, so none of them may ever change.
INDEX = "MEMORY.md"
ARCHIVE = "memory-archive-index.md"
BACKUPS = ".memory-reach-backups"
TEMPORARY = ".memory-reach-temporary"
LOCK_FILE = ".memory-reach-lock"
SCHEMA = 1

AGENT_SCOPES = ("agent-memory", "agent-memory-local")  # the parents of subagents' folders
NOTE_TYPES = ("feedback", "project", "reference", "user")


# ======================================================================================
# Public types
# ======================================================================================


T = TypeVar("T")
Json = dict[str, Any]
Unit = Literal["bytes", "chars"]
OTHER_UNIT: dict[Unit, Unit] = {"bytes": "chars", "chars": "bytes"}
# What loads an index: a project's conversation, a subagent, or only an import in CLAUDE.md.
Loader = Literal["project", "subagent", "import"]
Action = Literal["create", "update", "remove"]
State = Literal["planned", "unchanged", "confirmed", "failed"]
Code = Literal[
    "no-project",
    "stranded",
    "merge-conflict",
    "past-cut",
    "near-cut",
    "hidden-entry",
    "dead-link",
    "duplicate-entry",
    "long-file",
    "stale-archive",
    "conflict-copy",
    "encoding",
    "partly-scanned",
]


class Problem(NamedTuple):
    """An error or a warning, and the path that it is about, if any."""

    path: str
    message: str


class Spot(NamedTuple):
    """One location that a finding points to: a line, or the whole file if `line` is None, and a remark on it."""

    line: int | None
    text: str


class Finding(NamedTuple):
    """Something wrong in a folder. The message holds the fact, its spots and the advice."""

    code: Code
    file: str
    line: int | None
    message: str
    private: bool = False  # its file or its spots give away a note's name
    fact: str = ""
    spots: tuple[Spot, ...] = ()
    advice: str = ""


class Place(NamedTuple):
    """A memory folder, with what the machine says about it: whose it is, and what loads it."""

    path: str
    project: str | None = None  # the directory whose memory this is
    findings: tuple[Finding, ...] = ()  # why the client, or the one project asked about, does not load it
    discovered: bool = False  # a search or a hook came upon it, and no person picked it for this run
    imported_by: str | None = None  # the file that imports its index: a CLAUDE.md, or a file imported from there
    loader: Loader | None = None  # if None, `check` and `archive` work out the loader, findings and import
    subagent: str | None = None  # the subagent's name, if this is a subagent's folder
    needs_index: bool = True  # a missing index is an error; if False, it is only a finding
    may_push_out: bool = True  # our line may push another past the cut; a hook forbids that in a subagent's index
    unconfirmed_setting: str | None = None  # a project's settings file, if only that leads here, out of its project

    def __fspath__(self) -> str:
        return self.path


class Route(NamedTuple):
    """How many steps a file is from the loaded index, and which file names it."""

    steps: int
    via: str


class Counts(NamedTuple):
    """How many notes are at each distance. The four groups from `in_index` to `beyond` add up to `notes`."""

    notes: int
    in_index: int
    via_file: int
    in_archive: int  # only the archive brings these to step 2
    beyond: int  # the buried notes
    no_route: int  # the buried notes that no chain of links reaches


class IndexSize(NamedTuple):
    """The size of an index after the client has dropped comments and frontmatter, but before the cut."""

    lines: int
    bytes: int
    chars: int
    lines_past_cut: int

    def size_in(self, unit: Unit) -> int:
        if unit == "bytes":
            return self.bytes
        return self.chars


class Reach(NamedTuple):
    """How many notes are buried in a folder, and how many index lines are past the cut."""

    beyond: int
    lines_past_cut: int
    lines_naming_no_note: int  # lines past the cut that name no note; no archive brings them back


class Audit(NamedTuple):
    """What `check` found in one folder."""

    path: str
    project: str | None
    subagent: bool
    index_size: IndexSize
    counts: Counts
    notes: dict[str, Route | None]
    buried: list[str]
    named_past_cut: frozenset[str]  # the buried notes that the index names in lines that do not load
    findings: list[Finding]
    other_unit: Reach | None  # the reach by the other unit of size, if that unit cuts elsewhere
    unread: list[Problem]  # notes and subfolders that could not be read, so the counts may be off
    lines_not_loaded: int = 0  # lines past the cut by the client's own measure, whatever the unit
    imported_by: str | None = None  # as for a Place
    has_cut: bool = True  # False if only an import loads the index
    untrusted_target: str | None = None  # where the index leads, if it is a symlink that may be a stranger's


class Outcome(NamedTuple):
    """What `archive` did, or would do, to one file."""

    file: str
    action: Action | None
    state: State
    changed: bool  # this run changed the file; a failure can come before the change or after it
    backup: str | None


class PlanDetails(NamedTuple):
    """What a plan means for the text of the index and the archive.

    Index lines are numbered as the file stands when the run ends: unchanged after a preview, and else as written.
    """

    pointer: str | None  # our line as it will stand
    added: list[str]
    dropped: list[str]
    pushed: dict[int, str]  # by number, the index lines that load now and will not
    carried: int  # others' lines that stay in the archive
    removed: int  # lines that leave the archive and may be others', as they are not in the exact form of an entry
    leftovers: dict[int, str]  # by number, the index lines that still lead to an archive that was undone
    kept: Sequence[str] = ()  # lines that leave the archive and cannot be made again, for the `.kept` backup
    is_first: bool = False  # there was no archive of ours before
    unquoted: Sequence[str] = ()  # the notes that are listed by name alone, as symlinks that may be a stranger's
    is_restricted: bool = False  # the archive gets a stricter mode, that of a note which it quotes


class Archived(NamedTuple):
    """What `archive` did, or would do, in one folder."""

    path: str
    listed: int
    beyond_before: int
    after: Reach | None  # the reach as planned or, once applied, as read from disk; None after a failure
    changes: list[Outcome]  # in the order of writing
    details: PlanDetails
    findings: list[Finding]  # only those that keep the index from loading as it should
    as_loaded: Reach | None = None  # the planned reach by the client's own measure; None after a failure
    imported_by: str | None = None  # as for a Place

    @property
    def beyond_after(self) -> int | None:
        if self.after is None:
            return None
        return self.after.beyond


class ReachError(Exception):
    """A refusal or failure. Its message says what happened and what to do."""

    def __init__(self, message: str, *, unread: Sequence[Problem] = (), archived: Archived | None = None) -> None:
        super().__init__(message)
        self.unread = unread  # the notes that could not be read, if they are the cause
        self.archived = archived  # which file changed and which did not, if writing had begun


class NeedsAPerson(ReachError):
    """A refusal to write unasked. `command` is the subcommand that a person should run on the folder instead."""

    def __init__(self, message: str, command: Literal["check", "archive"]) -> None:
        super().__init__(message)
        self.command = command


# ======================================================================================
# The job: check, archive, the cut, the walk and the plan
# ======================================================================================


def check(folder: str | os.PathLike[str], *, unit: Unit = "bytes") -> Audit:
    """Audit a memory folder, given by its path, its index, its project's directory or a `Place`.

    Writes nothing. Raises ReachError if there is no folder to audit; a single note that cannot be
    read is in the result's `unread` instead.
    """
    with as_reach_errors():
        return audit_folder(Folder(place_to_work_on(folder), unit))


def archive(
    folder: str | os.PathLike[str],
    *,
    apply: bool = False,
    undo: bool = False,
    force: bool = False,
    unit: Unit = "bytes",
) -> Archived:
    """Plan the archive and its pointer, or with `undo` their removal. With `apply`, also write.

    `force` replaces an archive file that this tool did not make, and edits an index that is an untrusted symlink.
    Raises ReachError on a refusal, which comes before the first write, and on a failure, whose `archived` says
    which file changed.
    """
    with as_reach_errors(), ExitStack() as stack:
        place = place_to_work_on(folder, undo)
        if apply:
            stack.enter_context(locked(place.path))
        contents = Folder(place, unit)
        if not undo:
            require_consent_to_linked_index(contents, force)
        plan = choose_plan(contents, undo)
        planned = preview(contents, plan, undo, apply)
        # This is tested only now, because planning reads notes again.
        if contents.unread and contents.index is not None and not undo:
            message = "not every note could be read, so nothing was written; run again once they can be"
            raise ReachError(message, unread=sorted(contents.unread))
        require_room_for_pointer(place, planned.details)
        validate(contents, plan, force)
        if apply:
            return Writer(contents, plan, planned).run()
        return planned


def audit_folder(folder: Folder) -> Audit:
    """Find each note's route and every finding, and return them as an Audit."""
    routes = walk(folder, folder.load, folder.archive)
    notes = {name: routes.get(name) for name in folder.notes}
    in_reach = {name: route.via for name, route in notes.items() if route and route.steps <= REACH}
    buried = [name for name in notes if name not in in_reach]
    by_source = Counter(in_reach.values())
    return Audit(
        path=folder.place.path,
        project=folder.place.project,
        subagent=folder.place.subagent is not None,
        index_size=folder.load.size,
        counts=Counts(
            notes=len(notes),
            in_index=by_source[INDEX],
            via_file=len(in_reach) - by_source[INDEX] - by_source[ARCHIVE],
            in_archive=by_source[ARCHIVE],
            beyond=len(buried),
            no_route=len(notes.keys() - routes.keys()),
        ),
        notes=notes,
        buried=buried,
        named_past_cut=frozenset(buried) & folder.named_in(folder.load_by_chars.text_in("past-cut")),
        findings=list(all_findings(folder)),
        other_unit=reach_by_other_unit(folder),
        unread=sorted(folder.unread),
        lines_not_loaded=folder.load_by_chars.size.lines_past_cut,
        imported_by=folder.place.imported_by,
        has_cut=folder.loader != "import",
        untrusted_target=folder.untrusted_target,
    )


def load_index(data: bytes, unit: Unit, loader: Loader) -> LoadedIndex:
    """Work out what the client loads of an index: drop frontmatter and comments, trim, and cut.

    A subagent's index drops nothing, and an imported index has no cut.
    """
    codec = codec_of(data)
    pieces: list[tuple[Zone, str]] = []
    if codec != "utf-8":
        pieces.append(("frontmatter", BOM))  # the client reads this file as UTF-8, so even its BOM takes room
    if loader == "subagent":
        pieces.append(("loaded", decode(data)))
    else:
        pieces.extend(split_dropped(decode(data)))
    is_too_large = len(data) > MAX_INDEX and loader != "subagent"

    untrimmed = "".join(measured_text(zone, text, codec) for zone, text in pieces)
    measured = untrimmed.strip(BLANKS)
    if is_too_large:
        loaded = ""
    elif loader == "import":
        loaded = measured
    else:
        loaded = cut(measured, unit, codec)
    lost = measured[len(loaded) :].removeprefix("\n")

    cut_position = len(untrimmed)
    if lost:
        cut_position = len(untrimmed.rstrip(BLANKS)) - len(lost)
    size = IndexSize(
        lines=count_lines(measured),
        bytes=size_of(measured, "bytes", codec),
        chars=size_of(measured, "chars", codec),
        lines_past_cut=count_lines(lost),
    )
    return LoadedIndex(number_parts(pieces, cut_position, codec), loaded, size, is_too_large)


def client_load(folder: Folder, index: bytes | None, load: LoadedIndex) -> LoadedIndex:
    """Return what the client really loads of an index, given its `load` in the folder's unit.

    Reach is counted in bytes by default, which never claims too much. But the client counts characters, so every
    message that says a line does not load, or asks for a shorter index, must count characters too.
    """
    if folder.unit == "chars" or not load.size.lines_past_cut:
        return load
    return folder.load_of(index, "chars")


def cut(text: str, unit: Unit, codec: str) -> str:
    """Return the first lines of a text that fit both limits. If the first line alone is too long, return its start."""
    lines = "\n".join(text.split("\n", MAX_LINES)[:MAX_LINES])
    room = MAX_SIZE
    if unit == "chars" and codec == "utf-8":
        codec = "utf-16-le"
        room *= 2
    fitting = lines.encode(codec)[:room].decode(codec, "ignore")
    if fitting == lines:
        return lines
    last_line_end = lines.rfind("\n", 0, len(fitting) + 1)
    if last_line_end < 0:
        return fitting
    return lines[:last_line_end]


def walk(folder: Folder, load: LoadedIndex, archive: bytes | None, depth: int = sys.maxsize) -> dict[str, Route]:
    """Return the shortest route to each file that is at most `depth` steps away, given this index and archive."""
    routes = dict.fromkeys(folder.named_in(load.loaded), Route(1, INDEX))
    level = list(routes)
    for steps in range(2, depth + 1):
        if not level or folder.notes.keys() <= routes.keys():
            break
        # The archive goes last, so that it is credited only with the notes that need it.
        sources = sorted(level, key=lambda name: (name == ARCHIVE, name))
        level = []
        for source in folder.worth_a_scan(sources, routes):
            for name in folder.named_by(source, archive).difference(routes):
                routes[name] = Route(steps, source)
                level.append(name)
    return routes


class Plan(NamedTuple):
    """The bytes that the index and the archive are to hold, or None for no file. Preview, apply and undo all use it."""

    new_index: bytes | None
    new_archive: bytes | None
    excess_rights: int = 0  # the mode bits that the archive must lose, as a note that it quotes lacks them


def choose_plan(folder: Folder, undo: bool) -> Plan:
    """Return the plan for a run: to archive, to undo, or to change nothing. Refuse an index that is unsafe to edit.

    A folder that nobody picked gets its first archive only if it has buried notes, and is sure to be memory.
    """
    is_unasked = folder.place.discovered and not undo and not is_ours(folder.archive)
    is_needless = (is_unasked and not folder.reach().beyond) or (undo and not has_anything_to_undo(folder))
    if is_needless or (folder.index is None and not undo):
        return Plan(folder.index, folder.archive)
    if folder.index is None:
        return Plan(None, archive_after_undo(folder))
    if is_unasked and folder.place.unconfirmed_setting:
        raise NeedsAPerson(
            f"only {folder.place.unconfirmed_setting} calls this a memory folder, and it is not inside that project, "
            "so nothing was written; if it is one, run `archive` on it once by hand, starting with this preview",
            "archive",
        )
    if not undo and folder.may_be_no_index:
        raise ReachError(f"{NOT_AN_INDEX.fact}, so nothing was written; {WAY_TO_AN_INDEX}")
    if line := merge_conflict_line(folder.index):
        raise ReachError(f"{INDEX} has a merge conflict at line {line}, so nothing was written; resolve it first")
    if not undo:
        return plan_archive(folder, folder.unit)
    return Plan(IndexText(folder.index).without_pointer, archive_after_undo(folder))


def has_anything_to_undo(folder: Folder) -> bool:
    """Tell whether the folder has our index line, our archive, or a file that --force replaced to put back."""
    return has_our_line(folder.index) or archive_after_undo(folder) != folder.archive


def plan_archive(folder: Folder, unit: Unit) -> Plan:
    """Plan one pointer line in the index, and an archive of each note that the loaded index will not name."""
    index = IndexText(folder.index or b"")
    is_untouched = not index.our_line and not is_ours(folder.archive)
    if folder.loader == "import" and is_untouched and folder.notes.keys() <= folder.at_step_one:
        return Plan(folder.index, folder.archive)

    new_index = index.without_pointer
    named = folder.named_in(folder.load_as_auto_memory(new_index, unit).loaded)
    would_be_empty = folder.notes.keys() <= named and not text_to_carry(folder.archive_lines)
    user_links_to_it = ARCHIVE in named
    must_stay = user_links_to_it and is_ours(folder.archive)  # or the user's link would lead nowhere
    if would_be_empty and folder.has_foreign_archive:  # we need no archive, so another's file is no obstacle
        return Plan(folder.index, folder.archive)
    if would_be_empty and not must_stay:
        return Plan(new_index, None)
    # No line is added if the user links to the archive, but an existing line of ours stays.
    if index.our_line or not user_links_to_it:
        new_index = place_pointer(folder, index)

    listed = notes_to_list(folder, folder.load_as_auto_memory(new_index, unit))
    own_text = draft_archive(folder, listed)
    excess = excess_rights_of_archive(folder, listed)
    as_it_is = (folder.archive or b"").replace(b"\r\n", b"\n")  # git's autocrlf changes line ends
    if as_it_is == with_others_text(own_text, folder.archive_lines):  # nothing moves, so no remark needs a name
        return Plan(new_index, folder.archive, excess)
    return Plan(new_index, with_others_text(own_text, with_remarks_named(folder.archive_lines)), excess)


# ======================================================================================
# Writing: the lock, the refusals and the one writer
# ======================================================================================


class Change(NamedTuple):
    """One file's bytes before and after a plan is carried out. None means no file."""

    file: str
    old: bytes | None
    new: bytes | None
    excess_rights: int = 0  # the mode bits that the file must lose

    @property
    def action(self) -> Action | None:
        """What happens to the file, or None if it stays as it is."""
        if self.old == self.new and not self.excess_rights:
            return None
        if self.old is None:
            return "create"
        if self.new is None:
            return "remove"
        return "update"


def changes_of(folder: Folder, plan: Plan) -> list[Change]:
    """Return a plan's two changes in the order of writing, which never leaves the pointer without its archive."""
    changes = [
        Change(INDEX, folder.index, plan.new_index),
        Change(ARCHIVE, folder.archive, plan.new_archive, plan.excess_rights),
    ]
    if is_ours(plan.new_archive):
        changes.reverse()
    return changes


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Lock a folder against other runs of this tool, and delete temporary files that a killed run left.

    If the index, or an archive that we may follow, is a symlink, the directory of its target is locked too.
    """
    files = [INDEX]
    if is_trusted_link_to_archive(path):
        files.append(ARCHIVE)
    targets = [real_path_of(os.path.join(path, file)) for file in files]
    directories = sorted({real_path_of(path), *map(os.path.dirname, targets)})
    with ExitStack() as stack:
        for directory in directories:
            try:
                descriptor = keep_trying(partial(lock_directory, directory), BlockingIOError, LOCK_WAIT)
            except BlockingIOError as busy:
                raise ReachError(f"another run of this tool holds {directory}; run again when it has ended") from busy
            stack.callback(os.close, descriptor)
        for directory in [*directories, os.path.join(path, BACKUPS)]:
            if file_type(directory) == stat.S_IFDIR:
                remove_temporary(directory)
        yield


def validate(folder: Folder, plan: Plan, force: bool) -> None:
    """Raise ReachError if a plan cannot safely be written. A preview gets the same refusals."""
    pending = [change.file for change in changes_of(folder, plan) if change.action]
    if ARCHIVE in pending or is_ours(plan.new_archive):
        require_own_name(folder)
    if ARCHIVE in pending and folder.has_foreign_archive and not force:
        if not is_text(folder.archive):
            raise ReachError(f"{ARCHIVE} is not text, and may be encrypted; unlock it or rename it, and run again")
        raise ReachError(f"{ARCHIVE} was not made by this tool; rename it, or add --force to back it up and replace it")
    if not pending:
        return
    backups = folder.path(BACKUPS)
    if file_type(backups) not in (None, stat.S_IFDIR):
        raise ReachError(f"{BACKUPS} is a symlink or not a folder; move it away and run again")
    if folder.untrusted_target or folder.unquoted:
        require_hidden_backups(backups)
    require_writable([folder.place.path, backups], [folder.path(file) for file in pending])


def require_writable(directories: list[str], files: list[str]) -> None:
    """Refuse to go on if any of these is read-only, or is a symlink into a directory that is."""
    for link in filter(is_link, files):  # to make a git-annex object writable, and change it, would destroy it
        if is_read_only(link) or is_read_only(real_directory_of(link)):
            raise ReachError(
                f"{link} is a symlink to a read-only file or directory; have the tool that made the link unlock it, "
                "as `git annex unlock` does, and run again"
            )
    for path in directories + files:
        if os.path.exists(path) and is_read_only(path):
            raise ReachError(f"{path} is read-only; make it writable and run again")


def is_read_only(path: str) -> bool:
    """Tell whether we may not write to a file or directory, or it has no write bit, which root could ignore."""
    mode = os.stat(path).st_mode
    has_write_bit = mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    is_bit_meaningless = sys.platform == "win32" and stat.S_ISDIR(mode)  # there it marks a folder with a custom icon
    return not os.access(path, os.W_OK) or not (has_write_bit or is_bit_meaningless)


def require_consent_to_linked_index(folder: Folder, force: bool) -> None:
    """Refuse to change an index behind an untrusted symlink, unless a person picked the folder and gave --force.

    This refusal comes before all others, since those would advise --force, or an edit of the link's target.
    """
    has_consent = force and not folder.place.discovered
    if has_consent or folder.untrusted_target is None:
        return
    with suppress(ReachError):
        if choose_plan(folder, undo=False).new_index == folder.index:
            return
    raise ReachError(
        f"{INDEX} leads through a symlink to {folder.untrusted_target}; "
        "that link may have come with a clone, so nothing was written; "
        "only if that file is meant to be the index, run `archive` on this one folder with --force"
    )


def require_room_for_pointer(place: Place, details: PlanDetails) -> None:
    """Refuse a plan that pushes an index line past the cut, if the place forbids that."""
    if details.pushed and not place.may_push_out:
        raise NeedsAPerson(
            f"a link to the archive would push a line out of the part of {INDEX} that a subagent loads, "
            "so nothing was written; to see how to shorten that index, run `check` on this folder",
            "check",
        )


def require_hidden_backups(directory: str) -> None:
    """Refuse a backups' folder whose .gitignore is not ours. A clone could bring one, to get a backup committed."""
    gitignore = os.path.join(directory, ".gitignore")
    found_type = file_type(gitignore)
    if found_type and (found_type != stat.S_IFREG or read_file(gitignore) != GITIGNORE):
        raise ReachError(f"{gitignore} may not hide a backup of linked text from git; delete it and run again")


def is_trusted_link_to_archive(folder: str) -> bool:
    """Tell whether the archive is a symlink to an archive of ours, in the user's own folder, as stow makes them.

    A link into another of the user's memory folders is not trusted, as that folder needs its archive itself.
    """
    path = os.path.join(folder, ARCHIVE)
    if not (is_link(path) and has_our_archive(folder) and is_users_own(folder)):
        return False
    directory = real_directory_of(path)
    return same_file(directory, folder) or not is_users_own(directory)


def require_own_name(folder: Folder) -> None:
    """Refuse an archive that is another file under a second name, as replacing it would touch that file.

    A symlink is refused too, unless it is trusted to lead to the archive itself.
    """
    path = folder.path(ARCHIVE)
    found_type = file_type(path)
    if not found_type:
        return
    if found_type != stat.S_IFREG and not is_trusted_link_to_archive(folder.place.path):
        raise ReachError(f"{ARCHIVE} is a symlink or not a regular file; move it away and run again")
    others = [folder.path(name) for name in (INDEX, *folder.notes, *folder.conflict_copies)]
    is_linked = os.stat(path).st_nlink > 1 or identity(path) in map(identity, others)
    has_other_case = ARCHIVE not in os.listdir(folder.place.path)
    if is_linked or has_other_case:
        raise ReachError(f"{ARCHIVE} is another file under a second name; rename or unlink it and run again")


class Writer:
    """Carries out a plan, and records which files it backed up, changed or failed to change."""

    def __init__(self, folder: Folder, plan: Plan, planned: Archived) -> None:
        self.folder = folder
        self.plan = plan
        self.planned = planned
        self.changes = changes_of(folder, plan)
        self.backups: dict[str, str] = {}
        self.changed: set[str] = set()
        self.failed: set[str] = set()

    def run(self) -> Archived:
        """Carry out the plan and return the result. On a failure, the ReachError says which files changed."""
        try:
            after = self._carry_out()
        except FAILURES as failure:
            archived = self.planned._replace(after=None, as_loaded=None, changes=self._outcomes())
            facts = "; ".join(map(outcome_text, archived.changes))
            raise ReachError(f"{error_text(failure)}. {facts}", archived=archived) from failure
        return self.planned._replace(after=after, changes=self._outcomes())

    def _carry_out(self) -> Reach | None:
        """Check, back up and write both files, read the folder back, and return what is then buried or cut.

        Each step is done for both files before the next begins, so neither is written until both can be.
        """
        pending = [change for change in self.changes if change.action]
        for change in pending:
            with self._mark_failed_on_error(change.file):
                self._check(change)
        for change in pending:
            with self._mark_failed_on_error(change.file):
                self._back_up(change)
        for change in pending:
            with self._mark_failed_on_error(change.file):
                self._write(change)
        after = self.planned.after
        if self.changed:
            with self._mark_failed_on_error(*self.changed):
                after = self._read_back()
        tidy_backups(self.folder, self.changes)
        return after

    @contextmanager
    def _mark_failed_on_error(self, *files: str) -> Iterator[None]:
        """Record these files as failed if the enclosed step raises an error, and let the error pass."""
        try:
            yield
        except FAILURES:
            self.failed.update(files)
            raise

    def _outcomes(self) -> list[Outcome]:
        """Return the state of each file so far: unchanged, confirmed or failed."""
        outcomes = []
        for change in self.changes:
            changed = change.file in self.changed
            state: State = "unchanged"
            if change.file in self.failed:
                state = "failed"
            elif changed:
                state = "confirmed"
            backup = self.backups.get(change.file)
            outcomes.append(Outcome(self.folder.path(change.file), change.action, state, changed, backup))
        return outcomes

    def _check(self, change: Change) -> None:
        """Refuse to go on if a file no longer holds the bytes that the plan was made from."""
        if read_file(self.folder.path(change.file)) != change.old:
            raise changed_meanwhile(change.file)

    def _back_up(self, change: Change) -> None:
        """Back up a file's old bytes and, for the archive, the lines that leave it and cannot be made again."""
        if change.old is None:
            return
        kind: BackupKind = "bak"
        if change.file == ARCHIVE and self.folder.has_foreign_archive:
            kind = "forced"
        elif change.file == ARCHIVE and self.planned.details.kept:
            text = "\n".join(self.planned.details.kept).rstrip("\n") + "\n"
            save_backup(self.folder, ARCHIVE, text.encode("utf-8", "surrogateescape"), "kept")
        self.backups[change.file] = save_backup(self.folder, change.file, change.old, kind)

    def _write(self, change: Change) -> None:
        """Create, replace or remove one file, following a symlink to its target. A removal takes the link too."""
        path = real_path_of(self.folder.path(change.file))
        try:
            with errors_about(path):
                if change.new is None:
                    self._swap(path, change, None)
                    require_durable(path, None)
                    remove_dangling_link(self.folder.path(change.file))
                else:
                    self._store(path, change, change.new)
        except BlockingIOError as busy:
            raise ReachError(f"another process keeps {change.file} open; close it there and run again") from busy

    def _store(self, path: str, change: Change, new: bytes) -> None:
        """Stage a file's new bytes, and then create the file, rewrite it in place, or swap it for the staged copy."""
        like = status_to_copy(self.folder, change.file)
        mode_mask = 0o7777 & ~change.excess_rights
        with staged_file(path, new, like, mode_mask) as temporary:
            if change.old is None:
                self._create(temporary, path, change.file, new)
            elif must_write_in_place(change.file, os.stat(path), os.stat(temporary)):
                if change.excess_rights:
                    os.chmod(path, like.st_mode & mode_mask)
                self._write_in_place(path, change.file, change.old, new)
            else:
                self._swap(path, change, temporary)

    def _create(self, temporary: str, path: str, file: str, new: bytes) -> None:
        """Rename a staged file to a path that must still be free, and read it back."""
        try:
            rename_new(temporary, path)
        except OSError:
            if read_file(path) == new:  # a network disk can report the failure of what it did carry out
                self.changed.add(file)
            raise
        self.changed.add(file)
        require_durable(path, new)

    def _swap(self, path: str, change: Change, temporary: str | None) -> None:
        """Replace a file with `temporary` or, if that is None, remove it.

        The old file is held open, so that a late write to it by another process can be seen.
        """
        status = os.stat(path)
        with open_guarded(path, "rb") as old_file:
            with keep_writers_off(old_file):
                require_as_planned(old_file, path, change.old)
            self.changed.add(change.file)  # in advance; the recovery below takes this back if nothing changed
            try:
                if temporary:
                    retry_if_denied(partial(os.replace, temporary, path))
                else:
                    retry_if_denied(partial(os.unlink, path))
            except OSError:
                self._recover_from_failed_swap(old_file, status, path, change, temporary)
                raise
            try:
                if change.new is not None:  # a removed file may linger on Windows while we have it open
                    require_durable(path, change.new)
            finally:
                self._rescue_late_write(old_file, path, change)

    def _recover_from_failed_swap(
        self, old_file: BinaryIO, status: os.stat_result, path: str, change: Change, temporary: str | None
    ) -> None:
        """Find out what a swap that reported failure really did, and put the file back if it was only deleted."""
        latest = change.old or b""
        with suppress(OSError):  # the handle may have gone stale
            latest = read_again(old_file)
        old_file.close()  # a deleted file may keep its name for as long as it is open
        try:
            time.sleep(CACHE_WAIT)
        finally:  # also on Ctrl-C
            effect = effect_of_swap(path, temporary)
            if effect == "only deleted":
                create_file(path, latest, status)
                require_durable(path, latest)
        if effect != "took place":
            self.changed.remove(change.file)
        elif latest != change.old:
            self._keep_late_write(latest, path, change, writer_is_done=True)

    def _rescue_late_write(self, old_file: BinaryIO, path: str, change: Change) -> None:
        """Keep whatever another process wrote to the replaced file after our last look at it."""
        time.sleep(SETTLE)
        writer_is_done = False
        with suppress(BlockingIOError), keep_writers_off(old_file):
            writer_is_done = True
        late = read_again(old_file)
        if late != change.old or not writer_is_done:
            self._keep_late_write(late, path, change, writer_is_done)

    def _keep_late_write(self, late: bytes, path: str, change: Change, writer_is_done: bool) -> None:
        """Back up what the replaced file came to hold, and append its new lines to the new index.

        Raise ReachError unless all of the late write is known to be carried over.
        """
        appended = b""
        if change.file == INDEX and late.startswith(change.old or b""):
            appended = late.removeprefix(change.old or b"")
        try:
            if appended:
                append(path, appended)
        finally:
            backup = save_backup(self.folder, change.file, late, "late")
        is_carried_over = appended and appended in (read_file(path) or b"")
        if not (writer_is_done and is_carried_over):
            raise ReachError(f"another process wrote to {change.file} as it was replaced; its version is in {backup}")

    def _write_in_place(self, path: str, file: str, old: bytes, new: bytes) -> None:
        """Rewrite a file through its own handle, where a rename would lose links, rights or another's write."""
        with open_guarded(path, "r+b") as opened:
            with keep_writers_off(opened) as alone:
                require_as_planned(opened, path, old)
                try:
                    # If others can write, a line that they append in this instant is cut off.
                    if alone or len(new) < len(old):
                        overwrite_or_restore(opened, path, old, new)
                    else:
                        grow_in_place(opened, path, old, new)
                finally:
                    self.changed.add(file)  # assume so, in case the read below fails too
                    if new != old and read_again(opened) == old:
                        self.changed.remove(file)
            sync_file(opened.fileno())

    def _read_back(self) -> Reach:
        """Read the whole folder from disk again, and count what is buried or cut.

        Raise ReachError if the archive is not as planned, or leaves a note buried.
        """
        folder = Folder(self.folder.place, self.folder.unit)
        reach = folder.reach()
        if is_ours(self.plan.new_archive) and (reach.beyond or folder.unread):
            raise ReachError("the folder changed meanwhile, and not every note is known to be in reach; run again")
        if ARCHIVE in self.changed:
            require_stored(folder.archive, self.plan.new_archive, ARCHIVE)
        if self.plan.excess_rights and os.stat(folder.path(ARCHIVE)).st_mode & self.plan.excess_rights:
            raise ReachError(f"{ARCHIVE} is more readable than a note that it quotes; give it that note's mode")
        return reach


# ======================================================================================
# Writing: one file at a time
# ======================================================================================


SETTLE = 0.02  # seconds for another program's write, if already under way, to land
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOTTY)  # how a disk says that it lacks a call
NO_MODES = (*UNSUPPORTED, errno.EPERM, errno.EACCES)  # and how WSL's /mnt/c and SMB say that they lack modes and owners


def changed_meanwhile(path: str) -> ReachError:
    """Return the error for a file that another process has changed since the plan was made."""
    return ReachError(f"{os.path.basename(path)} was changed by another process since the plan was made; run again")


def require_stored(found: bytes | None, wanted: bytes | None, path: str) -> None:
    """Raise ReachError unless the bytes that were read back from `path` are the wanted ones."""
    if found != wanted:
        name = os.path.basename(path)
        raise ReachError(f"{name} did not read back as written (another writer, or a bad disk); run again")


def read_again(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def require_as_planned(file: BinaryIO, path: str, old: bytes | None) -> None:
    """Raise ReachError unless an open file holds the bytes that the plan was made from, and is still at its path."""
    if read_again(file) != old or not os.path.samestat(os.fstat(file.fileno()), os.lstat(path)):
        raise changed_meanwhile(path)


def write_whole(file: BinaryIO, data: bytes) -> None:
    """Write all of `data`, or raise ENOSPC. A disk that fills up can take part of the bytes and report no error."""
    if file.write(data) != len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def remove_temporary(directory: str) -> None:
    path = os.path.join(directory, TEMPORARY)
    if file_type(path):
        retry_if_denied(partial(os.unlink, path))


def remove_dangling_link(path: str) -> None:
    """Remove a symlink whose target has just been removed, and see that it is gone. Do nothing to any other path."""
    if dangling_link(path) == path:
        retry_if_denied(partial(os.unlink, path))
        if file_type(path):
            raise changed_meanwhile(path)
        sync_directory(os.path.dirname(path))


def create_file(
    path: str, data: bytes, like: os.stat_result, mode_mask: int = 0o7777, attributes_of: str | None = None
) -> None:
    """Write and sync a new file, with the owner and mode of `like` if the disk allows that.

    Only the mode bits in `mode_mask` are given. Extended attributes are copied from the file `attributes_of`.
    """
    from shutil import copystat

    with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        give_owner(path, like)
        if attributes_of and file_type(attributes_of):
            with ignoring(*NO_MODES):
                copystat(attributes_of, path)  # on Linux, and only there, this copies extended attributes and ACLs
        with ignoring(*NO_MODES):
            os.chmod(path, like.st_mode & mode_mask | stat.S_IWUSR)
        file.write(data)
        file.flush()
        sync_file(file.fileno())


@contextmanager
def staged_file(target: str, data: bytes, like: os.stat_result, mode_mask: int = 0o7777) -> Iterator[str]:
    """Write `data` to a temporary file beside `target`, read it back, and yield its path. Remove it afterwards."""
    path = os.path.join(os.path.dirname(target), TEMPORARY)
    try:
        create_file(path, data, like, mode_mask, attributes_of=target)
        require_stored(read_file(path), data, target)
        yield path
    finally:
        with suppress(OSError):  # if this fails, the next run removes the file
            remove_temporary(os.path.dirname(target))


def rename_new(temporary: str, path: str) -> None:
    """Rename a staged file, and refuse if the new name is taken.

    Windows checks that itself, but POSIX would overwrite.
    """
    if file_type(path):
        raise changed_meanwhile(path)
    retry_if_denied(partial(os.rename, temporary, path))


def require_durable(path: str, data: bytes | None) -> None:
    """Check that a file holds `data`, or is gone if that is None, and sync its directory to disk."""
    require_stored(read_file(path), data, path)
    sync_directory(os.path.dirname(path))


def effect_of_swap(path: str, temporary: str | None) -> Literal["none", "only deleted", "took place"]:
    """Tell from the disk whether a file's replacement by `temporary`, or its removal if that is None, took place."""
    if temporary and not file_type(path):
        return "only deleted"
    was_to_go = temporary or path  # the name that a swap takes away
    if file_type(was_to_go):
        return "none"
    return "took place"


def blank_line(size: int, codec: str) -> bytes:
    """Return a blank line of `size` bytes. As padding, it does no harm if a kill leaves it in the file."""
    characters = size // len(" ".encode(codec))
    if characters <= 0:
        return b""
    return "\n".rjust(characters).encode(codec)


def overwrite(file: BinaryIO, data: bytes, old_size: int) -> None:
    """Replace an open file's contents with `data`.

    One padded write covers all the old text, so a kill before the truncation leaves none of it.
    """
    file.seek(0)
    write_whole(file, data + blank_line(old_size - len(data), codec_of(data)))
    file.truncate(len(data))


def overwrite_or_restore(file: BinaryIO, path: str, old: bytes, new: bytes) -> None:
    """Overwrite an open file and read it back. If either step fails, write the old bytes again."""
    try:
        overwrite(file, new, len(old))
        require_stored(read_again(file)[: len(new)], new, path)  # another process may have appended since
    except FAILURES:
        overwrite(file, old, len(read_again(file)))
        raise


def append(path: str, data: bytes) -> int:
    """Append to a file as other writers do, and return the offset at which the bytes landed."""
    with open(path, "ab", buffering=0) as file:
        write_whole(file, data)
        sync_file(file.fileno())
        return file.tell() - len(data)


def grow_in_place(file: BinaryIO, path: str, old: bytes, new: bytes) -> None:
    """Rewrite a file to a longer text while others may be appending to it, and lose none of what they append.

    We first append padding, as they would. Later appends land behind the padding, so the bytes up to its end are
    ours to rewrite. Text that slipped in before the padding is kept.
    """
    padding_start = append(path, blank_line(len(new) - len(old), codec_of(new)))
    found = read_again(file)
    if not found.startswith(old):
        raise changed_meanwhile(path)
    data = new + found[len(old) : padding_start]
    file.seek(0)
    write_whole(file, data)
    require_stored(read_again(file)[: len(data)], data, path)


# ======================================================================================
# Writing: backups
# ======================================================================================


# A backup is called FILE.NUMBER.KIND. Only the kind "bak" is ever pruned. The others are:
#   forced     what --force replaced, and "restored" once undo has put that back
#   kept       the lines that left the archive and cannot be made again from the notes
#   late       what another process wrote while we replaced the file
BackupKind = Literal["bak", "forced", "restored", "kept", "late"]
WHOLE_FILES: tuple[BackupKind, ...] = ("bak", "forced", "restored", "late")
GITIGNORE = b"*\n"  # two clones would each commit a backup of the same name, and conflict


class Backup(NamedTuple):
    number: int
    kind: str
    path: str


def list_backups(folder_path: str, file: str) -> list[Backup]:
    """Return one file's backups, oldest first."""
    directory = os.path.join(folder_path, BACKUPS)
    if file_type(directory) != stat.S_IFDIR:
        return []
    backups = []
    for name in os.listdir(directory):
        if match := re.fullmatch(rf"{re.escape(file)}\.([0-9]+)\.([a-z]+)", name):
            backups.append(Backup(int(match[1]), match[2], os.path.join(directory, name)))
    return sorted(backups)


def newest_backup(folder_path: str, file: str, kinds: Container[str]) -> Backup | None:
    """Return a file's newest backup of these kinds, if any.

    Symlinks are skipped, since a clone could have planted them.
    """
    for backup in reversed(list_backups(folder_path, file)):
        if backup.kind in kinds and file_type(backup.path) == stat.S_IFREG:
            return backup
    return None


def archive_after_undo(folder: Folder) -> bytes | None:
    """Return what the archive's file should hold after an undo, or None to have no file.

    A file that we did not make stays. Our own gives way to what --force last replaced, unless that has been put
    back before.
    """
    if folder.has_foreign_archive:
        return folder.archive
    backup = newest_backup(folder.place.path, ARCHIVE, ("forced", "restored"))
    if backup and backup.kind == "forced":
        return read_file(backup.path)
    return None


def status_to_copy(folder: Folder, file: str) -> os.stat_result:
    """Return the status from which a file takes its owner and mode: its own or, if it is new, the index's.

    An undo may find neither. It then creates nothing but a file that it has from a backup, which gives the status.
    """
    if os.path.exists(folder.path(file)):
        return os.stat(folder.path(file))
    if folder.index is None and (backup := newest_backup(folder.place.path, file, WHOLE_FILES)):
        return os.stat(backup.path)
    return os.stat(folder.path(INDEX))


def create_private(path: str, data: bytes, like: os.stat_result) -> None:
    """Create a file that only its owner can read, by way of a temporary file, and read it back."""
    with errors_about(path), staged_file(path, data, like, mode_mask=0o600) as temporary:
        rename_new(temporary, path)
        require_durable(path, data)


def save_backup(folder: Folder, file: str, data: bytes, kind: BackupKind) -> str:
    """Save `data` as a file's next backup, and return its path. Create the backups' folder if it is missing."""
    directory = folder.path(BACKUPS)
    with suppress(FileExistsError):
        os.mkdir(directory, BACKUPS_MODE)
    give_owner(directory, os.stat(folder.place.path))
    gitignore = os.path.join(directory, ".gitignore")
    if not file_type(gitignore):
        create_private(gitignore, GITIGNORE, os.stat(directory))
    # A run that failed may have left this very backup: as the newest kept lines, or as the newest whole file.
    series = WHOLE_FILES
    if kind == "kept":
        series = ("kept",)
    newest = newest_backup(folder.place.path, file, series)
    if newest and newest.kind == kind and read_file(newest.path) == data:
        return newest.path
    number = 1 + max((backup.number for backup in list_backups(folder.place.path, file)), default=0)
    path = os.path.join(directory, f"{file}.{number:06}.{kind}")
    create_private(path, data, status_to_copy(folder, file))
    return path


def tidy_backups(folder: Folder, changes: list[Change]) -> None:
    """Delete each file's `.bak` backups but the first and the newest ten.

    Also rename a `.forced` backup, which holds what --force replaced, to `.restored` once undo has put it back.
    """
    for change in changes:
        backups = list_backups(folder.place.path, change.file)
        routine = [backup for backup in backups if backup.kind == "bak"]
        for backup in routine[1:-KEEP_BACKUPS]:
            retry_if_denied(partial(os.unlink, backup.path))
        for backup in backups:
            is_forced = backup.kind == "forced" and file_type(backup.path) == stat.S_IFREG
            if is_forced and read_file(backup.path) == change.new:
                retry_if_denied(partial(os.replace, backup.path, backup.path.removesuffix("forced") + "restored"))


# ======================================================================================
# Writing: all that differs between platforms
# ======================================================================================


# Both halves define the same functions. These three raise BlockingIOError if another process is in the way:
#   lock_directory     keeps other runs of this tool out, until the descriptor that it returns is closed
#   open_guarded       opens a file that we mean to change
#   keep_writers_off   holds other writers off that file if it can, and yields whether it does

if sys.platform == "win32":
    GENERIC_READ = 0x80000000
    GENERIC_WRITE = 0x40000000
    SHARE_NOTHING = 0
    SHARE_ALL_BUT_WRITE = 5
    OPEN_EXISTING = 3
    OPEN_OR_CREATE = 4
    DELETE_ON_CLOSE = 0x04000000
    FOLLOW_NO_SYMLINK = 0x00200000
    SHARING_VIOLATION = 32
    # The backups' folder inherits its rights. From Python 3.12.4, 0o700 would give it to its owner alone, and in an
    # administrator's terminal that is not the user.
    BACKUPS_MODE = 0o777

    def open_unshared(path: str, access: int, sharing: int, creation: int, flags: int) -> int:
        """Open a file through the Windows API, and return a descriptor.

        Python's `open` always lets other writers in.
        """
        import ctypes
        import msvcrt
        from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

        open_handle = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        open_handle.argtypes = [LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE]
        open_handle.restype = HANDLE
        handle = open_handle(path, access, sharing, None, creation, flags, None)
        if handle != HANDLE(-1).value:
            return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
        code = ctypes.get_last_error()
        if code == SHARING_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, "another program has it open", path)
        raise OSError(0, ctypes.FormatError(code), path, code)

    def lock_directory(directory: str) -> int:
        """Lock a directory by holding its lock file open, and return the descriptor.

        The lock is the open handle, so a lock file that was left behind is simply taken over.
        """
        path = os.path.join(directory, LOCK_FILE)
        flags = DELETE_ON_CLOSE | FOLLOW_NO_SYMLINK  # or a symlink of that name would get its target deleted
        return retry_if_denied(partial(open_unshared, path, GENERIC_WRITE, SHARE_NOTHING, OPEN_OR_CREATE, flags))

    def open_guarded(path: str, mode: Literal["rb", "r+b"]) -> BinaryIO:
        """Open a file so that no other process can write to it, waiting briefly if one has it open."""
        access = GENERIC_READ
        if mode == "r+b":
            access |= GENERIC_WRITE
        attempt = partial(open_unshared, path, access, SHARE_ALL_BUT_WRITE, OPEN_EXISTING, 0)
        return open(keep_trying(attempt, BlockingIOError, BUSY_WAIT), mode, buffering=0)

    @contextmanager
    def keep_writers_off(file: BinaryIO) -> Iterator[bool]:
        """Yield True, and do nothing: on Windows, `open_guarded` already keeps other writers out."""
        yield True

    def must_write_in_place(file: str, old: os.stat_result, new: os.stat_result) -> bool:
        """Return True, as every file is written in place on Windows.

        Windows swaps a file only if nobody has it open, not even we, so a last write to the old file would be lost.
        """
        return True

    def give_owner(path: str, like: os.stat_result) -> None:
        """Do nothing: on Windows, a new file takes its rights from the folder."""

    def sync_file(descriptor: int) -> None:
        os.fsync(descriptor)

    def sync_directory(directory: str) -> None:
        """Do nothing: Windows cannot open a directory in order to sync it."""

else:
    import fcntl

    MOUNT_TABLE = "/proc/self/mountinfo"  # on Linux
    SMB = ("cifs", "smb3")  # as the mount table calls them
    NFS = ("nfs", "nfs4")
    BACKUPS_MODE = 0o700
    NO_LOCKS = (errno.EISDIR, errno.ENOLCK, errno.EOPNOTSUPP, *UNSUPPORTED)  # an SMB share on macOS says the first

    def lock_directory(directory: str) -> int:
        """Lock the directory itself, and return the descriptor that holds the lock. No file is left behind."""
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if error.errno in NO_LOCKS:
                raise ReachError(
                    f"the disk of {directory} cannot lock a directory, as an SMB share on macOS cannot, so nothing "
                    "was written; run this on the machine that has the disk, or keep the folder on a local one"
                ) from error
            raise
        return descriptor

    def open_guarded(path: str, mode: Literal["rb", "r+b"]) -> BinaryIO:
        """Open a file unbuffered. On POSIX, it is `keep_writers_off` that guards it."""
        return open(path, mode, buffering=0)

    @contextmanager
    def keep_writers_off(file: BinaryIO) -> Iterator[bool]:
        """Hold other writers off an open file by a lease, and yield whether there is one."""
        alone = keep_trying(partial(take_lease, file), BlockingIOError, BUSY_WAIT)
        try:
            yield alone
        finally:
            if alone and sys.platform == "linux":
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def take_lease(file: BinaryIO) -> bool:
        """Try to take a lease on a file, which makes other writers wait, and return whether that worked.

        Only Linux has leases, and grants one only to the file's owner. Raises BlockingIOError if another process
        has the file open.
        """
        if sys.platform != "linux":
            return False
        import signal

        # NFS and SMB say "busy" of any file that the server has not delegated, so there a lease tells nothing.
        if disk_type(os.fstat(file.fileno())) in NFS + SMB:
            return False
        lease_type = fcntl.F_RDLCK
        if file.writable():
            lease_type = fcntl.F_WRLCK
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the default signal would kill us
            fcntl.fcntl(file, fcntl.F_SETLEASE, lease_type)
        except BlockingIOError:
            raise
        except OSError:
            return False
        return True

    def disk_type(status: os.stat_result) -> str | None:
        """Return the type of the file system that a file is on, such as "nfs4", or None if no mount table says."""
        mount = rb"(?m)^\d+ \d+ %d:%d .* - (\S+) " % (os.major(status.st_dev), os.minor(status.st_dev))
        with suppress(OSError), open(MOUNT_TABLE, "rb") as mounts:
            if found := re.search(mount, mounts.read()):
                return os.fsdecode(found[1])
        return None

    def must_write_in_place(file: str, old: os.stat_result, new: os.stat_result) -> bool:
        """Tell whether a file must be rewritten in place, because a rename over it would lose something."""
        if disk_type(old) in SMB:  # on SMB, a rename over a file that anyone has open deletes it, and then fails
            return True
        # A rename would part the index from its hard links, or from a mode or owner that the new file lacks.
        is_alike = (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)
        return file == INDEX and (old.st_nlink > 1 or not is_alike)

    def give_owner(path: str, like: os.stat_result) -> None:
        """Give a file the owner and group of `like`, if the disk and our rights allow that."""
        with ignoring(*NO_MODES):
            os.chown(path, like.st_uid, like.st_gid, follow_symlinks=False)

    def sync_file(descriptor: int) -> None:
        os.fsync(descriptor)
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
            with ignoring(*UNSUPPORTED):
                fcntl.fcntl(descriptor, full_sync)

    def sync_directory(directory: str) -> None:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            with ignoring(*UNSUPPORTED):
                sync_file(descriptor)
        finally:
            os.close(descriptor)


# ======================================================================================
# Errors, retries and counting
# Nothing from here on changes the disk.
# ======================================================================================

FAILURES = (ReachError, OSError, MemoryError)
ADVICE_BY_ERRNO = {
    errno.EACCES: "check its owner and permissions, close any program that has it open, and run again",
    errno.EPERM: "check its owner, and that it is not locked against changes, and run again",
    errno.ENOSPC: "free some space on that disk and run again",
    errno.EDQUOT: "free some space within your quota and run again",
    errno.ENOENT: "it was moved or deleted meanwhile, so run again",
    errno.EMFILE: "raise the limit on open files and run again",
}


def cause_of(error: BaseException) -> str:
    """Put one of FAILURES into words: what went wrong, and what to do."""
    if isinstance(error, MemoryError):
        return "out of memory; free some and run again"
    if isinstance(error, OSError):
        advice = ADVICE_BY_ERRNO.get(error.errno or 0, "check that file and its disk, and run again")
        return f"{error.strerror or error}; {advice}"
    return str(error)


def error_text(error: BaseException) -> str:
    """Put a failure into words as `cause_of` does, after the name of the file that failed if that is known."""
    if isinstance(error, OSError) and isinstance(error.filename, str):
        return f"{error.filename}: {cause_of(error)}"
    return cause_of(error)


def outcome_text(outcome: Outcome) -> str:
    """Say whether a failed run changed this file, and where its backup is."""
    name = os.path.basename(outcome.file)
    if outcome.backup and outcome.action == "update" and not os.path.lexists(outcome.file):
        return f"{name} is MISSING: copy {outcome.backup} to it"
    if not outcome.changed:
        return f"{name} was not changed"
    if outcome.backup:
        return f"{name} was changed (backup: {outcome.backup})"
    return f"{name} was changed"


@contextmanager
def as_reach_errors() -> Iterator[None]:
    """Turn an OS error or a lack of memory in the enclosed block into a ReachError."""
    try:
        yield
    except (OSError, MemoryError) as error:
        raise ReachError(error_text(error)) from error


@contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    """Suppress an OSError in the enclosed block if it has one of these error numbers."""
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


@contextmanager
def errors_about(path: str) -> Iterator[None]:
    """Make any OS error in the enclosed block name this file. Many errors name none, or only a temporary file."""
    try:
        yield
    except OSError as error:
        error.filename = path
        raise


def keep_trying(attempt: Callable[[], T], busy: type[OSError], patience: float) -> T:
    """Repeat an attempt for as long as it raises `busy`, but for `patience` seconds at most."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with suppress(busy):
            return attempt()
        time.sleep(0.002)
    return attempt()


def retry_if_denied(attempt: Callable[[], T]) -> T:
    """Call `attempt` and, on Windows, retry it briefly if access is denied.

    Windows denies access for as long as another program, such as a virus scanner, holds the file.
    """
    patience = 0.0
    if sys.platform == "win32":
        patience = BUSY_WAIT
    return keep_trying(attempt, PermissionError, patience)


def counted(number: int, one: str, many: str | None = None) -> str:
    """Return a number with its noun, as in "1 note" or "1,207 notes".

    Give the plural as `many` where an s will not do.
    """
    if number == 1:
        return f"1 {one}"
    return f"{number:,} {many or one + 's'}"


def group_by(key: Callable[[T], str], items: Iterable[T]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


# ======================================================================================
# Reading a folder
# ======================================================================================


# A FIFO must not block the open, and Windows must not translate line ends.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
JUNCTION_TAG = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT, which `stat` has only on Windows
LONG_PATH_PREFIX = "\\\\?\\"  # as in \\?\C:\notes and \\?\UNC\server\share
GARBLED = "[\0\udc80-\udcff]"  # a NUL, or a byte that is not UTF-8, as "surrogateescape" keeps it
ANY_PROJECTS_FOLDER = r"(?:^|[/\\])projects[/\\][-\w]+[/\\]memory$"
CONFLICT_COPY = re.compile(r"""(?x)
      (?i: \.sync-conflict- | \( [^()/]* conflicted[ ]copy ) [^/]* $    # a (Mac's conflicted copy).md
    | ^ (?: MEMORY | memory-archive-index )
      (?: [ ] \d\d? | [ ]? \( \d\d? \)                                  # MEMORY 2.md
        | - (?: DESKTOP | LAPTOP ) - [A-Z0-9]{7,8} (?: -\d+ )?          # OneDrive adds the computer's name
      ) \.md $
""")


def read_start(path: str, limit: int) -> tuple[bytes, int]:
    """Return up to `limit` bytes of a regular file, and the file's whole size."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ReachError(f"{os.path.basename(path)} is not a regular file; put one in its place")
        wanted = min(status.st_size, limit)
        data = b""
        while len(data) < wanted and (more := os.read(descriptor, wanted - len(data))):
            data += more
        return data, status.st_size
    finally:
        os.close(descriptor)


def read_file(path: str) -> bytes | None:
    """Return a file's bytes, or None if there is no such file. Refuse a file over MAX_FILE."""
    with suppress(FileNotFoundError), errors_about(path):
        if os.stat(path).st_size > MAX_FILE:
            raise ReachError(f"{os.path.basename(path)} is over the size limit of {MAX_FILE // MIB} MiB; split it")
        data, _ = retry_if_denied(partial(read_start, path, MAX_FILE))
        return data
    return None


def first_garbled_line(data: bytes) -> int | None:
    """Return the number of the first line that is not UTF-8 text, if any. A NUL counts, as the sign of UTF-16."""
    text = data.decode("utf-8", "surrogateescape")
    if garbled := re.search(GARBLED, text):
        return text.count("\n", 0, garbled.start()) + 1
    return None


def from_disk(name: str) -> str:
    """Convert a file name from the OS to how a text would spell it: read as UTF-8, whatever the locale says."""
    return os.fsencode(name).decode("utf-8", sys.getfilesystemencodeerrors())


def to_disk(name: str) -> str:
    """Convert a file name as a text spells it to the form that the OS takes. This reverses `from_disk`."""
    if name.isascii():  # a shortcut: nearly all names are ASCII, and this runs for every read
        return name
    return os.fsdecode(name.encode("utf-8", sys.getfilesystemencodeerrors()))


def path_of(folder: str, name: str) -> str:
    """Join a folder's path and a file's name as a text spells it."""
    return os.path.join(folder, to_disk(name))


def is_link(path: str) -> bool:
    """Tell whether a path is a symlink or, on Windows, a junction. This file calls both a symlink."""
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return False
    return stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", None) == JUNCTION_TAG


def link_target(link: str) -> str:
    """Return the path that a symlink holds, without the prefix that Windows puts before an absolute one."""
    target = os.readlink(link)
    if target.startswith(LONG_PATH_PREFIX + "UNC\\"):
        return "\\" + target.removeprefix(LONG_PATH_PREFIX + "UNC")
    return target.removeprefix(LONG_PATH_PREFIX)


def is_real_directory(entry: os.DirEntry[str]) -> bool:
    """Tell whether a directory's entry is a directory, and no symlink to one."""
    return entry.is_dir(follow_symlinks=False) and not is_link(entry.path)


def file_type(path: str, follow_symlinks: bool = False) -> int | None:
    """Return a path's stat.S_IF* type, or None if there is no file.

    Unlike `os.path.exists`, this hides no I/O error.
    """
    with ignoring(errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
        found_type = stat.S_IFMT(os.stat(path, follow_symlinks=follow_symlinks).st_mode)
        if found_type == stat.S_IFDIR and not follow_symlinks and is_link(path):
            return stat.S_IFLNK
        return found_type
    return None


def may_have_type(wanted_type: int, path: str) -> bool:
    """Tell whether a path leads to this type of file. On an I/O error say yes, so that reading it reports the error."""
    try:
        return file_type(path, follow_symlinks=True) == wanted_type
    except OSError:
        return True


def path_and_parents(path: str) -> Iterator[str]:
    """Yield a path, and then each directory above it."""
    yield path
    while path != os.path.dirname(path):
        path = os.path.dirname(path)
        yield path


def entries_below(top: str, most_directories: int, follow_symlinks: bool) -> Iterator[os.DirEntry[str]]:
    """Yield the entries of a directory and of those below it, the nearest first. What cannot be listed is skipped.

    Unlike `os.walk`, this does not recurse, and enters no directory twice, so depth and loops do no harm.
    """
    queue = [top]
    visited: set[str] = set()
    for directory in queue:  # the queue grows meanwhile
        key = identity(directory)
        if key in visited:
            continue
        if len(visited) == most_directories:
            return
        visited.add(key)
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                yield entry
                with suppress(OSError):
                    if is_real_directory(entry) or (follow_symlinks and entry.is_dir()):
                        queue.append(entry.path)


def lies_in(path: str, directory: str) -> bool:
    """Tell whether a path is this directory or lies below it. Only their spelling counts, not symlinks."""
    return path == directory or path.startswith(os.path.join(directory, ""))


def really_lies_below(path: str, directory: str) -> bool:
    """Tell whether a path's real location is inside a directory, and is not that directory itself."""
    real_path = real_path_of(path)
    real_directory = real_path_of(directory)
    return real_path != real_directory and lies_in(real_path, real_directory)


def real_path_of(path: str) -> str:
    """Return a path with its symlinks resolved.

    A chain that is too long for Python, and for any OS, is left unresolved.
    """
    try:
        return os.path.realpath(path)
    except RecursionError:
        return os.path.abspath(path)


def dangling_link(path: str) -> str | None:
    """Return the symlink in a path, at its end or on the way there, whose target is missing. None if there is none."""
    deepest = next(filter(os.path.lexists, path_and_parents(path)), path)
    with suppress(OSError):  # a target that we may not look at is not missing
        if is_link(deepest) and file_type(deepest, follow_symlinks=True) is None:
            return deepest
    return None


def identity(path: str) -> str:
    """Return a key that is the same for all paths to one file: its device and inode, or else the path itself.

    Paths can differ by a symlink, a second mount, or a disk that ignores case.
    """
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if status.st_ino:  # some network disks give every file the number 0
            return f"{status.st_dev}:{status.st_ino}"
    return path


def same_file(one: str, other: str) -> bool:
    """Tell whether two paths lead to the same file or directory."""
    return identity(one) == identity(other)


def expand_home(path: str) -> str:
    if path.startswith(("~/", "~\\")):
        return os.path.expanduser("~/" + path[2:])
    return path


def usable_path(path: str) -> str:
    """Return the text unchanged if it can be a path.

    Refuse it if it is empty, too long, or has a NUL or a lone surrogate.
    """
    with suppress(UnicodeError):
        if 0 < len(path) <= MAX_PATH and b"\0" not in os.fsencode(path):
            return path
    raise ReachError(f"{path!r:.200} is not a path; give a memory folder")


def parent_name(path: str) -> str:
    return os.path.basename(os.path.dirname(path))


def require_depth_within_limit(directory: str) -> None:
    """Refuse a subfolder, given by its path from the memory folder with a final slash, that lies too deep."""
    if directory.count("/") > MAX_DEPTH:
        raise ReachError(f"subfolders go past the depth limit of {MAX_DEPTH}; is this a memory folder?")


def markdown_files(root: str, directory: str, unread: set[Problem]) -> Iterator[str]:
    """Yield the path from `root` of each .md file in `directory` and below it, skipping dot-names.

    A subfolder that cannot be listed is added to `unread`.
    """
    require_depth_within_limit(directory)
    try:
        with os.scandir(path_of(root, directory)) as entries:
            for entry in entries:
                path = directory + from_disk(entry.name)
                if entry.name.startswith("."):
                    continue
                if is_real_directory(entry):
                    yield from markdown_files(root, path + "/", unread)
                elif is_markdown(path) and (
                    entry.is_file(follow_symlinks=False) or may_have_type(stat.S_IFREG, entry.path)
                ):
                    yield path
    except OSError as error:
        if not directory:
            raise
        unread.add(Problem(os.path.join(root, directory), f"cannot be read: {cause_of(error)}"))


def list_folder(root: str, unread: set[Problem]) -> tuple[list[str], list[str]]:
    """Return a folder's notes, and the sync tools' conflict copies, by their paths from the folder.

    No other function decides what is a note.
    """
    paths = list(islice(markdown_files(root, "", unread), MAX_NOTES + 3))  # a wrong folder can be a whole disk
    for own in INDEX, ARCHIVE:
        if own in paths:
            paths.remove(own)
        elif file_type(os.path.join(root, own)):  # where the disk ignores case, `memory.md` is the index
            paths = [path for path in paths if path.lower() != own.lower()]
    if len(paths) > MAX_NOTES:
        raise ReachError(f"it holds more than the limit of {MAX_NOTES:,} notes; is this a memory folder?")
    conflict_copies = set(filter(CONFLICT_COPY.search, paths))
    notes = [path for path in paths if path not in conflict_copies]
    return sorted(notes), sorted(conflict_copies)


def untrusted_links(folder: str, names: Iterable[str]) -> list[str]:
    """Return the names that are symlinks, unless the folder is the user's own.

    A clone or a zip file can bring a memory folder, with links in it to any file of the user's.
    """
    links = [name for name in names if is_link(path_of(folder, name))]
    if links and is_users_own(folder):
        return []
    return links


class Folder:
    """A memory folder as read from disk: its index, its archive, and each note's frontmatter.

    The links in a note are read only when they are asked for.
    """

    def __init__(self, place: Place, unit: Unit) -> None:
        if unit not in OTHER_UNIT:
            raise ReachError(f"the unit is 'bytes' or 'chars', not {unit!r}")
        self.place = place
        self.unit = unit
        self.loader: Loader = place.loader or "project"
        self.real_path = real_path_of(place.path)
        self.sizes: dict[str, int] = {}
        self.garbled: dict[str, int] = {}  # by note, the number of its first line that is not UTF-8
        self.unread: set[Problem] = set()
        self.named_in = cache(self._named_in)  # cached, as each walk asks about the same texts again
        self.named_by_note = cache(self._named_by_note)
        self._prefix = os.path.join(place.path, "")
        notes, self.conflict_copies = list_folder(place.path, self.unread)
        self.notes = {name: self._read_frontmatter(name) for name in notes}
        self.titles = {
            name: loose_form(field_text(field_in(frontmatter, "name"))) for name, frontmatter in self.notes.items()
        }
        self.own_names = {"memory", *map(from_disk, filter(None, [os.path.basename(self.real_path), place.subagent]))}
        self.catalog = Catalog(self.titles, cache(self._is_own_directory))
        self.prefilter = Prefilter(self.titles)
        self.archive = None
        if may_have_type(stat.S_IFREG, self.path(ARCHIVE)):
            self.archive = read_file(self.path(ARCHIVE))
        self.has_foreign_archive = self.archive is not None and not is_ours(self.archive)
        self.index = read_file(self.path(INDEX))  # last, to give other writers the least time to outdate it
        self.load = self.load_of(self.index, unit)
        self.at_step_one = self.named_in(self.load.loaded)

    @cached_property
    def descriptions(self) -> dict[str, str]:
        return describe_notes(self)

    @cached_property
    def archive_lines(self) -> list[ArchiveLine]:
        """The lines of our archive, each labelled as written by this tool or by someone else."""
        return label_lines(self)

    @cached_property
    def load_by_chars(self) -> LoadedIndex:
        """The index as the client really loads it, counted in characters whatever this run's unit."""
        return client_load(self, self.index, self.load)

    @cached_property
    def may_be_no_index(self) -> bool:
        """Whether MEMORY.md may be something else, such as ciphertext, that our line would break.

        A text that has our line already is kept up. The harm, if any, is done, and only an undo ends it.
        """
        if has_our_line(self.index) and is_text(self.index):
            return False
        return not is_plainly_an_index(self)

    @cached_property
    def linked_notes(self) -> set[str]:
        """The notes that are symlinks."""
        return {name for name in self.notes if is_link(self.path(name))}

    @cached_property
    def unquoted(self) -> set[str]:
        """The notes that are untrusted symlinks. They are read for their links, and never quoted."""
        return set(untrusted_links(self.place.path, self.linked_notes))

    @cached_property
    def untrusted_target(self) -> str | None:
        """The file that the index leads to, if the index is an untrusted symlink."""
        if untrusted_links(self.place.path, [INDEX]):
            return real_path_of(self.path(INDEX))
        return None

    def path(self, name: str) -> str:
        return self._prefix + to_disk(name)

    def load_of(self, index: bytes | None, unit: Unit) -> LoadedIndex:
        """Work out what would load of these index bytes, in the way that this folder's index is loaded."""
        return load_index(index or b"", unit, self.loader)

    def load_as_auto_memory(self, index: bytes | None, unit: Unit) -> LoadedIndex:
        """Load an index as auto memory, even if only an import loads it here.

        Every archive is planned this way. Another machine, or a project that we do not know, may cut this index.
        """
        if self.loader == "import":
            return load_index(index or b"", unit, "project")
        return self.load_of(index, unit)

    def reach(self) -> Reach:
        """Count the buried notes and the index lines past the cut, with the two files as they are on disk."""
        return self.reach_with(self.load, self.archive)

    def reach_with(self, load: LoadedIndex, archive: bytes | None) -> Reach:
        """Count the notes that would be buried, and the index lines past the cut, with this index and this archive."""
        buried = self.notes.keys() - walk(self, load, archive, REACH).keys()
        return Reach(len(buried), load.size.lines_past_cut, len(self.naming_no_note(load.lines_in("past-cut"))))

    def naming_no_note(self, lines: Iterable[IndexPart]) -> list[IndexPart]:
        """Return the index lines that name no note. If such a line does not load, no archive makes up for it."""
        return [line for line in lines if not self.named_in(line.text)]

    def read(self, name: str) -> bytes:
        """Return a note's first MAX_SCAN bytes.

        A note that cannot be read counts as empty. It is added to `unread`, unless it is an untrusted symlink.
        """
        try:
            data, self.sizes[name] = read_start(self.path(name), MAX_SCAN)
        except (OSError, ReachError) as error:
            if not untrusted_links(self.place.path, [name]):  # such a link must not hold up the other notes
                self.unread.add(Problem(self.path(name), f"cannot be read: {cause_of(error)}"))
            return b""
        return data

    def scan(self, data: bytes, source: str) -> Iterable[Candidates]:
        """For each name in these bytes of the file `source`, yield the files that it may mean."""
        text = self.prefilter.keep(as_utf8(data)).decode("utf-8", "replace")
        return self.catalog.scan(text, source.removesuffix(base_name(source)))

    def named_in_bytes(self, data: bytes, source: str) -> set[str]:
        """Return the notes, and the archive, that these bytes of `source` name.

        A name that fits two files names neither.
        """
        return {candidates[0] for candidates in self.scan(data, source) if len(candidates) == 1} - {INDEX}

    def _named_in(self, text: str) -> set[str]:
        """Return the files that a text of the index or of the archive names."""
        return self.named_in_bytes(text.encode(), INDEX)

    def _named_by_note(self, note: str) -> set[str]:
        return self.named_in_bytes(self.read(note), note)

    def named_by(self, source: str, archive: bytes | None) -> set[str]:
        """Return the files that `source`, a note or the archive, names.

        The archive is passed as bytes, because a plan asks about an archive that is not written yet.
        """
        if source == ARCHIVE:
            return self.named_in(decode(archive or b""))
        return self.named_by_note(source)

    def worth_a_scan(self, sources: list[str], routed: Container[str]) -> list[str]:
        """Return the sources to scan: all of them or, if they are many, those that may name a note not yet `routed`."""
        if len(sources) <= MAX_LINES + len(self.notes) // 10:  # so few are scanned faster than a prefilter is built
            return sources
        unrouted = Prefilter({name: title for name, title in self.titles.items() if name not in routed})
        return [source for source in sources if source == ARCHIVE or unrouted.passes(as_utf8(self.read(source)))]

    def _read_frontmatter(self, name: str) -> str:
        """Read a note and return its frontmatter. Every note passes here once, so bad encoding is recorded here too."""
        data = self.read(name)
        text = decode(data)
        is_suspect = "\ufffd" in text or "\0" in text
        is_whole = len(data) < MAX_SCAN  # a note that was cut short may end in mid-character
        if is_suspect and is_whole and (line := first_garbled_line(as_utf8(data))):
            self.garbled[name] = line
        frontmatter, _ = self.split(name, text)
        return frontmatter

    def split(self, note: str, text: str) -> tuple[str, str]:
        """Split a note's text into frontmatter and body.

        If the note is a link to the index, our line is left out, or each run would change the note's entry.
        """
        if POINTER_LINK in text and same_file(self.path(note), self.path(INDEX)):
            text = without_our_lines(text)
        return split_frontmatter(text)

    def _is_own_directory(self, written: str) -> bool:
        """Tell whether a directory that a text spells, such as `~/x/memory`, means this folder. In doubt it does.

        Folders are copied and synced, so a path in a note is often the one that it had elsewhere. The answer never
        depends on the path by which we came here, or two routes would plan two archives.
        """
        path = expand_home(to_disk(written))
        # On Windows, looking up a path of the other kind could contact another machine.
        is_local = not written.startswith("//") and "\\" not in written
        if is_local and os.path.isabs(path) and same_file(path, self.real_path):
            return True
        if base_name(written) not in self.own_names:
            return False
        if parent_name(written) in ("", ".", "..", parent_name(self.real_path)):
            return True
        if written.startswith("../"):
            return False
        if re.search(ANY_PROJECTS_FOLDER, written) and re.search(ANY_PROJECTS_FOLDER, self.real_path):
            return False  # it is another project's folder
        path = os.path.join(self.real_path, path)
        return not is_local or not os.path.isdir(path) or same_file(path, self.real_path)


# ======================================================================================
# A note's frontmatter (pure): read line by line, since many real notes are not valid YAML
# ======================================================================================


OPENING_LINES = 12  # how many lines of a body to search for a description
FRONTMATTER_OPENING = re.compile(r"""(?x)
    (?P<above>
        (?: \s                                # blank lines,
          | <!-- (?: (?!-->) [\s\S] )* -->    # comments,
          | \# .* \n                          # and titles in either style
          | \w .* \n =+ \n
        )*
    )
    --- [ \t]* (?=\n)
""")
FIELD_VALUE = r"""
    (   .*                                    # a value goes on
        (?: \n+ [ \t] .*                      # in indented lines,
          | \n (?! [\w-]+: | \# ) .+          # and in lines right below that open no other field
        )*
    )
"""
FIELD_LINES = r"(?:\n(?:[\w-]+:|[ \t]).*)*"  # fields and indented lines: all that unclosed frontmatter takes in
SINGLE_QUOTED = r"'((?:[^']|'')*)'(?: #.*)?"  # 'it''s' # remark
DOUBLE_QUOTED = r'"((?:[^"\\]|\\.)*)"(?: #.*)?'  # "say \"go\"" # remark
ESCAPE = r"""(?ax) \\ (?:
      (?P<code> x[\da-fA-F]{2} | u[\da-fA-F]{4} | U00(?:0[\da-fA-F]|10)[\da-fA-F]{4} )
    | (?P<blank> [ nrt] )
    | (?P<itself> ["\\/] )
)"""

MERE_MARKUP = r"""(?x)
      [-=*_|:\s]*                             # a rule, as in |---|,
    | (?: ``` | ~~~ ) [\w`~]*                 # a fence, as in ```sh,
    | <!-- (?: (?!-->) . )* -->               # or one comment
"""


def split_frontmatter(note: str) -> tuple[str, str]:
    """Return a note's frontmatter and the start of its body.

    The frontmatter begins with the line end before its first field.
    """
    text = with_unix_newlines(note[:MAX_FRONTMATTER])
    opening = FRONTMATTER_OPENING.match(text)
    if not opening:
        return "", text
    rest = text[opening.end() :]
    if opening["above"].strip() and not re.match(r"\n+[\w-]+:", rest):
        return "", text  # the `---` is a rule under a title, not frontmatter
    frontmatter, closing, body = rest.partition("\n---")
    if closing:
        return frontmatter, opening["above"] + body
    body = re.sub(FIELD_LINES, "", rest, count=1)
    return rest.removesuffix(body), opening["above"] + body


def escaped_character(escape: re.Match[str]) -> str:
    """Return the character that a backslash escape in a double-quoted value stands for."""
    if escape["code"]:
        return chr(int(escape["code"][1:], 16))
    if escape["blank"]:
        return " "
    return escape["itself"]


def single_spaced(text: str) -> str:
    return " ".join(text.split())


def field_text(value: str) -> str:
    """Return a frontmatter value as plain text on one line.

    Quotes are removed only if the whole value is cleanly quoted.
    """
    value = single_spaced(value)
    if not value.startswith((">", "|", "'", '"')):
        return value
    if quoted := re.fullmatch(SINGLE_QUOTED, value):
        return quoted[1].replace("''", "'")
    if quoted := re.fullmatch(DOUBLE_QUOTED, value):
        unescaped = re.sub(ESCAPE, escaped_character, quoted[1])
        pairs_joined = unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return pairs_joined.strip()
    return re.sub(r"^[>|][-+\d]{0,2}(?: |$)", "", value)  # the mark of a folded value, as in >-


def opening_lines(body: str) -> list[str]:
    """Return the first lines of a note's body that are more than markup, without their heading marks."""
    lines = []
    for line in body.split("\n", 4 * OPENING_LINES)[: 4 * OPENING_LINES]:
        words = re.sub(r"^#+(?: |$)", "", single_spaced(line))
        if not re.fullmatch(MERE_MARKUP, words):
            lines.append(words[: 2 * MAX_DESCRIPTION])
    return lines[:OPENING_LINES]


def field_in(frontmatter: str, key: str) -> str:
    """Return a frontmatter field's value as it is written, or "" if the note lacks that field."""
    field = re.search(rf"(?ix) \n {key}: {FIELD_VALUE}", frontmatter)
    if not field and key in ("type", "modified"):  # these may stand under metadata:, on a line or in {braces}
        field = re.search(rf"(?i)(?<![\w-]){key}:([^,}}\n]*)", field_in(frontmatter, "metadata"))
    if field:
        return field[1]
    return ""


# ======================================================================================
# Names and links: which files a text names
# ======================================================================================


# The grammar. `Catalog.scan` applies these in order, and nothing reaches over a line end.
# Latin, Greek and Cyrillic put spaces between words. A letter of any other script may touch a name.
SPACED = r"0-9A-Za-z_\xc0-\u052f\u1e00-\u1eff"
LETTERS = r"\w\u0300-\u036f\u0900-\u0963\u0966-\u0e4e"  # of any script, with the accents and vowel signs that \w lacks
URL_CHARACTER = rf"[{LETTERS}!#$%&*+,\-./:;=?@\\^{{}}~]"
# A closing bracket ends a URL, unless the URL opened it. `re` needs memory for each turn of a group, hence the bound.
URL = rf"://(?:{URL_CHARACTER}+|[(\[]{URL_CHARACTER}*[)\]]?){{0,999}}"
WIKILINK = re.compile(r"\[\[([^][\n]{1,1000})\]\]")  # [[stem#heading|alias]]
NAME_START = rf"(?<![-{SPACED}])"
LINK_TARGET = re.compile(r"""(?x)
    \]\( [ ]* (?![ ]) <?                    # as in [text](<my note.md#why> "title")
    ( [^][()<>\n"'`:*]*? \.[mM][dD] )       # all of this is one name, spaces and all
    (?= [)>\#:\s] )
""")
MARKUP = ("**", "~~", "-->", "->", "<--", "<-")  # bold, struck out, and arrows
STAR_EMPHASIS = re.compile(rf"""(?x)
    \* (?<! [{SPACED}*/] \* )               # as in *see a.md*, but not the globs a_* or sub/*
    ( [^\s*.] (?: [^*\n]* [^\s*] )? )       # nor *.md
    \*
""")
UNDERSCORED = re.compile(rf"""(?mx)
    _ (?<! [{SPACED}`/] _ ) _* (?=[^\s_])               # as in _see a_note.md_
    (?P<phrase> .*? )
    (?: (?P<closing> (?<![\s_]) _+ (?! [\w`] | \.\w ) | (?<=\.md) _ (?![{SPACED}]) )
      | (?<![{LETTERS}]) (?=_) | $                      # it always matches, so that no text is searched twice
    )
""")
WORD_CHARACTER = rf"[-{LETTERS}./\\%~*?{{}}#]"  # letters, and the punctuation of paths, anchors and globs
WORD = re.compile(rf"{WORD_CHARACTER}+")
BATCH_OF_WORDS = re.compile(rf"(?s).{{1,50000}}{WORD_CHARACTER}*")
SIGN_OF_NAME = re.compile(r"[-_%]|\.[mM][dD]")  # a word without any of these names no note
BREAK_IN_WORD = rf"""(?x)
      [^\0-\x7f{SPACED}]+                   # another script
    | (?<=\.md) (?: / | -- )                # a.md/b.md
    | \.\.\.                                # see...a.md
"""
ESCAPED_UNDERSCORE = r"(?<!\\)\\+_"  # as in no\_push
SEPARATOR = re.compile(r"[-_][^\W_]")  # as in no_push or no-push

Candidates = Sequence[str]  # the files that fit a name best; more than one is a tie
NameFold = Callable[[str], str]  # maps names that differ only in case, say, to one form


def nfc(name: str) -> str:
    """Return a name in Unicode's composed form, NFC. Text that is too long for a name is returned as it is."""
    if len(name) > MAX_NAME:  # to sort a run of accents takes quadratic time
        return name
    return normalize("NFC", name)


def caseless(name: str) -> str:
    """Return a name in lower case and NFC, for comparison."""
    if name.isascii():
        return name.lower()
    return nfc(name).replace("\u0130", "i").lower()  # Turkish İ, which `lower` would turn into two characters


def loose_form(name: str) -> str:
    """Return a name in lower case, with `_` for each `-` and space, for comparison."""
    return caseless(name).replace("-", "_").replace(" ", "_")


def is_markdown(name: str) -> bool:
    return name[-3:].lower() == ".md"


def stem_of(name: str) -> str:
    if is_markdown(name):
        return name[:-3]
    return name


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def as_path(written: str) -> str:
    """Turn a name as Markdown spells it into a path: backslashes become slashes, and percent escapes are decoded."""
    path = written.replace("\\", "/")
    if "%" not in path or not re.search("%[0-9A-Fa-f]{2}", path):  # so that a text such as "50%" costs no import
        return path
    from urllib.parse import unquote

    return unquote(path, errors="surrogateescape")


def wikilink_stems(link: str) -> list[str]:
    """Return the stems that a wikilink may ask for: first as written, and then without its `#heading`."""
    name = link.partition("|")[0].rstrip("\\").replace("\\", "/")
    if "#" not in name:
        return [stem_of(name.strip())]
    readings = [name, name.rpartition("#")[0], name.partition("#")[0]]
    return [stem_of(reading.strip()) for reading in readings]


def has_several_words(stem: str) -> bool:
    """Tell whether a stem joins several words. True of `no_push` and `no-push`, but not of `deploy` or `2026-01-02`."""
    words = base_name(stem).strip("-_")
    return bool(SEPARATOR.search(words)) and words.strip("-_0123456789") != ""


def possible_names(prose: str) -> Iterator[set[str]]:
    """Yield the words of a text that may be names of notes.

    They come in sets, so that a huge text needs little memory.
    """
    for markup in MARKUP:
        prose = prose.replace(markup, " ")
    prose = STAR_EMPHASIS.sub(r" \1 ", prose)
    for batch in BATCH_OF_WORDS.finditer(prose):
        with_punctuation = filterfalse(str.isalnum, batch[0].split())  # this quickly rules out most of any text
        with_sign = filter(SIGN_OF_NAME.search, with_punctuation)
        yield set(WORD.findall(" ".join(with_sign)))


def odd_spellings(paths: Iterable[str]) -> dict[str, str]:
    """Return the lower-case spellings of each name that has unusual characters.

    Each is mapped to what stands for a space in it: " " or "%20".
    """
    spellings = {}
    for path in filter(re.compile(r"[^-0-9A-Za-z_./]").search, paths):
        steps = caseless(path).split("/")
        for depth in range(len(steps)):
            name = "/".join(steps[depth:])
            spellings[name.replace(" ", "%20")] = "%20"
            spellings[name] = " "
    return spellings


class Catalog:
    """Looks up which files of one folder a text names.

    In its methods, `directory` is the subfolder of the file that holds the text: empty, or with its final slash.
    """

    def __init__(self, titles: dict[str, str], is_own: Callable[[str], bool]) -> None:
        """Build the lookup tables. `titles` maps each note's path to its frontmatter `name:`, in loose form.

        `is_own` tells whether the start of a path, such as `~/x/memory`, means this folder.
        """
        self.paths = dict.fromkeys([INDEX, ARCHIVE, *titles])
        self.is_own = is_own
        self.by_loose_path = group_by(loose_form, self.paths)
        self.by_base_name = cache(self._by_base_name)  # a table for each fold, made when it is needed
        self.by_title = group_by(titles.__getitem__, filter(titles.get, titles))
        self.odd_spellings = odd_spellings(titles)
        self.odd_last_letters = {stem_of(spelling)[-1] for spelling in self.odd_spellings}
        # A text may spell each accent as a character of its own, and İ folds to a letter that has none.
        self.longest_odd_spelling = 2 * max((len(normalize("NFD", name)) for name in self.odd_spellings), default=0)

    def scan(self, text: str, directory: str) -> Iterator[Candidates]:
        """For each link or word in a text that looks like a file's name, yield the files that it may name."""
        if "://" in text:  # a text without one is spared compiling the pattern
            text = re.sub(URL, " ", text)
        wikilinks = set(WIKILINK.findall(text))
        for link in wikilinks:
            yield self.find_wikilink(link, directory)
        # An underscore may be emphasis or part of a name. So the text keeps its underscores, and each emphasised
        # phrase is added again without the outer ones.
        phrases = {match["phrase"] for match in UNDERSCORED.finditer(text) if match["closing"]}
        text = self._escape_odd_names("\n".join([text, *phrases]))
        for target in set(LINK_TARGET.findall(text)):
            yield self.find_written(target, directory)
        for words in possible_names(LINK_TARGET.sub(" ", text)):
            for word in words - wikilinks:
                yield from self._find_in_word(word, directory)

    def locations(self, path: str, directory: str) -> list[str]:
        """Return where a path may lead, best first: from the naming file, from the folder, or by the folder's name."""
        locations = [path]
        if directory:
            locations.insert(0, posixpath.join(directory, path))
        if "/" not in path:
            return locations
        steps = path.split("/")
        for depth in range(max(len(steps) - MAX_DEPTH - 1, 1), len(steps)):
            if self.is_own("/".join(steps[:depth])):
                locations.append("/".join(steps[depth:]))
        return [posixpath.normpath(location) for location in locations]

    def find_stem(self, stem: str, directory: str) -> Candidates:
        """Return the files that a name without `.md` may mean, ignoring case and separators."""
        return self.find_file(stem + ".md", directory, loose_form)

    def find_wikilink(self, link: str, directory: str) -> Candidates:
        """Return the files that a wikilink may mean: by stem, else by frontmatter `name:`, else by untyped stem.

        The untyped stem of `feedback_x.md` is `x`.
        """
        stems = wikilink_stems(link)
        for stem in stems:
            if candidates := self.find_stem(stem, directory):
                return candidates
        for stem in stems:
            if aliased := self.by_title.get(loose_form(stem)) or self._find_untyped(loose_form(stem)):
                return aliased
        return ()

    def find_written(self, written: str, directory: str) -> Candidates:
        """Return the files that a name may mean, as Markdown spells it.

        A name in `.md` is matched ignoring case. A bare stem must have several words, and is matched ignoring
        separators too.
        """
        if len(written) > MAX_PATH:
            return ()
        if "\\_" in written:  # Markdown's escape, unless it turns out to be a Windows path
            candidates = self.find_written(re.sub(ESCAPED_UNDERSCORE, "_", written), directory)
            if candidates:
                return candidates
        path = as_path(written)
        if is_markdown(path):
            return self.find_file(path, directory)
        if has_several_words(path):
            return self.find_stem(path, directory)
        return ()

    def find_file(self, path: str, directory: str, loosest: NameFold = caseless) -> Candidates:
        """Return the files at the first of a path's `locations` that has any, else those of that name in any subfolder.

        An exact match beats a match by the `loosest` fold.
        """
        # Most words name no file, and this finds that out quickly.
        if loose_form(base_name(path)) not in self.by_base_name(loose_form):
            return ()
        locations = self.locations(path, directory)
        if locations[0] in self.paths:  # an exact match wins, even if another name is the same in NFC
            return [locations[0]]
        for fold in nfc, loosest:
            for location in locations:
                similar = self.by_loose_path.get(loose_form(location), ())
                if candidates := [other for other in similar if fold(other) == fold(location)]:
                    return candidates
            if in_subfolders := self.by_base_name(fold).get(fold(path)):
                return in_subfolders
        return ()

    def _by_base_name(self, fold: NameFold) -> dict[str, list[str]]:
        """Group the folder's files by their base names, folded in this way."""
        return group_by(lambda path: fold(base_name(path)), self.paths)

    def _find_untyped(self, stem: str) -> Candidates:
        """Return the notes, in any subfolder, whose names are a type such as `feedback_` and then this loose stem."""
        candidates: list[str] = []
        if stem:
            for note_type in NOTE_TYPES:
                candidates += self.by_base_name(loose_form).get(f"{note_type}_{stem}.md", ())
        return candidates

    def _find_in_word(self, word: str, directory: str) -> Iterator[Candidates]:
        """Yield the files that a whole word may name or, if there are none, those that each of its pieces may name."""
        if candidates := self._find_word(word, directory):
            yield candidates
            return
        for piece in set(re.split(BREAK_IN_WORD, word)) - {word}:
            yield self._find_word(piece, directory)

    def _find_word(self, word: str, directory: str) -> Candidates:
        """Strip a word's anchor and punctuation, and return the files that it may name, as `find_written` does.

        A glob names none.
        """
        name = word.partition("#")[0].rstrip(".?\\")
        unwrapped = name.lstrip("{").rstrip(".?*_}")
        if is_markdown(unwrapped):  # only after `.md` is it certain that this punctuation is no part of the name
            name = unwrapped
        if "*" in name:
            return ()
        return self.find_written(name, directory)

    def _escape_odd_names(self, text: str) -> str:
        """Percent-encode each note's name that would not pass for one word, such as `plan (old).md`."""
        if not self.odd_spellings:
            return text
        from urllib.parse import quote

        pieces = []
        done = 0
        for extension in re.finditer(r"\.[mM][dD]", text):
            last_letter = text[extension.start() - 1]
            # A shortcut: no unusual name ends in this letter.
            if last_letter.isascii() and last_letter.lower() not in self.odd_last_letters:
                continue
            end = extension.end()
            earliest = max(done, end - self.longest_odd_spelling)
            for start in re.compile(NAME_START).finditer(text, earliest, extension.start()):
                written = text[start.start() : end].replace("\\", "/")
                space = self.odd_spellings.get(caseless(written))
                if space:
                    escaped = quote(written.replace(space, " ")).replace("~", "%7E")
                    pieces += [text[done : start.start()], escaped]
                    done = end
                    break
        return "".join(pieces) + text[done:]


class Prefilter:
    """Drops the lines of a text that cannot name any of some notes. It speeds a scan up, and never changes its answer.

    A search for separators (`-` and `_`) is quick, and nearly every name has one. A word's tail is its part from
    the first separator on. A line is kept if it has the tail of some note's name, or a wikilink.

    All of this works on a text's shape: its bytes with case and separators folded. In a shape, `_?` is a tail that
    always counts as a match.
    """

    # Case and separators are folded, and `?` stands for the characters that only the grammar can judge.
    UNSURE = b"\\" + bytes(range(0x80, 0x100))
    SHAPE = bytes.maketrans(b"-" + UNSURE, b"_" + b"?" * len(UNSURE)).lower()
    TAIL = re.compile(rb"_[a-z0-9?]+(?:_[a-z0-9?]+)*")
    PLAIN_WIKILINK = re.compile(rb"\[\[(?:([a-z0-9_]+)\]\])?")  # for any other wikilink, the name is empty
    MAX_SHAPE = 60_000  # the tails of a longer shape could take too much memory

    def __init__(self, titles: dict[str, str]) -> None:
        """Collect the tails of these notes' names. `titles` is as for a Catalog."""
        self.titles = titles
        self.signs = {b"%"}  # signs of a name that may have no separator; in a shape, each becomes `_?`
        spellings = []
        for path in (ARCHIVE, *titles):
            stem = caseless(stem_of(base_name(path)))
            if not SEPARATOR.search(stem):
                self.signs.add(b".md")
            for spelling in {stem, stem.replace(" ", "_")}:
                spellings.append(f"{spelling} _{spelling}")  # emphasis puts a `_` in front
        shape = " ".join(spellings).encode("utf-8", "replace").translate(self.SHAPE)
        self.tails = set(self.TAIL.findall(shape))

    @cached_property
    def wikilinks(self) -> set[bytes]:
        """The names by which a wikilink may call these notes: the stem, the stem without its type, or the title."""
        names = [""]
        for path, title in self.titles.items():
            stem = loose_form(stem_of(base_name(path)))
            names += [stem, stem.partition("_")[2], title]
        return {name.encode("utf-8", "replace") for name in names}

    def keep(self, text: bytes) -> bytes:
        """Return only those lines of a UTF-8 text that may name one of the notes."""
        shape = self._shape_of(text).replace(b"[[", b"_?")
        kept = BytesIO()
        for line, line_shape in zip(BytesIO(text), BytesIO(shape)):
            if ord("_") in line_shape and self._has_a_tail(line_shape):
                kept.write(line)
        return kept.getvalue()

    def passes(self, text: bytes) -> bool:
        """Tell whether a text as a whole may name one of the notes.

        Most notes hold wikilinks, so here a plain wikilink counts only if it names one of them.
        """
        shape = self._shape_of(text)
        return self._has_a_tail(shape) or not self.wikilinks.isdisjoint(self.PLAIN_WIKILINK.findall(shape))

    def _shape_of(self, text: bytes) -> bytes:
        """Return a text's shape, with `_?` in place of each sign of a name that may have no separator."""
        shape = text.translate(self.SHAPE)
        for sign in self.signs:
            shape = shape.replace(sign, b"_?")
        return shape

    def _has_a_tail(self, shape: bytes) -> bool:
        """Tell whether a shape holds the tail of some note's name, or one that only a full scan can judge."""
        if len(shape) > self.MAX_SHAPE:
            return True
        tails = self.TAIL.findall(shape)
        return not self.tails.isdisjoint(tails) or ord("?") in b"".join(tails)


# ======================================================================================
# The archive's text: what we write
# ======================================================================================


# Users' archives hold these lines. If one changed, synced machines would rewrite each other's archives.
MARK = "<!-- generated by memory_reach.py -->"
ARCHIVE_TITLE = "# Archive tier"
ARCHIVE_ADVICE = (
    f"Notes that the loaded part of {INDEX} does not name. If a read shows only part of this file, search it.",
    f"If {INDEX} was cut short, search that too. The entries are regenerated, so edit the notes instead.",
)
EARLIER_ADVICE = (
    f"Notes that the loaded part of {INDEX} does not name. This file is regenerated, so edit the notes instead."
)
# An entry, as in - `a.md`: its description. A description longer than we would write is not ours.
ENTRY = rf"- `([^`]+\.[mM][dD])`(?::.{{0,{len(' ...') + MAX_DESCRIPTION}}})?\s*$"
NO_DESCRIPTION = "(no description)"
HEADER = "\n".join([MARK, ARCHIVE_TITLE, "", *ARCHIVE_ADVICE, ""])

# These characters are listed by number, because what Python knows of a character depends on its version.
CONTROL = r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
INVISIBLE = r"""(?x)
      (?P<flag> \U0001f3f4 \U000e0067 \U000e0062 [\U000e0061-\U000e007a]{3} \U000e007f )  # of Wales, say: it stays
    | [\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180e\u200b\u200e\u200f\u2060-\u2065\u206a-\u206f]
    | [\u3164\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]
"""
# A joiner that follows no letter or emoji which may need it.
NEEDLESS_JOINER = r"(?<![^\0-\x7f\u200c\u200d])[\u200c\u200d]"
HARMLESS_BY_MARKUP = {"<!--": "&lt;!--", "-->": "--&gt;", "```": "'''", "~~~": "~ ~ "}

DATE = r"""(?ax)
    (?<!\d) (?P<year> (?:19|20)\d\d )                      # 2026-03-02, 2026_03_02 or 20260302
    [-_./]? (?P<month> 0[1-9]|1[0-2] )
    [-_./]? (?P<day> 0[1-9]|[12]\d|3[01] ) (?!\d)
    (?: [T ] (?P<hour>\d\d) : (?P<minute>\d\d) (?: : (?P<second> \d\d (?:\.\d+)? ) )?
        [ ]? (?: (?P<zone_sign> [-+] ) (?P<zone_hours> \d\d ) :? (?P<zone_minutes> \d\d )? )?
    )?
"""


def as_plain_text(text: str) -> str:
    """Return a note's text on one line, without invisible characters or anything that opens a comment or a fence."""
    if not text.isascii():
        text = re.sub(INVISIBLE, r"\g<flag>", text)
        text = re.sub(NEEDLESS_JOINER, "", text)
    text = re.sub(CONTROL, " ", text).strip()
    for markup, harmless in HARMLESS_BY_MARKUP.items():
        text = text.replace(markup, harmless)
    return text


def first_readable(candidates: Iterable[str]) -> str:
    """Return the first of these texts that is not empty, as plain text and clipped, or else NO_DESCRIPTION."""
    for candidate in candidates:
        if "\0" in candidate:  # UTF-16 that no BOM marks would come out as garbage
            break
        text = as_plain_text(candidate)
        if len(text) > MAX_DESCRIPTION:
            return text[: MAX_DESCRIPTION - 1] + "\N{HORIZONTAL ELLIPSIS}"
        if text:
            return text
    return NO_DESCRIPTION


def describe_notes(folder: Folder) -> dict[str, str]:
    """Return the text for each note's entry in the archive.

    That is its description, else its first line that no other note has, else its first line. A note that is an
    untrusted symlink is never quoted.
    """
    descriptions = {}
    openings = {}
    for name, frontmatter in folder.notes.items():
        if name in folder.unquoted:
            descriptions[name] = NO_DESCRIPTION
        elif description := field_text(field_in(frontmatter, "description")):
            descriptions[name] = first_readable([description])
        else:
            _, body = folder.split(name, decode(folder.read(name)))
            openings[name] = opening_lines(body)
    notes_by_line = Counter(line for opening in openings.values() for line in set(opening))
    for name, opening in openings.items():
        own_lines = [line for line in opening if notes_by_line[line] == 1]
        descriptions[name] = first_readable([*own_lines, *opening])
    return descriptions


def seconds_of(text: str) -> float:
    """Return the first date in a text as seconds to sort by, or 0 if there is none.

    A time with no zone counts as UTC.
    """
    found = re.search(DATE, text)
    if not found:
        return 0
    from datetime import date

    try:
        days = date(int(found["year"]), int(found["month"]), int(found["day"])).toordinal()
    except ValueError:
        return 0
    minutes = 24 * 60 * days
    if found["hour"]:
        minutes += 60 * int(found["hour"]) + int(found["minute"])
    if found["zone_sign"]:
        offset = 60 * int(found["zone_hours"]) + int(found["zone_minutes"] or 0)
        if found["zone_sign"] == "+":
            minutes -= offset
        else:
            minutes += offset
    return 60 * minutes + float(found["second"] or 0)


def is_standing_rule(name: str, frontmatter: str) -> bool:
    """Tell whether a note's type is feedback or user: by its frontmatter, or else by its name."""
    stated_type = field_text(field_in(frontmatter, "type")).lower()
    if stated_type in NOTE_TYPES:
        return stated_type in ("feedback", "user")
    return bool(re.search(r"(?:^|/)(?:feedback|user)[_./]", loose_form(name)))


def archive_order(folder: Folder, name: str) -> tuple[bool, float, str]:
    """Return a sort key that puts standing rules first, then the newest notes. A file's time stamp never counts."""
    frontmatter = folder.notes[name]
    if name in folder.unquoted:
        frontmatter = ""
    written = seconds_of(field_in(frontmatter, "modified")) or seconds_of(name)
    return not is_standing_rule(name, frontmatter), -written, nfc(name)


def spell(folder: Folder, name: str) -> str:
    """Return a note's name for its entry: as it is, or percent-encoded if it would break its line or be misread."""
    if re.fullmatch(r"[A-Za-z0-9]+(?:[-_][A-Za-z0-9]+)*\.md", name):
        return name
    if not re.search(f"{CONTROL}|`|<!--", name) and folder.named_in(f"`{name}`") == {name}:
        return name
    from urllib.parse import quote

    stem = quote(stem_of(name), errors=sys.getfilesystemencodeerrors())
    return stem.replace(".", "%2E").replace("~", "%7E") + name[-len(".md") :]


def notes_to_list(folder: Folder, load: LoadedIndex) -> list[str]:
    """Return each note that this loaded index does not name, in the archive's order.

    One read may show only the start, so the notes that would be buried come first.
    """
    routes = walk(folder, load, None, REACH)
    unnamed = [name for name in folder.notes if name not in routes or routes[name].steps > 1]
    return sorted(unnamed, key=lambda name: (name in routes, archive_order(folder, name)))


def draft_archive(folder: Folder, notes: Iterable[str]) -> str:
    """Return the archive's header, and an entry for each of these notes."""
    lines = [HEADER]
    for name in notes:
        lines.append(f"- `{spell(folder, name)}`: {folder.descriptions[name]}")
    return "\n".join(lines) + "\n"


def with_others_text(own_text: str, old_lines: Iterable[ArchiveLine]) -> bytes:
    """Return the bytes of a whole archive: our text, and then what others had added to the old archive."""
    text = own_text
    if carried := text_to_carry(old_lines):
        text += f"\n{carried}\n"
    return text.encode("utf-8", "surrogateescape")


# ======================================================================================
# The archive's text: whose each line is
# ======================================================================================


MAX_OPENING = 4096  # bytes of an archive in which to look for our mark
FOUND_UNDER = "- Found under"  # opens the line that says where a remark stood; later runs label it "theirs"
THE_HEADER = "the header"

# Only "ours" is certain, and so only such a line may leave the archive without being kept among the backups.
LineLabel = Literal[
    "ours",  # a header that a release wrote, or an entry that today's notes would give again
    "outdated",  # in the exact form of an entry, but not one that today's notes give
    "doubtful",  # probably ours or a merge's: a formatter's version of an outdated entry, say, or a conflict marker
    "theirs",  # all else, blank lines too; it is carried over
]

# A Markdown formatter may wrap our lines, change their bullets, and change or escape the marks of emphasis in them.
ANY_ADVICE = "|".join(map(re.escape, [*ARCHIVE_ADVICE, EARLIER_ADVICE])).replace("\\ ", r"(?:[ ]*\n|[^\S\n]+)")
BLOCK = rf"""(?mx) ^ (?:
      (?P<header> (?: (?: {re.escape(MARK)} | {re.escape(ARCHIVE_TITLE)} | {ANY_ADVICE} ) [ \t]* )+ )
    | [-*+] [ ]+ ` (?P<name> [^`\n]+ ) ` .*                   # a list item that opens with a name,
      (?: \n [ ]+ (?! [-*+>][ ] | \d+\.[ ] ) \S .* ){{0,30}}  # and the indented lines that open no other block
    | (?P<marker> <{{7}} | \|{{7}} | >{{7}} ) (?: [ ] .* )?   # of a merge conflict
    | .*                                                      # any other line
) \n"""


class ArchiveLine(NamedTuple):
    """A line of our archive, and a label that says whether this tool or someone else seems to have written it."""

    label: LineLabel
    text: str
    item: str | None = None  # the name that its list item opens with

    @property
    def is_entry(self) -> bool:
        """Whether the line belongs to an entry of ours or seems to, however outdated."""
        return self.item is not None and self.label != "theirs"


class ArchiveLayout(NamedTuple):
    """How an archive is laid out now, which a Markdown formatter may have changed."""

    is_wrapped: bool
    bullet: str


def is_ours(archive: bytes | None) -> bool:
    """Tell whether an archive starts with our mark. A merge may have put a conflict marker above the mark."""
    start = with_unix_newlines(decode((archive or b"")[:MAX_OPENING]))
    return bool(re.match(rf"(?:<{{7}}.*\n)?{re.escape(MARK)}[ \t]*(?:\n|\Z)", start))


def has_our_archive(path: str) -> bool:
    with suppress(*FAILURES):
        start, _ = read_start(os.path.join(path, ARCHIVE), MAX_OPENING)
        return is_ours(start)
    return False


def archive_text(archive: bytes | None) -> str:
    """Return an archive's text, or "" if there is no archive or we did not make it."""
    if archive is None or not is_ours(archive):
        return ""
    return exact_text(archive)


def listed_names(archive: bytes | None) -> Collection[str]:
    """Return the names in our archive's entries, in their order and as they are spelled there."""
    entries = map(re.compile(ENTRY).match, without_fences(archive_text(archive)).split("\n"))
    return dict.fromkeys(entry[1] for entry in entries if entry)


def layout_of(text: str) -> ArchiveLayout:
    """Find an archive's layout.

    The header's long lines show whether it was wrapped, and the first entry shows the bullet.
    """
    is_wrapped = False
    if advice := re.search(rf"(?m)^(?:{ANY_ADVICE}).*", text):
        is_wrapped = "\n" in advice[0] or single_spaced(advice[0]) not in (*ARCHIVE_ADVICE, EARLIER_ADVICE)
    if first_entry := re.search(r"(?m)^([-*+] +)`", text):
        return ArchiveLayout(is_wrapped, first_entry[1])
    return ArchiveLayout(is_wrapped, "- ")


def without_formatters_escapes(text: str) -> str:
    """Remove the backslashes that a Markdown formatter adds, and decode the percent escapes that it puts into links."""
    return as_path(text.replace("\\", ""))


def unformatted(entry: str) -> str:
    """Reduce an entry to what no formatter changes, so that two versions of it can be compared."""
    words = without_formatters_escapes(entry[1:]).split()  # less the bullet
    return "".join(words).replace("`", "").replace("*", "_")


def label_item(
    folder: Folder, name: str, lines: list[str], layout: ArchiveLayout, is_below_entries: bool
) -> list[ArchiveLine]:
    """Label each line of a list item in the archive that opens with a note's name.

    Its first lines may be our entry, and the rest is then someone's remark. `is_below_entries` says that a blank
    line has ended our list above it.
    """
    todays_entry = None
    if description := folder.descriptions.get(name) or folder.descriptions.get(as_path(name)):
        todays_entry = unformatted(f"- `{name}`: {description}")
    label, length = label_and_length(lines, todays_entry, layout, is_below_entries)
    return [ArchiveLine(label, line, name) for line in lines[:length]] + [
        ArchiveLine("theirs", line) for line in lines[length:]
    ]


def label_and_length(
    lines: list[str], todays_entry: str | None, layout: ArchiveLayout, is_below_entries: bool
) -> tuple[LineLabel, int]:
    """Return the label for the start of a list item, and the number of lines that get this label."""
    for length in range(1, len(lines) + 1):
        if unformatted("".join(lines[:length])) == todays_entry:
            return "ours", length

    # The item is not what we would write today, so only its form can tell whose it is.
    has_remark_joined = layout.is_wrapped and todays_entry and unformatted("".join(lines)).startswith(todays_entry)
    if has_remark_joined:
        return "theirs", len(lines)
    if layout.is_wrapped:  # in a wrapped item, a remark cannot be told from the entry
        return label_by_form("\n".join(lines), layout), len(lines)
    # An earlier run carried over an entry that had a remark joined to it.
    was_carried_over_whole = is_below_entries and len(lines) > 1
    if was_carried_over_whole:
        return "theirs", len(lines)
    return label_by_form(lines[0], layout), 1


def label_by_form(text: str, layout: ArchiveLayout) -> LineLabel:
    """Label a list item by its form alone: "outdated" if exactly an entry's, "doubtful" if nearly, else "theirs"."""
    if re.fullmatch(ENTRY, text):
        return "outdated"
    unwrapped = "-" + single_spaced(without_formatters_escapes(text))[1:]
    if text.startswith(layout.bullet) and re.match(ENTRY, unwrapped):
        return "doubtful"
    return "theirs"


def label_lines(folder: Folder) -> list[ArchiveLine]:
    """Return each line of our archive, labelled as written by this tool or by someone else.

    A line in a code fence is never taken for ours.
    """
    text = archive_text(folder.archive)
    lines = label_blocks(folder, without_fences(text), layout_of(text))
    has_older_scripts_header = not re.search(ANY_ADVICE, text) and listed_names(folder.archive)
    if has_older_scripts_header:
        lines = mark_header_doubtful(lines)
    return [line._replace(text=as_read) for line, as_read in zip(lines, text.split("\n"))]


def label_blocks(folder: Folder, text: str, layout: ArchiveLayout) -> list[ArchiveLine]:
    """Go through an archive's header, list items, conflict markers and other text, and label each line."""
    labelled: list[ArchiveLine] = []
    in_conflict = False
    has_entries = False
    is_below_entries = False  # a blank line has ended the entries, and no entry of ours has come since
    for block in re.finditer(BLOCK, text + "\n"):
        lines = block[0].split("\n")[:-1]
        is_conflicts_middle = in_conflict and lines == ["======="]  # any other such line underlines a heading
        if block["header"]:
            labelled += [ArchiveLine("ours", line) for line in lines]
        elif block["name"]:
            item = label_item(folder, block["name"], lines, layout, is_below_entries)
            labelled += item
            has_entries = True
            if item[0].label == "ours":
                is_below_entries = False
        elif block["marker"] or is_conflicts_middle:
            labelled.append(ArchiveLine("doubtful", lines[0]))
            in_conflict = lines[0].startswith(("<", "|"))
        else:
            labelled.append(ArchiveLine("theirs", lines[0]))
            if has_entries and not lines[0].strip():
                is_below_entries = True
    return labelled


def mark_header_doubtful(lines: list[ArchiveLine]) -> list[ArchiveLine]:
    """Label as "doubtful" the lines above the first list item that are not ours.

    They may be the header of an older script, whose wording we do not know.
    """
    header = list(takewhile(lambda line: not re.match(BULLET, line.text), lines))
    doubted = [line if line.label == "ours" else ArchiveLine("doubtful", line.text) for line in header]
    return doubted + lines[len(header) :]


def starts_of_others_text(lines: list[ArchiveLine]) -> dict[int, str | None]:
    """Find where others' text starts below a line of ours, and map each such line's position to what it is a remark on.

    The value is None for text that stands alone.
    """
    last_entry = max((number for number, line in enumerate(lines) if line.is_entry), default=0)
    starts: dict[int, str | None] = {}
    ours_above = None
    for number, line in enumerate(lines):
        if line.is_entry:
            ours_above = f"the entry for `{line.item}`"
        elif line.label == "ours":
            ours_above = THE_HEADER
        elif line.label == "theirs" and line.text.strip() and ours_above:
            is_between_entries = ours_above != THE_HEADER and number < last_entry  # and so it was not just appended
            stands_alone = starts_like(line.text, HEADING, FOUND_UNDER)
            starts[number] = None
            if line.text[0].isspace() or (is_between_entries and not stands_alone):
                starts[number] = ours_above
            ours_above = None
    return starts


def with_remarks_named(lines: list[ArchiveLine]) -> list[ArchiveLine]:
    """Put a line such as "- Found under the entry for `a.md`:" above each remark.

    Otherwise a remark that moves to the archive's end would seem to be about another note.
    """
    starts = starts_of_others_text(lines)
    named = []
    in_remark = False
    for number, line in enumerate(lines):
        if number in starts:
            if starts[number]:
                named.append(ArchiveLine("theirs", f"{FOUND_UNDER} {starts[number]}:"))
            elif in_remark and lines[number - 1].text.strip():
                named.append(ArchiveLine("theirs", ""))  # or this text would read as more of that remark
            in_remark = bool(starts[number])
        named.append(line)
    return named


def text_to_carry(lines: Iterable[ArchiveLine]) -> str:
    """Return what others added to our archive, as they wrote it, without the empty lines at its start and end."""
    carried = "\n".join(line.text for line in lines if line.label == "theirs")
    if carried.isspace():
        return ""
    return carried.strip("\n")


def lines_to_keep(lines: Iterable[ArchiveLine], new_archive: bytes | None) -> list[ArchiveLine]:
    """Return the lines that leave the archive and cannot be made again, for a backup.

    Leading blank lines are dropped.
    """
    labels_that_go: tuple[LineLabel, ...] = ("outdated", "doubtful")
    if not is_ours(new_archive):
        labels_that_go += ("theirs",)
    leaving = [line for line in lines if line.label in labels_that_go]
    return list(dropwhile(lambda line: not line.text.strip(), leaving))


# ======================================================================================
# Who may read the archive
# ======================================================================================


MAY_READ = stat.S_IRGRP | stat.S_IROTH
MAY_ENTER = stat.S_IXGRP | stat.S_IXOTH


def rights_withheld_by(path: str, needed: int, group: int) -> int:
    """Return the mode bits of those who lack the `needed` bits at `path`: the group's, the others', or both.

    The result is meant for a file that belongs to `group`. For reading a note of mode 0o640, it is 0o007 if the
    note has that group too, and else 0o077.
    """
    status = os.stat(path)
    withheld = 0
    for users in stat.S_IRWXG, stat.S_IRWXO:
        if not status.st_mode & needed & users:
            withheld |= users
    if withheld and status.st_gid != group:  # a member of one file's group may be among the others of the second
        return stat.S_IRWXG | stat.S_IRWXO
    return withheld


def rights_withheld_on_the_way(directory: str, group: int) -> int:
    """Return the mode bits of those who may not enter a directory, or one above it."""
    withheld = 0
    for step in path_and_parents(real_path_of(directory)):
        withheld |= rights_withheld_by(step, MAY_ENTER, group)
    return withheld


def real_directory_of(path: str) -> str:
    """Return the directory that holds a file or, if that is a symlink, its target."""
    if is_link(path) and os.path.exists(path):
        return os.path.dirname(real_path_of(path))
    return os.path.dirname(path)


def real_directories_of(folder: Folder, notes: set[str]) -> set[str]:
    """Return the directories that hold these notes or, for those that are symlinks, their targets."""
    subfolders = {name.rpartition("/")[0] for name in notes - folder.linked_notes}
    behind_links = {real_directory_of(folder.path(name)) for name in notes & folder.linked_notes}
    return set(map(folder.path, subfolders)) | behind_links


def excess_rights_of_archive(folder: Folder, listed: Iterable[str]) -> int:
    """Return the mode bits by which the archive would be more readable than a note that it quotes.

    A note is private by its own mode, or by that of a directory which does not shield the archive as well.
    """
    status = status_to_copy(folder, ARCHIVE)
    quoted = {name for name in listed if folder.descriptions[name] != NO_DESCRIPTION}
    withheld = 0
    for name in quoted:
        withheld |= rights_withheld_by(folder.path(name), MAY_READ, status.st_gid)
    withheld_anyway = rights_withheld_on_the_way(real_directory_of(folder.path(ARCHIVE)), status.st_gid)
    for directory in real_directories_of(folder, quoted):
        withheld |= rights_withheld_on_the_way(directory, status.st_gid) & ~withheld_anyway
    if status.st_mode & withheld & MAY_READ:
        return status.st_mode & withheld
    return 0


# ======================================================================================
# The pointer line, and the preview of a plan
# ======================================================================================


# The text is fixed, since a count in it would make synced copies conflict. Version 0.1.0 takes
# the line to end at POINTER_END, so every later wording must end there too.
POINTER_LINK = f"- [Archive tier]({ARCHIVE})"
POINTER_END = "Look there when this index has nothing on a topic."
POINTER_ADVICE = "more notes, one line each; if it is too long for one read, search it with grep."
POINTER = f"{POINTER_LINK}: {POINTER_ADVICE} {POINTER_END}"
OUR_LINE = rf"""(?x)
    (?<![^\r\n])
    (?: {re.escape(POINTER)}
      | {re.escape(POINTER_LINK)} :[ ] \d+ [ ]more[ ]notes?,[ ]one[ ]line[ ]each            # as 0.1.0 wrote it
        (?: {re.escape("; too long for one read, so search it with grep")} )? \.[ ] {re.escape(POINTER_END)}
      | {re.escape(POINTER_LINK)} :[ ] [\d,]+ [ ]older[ ]notes? [^\r\n]*? comes[ ]up\.      # an older script
    )
    (?: [ \t]* (?![^\r\n])  # The line ends here,
      | (?=[-*+\#])         # or it was the file's last, and the next one was appended to it.
    )
"""
COMMENT_LINES = r"<!--[\s\S]*?(?:-->.*\n?|\Z)"
ABOVE_TITLE = rf"[ \t\r]*\n|{COMMENT_LINES}"  # a blank line or a comment
TITLE = r"(?:# .*|\w.*\n=+[ \t\r]*)(?:\n|\Z)"  # a title, with `#` or underlined
INDENTED_LINE = rf"[ \t]+{COMMENT_LINES}|[ \t].*\n?|\r?\n"  # an indented comment counts whole; or a blank line
LINE_WITHOUT_BULLET = r"(?![-*+] ).+\n?|\n"
SIGN_OF_MARKDOWN = r"""(?mx)
      ^ [ \t>]* (?: \#{1,6} | [-*+] | \d{1,9}[.)] ) [ \t]    # a heading or a list item,
    | \S [ \t]* \n (?: ==+ | --+ ) [ \t]* $                  # or an underlined heading
"""


def is_text(data: bytes | None) -> bool:
    """Tell whether a file is text. A NUL in its first line says no, as in a file that git-crypt has locked.

    Our own line does not count, since versions before 0.8.0 put it above such bytes.
    """
    first_line, _, _ = without_our_lines(decode(data or b"")).partition("\n")
    return "\0" not in first_line


def is_plainly_an_index(folder: Folder) -> bool:
    """Tell whether MEMORY.md is plainly an index: it is empty, or has a heading, a list item, a link or a note's name.

    Our line does not count. It would break ciphertext, or the placeholder that a tool such as git-lfs leaves for a
    file. Their formats are many, so we recognise an index instead.
    """
    text = without_our_lines(exact_text(folder.index or b""))
    readable = re.split(GARBLED, text, maxsplit=1)[0]  # random bytes, if there are enough, hold any sign
    if re.search(SIGN_OF_MARKDOWN, readable) or re.search(INDEX_LINK, readable):
        return True
    if notes := folder.named_in(readable):
        return not is_only_a_path(text, notes)
    return not any(piece.strip(BLANKS) for zone, piece in split_dropped(text) if zone == "loaded")


def is_only_a_path(text: str, notes: Iterable[str]) -> bool:
    """Tell whether a text is just the path of one of these notes, with no line end, as git may write a symlink."""
    return "\n" not in text and any(f"/{text}".endswith(f"/{note}") for note in notes)


def has_our_line(index: bytes | None) -> bool:
    text = decode(index or b"")
    return POINTER_LINK in text and bool(re.search(OUR_LINE, text))  # the first test spares compiling the pattern


def without_our_lines(text: str, start: int = 0) -> str:
    """Remove our pointer lines from `start` on.

    Each goes with its line end or, if it has none, with the one before it.
    """
    if POINTER_LINK not in text:  # this spares compiling the pattern
        return text
    kept = []
    position = 0
    for line in re.compile(OUR_LINE + r"(?P<line_end>\r\n|\r|\n)?").finditer(text, start):
        kept.append(text[position : line.start()])
        position = line.end()
        if position == len(text) and not line["line_end"]:
            return re.sub(r"\r?\n\Z", "", "".join(kept))
    return "".join(kept) + text[position:]


def skip_all(pattern: str, text: str, position: int) -> int:
    """Return the position in a text after as many matches of a pattern as follow each other from `position`."""
    compiled = re.compile(pattern)
    while match := compiled.match(text, position):
        position = match.end()
    return position


def body_line_start(text: str) -> int:
    """Return the position of the first whole line below an index's frontmatter, or 0 if it has none."""
    body_start = frontmatter_end(text)
    line_start = text.rfind("\n", 0, body_start) + 1
    if text[line_start:body_start].strip():  # the frontmatter closes in this very line
        return next_line_start(text, body_start)
    return line_start


class IndexText:
    """An index decoded for editing, in such a way that its other bytes come back unchanged."""

    def __init__(self, data: bytes) -> None:
        self.codec = codec_of(data)
        self.errors = "surrogatepass"
        if self.codec == "utf-8":
            self.errors = "surrogateescape"
        try:
            text = data.decode(self.codec, self.errors)
        except UnicodeDecodeError as error:
            raise ReachError(f"{INDEX} is damaged {self.codec.upper()}; save it as UTF-8 and run again") from error
        self.text = text.removeprefix(BOM)
        self.bom = text.removesuffix(self.text)
        self.our_line = re.search(OUR_LINE, self.text)
        self._other_text = without_our_lines(self.text)
        self.without_pointer = self._encode(self._other_text)

    def placements(self) -> Iterator[bytes]:
        """Yield the index's bytes with one pointer line, once for each place where that may stand, best first."""
        if self.our_line:
            start, end = self.our_line.span()
            updated = self.text[:start] + POINTER + self.text[end:]
            yield self._encode(without_our_lines(updated, start + len(POINTER)))
        text = self._other_text
        top = body_line_start(text)
        under_title = top
        if title := re.compile(TITLE).match(text, skip_all(ABOVE_TITLE, text, top)):
            under_title = title.end()
        under_indented = skip_all(INDENTED_LINE, text, under_title)
        above_first_item = skip_all(LINE_WITHOUT_BULLET, text, top)
        for position in under_title, under_indented, top, above_first_item, len(text):
            yield self._encode(text[:position] + self._line_after(text[:position]) + text[position:])

    def _line_after(self, before: str) -> str:
        """Return the pointer line to insert after the text `before`, with a line end in the index's own style."""
        newline = "\n"
        if re.match(r".*\r\n", self.text):
            newline = "\r\n"
        if not before or before.endswith("\n"):
            return POINTER + newline
        if before.endswith("\r"):  # a lone LF would merge with this CR, and undo would take both
            return "\r\n" + POINTER
        return newline + POINTER

    def _encode(self, text: str) -> bytes:
        return (self.bom + text).encode(self.codec, self.errors)


def dropped_words(index: bytes) -> list[str]:
    """Return the words in an index's frontmatter and top-level comments, which the client drops."""
    return " ".join(text for zone, text in split_dropped(decode(index)) if zone in DROPPED_ZONES).split()


def place_pointer(folder: Folder, index: IndexText) -> bytes:
    """Return the index with the pointer in a place where it loads, and neither hides nor uncovers another line.

    Raise ReachError if there is no such place.
    """
    dropped = dropped_words(index.without_pointer)
    for placed in index.placements():
        load = folder.load_as_auto_memory(placed, "bytes")
        if load.is_too_large:
            raise ReachError(f"{INDEX} would be over {MAX_INDEX // MIB} MiB, so none of it would load; shorten it")
        keeps_meaning = folder.loader == "subagent" or dropped_words(placed) == dropped
        if POINTER in load.loaded and keeps_meaning:
            return placed
    raise ReachError(f"{INDEX} has no safe place for a link to the archive; start it with a `# Title` line")


def users_lines(load: LoadedIndex, *zones: Zone) -> list[IndexPart]:
    """Return the index lines in these zones, without blank lines and our pointer."""
    lines = [line._replace(text=without_our_lines(line.text)) for line in load.lines_in(*zones)]
    return [line for line in lines if line.text.strip()]


def text_by_number(lines: Iterable[IndexPart]) -> dict[int, str]:
    """Map each line's number to its text. The pieces of a line that a dropped comment has split are joined."""
    texts: dict[int, str] = {}
    for line in lines:
        texts[line.line] = texts.get(line.line, "") + line.text
    return {number: text.rstrip() for number, text in texts.items()}


def pushed_out(before: LoadedIndex, after: LoadedIndex, numbered_as: LoadedIndex) -> list[IndexPart]:
    """Return the user's lines that load in one version of an index and not in another, which differs only in our line.

    They are taken from `numbered_as`, which is either of the two.
    """
    start = len(users_lines(after, "loaded"))
    end = len(users_lines(before, "loaded"))
    if start >= end:  # this spares going through a long index
        return []
    return users_lines(numbered_as, *BODY_ZONES)[start:end]


def displaced_lines(index: bytes) -> dict[int, str]:
    """Return the lines of a project's index that would load but for our line, by their numbers."""
    if not has_our_line(index) or not is_text(index):
        return {}
    as_it_is = load_index(index, "chars", "project")
    without_ours = load_index(IndexText(index).without_pointer, "chars", "project")
    return text_by_number(pushed_out(without_ours, as_it_is, numbered_as=as_it_is))


def plan_details(folder: Folder, plan: Plan, after: LoadedIndex, undo: bool, will_apply: bool) -> PlanDetails:
    """Work out what a plan adds, drops, carries over and pushes past the cut. `after` is the index as it will load."""
    on_disk = folder.load_by_chars  # the index as the person will find it
    if will_apply:
        on_disk = after
    pushed = pushed_out(folder.load_by_chars, after, numbered_as=on_disk)
    leftovers = []
    if undo and plan.new_archive is None:
        leftovers = [line for line in users_lines(on_disk, *BODY_ZONES) if ARCHIVE in folder.named_in(line.text)]
    pointer = None
    if our_line := re.search(OUR_LINE, decode(plan.new_index or b"")):
        pointer = our_line[0]
    carried = []
    if is_ours(plan.new_archive):
        carried = [line for line in folder.archive_lines if line.label == "theirs" and line.text.strip()]
    leaving = []
    kept = []
    if plan.new_archive != folder.archive:
        leaving = lines_to_keep(folder.archive_lines, plan.new_archive)
        kept = lines_to_keep(with_remarks_named(folder.archive_lines), plan.new_archive)
    removed = [line for line in leaving if line.label != "outdated" and line.text.strip()]
    old_names = listed_names(folder.archive)
    new_names = listed_names(plan.new_archive)
    return PlanDetails(
        pointer=pointer,
        added=[name for name in new_names if name not in old_names],
        dropped=[name for name in old_names if name not in new_names],
        pushed=text_by_number(pushed),
        carried=len(carried),
        removed=len(removed),
        leftovers=text_by_number(leftovers),
        kept=[line.text for line in kept],
        is_first=is_ours(plan.new_archive) and not is_ours(folder.archive),
        unquoted=[name for name in sorted(folder.unquoted) if spell(folder, name) in new_names],
        is_restricted=bool(plan.excess_rights),
    )


def preview(folder: Folder, plan: Plan, undo: bool, will_apply: bool) -> Archived:
    """Return what a plan would do, without writing. Refuse a plan whose archive would leave notes buried."""
    new_load = folder.load_of(plan.new_index, folder.unit)
    after = folder.reach_with(new_load, plan.new_archive)
    load_by_chars = client_load(folder, plan.new_index, new_load)
    as_loaded = after
    if load_by_chars.loaded != new_load.loaded:
        as_loaded = folder.reach_with(load_by_chars, plan.new_archive)
    outcomes = []
    for change in changes_of(folder, plan):
        state: State = "unchanged"
        if change.action:
            state = "planned"
        outcomes.append(Outcome(folder.path(change.file), change.action, state, changed=False, backup=None))
    if after.beyond and is_ours(plan.new_archive) and folder.index is not None:
        raise ReachError(f"{counted(after.beyond, 'note')} would stay buried; rename any with an odd name, and retry")
    return Archived(
        path=folder.place.path,
        listed=len(listed_names(plan.new_archive)),
        beyond_before=folder.reach().beyond,
        after=after,
        changes=outcomes,
        details=plan_details(folder, plan, load_by_chars, undo, will_apply),
        findings=list(blocking_findings(folder)),
        as_loaded=as_loaded,
        imported_by=folder.place.imported_by,
    )


# ======================================================================================
# Findings: their wording
# ======================================================================================


class FindingWording(NamedTuple):
    """The words for a finding that a folder can have many times: the fact for one and for many, and what to do."""

    one: str
    many: str
    advice: str


WORDING_BY_CODE: dict[Code, FindingWording] = {
    "hidden-entry": FindingWording(
        "note is named only in a comment or frontmatter",
        "notes are named only in a comment or frontmatter",
        f"Those parts of {INDEX} never load. Move the name into an ordinary line.",
    ),
    "dead-link": FindingWording(
        "link leads to no note",
        "links lead to no note",
        "Correct the link or restore the note. If it is gone, keep the line's text without the link: "
        "it may be the only copy of that fact.",
    ),
    "duplicate-entry": FindingWording(
        "index line repeats the link of an earlier one",
        "index lines repeat the link of an earlier one",
        "Merge the two lines into one.",
    ),
    "long-file": FindingWording(
        "note is too long for the agent to read at once",
        "notes are too long for the agent to read at once",
        f"The agent reads about {ONE_READ:,} bytes of a file at a time, so it may miss a link further on. To list "
        "the linked notes in the archive, run `archive --apply` on this folder, by name and not with --all.",
    ),
    "conflict-copy": FindingWording(
        "file is a sync tool's conflict copy",
        "files are a sync tool's conflict copies",
        "Such a copy does not count as a note. Merge it into the original, and delete it.",
    ),
    "encoding": FindingWording(
        "file is not UTF-8 text",
        "files are not UTF-8 text",
        "Save each as UTF-8, unless it is encrypted. Until then, its text and its links may be garbled.",
    ),
    "partly-scanned": FindingWording(
        f"note is over {MAX_SCAN // MIB} MiB",
        f"notes are over {MAX_SCAN // MIB} MiB",
        "Links further on in it are not counted. Split it into smaller notes.",
    ),
}
SHORTENING_ADVICE = (
    f"Shorten it to under {NEAR_LINES} lines and {NEAR_SIZE:,} characters, which leaves a tenth spare for new "
    "entries. Keep its standing rules, and move other detail and old entries into notes."
)
IMPORT_CAVEAT = (
    "An import fails in some conversations, such as those that start in a subdirectory, and Claude Code tells the "
    "agent to shorten this index all the same."
)


def file_and_line(file: str, line: int | None) -> str:
    if line is None:
        return file
    return f"{file}:{line}"


def new_finding(code: Code, fact: str, advice: str, *spots: Spot, file: str = INDEX) -> Finding:
    """Build a finding, whose line is that of its first spot. The fact and the advice must name no note."""
    if not spots:
        return Finding(code, file, None, f"{fact}. {advice}", False, fact, spots, advice)
    details = "; ".join(f"{file_and_line(file, spot.line)}, {spot.text}" for spot in spots)
    return Finding(code, file, spots[0].line, f"{fact} ({details}). {advice}", False, fact, spots, advice)


MISSING_ARCHIVE = new_finding(
    "stale-archive",
    f"the archive is gone, but {INDEX} still links to it",
    "Run `archive --apply` on this folder.",
    file=ARCHIVE,
)
WAY_TO_AN_INDEX = 'unlock or fetch it; if it is neither, give it a title such as "# Memory", and save it as UTF-8'
NOT_AN_INDEX = new_finding(
    "encoding",
    f"{INDEX} does not look like an index, and may be encrypted or a placeholder",
    "If it is encrypted, unlock it. If it stands in for another file, as with git-lfs, git-annex or a symlink "
    "that git wrote as text, fetch that file. Should it start with a line about the archive, `archive --undo "
    '--apply` takes that out first. Only if it is the index as it stands, give it a title such as "# Memory", and '
    "save it as UTF-8.",
)


class Obstacle(NamedTuple):
    """What keeps a folder from loading, and what to do about it."""

    cause: str
    advice: str

    def as_finding(self) -> Finding:
        """Return this obstacle as a `stranded` finding."""
        return new_finding("stranded", f"nothing loads these notes, as {self.cause}", self.advice)


def repeatable_finding(code: Code, file: str, line: int | None, text: str) -> Finding:
    """Build one finding of a code in WORDING_BY_CODE. It is marked private, as it may name a note."""
    wording = WORDING_BY_CODE[code]
    finding = new_finding(code, f"1 {wording.one}", wording.advice, Spot(line, text), file=file)
    return finding._replace(private=True)


def past_cut_wording(imported_by: str | None, lines: int = 1) -> str:
    """Return the words that end a sentence about index lines past the cut, such as "do not load"."""
    if imported_by and lines == 1:
        return "loads only through the import"
    if imported_by:
        return "load only through the import"
    if lines == 1:
        return "does not load"
    return "do not load"


def lost_lines_text(lines: int, imported_by: str | None) -> str:
    """Return a clause such as "3 lines of MEMORY.md do not load"."""
    return f"{counted(lines, 'line')} of {INDEX} {past_cut_wording(imported_by, lines)}"


def file_or_note(folder: str, file: str) -> str:
    """Return a file's path, or just "a note" if the file lies in this folder, so that no note's name is given away."""
    if lies_in(real_path_of(file), real_path_of(folder)):
        return "a note"
    return file


def has_code(findings: Iterable[Finding], *codes: Code) -> bool:
    return any(finding.code in codes for finding in findings)


def is_stranded(findings: Iterable[Finding]) -> bool:
    return has_code(findings, "stranded")


def can_archive_help(findings: Collection[Finding]) -> bool:
    """Tell whether an archive could bring this folder's notes back: MEMORY.md loads, and looks like an index."""
    return not is_stranded(findings) and NOT_AN_INDEX not in findings


# ======================================================================================
# Findings: the index's links
# ======================================================================================


CODE_SPAN = r"(?<!`)(`{1,3})(?!`).*?(?<!`)\1(?!`)"  # `code`, closed by as many backticks as opened it
INDEX_LINK = r"""(?x)
      \[\[ (?P<wikilink> [^][]{1,1000} ) \]\] (?!\()
    | \[ [^][]* (?: \[ [^][]* \] [^][]* ){0,4} \]                       # [text], which may hold [brackets],
      \( (?P<target> <[^<>]*> | [^()]* (?: \( [^()]* \) [^()]* ){0,4} ) \)?  # then (target (1).md "title")
    | ^ \[ [^][]+ \]: (?P<definition> .* )                              # [label]: target
"""
LINK_PATH = r"""(?ix)
    \s* <?                                                              # as in <a b.md#why> "title"
    ( [^\s:<>"] [^:<>"]*? \.md )                                        # a path, which is no URL,
    (?: $ | [>\#] | \s+ (?: ["'(] | $ ) )                               # up to its end, anchor or title
"""
OUTSIDE = r"[/\\$]|~/|\.\./|\w+:/"  # the start of a path that is not inside the folder
MARKS_BEFORE_ENTRY = r"<\w+>|\[[xX]\]|[\d_\u2139]"  # tags, a ticked box, numbers, and an emoji that counts as a letter
OPENS_ITEM = r"[\s>]*(?:[-*+][ \t]|\d+[.)][ \t]|#+ |<li>)|.*\|"  # a list item, a heading or a table cell
ANY_BULLET = r"(?:[-+]|=>|[^\0-\x7f\s])(?!\d)"  # a dash, an arrow, an emoji or any other symbol, but for SENTENCE_MARKS
# Quotes, brackets and stops, which a wrapped sentence may open with.
SENTENCE_MARKS = r"[\xa7\xab\u2018-\u201f\u2026\u2039\u3001\u3002\u3008-\u3011\uff08\uff09\uff0c]"
ENDS_TEXT = r"[\s>]*(?:#+ |\||<.*>\s*$)|[-=*_>\s]*$"  # a heading, a table row or a tag; a blank line or a rule
LIKE_ENTRY = r"[*_]*(?:\s*(?:[:\uff1a\u2013\u2014]|$)|\s+- )"  # after a link: nothing, or as in [a](a.md): what it says
LIKE_SENTENCE = r"[*_]*[,.;)\u3001\u3002\uff0c]"  # as in [a](a.md), oldest first
SENTENCE_ENDS = tuple(".:!?*\u3002\uff1a")  # also the end of a label, as in **Rules**


class IndexLink(NamedTuple):
    """A link in the index."""

    line: int
    shown: str
    path: str  # the path that it asks for or, for a wikilink, the stem
    candidates: Candidates
    is_wikilink: bool
    is_entry: bool


def opening_link(line: str) -> re.Match[str] | None:
    """Return a line's first link, if no word comes before it in that line or in its table cell."""
    link = re.search(INDEX_LINK, line)
    if link is None or link["definition"] is not None:
        return None
    start_of_cell = line[: link.start()].rpartition("|")[2]
    if re.search(r"\w", re.sub(MARKS_BEFORE_ENTRY, "", start_of_cell)):
        return None
    return link


def entry_lines(lines: Sequence[str]) -> set[int]:
    """Return the numbers of the index lines that are entries: those that open with a link, and continue no sentence."""
    entries = set()
    bare_lines = {}  # for each line that opens with a link and is no list item: its number, and its text after the link
    for number, line in enumerate(lines, 1):
        link = opening_link(line)
        if link is None:
            continue
        before = line[: link.start()]
        is_item = re.match(OPENS_ITEM, before)
        if is_item or re.search(ANY_BULLET, re.sub(SENTENCE_MARKS, "", before)):
            entries.add(number)
        if not is_item:
            bare_lines[number] = line[link.end() :]

    # A sentence may have been wrapped just before a link. In doubt it was, as the advice for an entry would break it.
    for number, rest in bare_lines.items():
        above = lines[number - 2]
        rest_above = bare_lines.get(number - 1)
        if number == 1 or re.match(ENDS_TEXT, above):
            is_entry = True
        elif re.match(LIKE_ENTRY, rest):
            is_entry = rest_above is not None or starts_bare_list(above, rest, bare_lines.get(number + 1))
        else:
            is_entry = rest_above is not None and number - 1 in entries and reads_alike(rest_above, rest)
        if is_entry:
            entries.add(number)
    return entries


def starts_bare_list(above: str, rest: str, rest_below: str | None) -> bool:
    """Tell whether a line that opens with a link, and has no bullet, starts a list of entries.

    It does if the next line looks like an entry too, or if it describes its link and the line `above` ends a
    sentence. `rest` and `rest_below` are the text after the link in this line and in the next.
    """
    if rest_below is not None and re.match(LIKE_ENTRY, rest_below):
        return True
    return ends_sentence(above) and bool(rest.strip(BLANKS + "*_"))


def reads_alike(rest_above: str, rest: str) -> bool:
    """Tell whether two adjacent lines are two entries rather than one wrapped sentence, by the text after their links.

    They are if both texts end a sentence, or neither does. They are not if the first is in an entry's usual form,
    as the second is not, or if the second starts with punctuation.
    """
    if re.match(LIKE_ENTRY, rest_above) or re.match(LIKE_SENTENCE, rest):
        return False
    return ends_sentence(rest_above) == ends_sentence(rest)


def ends_sentence(text: str) -> bool:
    return text.rstrip().endswith(SENTENCE_ENDS)


def index_links(folder: Folder) -> Iterator[IndexLink]:
    """Yield each wikilink in the index, and each Markdown link to a .md file.

    Code, comments and frontmatter are skipped.
    """
    body = []
    for part in folder.load.parts:
        if part.zone in BODY_ZONES:
            body.append(part.text)
        else:
            body.append("\n" * part.text.count("\n"))
    lines = re.sub(CODE_SPAN, "code", without_fences("".join(body))).split("\n")
    with_entry = entry_lines(lines)
    for number, line in enumerate(lines, 1):
        for position, link in enumerate(re.finditer(INDEX_LINK, line)):
            is_entry = position == 0 and number in with_entry
            if name := link["wikilink"]:
                candidates = folder.catalog.find_wikilink(name, "")
                yield IndexLink(number, link[0], wikilink_stems(name)[-1], candidates, True, is_entry)
            elif path := re.match(LINK_PATH, (link["target"] or link["definition"] or "")[:MAX_PATH]):
                name = path[1]
                candidates = folder.catalog.find_file(name, "") or folder.catalog.find_written(name, "")
                yield IndexLink(number, name, as_path(name), candidates, False, is_entry)


def is_spelled_right(folder: Folder, link: IndexLink, note: str) -> bool:
    """Tell whether a link gives the right path to its note, so that the agent can open it. A wikilink needs no path."""
    if link.is_wikilink or link.path == note:
        return True
    readings = {link.shown, link.path, as_path(re.sub(ESCAPED_UNDERSCORE, "_", link.shown))}
    return any(nfc(location) == nfc(note) for path in readings for location in folder.catalog.locations(path, ""))


def is_dead(folder: Folder, link: IndexLink) -> bool:
    """Tell whether a link that opens no note was meant for a note. Other such links lead elsewhere, which is normal."""
    if link.is_wikilink:
        return link.is_entry and not re.match(OUTSIDE, link.path) and not os.path.exists(folder.path(link.path))
    inside = [location for location in folder.catalog.locations(link.path, "") if not re.match(OUTSIDE, location)]
    if not inside or any(os.path.exists(folder.path(location)) for location in inside):
        return False
    if any(os.path.isdir(folder.path(posixpath.dirname(location))) for location in inside):
        return True
    projects = list(path_and_parents(os.path.dirname(folder.real_path)))  # the folder may lie inside its project
    if folder.place.project:
        projects = [folder.place.project]
    is_project_file = any(os.path.exists(path_of(project, inside[0])) for project in projects)
    return link.is_entry and not is_project_file


def sameness_key(path: str) -> str:
    """Return a key for a note's name that stays the same when it is moved, or its case, separators or type change."""
    stem = loose_form(stem_of(base_name(path)))
    first_word, _, rest = stem.partition("_")
    if rest and first_word in NOTE_TYPES:
        stem = rest
    return re.sub(r"(?<!\d)_|_(?!\d)", "", stem)  # 1_11 and 11_1 differ


def link_findings(folder: Folder) -> Iterator[Finding]:
    """Yield the `duplicate-entry` and `dead-link` findings of the index."""
    first_lines: dict[str, int] = {}
    dead = []
    for link in index_links(folder):
        note = None
        if len(link.candidates) == 1 and link.candidates[0] != ARCHIVE:
            note = link.candidates[0]
        opens_a_note = note is not None and is_spelled_right(folder, link, note)
        if not opens_a_note and is_dead(folder, link):
            dead.append(link)
        if link.is_entry and note in folder.notes:
            first_line = first_lines.setdefault(note, link.line)
            if first_line != link.line:
                yield repeatable_finding("duplicate-entry", INDEX, link.line, f"{note}, as in line {first_line}")
    if is_archive_missing(folder):  # a missing archive has its own finding, which needs no edit of the index
        dead = [link for link in dead if ARCHIVE not in link.candidates]
    if dead:
        yield from dead_link_findings(folder, dead)


def dead_link_findings(folder: Folder, dead: list[IndexLink]) -> Iterator[Finding]:
    """Yield a finding for each dead link, with the note that was probably meant if there is plainly one."""
    notes_by_base_name = group_by(base_name, folder.notes)
    notes_by_key = group_by(sameness_key, folder.notes)
    for link in dead:
        text = link.shown
        candidates = [name for name in link.candidates if name != ARCHIVE]
        same = candidates or notes_by_base_name.get(base_name(link.path)) or notes_by_key.get(sameness_key(link.path))
        if len(candidates) > 1:
            text += f" (fits both {candidates[0]} and {candidates[1]}; write the path)"
        elif same and len(same) == 1:
            text += f" (did you mean {same[0]}?)"
        yield repeatable_finding("dead-link", INDEX, link.line, text)


# ======================================================================================
# Findings: the cut and the files
# ======================================================================================


def merge_conflict_line(index: bytes) -> int | None:
    """Return the number of the line where git's conflict markers start, if any.

    Markers in a closed fence do not count.
    """
    text = with_unix_newlines(decode(index))
    above_last_marker, _, _ = text.rpartition("\n>>>>>>>")
    lines = without_fences(text).split("\n")
    for number, line in enumerate(lines[: count_lines(above_last_marker)], 1):
        if re.match(r"<{7,}(?:\s|$)", line):
            return number
    return None


def all_findings(folder: Folder) -> Iterator[Finding]:
    yield from blocking_findings(folder)
    if folder.may_be_no_index:  # any other finding may be about ciphertext, which its advice would destroy
        return
    findings = list(findings_in_files(folder))
    asks_for_an_edit = any(finding.file == INDEX for finding in findings)
    # An earlier version may have put our line into ciphertext, which is then kept up, but must still not be edited.
    if asks_for_an_edit and not is_plainly_an_index(folder):
        yield NOT_AN_INDEX
    else:
        yield from findings


def findings_in_files(folder: Folder) -> Iterator[Finding]:
    """Yield the findings about what the index, the notes and the archive hold."""
    yield from encoding_findings(folder)
    yield from cut_findings(folder)
    yield from hidden_findings(folder)
    yield from link_findings(folder)
    yield from long_file_findings(folder)
    for name, size in folder.sizes.items():
        if size > MAX_SCAN:
            yield repeatable_finding("partly-scanned", name, None, f"{size:,} bytes")
    for name in folder.conflict_copies:
        yield repeatable_finding("conflict-copy", name, None, "a copy")
    if is_archive_missing(folder):
        yield MISSING_ARCHIVE
    elif folder.index is not None and is_ours(folder.archive) and not folder.unread:
        yield from archive_findings(folder)


def missing_index_advice(path: str) -> str:
    """Say how to get a folder's index back: from our newest backup, by renaming a file, or by creating it."""
    if backup := newest_backup(path, INDEX, WHOLE_FILES):
        return f"Copy its newest backup, {backup.path}, to {INDEX}. Then run `archive`."
    return (
        f"If there is a memory.md in any other letter case, rename it to {INDEX}. "
        f"If not, create {INDEX}, even empty, and run `archive`."
    )


def blocking_findings(folder: Folder) -> Iterator[Finding]:
    """Yield the findings that keep the index from loading as it should. Hooks and `archive` report these too."""
    yield from folder.place.findings
    if folder.index is None and folder.notes:
        yield Obstacle(f"there is no {INDEX}", missing_index_advice(folder.place.path)).as_finding()
    if folder.may_be_no_index:
        yield NOT_AN_INDEX
    elif line := merge_conflict_line(folder.index or b""):
        advice = "Keep the lines that you want, and delete the markers."
        yield new_finding("merge-conflict", f"{INDEX} holds git's conflict markers", advice, Spot(line, "the first"))


def encoding_findings(folder: Folder) -> Iterator[Finding]:
    first_lines = {INDEX: first_garbled_line(folder.index or b""), **folder.garbled}
    for name, line in first_lines.items():
        if line:
            yield repeatable_finding("encoding", name, line, "the first garbled line")._replace(private=name != INDEX)


def cut_findings(folder: Folder) -> Iterator[Finding]:
    """Yield `past-cut` if index lines do not load, or `near-cut` if the index is nearly full.

    We cannot tell a standing rule from a stale detail, so the advice never says which lines should go.
    """
    load = folder.load_by_chars
    size = load.size
    is_nearly_full = size.lines >= NEAR_LINES or size.chars >= NEAR_SIZE
    if size.lines_past_cut:
        importer = folder.place.imported_by
        fact = lost_lines_text(size.lines_past_cut, importer)
        advice = SHORTENING_ADVICE
        if importer:
            fact += f" in {file_or_note(folder.place.path, importer)}"
            advice = f"{IMPORT_CAVEAT} {advice}"
        if load.is_too_large:
            fact += f", as the file is over {MAX_INDEX // MIB} MiB, comments and frontmatter included"
        yield new_finding("past-cut", fact, advice, *joined_by_line(past_cut_spots(folder, load)))
    elif is_nearly_full and folder.loader != "import":
        room = f"{counted(MAX_LINES - size.lines, 'line')} and {counted(MAX_SIZE - size.chars, 'character')}"
        fact = f"{INDEX} is nearly full. All of it still loads, with room for {room} more"
        yield new_finding("near-cut", fact, SHORTENING_ADVICE)


def past_cut_spots(folder: Folder, load: LoadedIndex) -> Iterator[Spot]:
    """Yield the lines that `past-cut` points to: the first lost, the first lost that names no note, and the longest."""
    yield Spot(load.first_lost_line(), "the first of them")
    if plain := folder.naming_no_note(load.lines_in("past-cut")):
        which = "a line"
        if len(plain) > 1:
            which = f"the first of {len(plain):,}"
        yield Spot(plain[0].line, f"{which} with no link to a note; no archive restores such text")
    if load.size.chars > MAX_SIZE and not load.is_too_large:
        sizes = Counter({line.line: size_of(line.text, "chars", "utf-8") for line in load.lines_in(*BODY_ZONES)})
        ranks = ("the longest line", "the second longest", "the third longest")
        for rank, (number, size) in zip(ranks, sizes.most_common(len(ranks))):
            yield Spot(number, f"{rank}, {counted(size, 'character')}")


def joined_by_line(spots: Iterable[Spot]) -> Iterator[Spot]:
    """Merge a finding's remarks about the same line into one, by joining their texts."""
    for group in group_by(lambda spot: str(spot.line), spots).values():
        yield Spot(group[0].line, "; also ".join(spot.text for spot in group))


def hidden_findings(folder: Folder) -> Iterator[Finding]:
    """Yield a finding for each note that the index names only in a comment or in frontmatter."""
    told = {ARCHIVE, *folder.at_step_one, *folder.named_in(folder.load.text_in("past-cut"))}
    for line in folder.load.lines_in(*DROPPED_ZONES):
        for name in sorted(folder.named_in(line.text) - told):
            told.add(name)
            yield repeatable_finding("hidden-entry", INDEX, line.line, name)


def long_file_findings(folder: Folder) -> Iterator[Finding]:
    """Yield a finding for each long note that keeps another in reach only by a link past its first ONE_READ bytes."""
    long_notes = [name for name, size in folder.sizes.items() if size > ONE_READ and name in folder.at_step_one]
    if not long_notes:
        return
    in_sight = set(folder.at_step_one)
    for source in folder.at_step_one.difference(long_notes):
        in_sight |= folder.named_by(source, folder.archive)
    for note in long_notes:
        if not folder.named_by_note(note) <= in_sight:
            in_sight |= folder.named_in_bytes(folder.read(note)[:ONE_READ], note)
    for note in long_notes:
        if late := folder.named_by_note(note) - in_sight - {ARCHIVE}:
            linked = counted(len(late), "note is", "notes are")
            yield repeatable_finding("long-file", note, None, f"{linked} linked only from far down in it")


def is_archive_missing(folder: Folder) -> bool:
    """Tell whether our line is still in the index, though the archive that it leads to has been deleted."""
    return folder.archive is None and has_our_line(folder.index)


def archive_findings(folder: Folder) -> Iterator[Finding]:
    """Yield `stale-archive` if `archive` would change a file, or if the loaded index does not name the archive."""
    units: set[Unit] = {folder.unit, "bytes"}  # an archive made by the cautious default is good for either
    advice = "Run `archive --apply` on this folder, which renews the archive and its line in the index."
    try:
        plans = [plan_archive(folder, unit) for unit in units]
        if ARCHIVE in folder.at_step_one and Plan(folder.index, folder.archive) in plans:
            return
    except ReachError as refusal:
        advice = f"`archive` would mend that, but refuses: {refusal}."
    fact = f"the archive is out of date, as a note or {INDEX} has changed"
    yield new_finding("stale-archive", fact, advice, file=ARCHIVE)


def reach_by_other_unit(folder: Folder) -> Reach | None:
    """Count the buried notes and cut lines by characters if this run counts bytes, and the other way round.

    Return None if both units cut in the same place.
    """
    other = folder.load_of(folder.index, OTHER_UNIT[folder.unit])
    if other.loaded == folder.load.loaded:
        return None
    return folder.reach_with(other, folder.archive)


# ======================================================================================
# The client's ways (pure): how it reads an index and what it drops, as measured
# ======================================================================================


BOM = "\ufeff"
CODEC_BY_BOM = {
    b"\xff\xfe\0\0": "utf-32-le",
    b"\0\0\xfe\xff": "utf-32-be",
    b"\xff\xfe": "utf-16-le",
    b"\xfe\xff": "utf-16-be",
}
# What the client trims. Python's own idea of white space differs.
BLANKS = (
    " \t\n\v\f\r\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000\ufeff"
)
INDEX_FRONTMATTER = rf"(?s)---[ \t\r]*\n.*?---[{BLANKS}]*"  # any `---` closes it, even in mid-line

# Just enough Markdown to tell a top-level comment from one inside another block.
# These patterns are kept as text: `re` compiles each on first use, and most runs need few of them.
BLOCK_TAG_NAMES = (
    "address|article|aside|base|basefont|blockquote|body|caption|center|col|colgroup|dd|details|dialog|dir"
    "|div|dl|dt|fieldset|figcaption|figure|footer|form|frame|frameset|h[1-6]|head|header|hr|html|iframe"
    "|legend|li|link|main|menu|menuitem|meta|nav|noframes|ol|optgroup|option|p|param|search|section"
    "|summary|table|tbody|td|tfoot|th|thead|title|tr|track|ul"
)
BLOCK_TAG = rf"(?i:</?(?:{BLOCK_TAG_NAMES})(?: |$|/?>))"  # <div> and whatever follows
RAW_TAG = r"(?i:<(?P<tag>script|pre|style|textarea)(?:[\s>]|$))"  # <pre>, which runs to </pre>
LONE_TAG = r"(?i:</?[a-z][\w-]*(?: +[a-z_:][^<>]*)?/?>[ \t]*$)"  # <img src=x> alone on its line
FENCE = r"(?P<fence>`{3,}(?!.*?`)|~{3,})"  # ```sh
MARGIN = r" {0,3}"  # before a block at the top level,
NESTED_MARGIN = r"[ \t>]*(?:[-*+] |\d+\. )?"  # and before one in a list or a quote
HEADING = r" {0,3}#{1,6}(?:\s|$)"  # ## Title
RULE = r" {0,3}(?:- *- *-[- ]*|\* *\* *\*[* ]*|_ *_ *_[_ ]*)$"  # - - -
BULLET = r" {0,3}(?:[-*+]|\d{1,9}[.)])(?: {1,4}(?! )| |$)"  # "1. ", up to where the item's text starts
QUOTE = r" {0,3}>"
DEFINITION = r" {0,3}\[[^][]+\]: *\S+ *(?:[\"'(].*)?$"  # [label]: target "title"
COMMENT = r"(?s)<!--.*?-->"
ENDS_PARAGRAPH = (MARGIN + FENCE, HEADING, RULE, QUOTE, r" {0,3}(?:[-*+]|1[.)]) ", "<!--", BLOCK_TAG, RAW_TAG)
ENDS_LIST_ITEM = (HEADING, RULE, BULLET, r" {0,3}(?:```|~~~|#|<!--|<[a-zA-Z].*>)")
ENDS_HEADING_TEXT = r"""(?mx)
      ^ (?P<underline> [ ]{0,3} (?: =+ | -+ ) [ ]* $ \n? )  # this makes the text above a heading;
    | ^ [ \t]* $                                            # all else rules that out: a blank line,
    | ^ (?: [ ]{4} | \t )                                   # indented code,
    | ^ (?: [-*+] | \d{1,9}[.)] ) [ ]                       # a list item,
    | ^ [ ]{0,3} (?: ``` | ~~~ | > | \# | <[^\n>]+>$ )      # another block,
    | \Z                                                    # or the end
"""


def fenced_block(margin: str) -> str:
    """Return a pattern for a fenced block with its contents.

    A fence that has no `closing` runs to the end of the text.
    """
    closing = rf"\n{margin}(?P=fence)[`~]* *\r?$"
    return rf"(?m)^{margin}{FENCE}[\s\S]*?(?:(?P<closing>{closing})|\Z)"


BLOCK_END_BY_OPENING = {
    FENCE: fenced_block(MARGIN),
    RAW_TAG: RAW_TAG + r"[\s\S]*?(?:(?i:</(?P=tag)>).*\n*|\Z)",
    "<!--": r"-->.*\n*",
    r"<\?": r"\?>\n*",
    r"<!\[CDATA\[": r"\]\]>\n*",
    "<![A-Za-z]": r">\n*",
    BLOCK_TAG: r"\n[ \t]*\n",
    LONE_TAG: r"\n[ \t]*\n",
}

BlockKind = Literal["text", "comment", "other"]  # text is a paragraph, a heading, a list item or a quote
Zone = Literal["loaded", "past-cut", "frontmatter", "comment"]
DROPPED_ZONES: tuple[Zone, ...] = ("frontmatter", "comment")
BODY_ZONES: tuple[Zone, ...] = ("loaded", "past-cut")


class IndexPart(NamedTuple):
    """A stretch of the index, whether it loads or why not, and the number of its first line."""

    zone: Zone
    line: int
    text: str


class LoadedIndex(NamedTuple):
    """An index as the client sees it: the text that loads, and the zone of every part."""

    parts: list[IndexPart]
    loaded: str
    size: IndexSize
    is_too_large: bool  # it is over MAX_INDEX, so none of it loads

    def first_lost_line(self) -> int:
        """Return the number of the first line past the cut, or sys.maxsize if all lines load."""
        return next((part.line for part in self.parts if part.zone == "past-cut"), sys.maxsize)

    def text_in(self, zone: Zone) -> str:
        return "\n".join(part.text for part in self.parts if part.zone == zone)

    def lines_in(self, *zones: Zone) -> Iterator[IndexPart]:
        """Yield each line in these zones that is not blank."""
        for part in self.parts:
            if part.zone in zones:
                for number, line in enumerate(part.text.split("\n"), part.line):
                    if line.strip():
                        yield IndexPart(part.zone, number, line)


def codec_of(data: bytes) -> str:
    """Return the codec that a file's BOM names, or else UTF-8."""
    return CODEC_BY_BOM.get(data[:4]) or CODEC_BY_BOM.get(data[:2], "utf-8")


def decode(data: bytes) -> str:
    """Decode a file by its BOM, or else as UTF-8. The BOM is dropped, and invalid bytes become U+FFFD."""
    return data.decode(codec_of(data), "replace").removeprefix(BOM)


def as_utf8(data: bytes) -> bytes:
    if codec_of(data) == "utf-8":
        return data
    return decode(data).encode()


def with_unix_newlines(text: str) -> str:
    if "\r" not in text:  # far quicker than the search for two characters
        return text
    return text.replace("\r\n", "\n").replace("\r", "\n")


def exact_text(data: bytes) -> str:
    """Decode a file, and give it Unix line ends.

    Unlike `decode`, this keeps invalid bytes, so they can be written back.
    """
    return with_unix_newlines(as_utf8(data).decode("utf-8", "surrogateescape").removeprefix(BOM))


def next_line_start(text: str, position: int) -> int:
    line_end = text.find("\n", position)
    if line_end < 0:
        return len(text)
    return line_end + 1


def starts_like(line: str, *patterns: str) -> bool:
    """Tell whether a line starts with a match of any of these patterns."""
    return bool(re.match("|".join(patterns), line))


def frontmatter_end(text: str) -> int:
    """Return the position at which an index's body starts, which is 0 if it has no frontmatter."""
    if frontmatter := re.match(INDEX_FRONTMATTER, text):
        return frontmatter.end()
    return 0


def without_fences(text: str) -> str:
    """Empty each line of every closed code fence in a text, so that the other lines keep their numbers."""

    def emptied(block: re.Match[str]) -> str:
        if block["closing"]:
            return "\n" * block[0].count("\n")
        return block[0]

    if "```" not in text and "~~~" not in text:  # far quicker than the pattern, on a long archive
        return text
    return re.sub(fenced_block(NESTED_MARGIN), emptied, text)


def block_end_pattern(line: str) -> str | None:
    """Return a pattern for the end of the fence or HTML block that this unindented line opens, if it opens one."""
    for start, end in BLOCK_END_BY_OPENING.items():
        if re.match(start, line):
            return end
    return None


class BlockScanner:
    """Splits a Markdown text into its top-level blocks, as the client's parser does."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.item_indent: int | None = None  # the indent of the text in the open list item or quote
        self.in_paragraph = False
        self.heading_end: re.Match[str] | None = None  # cached, or each paragraph would search afresh

    def blocks(self, last_start: int) -> Iterator[tuple[BlockKind, int, int]]:
        """Yield the kind, start and end of each top-level block that starts at or before the position `last_start`."""
        while self.position <= last_start:
            start = self.position
            kind = self._open_block()
            while kind == "text" and self.position < len(self.text) and self._continue_block(self._next_line()):
                self.position = next_line_start(self.text, self.position)
            yield kind, start, self.position

    def _next_line(self) -> str:
        return self.text[self.position : next_line_start(self.text, self.position)].rstrip("\n").expandtabs(4)

    def _open_block(self) -> BlockKind:
        """Start a block at the current position, and return its kind.

        Advance past its first line or, for a fence or HTML, past all of it.
        """
        start = self.position
        line = self._next_line()
        self.position = next_line_start(self.text, start)
        self.item_indent = None
        self.in_paragraph = False
        if starts_like(line, HEADING):
            return "text"
        if starts_like(line, " *$", "    ", RULE, DEFINITION):
            return "other"
        end_pattern = block_end_pattern(line.lstrip(" "))
        if end_pattern is None:
            self._open_text_block(line)
            return "text"
        end = re.compile(end_pattern).search(self.text, start)
        if not end:
            self.position = len(self.text)
            return "other"
        self.position = end.end()
        if starts_like(line, " *<!--"):
            return "comment"
        return "other"

    def _continue_block(self, line: str) -> bool:
        """Tell whether a line continues the current paragraph, list item or quote, and update `in_paragraph`."""
        indent = len(line) - len(line.lstrip(" "))
        if indent == len(line):
            self.in_paragraph = False
            return True
        if self.item_indent is None:
            return self.in_paragraph and not starts_like(line, *ENDS_PARAGRAPH)
        if indent >= self.item_indent:
            self.in_paragraph = not starts_like(line[self.item_indent :], MARGIN + FENCE, HEADING, RULE, "    ")
            return True
        return self.in_paragraph and not starts_like(line, *ENDS_LIST_ITEM)

    def _open_text_block(self, line: str) -> None:
        """Record that this line opens a list item, a quote or a paragraph."""
        self.in_paragraph = True
        if bullet := re.match(BULLET, line):
            self.item_indent = bullet.end()
        elif re.match(QUOTE, line):
            self.item_indent = sys.maxsize  # a quote ends as a list item does, but no indent continues it
        else:
            self._skip_underlined_heading()

    def _skip_underlined_heading(self) -> None:
        """Advance past the open paragraph if an underline makes it a heading. A comment inside such a heading stays."""
        if self.heading_end is None or self.heading_end.start() < self.position:
            self.heading_end = re.compile(ENDS_HEADING_TEXT).search(self.text, self.position)
        if self.heading_end and self.heading_end["underline"]:
            self.in_paragraph = False
            self.position = self.heading_end.end()


def comment_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each top-level HTML comment, which the client drops.

    The span includes the line ends after the comment. If other text shares the comment's lines, that text and the
    line ends stay.
    """
    for kind, start, end in BlockScanner(text).blocks(last_start=text.rfind("<!--")):
        if kind != "comment":
            continue
        comments_end = text.rindex("-->", start, end) + len("-->")
        other_text = re.sub(COMMENT, "", text[start:comments_end]) + text[comments_end:end]
        if other_text.strip(BLANKS):
            for comment in re.compile(COMMENT).finditer(text, start, comments_end):
                yield comment.span()
        else:
            yield start, end


def split_dropped(text: str) -> Iterator[tuple[Zone, str]]:
    """Split a project's index into frontmatter, comments and the rest.

    The rest is marked "loaded", as the cut comes later.
    """
    body_start = frontmatter_end(text)
    yield "frontmatter", text[:body_start]
    body = text[body_start:]
    if "<!--" in body:
        body = with_unix_newlines(body)
    position = 0
    for start, end in comment_spans(body):
        yield "loaded", body[position:start]
        yield "comment", body[start:end]
        position = end
    yield "loaded", body[position:]


def measured_text(zone: Zone, text: str, codec: str) -> str:
    """Return what a piece of the index adds to its measured size.

    A dropped piece adds nothing, except in UTF-16: the client reads that as UTF-8, and so drops nothing.
    """
    if zone == "loaded":
        return text
    if codec == "utf-8":
        return ""
    return re.sub(".", "\0", text)  # it takes room, but names no note


def size_of(text: str, unit: Unit, codec: str) -> int:
    """Return a text's size in bytes of this codec or, for "chars" in a UTF-8 file, in UTF-16 units."""
    if unit == "chars" and codec == "utf-8":
        return len(text.encode("utf-16-le")) // 2
    return len(text.encode(codec))


def count_lines(text: str) -> int:
    if not text:
        return 0
    return text.count("\n") + 1


def number_parts(pieces: Iterable[tuple[Zone, str]], room: int, codec: str) -> list[IndexPart]:
    """Turn the pieces of an index into parts with line numbers.

    Text after `room` measured characters becomes "past-cut".
    """
    parts = []
    line = 1
    for zone, text in pieces:
        taken = len(measured_text(zone, text, codec))
        kept = text
        if taken > room:
            kept = text[:room]
        parts.append(IndexPart(zone, line, kept))
        parts.append(IndexPart("past-cut", line + kept.count("\n"), text[len(kept) :]))
        line += text.count("\n")
        room = max(room - taken, 0)
    return [part for part in parts if part.text]


########################################################################################
# Part 2, the machine: where the folders are, and what loads them
########################################################################################

# ======================================================================================
# The client's ways: projects and their slugs
# ======================================================================================


MAX_SLUG = 200  # past this the client cuts a slug and adds a hash
MAX_BELOW_CUT = 2000  # how many directories to search for the project of a hashed name
NETWORK_PATH = r"""(?x)
      \\\\ (?! \?\\[a-z]:\\ )    # \\server\share or \\?\UNC\server\share, but not \\?\c:\notes,
    | \\\?\?\\                   # or \??\UNC\server\share
"""


class Project(NamedTuple):
    """The directories that decide which memory a conversation gets."""

    start: str  # where the conversation starts
    checkout: str  # the top of the git checkout around `start`
    root: str  # the same as `checkout` or, if that is a linked worktree, the top of the main checkout


def git_pointer_target(file: str) -> str | None:
    """Return the path in one of git's one-line pointer files, or None. Like the client, we resolve no symlink in it."""
    with suppress(*FAILURES, UnicodeError):
        data, _ = read_start(file, MAX_PATH)
        if line := os.fsdecode(data).removeprefix("gitdir:").strip():
            return os.path.normpath(os.path.join(os.path.dirname(file), usable_path(line)))
    return None


def main_checkout(checkout: str, may_open: Callable[[str], bool]) -> str:
    """Return the main checkout of a linked worktree.

    Any other checkout, even a submodule or a copied worktree, is its own. So is one whose files name a path that
    `may_open` turns down.
    """
    dot_git = os.path.join(checkout, ".git")
    git_directory = git_pointer_target(dot_git)
    if git_directory is None or not may_open(git_directory):
        return checkout
    common = git_pointer_target(os.path.join(git_directory, "commondir"))
    way_back = git_pointer_target(os.path.join(git_directory, "gitdir"))
    if not all(may_open(path) for path in (common, way_back) if path):
        return checkout
    is_a_copy = way_back is not None and real_path_of(way_back) != dot_git
    if common is None or is_a_copy:
        return checkout
    if os.path.basename(common) == ".git":
        return os.path.dirname(common)
    return common  # a bare repository


def network_share_of(path: str) -> str | None:
    """Return the server and share of a path that Windows may open over the network, or None for a local path."""
    spelled = path.replace("/", "\\").lower()
    if sys.platform != "win32" or not re.match(NETWORK_PATH, spelled):
        return None
    return "\\".join(spelled.split("\\")[2:4])


def checkout_of(directory: str) -> str:
    """Return the real path of the git checkout around a directory or, outside git, of that directory."""
    start = real_path_of(directory)
    for checkout in path_and_parents(start):
        if os.path.exists(os.path.join(checkout, ".git")):
            return checkout
    return start


def is_in_git(path: str) -> bool:
    """Tell whether a path, which need not exist yet, lies in a git checkout."""
    return holds_any(checkout_of(path), ".git")


def slug_of(path: str) -> str:
    """Return a path's slug, in which each UTF-16 unit that is no ASCII letter or digit is a `-`."""
    units = re.sub(r"[\U00010000-\U0010ffff]", "--", path)  # these characters take two UTF-16 units
    return re.sub("[^A-Za-z0-9]", "-", units)


def folder_name_of(path: str) -> str:
    """Return a project's name under projects/: its slug or, if that is long, its start and a hash of the path."""
    slug = slug_of(path)
    if len(slug) <= MAX_SLUG:
        return slug
    data = path.encode("utf-16-be", "surrogatepass")
    hashed = 0
    for high, low in zip(data[::2], data[1::2]):
        hashed = (31 * hashed + 256 * high + low) % 2**32
    number = min(hashed, 2**32 - hashed)  # its absolute value, as a signed number
    digits = ""
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{slug[:MAX_SLUG]}-{digits or 0}"


def unicode_forms(path: str) -> list[str]:
    """Return the two forms of a path that the client may make its slug from: as on disk, and NFC.

    The likelier comes first, which on macOS is reported to be NFC. The two may be equal.
    """
    forms = [from_disk(path), nfc(from_disk(path))]
    if sys.platform == "darwin":
        forms.reverse()
    return forms


def comparable_slug(slug: str) -> str:
    """Return a slug in lower case on Windows and macOS, where it keeps whichever case the path was typed in."""
    if sys.platform in ("win32", "darwin"):
        return slug.lower()
    return slug


def folder_names_of(*paths: str) -> list[str]:
    """Return each name under projects/ that the client may give a project at these paths, the likeliest first."""
    return [folder_name_of(form) for path in paths for form in unicode_forms(path)]


def every_slug_of(path: str) -> tuple[str, ...]:
    """Return a path's slug for each of its Unicode forms, in lower case on Windows and macOS."""
    return tuple({comparable_slug(slug_of(form)) for form in unicode_forms(path)})


def names_by_slug(directory: str) -> dict[str, list[str]]:
    """List a directory, and group the names in it by their slugs."""
    names: dict[str, list[str]] = {}
    for name in os.listdir(directory):
        for slug in every_slug_of(name):
            names.setdefault(slug, []).append(name)
    return names


NamesIn = Callable[[str], dict[str, list[str]]]  # `names_by_slug`, with a cache


class SlugMatches(NamedTuple):
    """The directories that a folder under projects/ may be named after."""

    directories: list[str]
    is_certain: bool  # the search was complete, so no other directory matches


def directories_with(slug: str, names_in: NamesIn) -> SlugMatches:
    """Find the directories on this machine that have this slug. `names_in` lists a directory's names by their slugs."""
    on_windows = sys.platform == "win32"
    has_drive = bool(re.match("[A-Za-z]--", slug))
    is_slug = has_drive or slug.startswith("-")
    is_share = on_windows and slug.startswith("--")  # a network share, which we never contact
    if not is_slug or is_share:
        return SlugMatches([], is_certain=False)
    if has_drive != on_windows:  # the folder was made on another kind of machine
        return SlugMatches([], is_certain=True)

    top = "/"
    if has_drive:
        top = slug[0].upper() + ":\\"
    was_truncated = len(slug) > MAX_SLUG
    found = walk_down(top, slug[len(top) : MAX_SLUG], was_truncated, names_in)
    if was_truncated:
        return directory_with_hash(slug, found)
    return found


def walk_down(top: str, slug_below: str, was_truncated: bool, names_in: NamesIn) -> SlugMatches:
    """Find the directories below `top` whose paths continue with `slug_below`.

    Slugs collide and cannot be decoded, so this enters each directory whose own slug fits. A slug that
    `was_truncated` may end in mid-name.
    """
    pending = [(top, slug_below)]  # a directory, and the rest of the slug
    visited = set()  # symlinks can lead to one directory in countless ways
    found = []
    is_certain = True
    while pending:
        directory, rest = pending.pop()
        step = (identity(directory), rest)
        if step in visited or not may_have_type(stat.S_IFDIR, directory):
            continue
        visited.add(step)
        if not rest:
            found.append(directory)
            continue
        try:
            for name, remainder in names_continuing_slug(names_in(directory), rest, was_truncated):
                pending.append((os.path.join(directory, name), remainder))
        except OSError:
            is_certain = False
    return SlugMatches(sorted(found), is_certain)


def names_continuing_slug(names: dict[str, list[str]], rest: str, was_truncated: bool) -> Iterator[tuple[str, str]]:
    """Yield each name in a directory with which the `rest` of a slug may start, and what is then left of the slug.

    `names` holds the directory's names by their slugs. A slug that `was_truncated` may end in mid-name.
    """
    slugs = [rest[: end.start()] for end in re.finditer("-(?=.)|$", rest)]  # any dash may be a slash
    if was_truncated:  # the slug may end in the middle of a name
        slugs += [slug for slug in names if f"{slug}-".startswith(rest)]
    for slug in slugs:
        for name in names.get(slug, ()):
            yield name, rest[len(f"{slug}-") :]


def directory_with_hash(slug: str, tops: SlugMatches) -> SlugMatches:
    """Find the directory whose long, hashed name is `slug`.

    The slug was cut, so it leads only as far as `tops`, and the search covers those and the directories below them.
    """
    queue = list(tops.directories)
    is_certain = tops.is_certain
    for directory in islice(queue, MAX_BELOW_CUT):  # the queue grows meanwhile, so the nearest come first
        if slug in [comparable_slug(folder_name_of(form)) for form in unicode_forms(directory)]:
            return SlugMatches([directory], True)
        try:
            with os.scandir(directory) as entries:
                queue += [entry.path for entry in entries if is_real_directory(entry)]
        except OSError:
            is_certain = False
    return SlugMatches([], is_certain and len(queue) <= MAX_BELOW_CUT)


# ======================================================================================
# The client's ways: settings
# ======================================================================================

MANAGED_DIRECTORY = {
    "darwin": "/Library/Application Support/ClaudeCode",
    "win32": r"C:\Program Files\ClaudeCode",
}.get(sys.platform, "/etc/claude-code")
FOLDER_SETTING = "autoMemoryDirectory"
BLOCK_READS = "blockReadsOutsideWorkingDirectories"  # under `permissions`
TYPE_BY_SETTING = {FOLDER_SETTING: str, "autoMemoryEnabled": bool, "env": dict, "permissions": dict}
DISABLE_MEMORY = "CLAUDE_CODE_DISABLE_AUTO_MEMORY"
DISABLE_INSTRUCTIONS = "CLAUDE_CODE_DISABLE_CLAUDE_MDS"  # this stops a project's index too, but not a subagent's
BARE_MODES = ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE")  # these load no index, and run no subagent of the user's
PROJECT_NAME = "CLAUDE_CODE_PROJECT_DIR_NAME"
OUTSIDE_PROJECTS = os.sep  # a start at which only the user's and the managed settings hold
TRUE_WORDS = ("1", "true", "yes", "on")
FALSE_WORDS = ("0", "false", "no", "off")
RELATIVE_CONFIG = (
    "Claude Code takes this CLAUDE_CONFIG_DIR literally, from where it starts, and may load no memory; "
    "give an absolute path"
)


class Setting(NamedTuple):
    """The value of one setting or environment variable, and the file that it comes from."""

    value: str = ""  # as text, whatever its type in the file
    file: str = ""
    from_project: bool = False  # the file is the project's, and so may have come with a clone


# The strongest value of each setting and variable, by its name. A name that is not set gives an empty Setting.
EffectiveSettings = defaultdict[str, Setting]


def parse_json(text: str) -> list[Any]:
    """Return the JSON values in a text, which may hold several in a row. Raise ReachError if one is invalid."""
    import json

    decoder = json.JSONDecoder()
    values = []
    position = 0
    try:
        while start := re.compile(r"\S").search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise ReachError(f"not valid JSON ({error})") from error
    return values


def keys_of_wrong_type(content: Json) -> list[str]:
    """Return the keys of a settings file that we read, and whose values have the wrong type."""
    keys = [key for key, wanted in TYPE_BY_SETTING.items() if key in content and not isinstance(content[key], wanted)]
    if "permissions" not in keys and not isinstance(content.get("permissions", {}).get(BLOCK_READS, False), bool):
        keys.append(BLOCK_READS)
    return keys


def may_be_a_path(value: str) -> bool:
    """Tell whether a setting's value is short enough for a path, and free of control characters."""
    return len(value) <= MAX_PATH and not re.search(CONTROL, value)


def shares_local_settings(root: str) -> bool:
    """Tell whether the settings.local.json of a project's root also holds in its subdirectories and worktrees.

    It does not if the root, its `.git` or its `.claude` has another owner.
    """
    if sys.platform == "win32" or same_file(root, os.path.expanduser("~")):
        return False
    paths = filter(os.path.lexists, [root, os.path.join(root, ".git"), os.path.join(root, ".claude")])
    try:
        return all(os.lstat(path).st_uid == os.geteuid() for path in paths)
    except OSError:
        return False


class Settings:
    """Reads the client's settings files, each once, and works out which values hold where.

    A broken file becomes a warning. `in_conversation` says that a conversation starts in the working directory.
    """

    def __init__(self, working_directory: str | None = None, in_conversation: bool = False) -> None:
        self._conversation_directory = None
        if in_conversation:
            self._conversation_directory = working_directory
        self._faults: defaultdict[str, list[str]] = defaultdict(list)  # by file
        self.project_of = cache(self._locate_project)
        self._read = cache(self._read_file)
        self._project_files = cache(self._find_project_files)
        self.effective_at = cache(self._effective_at)
        written = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
        self.is_config_relative = not os.path.isabs(written)  # as ~/x is too, since the client expands no ~ in it
        self.config = os.path.abspath(os.path.join(working_directory or "", written))
        self.configs = {self.config}
        drop_ins = glob(os.path.join(MANAGED_DIRECTORY, "managed-settings.d", "*.json"))
        self.managed = [os.path.join(MANAGED_DIRECTORY, "managed-settings.json"), *sorted(drop_ins)]
        self._first_file = os.path.join(self.config, "settings.json")
        users = self._read(self._first_file)
        self.variables: EffectiveSettings = defaultdict(Setting)
        for name in ("CLAUDE_CONFIG_DIR", DISABLE_MEMORY, DISABLE_INSTRUCTIONS, *BARE_MODES):
            self.variables[name] = users.get(name, Setting(os.environ.get(name, ""), "the environment"))
        # The `env` of the first settings file may move the config. That file's other settings then no longer count.
        moved = self.variables["CLAUDE_CONFIG_DIR"]
        if os.path.isabs(moved.value) and may_be_a_path(moved.value):
            self.config = os.path.normpath(moved.value)
            self.configs.add(self.config)
        elif moved.value and "CLAUDE_CONFIG_DIR" in users:
            self._faults[moved.file].append(RELATIVE_CONFIG)
        self.user = os.path.join(self.config, "settings.json")

    def warnings(self, start: str) -> Iterator[Problem]:
        """Yield the faults of the settings that hold for a conversation which starts in this directory."""
        if self.is_config_relative:
            yield Problem(os.environ.get("CLAUDE_CONFIG_DIR", ""), RELATIVE_CONFIG)
        moved = self.effective_at(start)[FOLDER_SETTING]  # this also reads the files, and so finds their faults
        dot_git = os.path.join(self.project_of(start).checkout, ".git")
        for file in (self._first_file, self.user, dot_git, *self._project_files(start), *self.managed):
            for fault in self._faults[file]:
                yield Problem(file, fault)
        if own := guess_for_outdated_setting(moved):
            yield Problem(
                moved.file,
                f"its {FOLDER_SETTING} is {moved.value}, which has no {INDEX}, while this project has one in {own}; "
                "if the project was renamed or cloned, set it to that folder. "
                f"If the setting is right, an empty {INDEX} in {moved.value} ends this warning",
            )

    def folders_named_in(self, files: Iterable[str]) -> list[str]:
        """Return each folder that one of these settings files gives as `autoMemoryDirectory`."""
        moves = [self._read(file).get(FOLDER_SETTING, Setting()) for file in files]
        return [move.value for move in moves if move.value]

    def _locate_project(self, directory: str) -> Project:
        """Find the git checkout around a directory, and its main one. Outside git, both are the directory."""
        checkout = checkout_of(directory)
        may_open = partial(self._vet_path, start=directory, named_in=os.path.join(checkout, ".git"))
        return Project(real_path_of(directory), checkout, main_checkout(checkout, may_open))

    def _vet_path(self, path: str, start: str, named_in: str) -> bool:
        """Record a fault if a project's own file names a path that we must not open, and return whether we may.

        Windows sends the user's credentials to a network path, and the project may be a clone that is only being
        inspected. Once a conversation has started there, the client has opened that path itself.
        """
        share = network_share_of(path)
        if share is None or share == network_share_of(real_path_of(start)) or self._has_had_a_conversation(start):
            return True
        if path in self.folders_named_in([self.user, *self.managed]):
            return True
        self._faults[named_in].append(
            f"it leads to the network path {path}, which was not opened, as Windows would send your credentials "
            "there; if you trust it, start Claude Code in this project once, or give the memory folder's path"
        )
        return False

    def _has_had_a_conversation(self, start: str) -> bool:
        """Tell whether a conversation has started, or is starting, in this directory or at its checkout's top."""
        checkout = checkout_of(start)
        if self._conversation_directory and checkout_of(self._conversation_directory) == checkout:
            return True
        names = folder_names_of(start, real_path_of(start), checkout)
        return holds_any(os.path.join(self.config, "projects"), *names)

    def _find_project_files(self, start: str) -> list[str]:
        """Return the project's settings files that hold for a conversation which starts here, the weakest first."""
        project = self.project_of(start)
        files = [os.path.join(project.start, ".claude", name) for name in ("settings.json", "settings.local.json")]
        if shares_local_settings(project.root):
            files.append(os.path.join(project.root, ".claude", "settings.local.json"))
        return files

    def _effective_at(self, start: str) -> EffectiveSettings:
        """Return the strongest value of each setting, for a conversation that starts in this directory."""
        files = self._project_files(start)
        effective = self.variables.copy()
        for file in (self.user, *files, *self.managed):  # the weakest first
            for key, setting in self._read(file).items():
                from_project = file in files and not same_file(file, self.user)
                if key == FOLDER_SETTING and from_project and not self._vet_path(setting.value, start, file):
                    continue
                effective[key] = setting._replace(from_project=from_project)
        for name in BARE_MODES:
            # The client ignores a project's value, but passes it on in a hook's environment.
            if effective[name].from_project:
                effective[name] = self._read(self.user).get(name, Setting())
        return effective

    def _read_file(self, file: str) -> dict[str, Setting]:
        """Return the settings in one file.

        A missing file has none, and so has a broken one, whose fault is recorded.
        """
        if not os.path.exists(file):
            return {}
        try:
            content, *more = parse_json(decode(read_file(file) or b"")) or [{}]
            if more or not isinstance(content, dict):
                raise ReachError("not a JSON object")
            if file in self.managed:
                content = self._without_wrong_types(content, file)
            elif keys := keys_of_wrong_type(content):
                raise ReachError(f"{keys[0]} has the wrong type, so Claude Code drops the whole file; correct it")
        except FAILURES as error:
            self._faults[file].append(f"this settings file was ignored: {cause_of(error)}")
            return {}
        return {key: Setting(str(value), file) for key, value in self._values_in(content, file).items()}

    def _without_wrong_types(self, content: Json, file: str) -> Json:
        """Return managed settings less each key of the wrong type, which is all that the client drops there.

        The exception is a value that may have been meant to block reads, which the client takes to do so.
        """
        kept = dict(content)
        for key in keys_of_wrong_type(content):
            if key == BLOCK_READS:
                value = kept.pop("permissions")[key]
            else:
                value = kept.pop(key)
            effect = "ignores that key"
            if key in ("permissions", BLOCK_READS) and value not in (None, "false"):
                kept["permissions"] = {BLOCK_READS: True}
                effect = f"takes {BLOCK_READS} to be on"
            self._faults[file].append(f"{key} has the wrong type, so Claude Code {effect}; correct it")
        return kept

    def _values_in(self, content: Json, file: str) -> Json:
        """Return a parsed file's settings that bear on memory, and its CLAUDE_* variables, in one dictionary."""
        values = {key: content[key] for key in TYPE_BY_SETTING if key in content}
        if values.get(FOLDER_SETTING):
            values[FOLDER_SETTING] = self._folder_meant(values[FOLDER_SETTING], file)
        # False is not recorded, as no file can switch this off again.
        if values.pop("permissions", {}).get(BLOCK_READS) is True:
            values[BLOCK_READS] = True
        for name, value in values.pop("env", {}).items():
            if name.startswith("CLAUDE_"):
                values[name] = value
        return values

    def _folder_meant(self, written: str, file: str) -> str:
        """Return the absolute path that an `autoMemoryDirectory` value means.

        If the client ignores the value, record a fault and return "".
        """
        if may_be_a_path(written):
            path = os.path.normpath(expand_home(to_disk(written)))
            first_step = os.path.normpath(written[len("~/") :].lstrip("/")).split(os.sep)[0]
            is_not_below_home = written.startswith("~") and first_step in (".", "..")
            if os.path.isabs(path) and not is_not_below_home:
                return path
        self._faults[file].append(
            f"Claude Code ignores this {FOLDER_SETTING}; give a folder that is absolute or under ~/"
        )
        return ""


def profiles_in(parent: str) -> list[str]:
    """Return each directory here that is named like the client's own: .claude, .claude-work and so on."""
    return sorted(glob(os.path.join(escape(parent), ".claude*")))


def is_kept_by_client(folder: str, config: str) -> bool:
    """Tell whether a folder's real path is `projects/NAME/memory`, `agent-memory/NAME` or `memory` in `config`.

    The directories above the folder may be symlinks, as dotfile managers make them. So may a project's folder
    itself, if its real parent is still called NAME. Other places do not count, as plugins/ holds clones.
    """
    parent, name = os.path.split(real_path_of(folder))
    if name == "memory":
        as_projects_folder = os.path.join(config, "projects", os.path.basename(parent), "memory")
        if same_file(folder, as_projects_folder) or same_file(parent, config):
            return True
    return any(same_file(parent, os.path.join(config, scope)) for scope in AGENT_SCOPES)


def is_users_own(folder: str) -> bool:
    """Tell whether a memory folder is plainly the user's own, so that its symlinks can be trusted.

    It is if its real path is where one of the client's directories keeps memory, or if the user's or the managed
    settings name it. How we came to the folder never counts.
    """
    settings = Settings()
    configs = profiles_in(os.path.expanduser("~"))
    if not settings.is_config_relative:  # a relative config directory lies in whichever project we are in
        configs += settings.configs
    if any(is_kept_by_client(folder, config) for config in configs):
        return True
    users_files = [os.path.join(config, "settings.json") for config in configs]
    return any(same_file(folder, named) for named in settings.folders_named_in(users_files + settings.managed))


def directory_of_settings(file: str) -> str:
    """Return the directory whose `.claude` holds this settings file."""
    return os.path.dirname(os.path.dirname(file))


def guess_for_outdated_setting(moved: Setting) -> str | None:
    """Guess the folder that a project's `autoMemoryDirectory` meant before the project was renamed or cloned.

    For `/old/app/.claude/memory`, that is the project's own `.claude/memory`, if it has an index. Return None if
    the setting still leads to an index.
    """
    if not moved.from_project or not moved.value or holds_any(moved.value, INDEX):
        return None
    directory = directory_of_settings(moved.file)
    steps = moved.value.split(os.sep)[1:][-MAX_DEPTH:]
    for top in directory, checkout_of(directory):
        for first in range(len(steps)):
            folder = os.path.join(top, *steps[first:])
            if holds_any(folder, INDEX):
                return folder
    return None


def is_on(variable: Setting) -> bool:
    """Tell whether an environment variable is set to a word that the client takes for true."""
    return variable.value.strip().lower() in TRUE_WORDS


def why_memory_is_off(effective: EffectiveSettings, subagent: bool = False) -> Obstacle | None:
    """Return what keeps memory from loading under these settings, or None.

    CLAUDE_CODE_DISABLE_AUTO_MEMORY outranks `autoMemoryEnabled`, whether it says true or false.
    """
    names = [DISABLE_MEMORY, *BARE_MODES]
    if not subagent:
        names.append(DISABLE_INSTRUCTIONS)
    for name in names:
        if is_on(effective[name]):
            return Obstacle(f"{name} is set in {effective[name].file}", "To load them, unset it.")
    enabled = effective["autoMemoryEnabled"]
    if enabled.value == "False" and effective[DISABLE_MEMORY].value.strip().lower() not in FALSE_WORDS:
        advice = "To load them, set autoMemoryEnabled to true there."
        return Obstacle(f"{enabled.file} switches auto memory off", advice)
    if not subagent and distrusts_folder_setting(effective):
        cause = f"{effective[FOLDER_SETTING].file} sets {FOLDER_SETTING} while {BLOCK_READS} is on"
        advice = (
            f"Remove {FOLDER_SETTING} there. "
            "In a git checkout, a settings.local.json that git does not track may set it."
        )
        return Obstacle(cause, advice)
    return None


def may_distrust_folder_setting(effective: EffectiveSettings) -> bool:
    """Tell whether a project's own file sets `autoMemoryDirectory` while reads outside the project are blocked.

    With `blockReadsOutsideWorkingDirectories` on, the client loads no memory if that file may have come with the
    project.
    """
    return bool(
        effective[BLOCK_READS].value and effective[FOLDER_SETTING].value and effective[FOLDER_SETTING].from_project
    )


def distrusts_folder_setting(effective: EffectiveSettings) -> bool:
    """Tell whether the client is certain to load no memory, because it distrusts a project's `autoMemoryDirectory`.

    That happens only with `blockReadsOutsideWorkingDirectories` on. It then trusts only a settings.local.json that
    git says is untracked. We cannot see what git tracks, so any such file inside a checkout counts as trusted.
    """
    if not may_distrust_folder_setting(effective):
        return False
    directory, name = os.path.split(effective[FOLDER_SETTING].file)
    return name != "settings.local.json" or not is_in_git(directory)


# ======================================================================================
# The client's ways: an index that CLAUDE.md imports
# ======================================================================================


# An import has no cut, but it loads only in some conversations, by approvals and settings that we cannot all see.
# So only `check` lifts the cut, and only if nothing loads the index as auto memory.
# If we miss an import, the cut stays.

INSTRUCTION_FILES = ("CLAUDE.md", os.path.join(".claude", "CLAUDE.md"), "CLAUDE.local.md")
IMPORT_DEPTH = 4  # the client follows no fifth import in a row
MAX_IMPORTS = 1000  # how many imports to follow from one directory
MAX_IMPORTING_LINES = 20_000  # how many lines of one file to search for imports
IMPORT = rf"""(?x)
    (?<!\S) @                                         # As in @docs/a.md, after white space.
    (?= ~/ | [-./0-9A-Za-z] ) (?! // | \S*/_ )        # It starts plainly, names no server and opens no emphasis.
    ( [^\0\s\#*<\\[\]]{{1,{MAX_PATH}}} ) (?<![.,;:!?)])
    (?: \#\S* | [.,;:!?)]* ) (?!\S)                   # An anchor or punctuation is no part of it.
"""
MARGIN_MARKS = r"[-+*>\d.) \t]"  # the marks of the lists and quotes that a line stands in
NO_PROSE = rf"""(?mx)
      {CODE_SPAN}
    | (?! ^ {MARGIN_MARKS}* < )                               # In mid-line,
      (?: <!--.*?--> | </?\w[^<>'"`\n]*> | \]\([^()\s]*\) )   # a plain comment, tag or link target is skipped.
    | (?: ^ {MARGIN_MARKS}* (?: ``` | ~~~ | < | \[.*?\]: )    # From a nested fence, HTML or link definition,
        | ^ {MARGIN_MARKS}*? (?: \t | [ ]{{4}} )              # from what may be nested code,
        | ` | \\[` ] | <[\w!?/] | !\[ | \]\(                  # and from other markup that is not so plain,
      )
      [\s\S]*? (?= \n\n\S | \Z )                              # all is, up to a blank line and an unindented one.
"""


class Import(NamedTuple):
    """An imported file, and the file whose `@path` imports it."""

    path: str
    importer: str


def imports_in(text: str) -> list[str]:
    """Return the paths that a text imports with `@path`, as it spells them. Only prose counts, not code or comments."""
    lines = with_unix_newlines(text[frontmatter_end(text) :]).split("\n", MAX_IMPORTING_LINES)
    body = "\n".join(lines[:MAX_IMPORTING_LINES])
    if not re.search(IMPORT, body):  # most files import nothing, and the patterns below are slow to compile
        return []
    prose = []
    for kind, start, end in BlockScanner(body).blocks(last_start=body.rfind("@")):
        if kind == "text":
            prose.append(body[start:end])
        else:
            prose.append("\n")
    return re.findall(IMPORT, re.sub(NO_PROSE, "code", "".join(prose)))


def needs_approval(path: str, within: str | None) -> bool:
    """Tell whether an import leaves the project directory `within`, and so needs an approval that we cannot see.

    The user's own imports, for which `within` is None, need none.
    """
    return within is not None and not (lies_in(path, within) and lies_in(real_path_of(path), within))


def is_loadable(file: str) -> bool:
    """Tell whether the client would import this file: it is a regular file of at most 4 MiB."""
    with suppress(OSError):
        status = os.stat(file)
        return stat.S_ISREG(status.st_mode) and status.st_size <= MAX_INDEX
    return False


def paths_imported_by(file: str) -> list[str]:
    """Return the absolute path of each import in a file, which is given by its real path."""
    try:
        data, _ = read_start(file, MAX_INDEX)
    except FAILURES:
        return []
    text = data.decode("utf-8-sig", "replace")
    directory = os.path.dirname(file)
    paths = [expand_home(to_disk(written)) for written in imports_in(text)[:MAX_IMPORTS]]
    return [os.path.normpath(os.path.join(directory, path)) for path in paths]


def are_imports_off(effective: EffectiveSettings) -> bool:
    """Tell whether these settings keep every CLAUDE.md, and so every import, from loading."""
    return any(is_on(effective[name]) for name in (DISABLE_INSTRUCTIONS, *BARE_MODES))


def rule_files(claude_directory: str) -> list[str]:
    """Return the Markdown files in a `.claude` directory's rules/ and its subfolders, which are often symlinks."""
    entries = entries_below(os.path.join(claude_directory, "rules"), MAX_IMPORTS, follow_symlinks=True)
    return sorted(entry.path for entry in entries if is_markdown(entry.name))


class Imports:
    """Works out what the CLAUDE.md files on this machine import. Each file is read once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._home = real_path_of(os.path.expanduser("~"))
        self._config = real_path_of(settings.config)
        self._users_file = os.path.join(settings.config, "CLAUDE.md")
        self._claude_files = cache(self._find_claude_files)
        self._paths_imported_by = cache(paths_imported_by)  # many projects may import one file
        self.of_directory = cache(self._of_directory)

    @cached_property
    def users_files(self) -> list[str]:
        return [self._users_file, *rule_files(self.settings.config)]

    @cached_property
    def of_user(self) -> list[Import]:
        """The imports of the user's own CLAUDE.md and rules, which may lead anywhere."""
        return self.from_files(self.users_files, within=None)

    def of_directories(self, start: str) -> Iterator[Import]:
        """Yield the imports of the instruction files in `start`, a real path, and in each directory above it."""
        for directory in path_and_parents(start):
            yield from self.of_directory(directory)

    def _of_directory(self, directory: str) -> list[Import]:
        """Return the imports that stay within a directory, from its own instruction files.

        There are none if its settings switch those files off.
        """
        if not self._may_hold_a_project(directory):
            return []
        imports = self.from_files(self.files_of(directory), within=directory)
        if imports and are_imports_off(self.settings.effective_at(directory)):
            return []
        return imports

    def from_files(self, files: Sequence[str], within: str | None) -> list[Import]:
        """Follow the imports of these files, and return them in the client's order: depth first, and no file twice.

        An import that leaves the directory `within`, if one is given, is skipped.
        """
        imports = []
        seen: set[str] = set()
        pending: list[tuple[str, str | None, int]] = [(file, None, 0) for file in reversed(files)]
        while pending and len(seen) < MAX_IMPORTS:
            file, importer, depth = pending.pop()
            key = identity(file)
            if key in seen or not is_loadable(file) or (importer and needs_approval(file, within)):
                continue
            seen.add(key)
            if importer:
                imports.append(Import(file, importer))
            if depth < IMPORT_DEPTH and is_markdown(file):  # an import such as @.env is not read
                pending += [(path, file, depth + 1) for path in reversed(self._paths_imported_by(real_path_of(file)))]
        return imports

    def files_of(self, directory: str) -> list[str]:
        """Return a directory's instruction files: its CLAUDE.md files and its rules.

        AGENTS.md counts only if there is no CLAUDE.md, here or further up.
        """
        files = self._claude_files(directory)
        agents_file = os.path.join(directory, "AGENTS.md")
        if os.path.exists(agents_file) and not any(map(self._claude_files, path_and_parents(directory))):
            files = [agents_file]
        return files + rule_files(os.path.join(directory, ".claude"))

    def _may_hold_a_project(self, directory: str) -> bool:
        """Tell whether a directory's instruction files count as a project's.

        Those in the client's own directories do not. Nor do those in the home or above it, whose imports need an
        approval in each project.
        """
        if ".claude" in (os.path.basename(directory), parent_name(directory)):
            return False
        return not lies_in(self._home, directory) and not lies_in(directory, self._config)

    def _find_claude_files(self, directory: str) -> list[str]:
        """Return those of a directory's INSTRUCTION_FILES that exist, without the user's own CLAUDE.md."""
        files = [os.path.join(directory, name) for name in INSTRUCTION_FILES]
        return [file for file in files if os.path.lexists(file) and not same_file(file, self._users_file)]


def importer_among(imports: Iterable[Import], index: str) -> str | None:
    """Return the file that imports this index, if any of these imports leads to it."""
    return next((found.importer for found in imports if same_file(found.path, index)), None)


# ======================================================================================
# The client's ways: which folder a conversation uses
# ======================================================================================


ANY_SUBAGENT = "any-subagent"  # stands for the name of a subagent that has no folder yet
LINKED_INDEX = Obstacle(
    f"{INDEX} is a symlink, which Claude Code does not follow for a project's subagent",
    "If it leads to this subagent's index, put a copy of that file in the link's place.",
)
LINK_OUT_CAUSE = "a symlink on this path leads out of the project"
LINK_OUT = (
    "this symlink does not lead to a folder inside its project, so Claude Code loads no subagent's memory through "
    "it; to have that load, replace the link with a real folder, and copy only that memory in, where git may take it"
)


def holds_any(path: str, *names: str) -> bool:
    """Tell whether a directory holds any of these names. A dangling symlink counts, so that it gets reported."""
    return any(os.path.lexists(os.path.join(path, name)) for name in names)


def holds_memory(path: str) -> bool:
    """Tell whether a directory has an index or a note.

    If it cannot be read, say yes, so that the trouble gets reported.
    """
    if holds_any(path, INDEX) or dangling_link(path):
        return True
    unread: set[Problem] = set()
    try:
        return may_have_type(stat.S_IFDIR, path) and (any(list_folder(path, unread)) or bool(unread))
    except FAILURES:
        return True


def has_project_marks(path: str) -> bool:
    """Tell whether a directory has a `.git` or a `.claude`."""
    return holds_any(path, ".git", ".claude")


def link_out_of_project(folder: str) -> str | None:
    """Return the symlink by which `PROJECT/.claude/agent-memory/NAME` leaves PROJECT. None for any other path.

    The client loads no subagent's memory through such a link. It may be the folder, or either directory above it.
    The home's `.claude` holds the user's own subagents, which may link anywhere.
    """
    scope = os.path.dirname(folder)
    claude_directory = os.path.dirname(scope)
    project = os.path.dirname(claude_directory)
    is_subagents = parent_name(folder) in AGENT_SCOPES and parent_name(scope) == ".claude"
    if not is_subagents or really_lies_below(folder, project) or same_file(project, os.path.expanduser("~")):
        return None
    for link in claude_directory, scope:
        if not lies_in(real_path_of(link), real_path_of(project)):
            return link
    return folder


class MemoryUse(NamedTuple):
    """A folder that a conversation or a subagent has as its memory. It loads unless there is an obstacle."""

    path: str
    project: str | None  # None if every project uses this folder
    obstacle: Obstacle | None
    by_subagent: bool = False
    outside_setting: str | None = None  # the project's settings file that names the folder, if that is not inside it


# Each use is filed twice: under the `identity` of its folder, and under the `identity` of that folder's index.
UsesByIdentity = dict[str, list[MemoryUse]]


class Finder:
    """Knows where the client keeps memory, and caches what one run learns of the machine.

    `start_directory` is where this run or a hook's conversation started, or None if that directory is gone.
    """

    def __init__(self, start_directory: str | None, in_conversation: bool = False) -> None:
        self.start_directory = start_directory
        self.settings = Settings(start_directory, in_conversation)
        self.project_of = self.settings.project_of
        self.imports = Imports(self.settings)
        self.projects = os.path.join(self.settings.config, "projects")
        self.unsearchable: list[str] = []
        self.list_directory = cache(self._list_directory)
        self.used_from = cache(self._used_from)
        self.uses_in = cache(self._uses_in)
        # A run asks about each folder, and about the directories above it, many times.
        self.identity = cache(identity)
        self.real_path = cache(real_path_of)
        self.has_project_marks = cache(has_project_marks)
        self.projects_holding = cache(self._projects_holding)
        self.survey = cache(partial(survey_machine, self))  # made once, and only if it is needed
        self.all_folders = cache(partial(all_folders, self))
        self.place_of = cache(partial(place_of, self))
        self.importer_of = cache(partial(importer_of, self))

    def _used_from(self, start: str) -> MemoryUse:
        """Return the memory folder of a conversation that starts in this directory.

        No other function works that out.
        """
        root = self.project_of(start).root
        effective = self.settings.effective_at(start)
        folder = (
            effective[FOLDER_SETTING].value
            or self._folder_by_name(root, effective)
            or self._folder_by_slug(root, start)
        )
        moved = effective[FOLDER_SETTING]
        outside_setting = None
        if moved.value and moved.from_project and not really_lies_below(folder, directory_of_settings(moved.file)):
            outside_setting = moved.file
        return MemoryUse(folder, root, why_memory_is_off(effective), outside_setting=outside_setting)

    def _folder_by_name(self, root: str, effective: EffectiveSettings) -> str | None:
        """Return the folder that CLAUDE_CODE_PROJECT_DIR_NAME gives the current project, or None.

        The client ignores that variable in a settings file, but passes it on to hooks, so such a value is skipped.
        """
        name = os.environ.get(PROJECT_NAME, "")
        is_valid = re.fullmatch(r"(?a)[-\w]{1,64}", name) and effective["CLAUDE_CONFIG_DIR"].value
        is_from_settings = effective[PROJECT_NAME].value == name
        if (
            is_valid
            and not is_from_settings
            and self.start_directory
            and self.project_of(self.start_directory).root == root
        ):
            return os.path.join(self.projects, name, "memory")
        return None

    def _folder_by_slug(self, root: str, start: str) -> str:
        """Return the default folder of the project at `root`.

        Of several spellings of its slug, one that has memory wins.
        """
        roots = [root]
        if sys.platform == "win32":  # its client is reported to keep a mapped drive's letter, which `realpath` replaces
            roots += [path for path in path_and_parents(os.path.abspath(start)) if real_path_of(path) == root]
        folders = [os.path.join(self.projects, name, "memory") for name in folder_names_of(*roots)]
        return next(filter(holds_memory, folders), folders[0])

    def possible_starts(self, directory: str) -> list[str]:
        """Return this directory, and the others in its project where a conversation may get different settings."""
        project = self.project_of(directory)
        starts = [directory, project.checkout, project.root]
        if holds_any(project.checkout, ".git"):
            starts.append(os.path.join(project.checkout, ".git"))  # it stands for every subdirectory without settings
        return list(dict.fromkeys(starts))

    def memory_of_project(self, directory: str) -> MemoryUse:
        """Return a project's memory folder: the one used from this directory or, if that has no index, from the top."""
        project = self.project_of(directory)
        uses = [self.used_from(start) for start in (directory, project.checkout, project.root)]
        return next((use for use in uses if holds_any(use.path, INDEX)), uses[0])

    def _uses_in(self, directory: str) -> UsesByIdentity:
        """Return the memory folders of all conversations and subagents, wherever in this project they start."""
        uses: UsesByIdentity = {}
        for start in self.possible_starts(directory):
            for use in self._uses_from(start):
                for path in use.path, os.path.join(use.path, INDEX):
                    uses.setdefault(self.identity(path), []).append(use)
        return uses

    def _uses_from(self, start: str) -> Iterator[MemoryUse]:
        """Yield the folder of a conversation that starts here, and then the folders of its subagents."""
        own = self.used_from(start)
        if own.path == self.settings.effective_at(OUTSIDE_PROJECTS)[FOLDER_SETTING].value:
            own = own._replace(project=None)
        yield own
        obstacle = why_memory_is_off(self.settings.effective_at(start), subagent=True)
        for scope in self.scopes_of_project(start):
            for path in filterfalse(link_out_of_project, self.list_scope(scope)):
                link_obstacle = None
                if untrusted_links(path, [INDEX]):
                    link_obstacle = LINKED_INDEX
                yield MemoryUse(path, start, link_obstacle or obstacle, by_subagent=True)
        for name in AGENT_SCOPES:
            for path in self.list_directory(os.path.join(self.settings.config, name)):
                yield MemoryUse(path, None, obstacle, by_subagent=True)

    def scopes_of_project(self, start: str) -> list[str]:
        """Return the directories that exist for the folders of a project's subagents.

        There are none where `.claude` is the client's own directory, as the user's subagents may link anywhere.
        """
        parent, name = os.path.split(self.settings.config)
        if name == ".claude" and self.identity(parent) == self.identity(start):
            return []
        scopes = [os.path.join(start, ".claude", scope) for scope in AGENT_SCOPES]
        return list(filter(os.path.lexists, scopes))

    def list_scope(self, scope: str) -> list[str]:
        """Return the sorted paths in a project's directory of subagents' folders.

        If that leads out of the project, a failure to list it is no error.
        """
        if link_out_of_project(os.path.join(scope, ANY_SUBAGENT)):
            return sorted(glob(os.path.join(escape(scope), "*")))
        return self.list_directory(scope)

    def warnings_of_links(self, start: str) -> Iterator[Problem]:
        """Yield a warning for each symlink that leads out of a project, and may have a subagent's folder behind it."""
        for scope in self.scopes_of_project(self.real_path(start)):
            for folder in [os.path.join(scope, ANY_SUBAGENT), *self.list_scope(scope)]:
                link = link_out_of_project(folder)
                if link and not os.path.isfile(link):
                    yield Problem(link, LINK_OUT)

    def _projects_holding(self, path: str) -> list[str]:
        """Return the directories around a path that have a `.git` or a `.claude`, the nearest first.

        Both its real path and its given path count.
        """
        spellings = dict.fromkeys([self.real_path(path), path])
        directories = dict.fromkeys(above for spelling in spellings for above in path_and_parents(spelling))
        return list(filter(self.has_project_marks, directories))

    def is_first_conversation(self, start: str) -> bool:
        """Tell whether no conversation that started in this directory has left a transcript yet.

        Transcripts are filed by the directory of the start, not by its project.
        """
        named = self._folder_by_name(self.project_of(start).root, self.settings.effective_at(start))
        folder = named or self._folder_by_slug(real_path_of(start), start)
        return not glob(os.path.join(escape(os.path.dirname(folder)), "*.jsonl"))

    def warnings_about(self, directory: str) -> Iterator[Problem]:
        """Yield the warnings about which memory a project loads.

        One is for a setting that holds only while git does not track its file. The other is for a project whose
        folder depends on where a conversation starts.
        """
        effective = self.settings.effective_at(directory)
        if may_distrust_folder_setting(effective) and not distrusts_folder_setting(effective):
            doubt = f"if git tracks this file, no memory loads, as it sets {FOLDER_SETTING} while {BLOCK_READS} is on"
            yield Problem(effective[FOLDER_SETTING].file, f"{doubt}; keep it out of git")
        own, *others = (self.used_from(start).path for start in self.possible_starts(directory))
        advice = f"to have one folder, set {FOLDER_SETTING} in settings.local.json or, if that is done, merge the two"
        for other in others:
            if not same_file(other, own) and holds_memory(other):
                yield Problem(own, f"conversations that start elsewhere in this project use {other}; {advice}")

    @cached_property
    def default_folders(self) -> dict[str, str]:
        """The path `projects/NAME/memory` for each NAME, mapped to its slug. The folder need not exist.

        By several reports, older clients kept `_` and other letters, so the slug rule is applied to each name
        again.
        """
        slugs = {}
        for config in sorted(self.settings.configs):
            for path in self.list_directory(os.path.join(config, "projects")):
                slugs[os.path.join(path, "memory")] = comparable_slug(slug_of(from_disk(os.path.basename(path))))
        return slugs

    def _list_directory(self, parent: str) -> list[str]:
        """Return the sorted paths in a directory.

        A directory that exists and cannot be listed is added to `unsearchable`.
        """
        try:
            return [os.path.join(parent, name) for name in sorted(os.listdir(parent))]
        except OSError:
            # A project that we may not even enter, such as another user's, is no error of ours.
            if os.path.lexists(parent):
                self.unsearchable.append(parent)
            return []


# ======================================================================================
# The client's ways: how a folder loads
# ======================================================================================


# After 30 days the client deletes some subfolders of each folder beside `memory`, but nothing a level deeper.
RETIRED = ".retired"
PAIRING_ADVICE = "run `check THIS_FOLDER THE_PROJECT`, which says how to copy the notes there"
NO_PROJECT = new_finding(
    "no-project",
    "the directory that this folder is named after is not on this machine",
    "If its project is on another machine or in a container, it loads there: leave it. "
    f"If the project was renamed or moved, {PAIRING_ADVICE}. "
    f"If it is gone for good, move this folder to {RETIRED}/memory beside it.",
)


class Stray(NamedTuple):
    """A folder that a project has left behind, or may have, and the `destination` folder that the project uses now."""

    path: str
    destination: str
    project: str | None  # None if every project uses the destination
    guessed_from: str | None = None  # the clue, if this is a guess
    notes: int = 0  # the number of notes and the time of the last write help to judge a guess
    written: float = 0


class MachineSurvey(NamedTuple):
    """The projects that we know of on this machine, and the memory folders that they use."""

    projects: list[str]  # the directories in which conversations have started, or would start now
    uses: UsesByIdentity  # the memory folders that all those projects use
    defaults: dict[str, str]  # by its identity, the path of each folder that the client made under projects/
    slug_matches: dict[str, SlugMatches]  # for each of those folders, the directories that it may be named after


def survey_machine(finder: Finder) -> MachineSurvey:
    """Find the project behind each name under projects/, and collect the memory folders that all those projects use."""
    names_in = cache(names_by_slug)  # most slugs start alike
    matches = {folder: directories_with(slug, names_in) for folder, slug in finder.default_folders.items()}
    projects = [directory for found in matches.values() for directory in found.directories]
    projects += [finder.start_directory or OUTSIDE_PROJECTS, OUTSIDE_PROJECTS]  # the latter stands for any new project
    uses: UsesByIdentity = {}
    for project in projects:
        for key, more in finder.uses_in(project).items():
            uses.setdefault(key, []).extend(more)
    defaults: dict[str, str] = {}
    for folder in sorted(matches, key=is_linked_folder):  # of several paths, the folder's own comes first
        defaults.setdefault(finder.identity(folder), folder)
    return MachineSurvey(projects, uses, defaults, matches)


def is_linked_folder(folder: str) -> bool:
    """Tell whether a folder, or its parent, is a symlink."""
    return is_link(folder) or is_link(os.path.dirname(folder))


def default_path_of(finder: Finder, path: str) -> str | None:
    """Return a folder's path under projects/ if the client made it, or else None."""
    return finder.survey().defaults.get(finder.identity(path))


def place_of(finder: Finder, path: str, start: str | None = None) -> Place:
    """Work out how a folder loads on this machine, and return its Place.

    It is auto memory if a conversation or a subagent loads it from any start that we know, and then it is cut.
    Otherwise it is imported, or stranded, or unknown, as a copy is. `start`, if given, is a directory whose memory
    this folder is. What holds for one run only, such as that one project does not load it, is the caller's to add.
    """
    index = os.path.join(path, INDEX)
    uses = uses_of(finder, path, start)
    # The index may also be another folder's, through a symlink.
    is_memory = any(not use.obstacle for use in uses_of(finder, index, start))
    if uses and uses[0].obstacle == LINKED_INDEX:  # whatever loads the link's target does not load this folder
        is_memory = False
    importer = finder.importer_of(index)
    subagent = subagent_of(finder, path, uses)

    loader: Loader = "project"
    if importer and not is_memory:
        loader = "import"
    elif subagent:
        loader = "subagent"

    project = None
    if start:
        project = finder.project_of(start).root
    elif uses and not has_several_projects(finder, uses[0].path):
        project = uses[0].project

    findings: tuple[Finding, ...] = ()
    is_loaded = is_memory or importer
    if not is_loaded and uses:
        findings = obstacle_findings(uses[0])
    elif not is_loaded and (default := default_path_of(finder, path)):
        findings, project, _ = judge_unused(finder, default)
    setting = unconfirmed_setting_of(finder, path, uses)
    return Place(
        path, project, findings, imported_by=importer, loader=loader, subagent=subagent, unconfirmed_setting=setting
    )


def unconfirmed_setting_of(finder: Finder, path: str, uses: Sequence[MemoryUse]) -> str | None:
    """Return the project's settings file that names a folder outside its project, if nothing else calls that memory.

    Such a file can name any directory, even another repository. Our archive there is taken to show that a person
    has run `archive` by hand.
    """
    if not uses or not uses[0].outside_setting or has_our_archive(path) or is_users_own(path):
        return None
    every_use = [*uses, *uses_of(finder, path)]  # `uses` may be those of one project alone
    if default_path_of(finder, path) or not all(use.outside_setting for use in every_use):
        return None
    return uses[0].outside_setting


def uses_of(finder: Finder, path: str, start: str | None = None) -> list[MemoryUse]:
    """List everything that uses this folder or index as its memory.

    Uses that load it come first, and conversations before subagents.
    """
    key = finder.identity(path)
    uses: list[MemoryUse] = []
    if start:
        uses += finder.uses_in(start).get(key, ())
    is_settled = any(not use.obstacle and not use.by_subagent for use in uses)
    if not is_settled:  # once settled, no other use can change the answer, so most hooks need no survey
        uses += finder.survey().uses.get(key, ())
        for project in finder.projects_holding(path):
            uses += finder.uses_in(project).get(key, ())
    return sorted(uses, key=lambda use: (bool(use.obstacle), use.by_subagent, use.project is None))


def subagent_of(finder: Finder, path: str, uses: Sequence[MemoryUse]) -> str | None:
    """Return the name of the subagent whose folder this is, or None.

    The path that it is used under counts, and its real path. A link out of a project makes no subagent's folder.
    """
    spellings = [finder.real_path(path)]
    if uses:
        spellings.insert(0, uses[0].path)
    elif not link_out_of_project(path):
        spellings.insert(0, path)
    for spelling in spellings:
        if parent_name(spelling) in AGENT_SCOPES:
            return os.path.basename(spelling)
    return None


def importer_of(finder: Finder, index: str) -> str | None:
    """Return the file that imports an index, if any: one of the user's, or one in a directory that holds the index."""
    directory = os.path.dirname(finder.real_path(index))
    return importer_among([*finder.imports.of_directories(directory), *users_imports(finder)], index)


def users_imports(finder: Finder) -> list[Import]:
    """Return the imports of the user's own files, or none if they are switched off in new and in all known projects."""
    imports = finder.imports.of_user
    if not imports or not are_imports_off(finder.settings.effective_at(OUTSIDE_PROJECTS)):
        return imports
    if all(are_imports_off(finder.settings.effective_at(project)) for project in finder.survey().projects):
        return []
    return imports


def imports_at(finder: Finder, directory: str) -> list[Import]:
    """Return the imports that load in this directory: its project's, and the user's unless it switches them off."""
    imports = list(finder.imports.of_directories(real_path_of(directory)))
    if not are_imports_off(finder.settings.effective_at(directory)):
        imports += finder.imports.of_user
    return imports


def add_finding_if_off_in_project(finder: Finder, directory: str, place: Place) -> Place:
    """Return the place with a `stranded` finding added if this project does not load it, though something else does.

    Only a run about that one project does this.
    """
    obstacle = finder.memory_of_project(directory).obstacle
    if not obstacle or place.findings or importer_among(imports_at(finder, directory), os.path.join(place, INDEX)):
        return place
    fact = f"conversations that start in {directory} do not load these notes, as {obstacle.cause}"
    return place._replace(findings=(new_finding("stranded", fact, f"Others do. {obstacle.advice}"),))


def has_several_projects(finder: Finder, folder: str) -> bool:
    """Tell whether several projects use this default folder because their slugs collide, as those of a/b and a-b do."""
    matches = finder.survey().slug_matches.get(folder)
    if matches is None:
        return False
    return len({use.project for use in map(finder.used_from, matches.directories) if use.path == folder}) > 1


class UnusedVerdict(NamedTuple):
    """Why nothing uses a folder that the client made, and where its notes belong if that is known."""

    findings: tuple[Finding, ...]
    project: str | None = None
    stray: Stray | None = None


def judge_unused(finder: Finder, folder: str) -> UnusedVerdict:
    """Work out why nothing uses this default folder: its project is gone, or uses another.

    In doubt, give no finding.
    """
    matches = finder.survey().slug_matches[folder]
    if not matches.directories:
        return judge_without_project(finder, folder, matches.is_certain)
    start = matches.directories[0]
    used = finder.used_from(start)
    if not matches.is_certain:
        return UnusedVerdict(obstacle_findings(used))
    if any(finder.used_from(other).path != used.path for other in matches.directories):
        cause = f"conversations in {' and in '.join(matches.directories)} use other folders"
        advice = f"For the project whose notes these are, {PAIRING_ADVICE}."
        return UnusedVerdict((Obstacle(cause, advice).as_finding(),))
    return UnusedVerdict((replaced_folder_finding(finder, start),), start, Stray(folder, used.path, used.project))


def judge_without_project(finder: Finder, folder: str, is_certain: bool) -> UnusedVerdict:
    """Return the findings for a folder under projects/ whose project was not found.

    It gets `no-project` if the search was complete. It also gets `stranded` if the user's settings move all memory
    elsewhere, or if they switch memory off and there is no other finding.
    """
    findings: tuple[Finding, ...] = ()
    is_a_slug = re.fullmatch(r"[-\w]+", from_disk(parent_name(folder)))
    if is_certain and is_a_slug:
        findings = (NO_PROJECT,)
    used = finder.used_from(OUTSIDE_PROJECTS)
    if not finder.settings.effective_at(OUTSIDE_PROJECTS)[FOLDER_SETTING].value:
        return UnusedVerdict(findings or obstacle_findings(used))
    return UnusedVerdict(
        (*findings, replaced_folder_finding(finder, OUTSIDE_PROJECTS)), stray=Stray(folder, used.path, None)
    )


def obstacle_findings(use: MemoryUse) -> tuple[Finding, ...]:
    """Return the `stranded` finding for a use that has an obstacle, or else no finding."""
    if use.obstacle:
        return (use.obstacle.as_finding(),)
    return ()


def replaced_folder_finding(finder: Finder, start: str) -> Finding:
    """Return the finding for a folder that nothing loads because conversations in `start` use another."""
    cause = f"conversations in {start} use"
    if (moved := finder.settings.effective_at(start)[FOLDER_SETTING]).value:
        cause = f"{moved.file} has Claude Code use"
    advice = "Copy them there, by the steps that end the report on this folder."
    return Obstacle(f"{cause} {finder.used_from(start).path} instead", advice).as_finding()


# ======================================================================================
# The client's ways: every folder on the machine
# ======================================================================================


def all_folders(finder: Finder, is_wanted: Callable[[str], bool] = holds_memory) -> list[str]:
    """Return each folder that is in use or that the client made, once, by the path that it is used under.

    Only those count that pass `is_wanted`, which by default leaves out the empty ones.
    """
    survey = finder.survey()
    paths = dict(survey.defaults)
    for path in dict.fromkeys(use.path for uses in survey.uses.values() for use in uses):
        paths[finder.identity(path)] = uses_of(finder, path)[0].path
    for path in finder.unsearchable:  # these are listed too, so that reading them reports the error
        paths[finder.identity(path)] = path
    return sorted(filter(is_wanted, paths.values()))


def all_places(finder: Finder) -> list[Place]:
    """Return the Place of every folder that --all covers, marked as one that nobody picked."""
    return [finder.place_of(path)._replace(discovered=True, needs_index=False) for path in finder.all_folders()]


def subagent_folders(finder: Finder, directory: str) -> list[str]:
    """Return the folders in which a project's subagents keep notes. The user's own subagents are left out."""
    uses = [use for uses in finder.uses_in(directory).values() for use in uses]
    paths = dict.fromkeys(use.path for use in uses if use.by_subagent and use.project)
    return list(filter(holds_memory, paths))


def imported_folders(finder: Finder, projects: Iterable[str]) -> list[str]:
    """Return the folders whose indexes a CLAUDE.md imports for conversations in these projects."""
    paths = dict.fromkeys(found.path for project in projects for found in imports_at(finder, project))
    folders = [os.path.dirname(path) for path in paths if os.path.basename(path) == INDEX]
    return [folder for folder in folders if not imported_index_is_ordinary_page(finder, folder)]


def imported_index_is_ordinary_page(finder: Finder, folder: str) -> bool:
    """Tell whether the files around an imported MEMORY.md are no notes, but a project's, the client's or the home's."""
    holds_the_config = lies_in(real_path_of(finder.settings.config), real_path_of(folder))
    if holds_the_config or os.path.basename(folder) == ".claude":
        return not has_our_archive(folder)
    return is_project_with_own_memory_md(finder, folder)


def other_profiles(settings: Settings) -> list[str]:
    """Return the directories, such as ~/.claude-work, that hold notes for another CLAUDE_CONFIG_DIR."""
    searched = {identity(os.path.join(config, "projects")) for config in settings.configs}
    profiles = {}
    for parent in os.path.expanduser("~"), os.path.dirname(settings.config):
        for profile in profiles_in(parent):
            projects = os.path.join(profile, "projects")
            if identity(projects) not in searched and glob(os.path.join(escape(projects), "*", "memory", "*.md")):
                profiles[identity(projects)] = profile
    return list(profiles.values())


# ======================================================================================
# Memory that a project left behind: which folders those are
# ======================================================================================


SAME_NAME = "its project had a similar name"
SAME_PARENT = "its project was nearby"
CLUES = (None, SAME_NAME, SAME_PARENT)  # the surest first
NEVER = float("inf")  # the time of a file that is not there


class Orphan(NamedTuple):
    """A folder whose project is not on this machine, and whose destination is not known."""

    path: str
    slug: str
    written: float  # when its index was last changed


class LeftBehind(NamedTuple):
    """The folders that the client made, and that nothing uses."""

    strays: dict[str, Stray]  # the folders whose destination is known, by identity
    orphans: list[Orphan]


class StraySearch:
    """Caches what one run reads in order to find strays, and to compare each with its destination.

    One old folder may be compared with many projects' folders, and many old ones with one project's.
    """

    def __init__(self, finder: Finder) -> None:
        self.finder = finder
        self.left_behind = cache(partial(folders_left_behind, finder))
        self.folders_by_name = cache(partial(folders_by_name, finder))
        self.notes_in = cache(notes_in)
        self.inventory_of = cache(inventory_of)
        self.lines_of = cache(lines_of)


def folders_left_behind(finder: Finder) -> LeftBehind:
    """Sort the default folders that nothing uses into strays, whose destination is known, and orphans."""
    strays = {}
    orphans = []
    for key, folder in finder.survey().defaults.items():
        # The first test is quick, and settles most folders.
        is_used = key in finder.survey().uses or uses_of(finder, folder)
        if is_used or not holds_memory(folder) or not finder.place_of(folder).findings:
            continue
        unused = judge_unused(finder, folder)
        if unused.stray:
            strays[key] = unused.stray
        elif NO_PROJECT in unused.findings:
            orphans.append(Orphan(folder, finder.default_folders[folder], last_written(folder)))
    return LeftBehind(strays, orphans)


def last_written(folder: str) -> float:
    """Return when a folder's index was last changed or, without one, the folder itself.

    If neither can be read, return 0.
    """
    for path in os.path.join(folder, INDEX), folder:
        with suppress(OSError):
            return os.stat(path).st_mtime
    return 0


def strays_of(search: StraySearch, directory: str) -> list[Stray]:
    """Return the folders that a project is known to have left behind, and then those that it may have."""
    return [*known_strays_of(search, directory), *guesses_for(search, directory)]


def known_strays_of(search: StraySearch, directory: str) -> list[Stray]:
    root = search.finder.project_of(directory).root
    return [stray for stray in search.left_behind().strays.values() if stray.project == root]


def strays_for_hook(search: StraySearch, directory: str) -> list[Stray]:
    """Return the left-behind folders that a hook should report for this project.

    A hook runs at every start, so it guesses only in the first conversation. Later it looks for known strays only
    if another folder's slug starts like the project's.
    """
    finder = search.finder
    if finder.is_first_conversation(directory):
        return strays_of(search, directory)
    project = finder.project_of(directory)
    own_slugs = every_slug_of(project.checkout) + every_slug_of(project.root)
    own_starts = tuple(slug[:MAX_SLUG] for slug in own_slugs)
    related = {folder for folder, slug in finder.default_folders.items() if slug.startswith(own_starts)}
    if related <= {finder.memory_of_project(directory).path}:
        return []
    return known_strays_of(search, directory)


def guesses_for(search: StraySearch, directory: str) -> Iterator[Stray]:
    """Yield the folders without a project that this one may have left behind: those of its name, or from beside it.

    A folder counts only while it holds something that the project's folder lacks.
    """
    root = search.finder.project_of(directory).root
    if same_file(root, os.path.expanduser("~")):
        return
    own = search.finder.memory_of_project(directory).path
    parent = os.path.dirname(root)
    name_slugs = slug_endings_of(root)
    parent_slugs = tuple(slug[:MAX_SLUG] for slug in every_slug_of(os.path.join(parent, "")))
    # After a rename, the old index is newer than the project itself, and older than the notes of its new folder.
    project_began = cache(partial(time_of_oldest_file, root))
    notes_began = cache(partial(time_of_first_own_note, search, own))
    inner_slugs = cache(partial(slugs_of_repositories_in, root))
    for orphan in search.left_behind().orphans:
        was_nearby = orphan.slug.startswith(parent_slugs) and not orphan.slug.endswith(inner_slugs())
        if orphan.slug.endswith(name_slugs):
            clue = SAME_NAME
        elif was_nearby and project_began() < orphan.written <= notes_began():
            clue = SAME_PARENT
        else:
            continue
        if has_anything_to_bring_over(search, orphan.path, own):
            yield Stray(orphan.path, own, root, clue, len(search.notes_in(orphan.path)), orphan.written)


def slug_endings_of(directory: str) -> tuple[str, ...]:
    """Return the endings that the slug of any directory of this name has.

    A name with no ASCII letter or digit has none.
    """
    slugs = every_slug_of(os.sep + os.path.basename(directory))
    return tuple(slug for slug in slugs if slug.strip("-"))


def slugs_of_repositories_in(directory: str) -> tuple[str, ...]:
    """Return the slug endings of the git repositories directly in a directory, by which to recognise their orphans."""
    marks = glob(os.path.join(escape(directory), "*", ".git"))
    return tuple(slug for mark in marks for slug in slug_endings_of(os.path.dirname(mark)))


def modification_time(path: str) -> float:
    """Return when a file was last changed, or NEVER if it is not there."""
    try:
        return os.lstat(path).st_mtime
    except OSError:  # such as a lock file, which has gone since it was listed
        return NEVER


def time_of_oldest_file(directory: str) -> float:
    """Return the earliest modification time among the names at a directory's top, or NEVER if it has none."""
    paths = glob(os.path.join(escape(directory), "*")) + glob(os.path.join(escape(directory), ".*"))
    return min(map(modification_time, paths), default=NEVER)


def time_of_first_own_note(search: StraySearch, folder: str) -> float:
    """Return the modification time of a folder's oldest note, or NEVER.

    A note copied from another folder is skipped, since it has kept that folder's date.
    """
    dated = [(modification_time(path_of(folder, name)), name) for name in search.notes_in(folder)]
    for written, name in sorted(dated):
        if not is_copy_from_another_folder(search, folder, name):
            return written
    return NEVER


def is_copy_from_another_folder(search: StraySearch, folder: str, note: str) -> bool:
    """Tell whether another memory folder has a note of this name, all of whose text is in this folder's note."""
    own_identity = identity(folder)
    top_name = note.partition("/")[0]
    others = (other for key, other in search.folders_by_name().get(top_name, ()) if key != own_identity)
    return any(is_merged(search, folder, other, note) for other in others)


def folders_by_name(finder: Finder) -> dict[str, list[tuple[str, str]]]:
    """Map each file name to the identity and path of every memory folder that has it at its top.

    Retired folders count too.
    """
    folders = list(finder.all_folders())
    for default in finder.default_folders:
        folders += glob(os.path.join(escape(os.path.dirname(default)), RETIRED, "*"))
    table = defaultdict(list)
    for folder in folders:
        key = identity(folder)
        with suppress(OSError):
            for name in os.listdir(folder):
                table[from_disk(name)].append((key, folder))
    return table


def notes_in(folder: str) -> list[str]:
    """Return the names of a folder's notes, or none if it cannot be listed."""
    try:
        notes, _ = list_folder(folder, set())
    except FAILURES:
        return []
    return notes


# ======================================================================================
# Memory that a project left behind: what one folder has and another lacks
# ======================================================================================


class Inventory(NamedTuple):
    """What the copy command that we print would meet in a folder: everything but the dot-names at its top."""

    files: list[str]
    folder_links: list[str]  # symlinks to folders; the copy would take all that is behind them
    broken_links: list[str]


def inventory_of(folder: str) -> Inventory:
    """List a folder's files of any type, its links to folders and its broken links. No link to a folder is followed."""
    top = real_path_of(folder)
    files = []
    folder_links = []
    broken_links = []
    pending = [name for name in map(from_disk, os.listdir(top)) if not name.startswith(".")]
    while pending:
        name = pending.pop()
        path = os.path.normpath(path_of(top, name))
        found_type = file_type(path, follow_symlinks=True)
        if found_type is None:
            broken_links.append(name)
        elif found_type == stat.S_IFREG:
            files.append(name)
        elif found_type == stat.S_IFDIR and is_link(path):
            folder_links.append(name)
        elif found_type == stat.S_IFDIR:
            require_depth_within_limit(f"{name}/")
            pending += [f"{name}/{from_disk(inner)}" for inner in os.listdir(path)]
    return Inventory(sorted(files), sorted(folder_links), sorted(broken_links))


def lines_of(folder: str, name: str) -> list[str]:
    """Return a Markdown file's lines, without the blank ones and those that this tool writes."""
    data = read_file(path_of(folder, name)) or b""
    lines = without_our_lines(exact_text(data)).split("\n")
    if name == ARCHIVE and is_ours(data):
        lines = [line.text for line in Folder(Place(folder), "bytes").archive_lines if line.label == "theirs"]
    return [line.rstrip() for line in lines if line.strip()]


def missing_files(search: StraySearch, old: str, new: str) -> Iterator[str]:
    """Yield the files of the old folder that the new one lacks.

    An index or archive with nothing of the user's is skipped.
    """
    for name in search.inventory_of(old).files:
        if name in (INDEX, ARCHIVE) and not search.lines_of(old, name):  # it holds nothing of the user's
            continue
        if not holds_any(new, to_disk(name)):
            yield name


def differing_files(search: StraySearch, old: str, new: str) -> Iterator[str]:
    """Yield the files that both folders have, where the new version lacks something of the old."""
    for name in search.inventory_of(old).files:
        if holds_any(new, to_disk(name)) and not is_merged(search, old, new, name):
            yield name


def is_merged(search: StraySearch, old: str, new: str, name: str) -> bool:
    """Tell whether the new folder's file has the old one's bytes or, in Markdown, all its lines in their order.

    If either cannot be read, say no.
    """
    from filecmp import cmp

    try:
        if not is_markdown(name):
            return cmp(path_of(old, name), path_of(new, name), shallow=False)
        remaining = iter(search.lines_of(new, name))  # each search goes on from where the last one ended
        return all(line in remaining for line in search.lines_of(old, name))
    except FAILURES:
        return False


def has_anything_to_bring_over(search: StraySearch, old: str, new: str) -> bool:
    """Tell whether the old folder has anything left to copy or merge into the new one.

    If it cannot be read, say yes.
    """
    try:
        return any(missing_files(search, old, new)) or any(differing_files(search, old, new))
    except FAILURES:
        return True


# ======================================================================================
# Memory that a project left behind: the steps that are still open
# ======================================================================================


MAX_LINKS = 32  # how many symlinks to follow in one chain, which may be a loop
MOST_SAMPLES = 3
BULLET_OR_LINK = r"^[-*+] +|\[(?P<text>[^][]*)\]\([^()]*\)"  # a sample keeps only the link's text

# We cannot know that no container, worktree or synced machine uses a folder. So its notes are copied and never
# moved, and only the last step, which is the person's to judge, takes the old folder out of use.


class Reference(NamedTuple):
    """A symlink that leads into a directory, or a file that imports something from there."""

    path: str
    is_import: bool = False
    holder: str | None = None  # the memory folder that has the link


ReferencesByDirectory = dict[str, list[Reference]]  # by the directory that they lead into


class Retirement(NamedTuple):
    """The move that would take a folder out of use, and a symlink or import that the move would break, if any."""

    path: str
    new_path: str
    reference: Reference | None


class Handover(NamedTuple):
    """What is left to do before a stray's notes are all in its destination."""

    stray: Stray
    used_by: str | None  # the project here whose memory the old folder is, or the file that imports its index
    synced_as: str | None  # words such as "is a git checkout", if the old folder is synced and a copy would not be
    can_share: bool  # the project may be pointed at the old folder, and no notes would drop out of sight
    samples: list[str]  # a few lines from the old folder, by which a person can see a wrong pairing
    inventory: Inventory
    missing: list[str]  # the files that the destination lacks,
    missing_notes: list[str]  # and those of them that are notes
    differing: list[str]
    untrusted: list[str]  # the symlinks that the copy or the merge would go through, and that may be a stranger's
    may_fall_short: bool  # some kinds of `cp -n` skip a subfolder that the destination has already
    enters_git: bool  # the destination is in a git checkout, and the old notes may be in none
    retirement: Retirement | None  # set once nothing is missing, for an unused folder that the client made

    @property
    def is_open(self) -> bool:
        """Whether anything is left to copy or to merge."""
        return bool(self.missing or self.differing)


def handover_of(search: StraySearch, stray: Stray, references: ReferencesByDirectory) -> Handover:
    """Compare a left-behind folder with its destination, and work out what is left to copy or merge.

    Also decide whether the old folder may be moved to .retired/.
    """
    finder = search.finder
    if lies_in(real_path_of(stray.destination), real_path_of(stray.path)):
        raise ReachError(
            f"it cannot be copied to {stray.destination}, which lies inside it; set {FOLDER_SETTING} elsewhere"
        )
    if stray.project and guess_for_outdated_setting(finder.settings.effective_at(stray.project)[FOLDER_SETTING]):
        raise ReachError(f"its notes would go where an outdated {FOLDER_SETTING} leads; correct that setting first")
    old = Folder(Place(stray.path), "bytes")
    if old.unread:
        raise ReachError("not all of it can be read, so it cannot be copied; run again once it can be")

    used_by = finder.place_of(stray.path).imported_by
    if uses := uses_of(finder, stray.path):
        used_by = uses[0].project or "every project"
    missing = list(missing_files(search, stray.path, stray.destination))
    differing = list(differing_files(search, stray.path, stray.destination))
    top_names = {to_disk(name.partition("/")[0]) for name in missing}
    may_fall_short = holds_any(stray.destination, *top_names)
    untrusted = untrusted_links_on_the_way(search, stray, missing, needs_agent=bool(differing) or may_fall_short)
    if INDEX in differing and not untrusted:  # the advice for an untrusted link comes first
        require_mergeable_indexes(old, Folder(Place(stray.destination), "bytes"))
    samples = []
    if missing or differing:  # only then are samples shown, and they may take a second read of every note
        samples = samples_of(old)
    retirement = None
    default = default_path_of(finder, stray.path)
    if default and not missing and not used_by:
        retirement = retirement_of(default, references)
    return Handover(
        stray=stray,
        used_by=used_by,
        synced_as=sign_of_sync(search, stray),
        can_share=not configured_folder_has_notes(search, stray),
        samples=samples,
        inventory=search.inventory_of(stray.path),
        missing=missing,
        missing_notes=[name for name in missing if name in old.notes],
        differing=differing,
        untrusted=untrusted,
        may_fall_short=may_fall_short,
        enters_git=would_enter_git(finder, stray),
        retirement=retirement,
    )


def would_enter_git(finder: Finder, stray: Stray) -> bool:
    """Tell whether a copy would take notes from outside git into a checkout.

    A checkout of the client's whole directory, as for dotfiles, counts as outside, since it often ignores projects/.
    """
    old_checkout = checkout_of(stray.path)
    if not is_in_git(stray.destination) or checkout_of(stray.destination) == old_checkout:
        return False
    return not is_in_git(stray.path) or lies_in(real_path_of(finder.projects), old_checkout)


def require_mergeable_indexes(*folders: Folder) -> None:
    """Refuse to have these folders' indexes merged if one of them may be no index."""
    for folder in folders:
        if folder.may_be_no_index:
            raise ReachError(
                f"in {folder.place.path}, {NOT_AN_INDEX.fact}, so the two folders cannot be merged; {WAY_TO_AN_INDEX}"
            )


def configured_folder_has_notes(search: StraySearch, stray: Stray) -> bool:
    """Tell whether a setting makes the destination the project's memory, and it has notes or index lines.

    If that setting were changed to share the old folder, no report would find the destination again.
    """
    finder = search.finder
    starts = finder.possible_starts(stray.project or OUTSIDE_PROJECTS)
    is_moved = any(finder.settings.effective_at(start)[FOLDER_SETTING].value == stray.destination for start in starts)
    return is_moved and bool(search.notes_in(stray.destination) or search.lines_of(stray.destination, INDEX))


def untrusted_links_on_the_way(search: StraySearch, stray: Stray, missing: list[str], needs_agent: bool) -> list[str]:
    """Return the untrusted symlinks by which the copy, or an agent, could leave the old folder or its destination."""
    old = search.inventory_of(stray.path)
    read = links_out_of(stray.path, old.files) + old.broken_links  # the copy's `mkdir` may mend a broken link
    written = {name for file in missing for name in path_and_parents(file) if name}
    links = untrusted_links(stray.path, read)
    links += untrusted_links(stray.destination, links_out_of(stray.destination, written))
    if needs_agent:
        links += untrusted_links_out_of(stray.path) + untrusted_links_out_of(stray.destination)
    return sorted(set(links))


def links_out_of(folder: str, names: Iterable[str]) -> list[str]:
    """Return the names that are symlinks to a file outside the folder."""
    real_folder = real_path_of(folder)
    links = [name for name in names if is_link(path_of(folder, name))]
    return [name for name in links if not lies_in(real_path_of(path_of(folder, name)), real_folder)]


def untrusted_links_out_of(folder: str) -> list[str]:
    """Return every untrusted symlink that leads out of a folder, at any depth, whatever its name and its target.

    An agent that is asked to work in the folder could go through any of them.
    """
    if is_users_own(folder):
        return []
    entries = entries_below(folder, MAX_NOTES, follow_symlinks=False)
    paths = [entry.path.removeprefix(os.path.join(folder, "")) for entry in entries]
    return links_out_of(folder, [from_disk(path).replace(os.sep, "/") for path in paths])


def sign_of_sync(search: StraySearch, stray: Stray) -> str | None:
    """Return words such as "is a git checkout" if the old folder seems to be synced, and a copy would not be.

    A checkout that also holds the destination, such as a whole ~/.claude, does not count.
    """
    real = real_path_of(stray.path)
    checkout = checkout_of(real)
    if is_in_git(real) and not lies_in(real_path_of(stray.destination), checkout):
        if checkout == real:
            return "is a git checkout"
        return f"lies in the git checkout {checkout}"
    if is_linked_folder(default_path_of(search.finder, stray.path) or stray.path):
        return "is reached by a symlink"
    if links_out_of(stray.path, search.inventory_of(stray.path).files):
        return "has symlinks to files elsewhere"
    return None


def samples_of(folder: Folder) -> list[str]:
    """Return a few descriptions or index lines that show what a folder is about.

    Standing rules come last, as they read alike in any project.
    """
    names = sorted(folder.notes, key=lambda name: is_standing_rule(name, folder.notes[name]))
    samples = [folder.descriptions[name] for name in names]
    for line in users_lines(folder.load, *BODY_ZONES):
        if not folder.untrusted_target and not starts_like(line.text, HEADING, RULE):
            words = re.sub(BULLET_OR_LINK, r"\g<text>", line.text[:MAX_PATH].strip())
            samples.append(first_readable([words]))
    return [sample for sample in dict.fromkeys(samples) if sample != NO_DESCRIPTION][:MOST_SAMPLES]


def retirement_of(folder: str, references: ReferencesByDirectory) -> Retirement:
    """Choose a free name under .retired/ for a folder, and find a symlink or import from outside that leads into it."""
    parent = os.path.dirname(folder)
    retired = os.path.join(parent, RETIRED)
    name = "memory"
    number = 1
    while holds_any(retired, name):
        number += 1
        name = f"memory-{number}"
    into_it = references.get(real_path_of(folder), [])
    from_outside = (
        reference
        for reference in into_it
        if not (reference.holder and same_file(os.path.dirname(reference.holder), parent))
    )
    return Retirement(folder, os.path.join(retired, name), next(from_outside, None))


def references_on_machine(finder: Finder, strays: Sequence[Stray]) -> ReferencesByDirectory:
    """Collect each symlink and each import that we know of, under every directory that it leads into."""
    references: ReferencesByDirectory = defaultdict(list)
    for reference, path in dict.fromkeys(
        [*links_in_memory(finder, strays), *references_in_instructions(finder, strays)]
    ):
        for directory in {above for target in targets_of(path) for above in path_and_parents(target)}:
            references[directory].append(reference)
    return references


def links_in_memory(finder: Finder, strays: Sequence[Stray]) -> Iterator[tuple[Reference, str]]:
    """Yield each symlink that is a memory folder or lies in one, as a Reference and as the path to follow."""
    folders = {*finder.default_folders, *finder.all_folders(), *(stray.destination for stray in strays)}
    for profile in other_profiles(finder.settings):
        folders.update(glob(os.path.join(escape(profile), "projects", "*", "memory")))
    for folder in sorted(folders):
        paths = [entry.path for entry in entries_below(folder, MAX_NOTES, follow_symlinks=False)]
        for link in filter(is_link, [folder, *paths]):
            yield Reference(link, holder=folder), link


def references_in_instructions(finder: Finder, strays: Sequence[Stray]) -> Iterator[tuple[Reference, str]]:
    """Yield a Reference, and the path to follow, for each instruction file and each of its imports.

    An instruction file counts because it may be a symlink. Here an import that needs approval counts too.
    """
    projects = [*finder.survey().projects, *filter(None, (stray.project for stray in strays))]
    located = map(finder.project_of, projects)
    directories = dict.fromkeys(
        above for it in located for above in (*path_and_parents(it.start), *path_and_parents(it.root))
    )
    for files in [finder.imports.users_files, *map(finder.imports.files_of, directories)]:
        for file in files:
            yield Reference(file), file
        for found in finder.imports.from_files(files, within=None):
            yield Reference(found.importer, is_import=True), found.path


def targets_of(path: str) -> Iterator[str]:
    """Yield a path's real location, and then each location along the chain of symlinks that starts there."""
    for _ in range(MAX_LINKS):
        directory, name = os.path.split(path)
        path = os.path.normpath(os.path.join(real_path_of(directory), name))
        yield path
        if not is_link(path):
            break
        path = os.path.join(os.path.dirname(path), link_target(path))


# ======================================================================================
# What a person means by a path
# ======================================================================================


DELETED_DIRECTORY = "the current directory has been deleted; change to another, give a full path, or use --all"

ArgumentKind = Literal["project", "folder", "index", "project or folder"]


class ResolvedArgument(NamedTuple):
    """What an argument was taken for, and the memory folder that it stands for, or else why it is refused."""

    path: str
    kind: ArgumentKind
    place: Place | None
    refusal: str = ""
    subagents: Sequence[str] = ()  # if the argument is an agent-memory directory, the folders in it


def find_folders(start: str | os.PathLike[str] | None = None, *, everywhere: bool = False) -> list[Place]:
    """Return the memory folder of the project around `start` (by default, here), or every one on the machine.

    Empty folders are left out, so the list may be empty.
    """
    with as_reach_errors():
        directory = working_directory()
        if start:
            directory = absolute(os.fspath(start))
        finder = Finder(directory)
        if everywhere:
            return all_places(finder)
        if directory is None:
            raise ReachError(DELETED_DIRECTORY)
        if place := place_of_sole_argument(finder, resolve_as_project(finder, directory)):
            return [place]
        return []


def place_to_work_on(folder: str | os.PathLike[str], undo: bool = False) -> Place:
    """Turn a library caller's path or Place into a complete Place. Raise ReachError if it is no memory folder.

    For an `undo`, a folder that we have written in needs no index.
    """
    if not isinstance(folder, Place):
        finder = Finder(working_directory())
        resolution = resolve_argument(finder, absolute(os.fspath(folder)))
        place = place_of_sole_argument(finder, resolution)
        if place is None:
            raise ReachError(resolution.refusal)
    elif folder.loader is None:  # the caller built this Place
        place = Finder(working_directory()).place_of(absolute(folder.path))
        place = place._replace(
            project=folder.project or place.project,
            discovered=folder.discovered,
            needs_index=folder.needs_index,
        )
    else:
        place = folder
    can_do_without_index = undo and holds_any(place.path, ARCHIVE, BACKUPS)
    require_folder(place.path, place.needs_index and not can_do_without_index)
    return place


def place_of_sole_argument(finder: Finder, resolution: ResolvedArgument) -> Place | None:
    """Return the Place of a run's only argument. For a project, add a finding if that project does not load it."""
    if resolution.place and resolution.kind == "project":
        return add_finding_if_off_in_project(finder, resolution.path, resolution.place)
    return resolution.place


def absolute(argument: str) -> str:
    """Return a path that a person gave as an absolute path, with `~` expanded and no final slash."""
    try:
        return os.path.abspath(os.path.expanduser(usable_path(argument)))
    except FileNotFoundError as error:
        raise ReachError(DELETED_DIRECTORY) from error


def working_directory() -> str | None:
    """Return the current directory, or None if it has been deleted, as a removed worktree is."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def is_known_folder(finder: Finder, path: str) -> bool:
    """Tell whether the client uses this directory as a memory folder, or made it as one."""
    return bool(uses_of(finder, path) or default_path_of(finder, path))


def has_memory_name(path: str) -> bool:
    """Tell whether a directory is named like a memory folder, `memory` or a subagent's, and has no project marks."""
    is_so_named = os.path.basename(path) == "memory" or parent_name(path) in AGENT_SCOPES
    return is_so_named and not has_project_marks(path)


def imports_own_index(finder: Finder, path: str) -> bool:
    """Tell whether a directory's own instruction files import the MEMORY.md at its top."""
    imports = finder.imports.of_directory(real_path_of(path))
    return importer_among(imports, os.path.join(path, INDEX)) is not None


def is_project_with_own_memory_md(finder: Finder, path: str) -> bool:
    """Tell whether a directory is a project that imports the MEMORY.md at its top, and so is no memory folder.

    It counts as a memory folder all the same if it is named or used as one, or has our archive.
    """
    if not imports_own_index(finder, path) or has_memory_name(path):
        return False
    return not has_our_archive(path) and not is_known_folder(finder, path)


def has_sign_of_memory(path: str) -> bool:
    """Tell whether a directory has an archive, our backups or a memory folder's name.

    An index is no such sign: a memory folder may have lost it, and a project may have one too.
    """
    return holds_any(path, ARCHIVE, BACKUPS) or has_memory_name(path)


def is_own_project(path: str) -> bool:
    """Tell whether the client takes this directory as a project: it is a git checkout's top, or outside git."""
    return real_path_of(path) == checkout_of(path)


def resolve_argument(finder: Finder, path: str) -> ResolvedArgument:
    """Work out what a person means by an absolute path: that memory folder, an index's folder, or a project's."""
    if os.path.basename(path) == INDEX and not os.path.isdir(path):
        return resolve_as_folder(finder, os.path.dirname(path))._replace(path=path, kind="index")
    if holds_any(path, INDEX):
        return resolve_with_index(finder, path)
    if not os.path.exists(path) and (left_behind := folder_named_after(finder, path)):
        return resolve_as_folder(finder, left_behind)._replace(path=path)
    return resolve_without_index(finder, path)


def folder_named_after(finder: Finder, directory: str) -> str | None:
    """Return the default memory folder of a project whose directory is gone, or None.

    A folder that has since been retired is returned too, so that reading it can say so.
    """
    forms = unicode_forms(real_path_of(directory)) + unicode_forms(directory)
    slugs = {comparable_slug(folder_name_of(form)) for form in forms}
    folders = [folder for folder, slug in finder.default_folders.items() if slug in slugs]
    folders = [folder for folder in folders if not finder.survey().slug_matches[folder].directories]  # a/b is not a-b
    return next(filter(holds_memory, folders), None) or next(filter(was_retired, folders), None)


def resolve_with_index(finder: Finder, path: str) -> ResolvedArgument:
    """Resolve a directory that holds a MEMORY.md: as a memory folder, as a project, or as ambiguous.

    Many projects have a MEMORY.md of their own, and to take that for an index would write into a repository.
    """
    if is_project_with_own_memory_md(finder, path):
        return resolve_as_project(finder, path)
    is_a_folder = is_known_folder(finder, path) or imports_own_index(finder, path)
    if not is_a_folder and could_have_memory_elsewhere(finder, path) and (memory := likely_memory_of(finder, path)):
        choice = f"give {memory} for what looks like its memory, or {os.path.join(path, INDEX)} for that file"
        return ResolvedArgument(path, "project or folder", None, f"this project has a {INDEX} of its own; {choice}")
    return resolve_as_folder(finder, path)


def resolve_without_index(finder: Finder, path: str) -> ResolvedArgument:
    """Resolve a directory that holds no MEMORY.md.

    It stands for its project, unless it may be a memory folder that has lost its index, since a wrong guess would
    write elsewhere.
    """
    try:
        names = os.listdir(path)
    except OSError:  # the error is reported for this one folder when it is read
        return resolve_as_folder(finder, path)
    if has_sign_of_memory(path):
        return resolve_as_folder(finder, path)
    if is_parent_of_subagents(finder, path):
        return resolve_as_subagents_parent(finder, path)
    is_top = has_project_marks(path) or is_own_project(path)
    # This common case is tested first, because it needs no survey of the machine.
    is_top_with_memory = is_top and holds_any(finder.memory_of_project(path).path, INDEX)
    if not is_top_with_memory and is_known_folder(finder, path):
        return resolve_as_folder(finder, path)
    if is_top or not any(is_markdown(name) or name == "memory" for name in names):
        return resolve_as_project(finder, path)
    if holds_any(path, f"memory/{INDEX}"):
        return resolve_as_folder(finder, path)
    outer = finder.project_of(path).checkout
    refusal = f"there is no {INDEX} here. It lies inside the project {outer}; give that instead"
    return ResolvedArgument(path, "folder", None, refusal)


def is_parent_of_subagents(finder: Finder, path: str) -> bool:
    """Tell whether a directory is an `agent-memory` of the client's, and no project or memory folder of that name."""
    if os.path.basename(path) not in AGENT_SCOPES or has_project_marks(path) or is_known_folder(finder, path):
        return False
    return parent_name(path) == ".claude" or any(holds_any(folder, INDEX) for folder in finder.list_directory(path))


def resolve_as_subagents_parent(finder: Finder, path: str) -> ResolvedArgument:
    """Refuse an `agent-memory` directory, and point to the folders in it."""
    with_notes = list(filter(holds_memory, finder.list_directory(path)))
    folders = [folder for folder in with_notes if finder.place_of(folder).subagent]
    refusal = "this is no memory folder, but the place for subagents' folders, and none has notes yet"
    if folders:
        refusal = f"this is no memory folder, but holds one for each subagent; give those, such as {folders[0]}"
    elif with_notes:
        refusal = f"this is no memory folder, and no subagent loads the folders in it, as {LINK_OUT_CAUSE}"
    return ResolvedArgument(path, "folder", None, refusal, folders)


def resolve_as_folder(finder: Finder, path: str) -> ResolvedArgument:
    """Take a path as the memory folder itself. To give its path is to confirm that it is one."""
    return ResolvedArgument(path, "folder", finder.place_of(path)._replace(unconfirmed_setting=None))


def resolve_as_project(finder: Finder, directory: str) -> ResolvedArgument:
    """Take a directory as a project, and find its memory folder.

    If it has none, the refusal says what to give instead.
    """
    folder = finder.memory_of_project(directory).path
    if holds_memory(folder):
        return ResolvedArgument(directory, "project", finder.place_of(folder, directory))
    fact = f"{directory} has no memory yet"
    if subagent_folders(finder, directory):
        fact += ", other than its subagents'"
    refusal = f"{fact}: Claude Code would keep it in {folder}"
    if holds_any(directory, f"memory/{INDEX}"):
        refusal = f"{directory} is no memory folder; you may mean {os.path.join(directory, 'memory')}"
    elif holds_any(directory, INDEX):
        refusal += f". To mean the {INDEX} in this directory, give that file's name"
    elif outer := project_around(finder, directory):
        refusal += f". It lies inside {outer}, which has memory; give that instead"
    return ResolvedArgument(directory, "project", None, refusal)


def resolve_start_directory(finder: Finder) -> ResolvedArgument:
    """Take the directory in which this run started as a project, as a command with no argument does."""
    if finder.start_directory is None:
        return ResolvedArgument("", "folder", None, DELETED_DIRECTORY)
    return resolve_as_project(finder, finder.start_directory)


def project_around(finder: Finder, directory: str) -> str | None:
    """Return the nearest project above this directory, short of the home, whose memory folder has an index."""
    for outer in path_and_parents(os.path.dirname(directory)):
        if same_file(outer, os.path.expanduser("~")):
            break
        use = finder.used_from(outer)
        if holds_any(use.path, INDEX):
            return use.project
    return None


def could_have_memory_elsewhere(finder: Finder, path: str) -> bool:
    """Tell whether a directory is marked as a project, or a conversation there would get a folder named after it."""
    if has_project_marks(path):
        return True
    return is_own_project(path) and not finder.settings.effective_at(path)[FOLDER_SETTING].value


def likely_memory_of(finder: Finder, project: str) -> str | None:
    """Return a project's memory folder or, if that is empty, one that it may have left behind.

    None if there is neither.
    """
    own = finder.memory_of_project(project).path
    if holds_memory(own):
        return own
    if not may_be_source_tree(project):  # a mere guess is no reason to doubt that this is a memory folder
        return None
    return next((stray.path for stray in strays_of(StraySearch(finder), project)), None)


def may_be_source_tree(path: str) -> bool:
    """Tell whether a directory is marked as a project, or has files other than notes and no sign of a memory folder."""
    if has_project_marks(path):
        return True
    others = filterfalse(is_markdown, glob(os.path.join(escape(path), "*")))
    return any(map(os.path.isfile, others)) and not has_sign_of_memory(path)


def require_folder(path: str, needs_index: bool) -> None:
    """Raise ReachError if a path is no memory folder, or lacks an index that it needs.

    Name what may have been meant.
    """
    index = os.path.join(usable_path(path), INDEX)
    if link := dangling_link(index):
        target = link_target(link)
        raise ReachError(f"{link} is a symlink to {target}, which is missing; restore that, or point the link anew")
    found_type = file_type(path, follow_symlinks=True)
    if found_type is None and was_retired(path):
        raise ReachError(f"this folder has been retired: it is now in {os.path.join(os.path.dirname(path), RETIRED)}")
    if found_type is None:
        raise ReachError("no such folder; check the path, or run `check --all` to list what there is")
    if found_type != stat.S_IFDIR:
        raise ReachError(f"this is a file; give the folder that holds {INDEX}")
    if not needs_index or file_type(index):
        return
    if holds_any(path, f"memory/{INDEX}"):
        raise ReachError(f"there is no {INDEX} here; you may mean {os.path.join(path, 'memory')}")
    raise ReachError(f"there is no {INDEX} here, so nothing loads its notes. {missing_index_advice(path)}")


def was_retired(folder: str) -> bool:
    """Tell whether a folder called `memory` has a `.retired/memory` beside it."""
    return os.path.basename(folder) == "memory" and holds_any(os.path.dirname(folder), f"{RETIRED}/memory")


def argument_for(finder: Finder, place: Place, start: str | None = None) -> str:
    """Return the argument for a printed command that gives the same report on this folder.

    The first that works is taken: its project, the directory `start`, its path, or its index.
    """
    for argument in filter(None, [place.project, start, place.path]):
        meant = place_of_sole_argument(finder, resolve_argument(finder, argument))
        if meant and same_file(meant.path, place.path) and meant.findings == place.findings:
            return argument
    return os.path.join(place.path, INDEX)


def pair_of(finder: Finder, first: ResolvedArgument, second: ResolvedArgument) -> Stray | None:
    """Read two arguments as `check OLD_FOLDER PROJECT`, and return that pairing. None if they are anything else."""
    old = old_folder_in(finder, first)
    if old is None or not is_new_project(finder, second, old):
        return None
    destination = finder.memory_of_project(second.path).path
    is_the_project_itself = lies_in(real_path_of(second.path), real_path_of(old.path))
    if same_file(old.path, destination) or is_the_project_itself:
        return None
    return Stray(old.path, destination, second.path)


def pair_of_projects(finder: Finder, first: ResolvedArgument, second: ResolvedArgument) -> Stray | None:
    """Pair the first project's folder with the second project, if both arguments are projects.

    After a rename, an editor often makes the old directory again, and `check OLD NEW` then sees two projects.
    """
    if first.kind != "project" or second.kind != "project" or first.place is None:
        return None
    for argument in first.place.path, os.path.join(first.place.path, INDEX):
        if pair := pair_of(finder, resolve_argument(finder, argument), second):
            return pair._replace(path=argument)
    return None


def old_folder_in(finder: Finder, resolution: ResolvedArgument) -> Place | None:
    """Return an argument's folder if it can be the OLD_FOLDER of a pair, or else None.

    A source tree counts only if it is given by its index.
    """
    place = resolution.place
    if resolution.kind not in ("folder", "index") or place is None or place.subagent or not holds_memory(place.path):
        return None
    if resolution.kind == "index" or default_path_of(finder, place.path):
        return place
    has_index_or_sign = holds_any(place.path, INDEX) or has_sign_of_memory(place.path)
    if has_index_or_sign and not may_be_source_tree(place.path):
        return place
    return None


def is_new_project(finder: Finder, resolution: ResolvedArgument, old: Place) -> bool:
    """Tell whether an argument can be the PROJECT of a pair whose old folder is `old`."""
    if lies_in(resolution.path, finder.projects):  # a memory folder's parent is a likely slip
        return False
    if resolution.kind in ("project", "project or folder"):
        return True
    # A repository with an index may be just a second folder to check, so the first must be in need of a project.
    is_repository_with_index = has_project_marks(resolution.path) and holds_any(resolution.path, INDEX)
    return is_repository_with_index and NO_PROJECT in old.findings and not is_known_folder(finder, resolution.path)


########################################################################################
# Part 3, the program: reports, hooks and the command line
########################################################################################

# ======================================================================================
# Baselines and listings
# ======================================================================================


LISTING_SUFFIXES = (".json", ".jsonl", ".ndjson")


class Snapshot:
    """The names in a folder or a listing, and which of them are buried, for comparison with a baseline."""

    def __init__(self, kind: Literal["folder", "listing"], names: Iterable[str], buried: Iterable[str] = ()) -> None:
        self.kind = kind
        self.names = set(map(nfc, names))
        self.buried = set(map(nfc, buried))


class BaselineDiff(NamedTuple):
    """What changed in a folder or a listing since the baseline."""

    path: str
    gone: bool  # the whole folder or listing has vanished
    vanished: list[str]
    newly_buried: list[str]
    recovered: list[str]
    in_baseline: bool

    @property
    def is_worse(self) -> bool:
        """Whether anything has vanished or is newly buried."""
        return bool(self.gone or self.vanished or self.newly_buried)


class PrefixMatch(NamedTuple):
    """How many memories a `path_prefix` matches, by three ways of reading it."""

    prefix: str
    substring: int
    as_written: int
    normalized: int
    lost: int
    siblings: dict[str, int]  # the other paths that a plain string match finds, with the memories in each


class Listing(NamedTuple):
    """A saved listing of a hosted memory store."""

    path: str
    memories: list[str]
    directories: int


def is_listing(path: str) -> bool:
    """Tell whether an argument is a hosted store's saved listing, by its JSON extension."""
    return path.lower().endswith(LISTING_SUFFIXES) and not os.path.isdir(path)


def read_json(path: str) -> list[Any]:
    data = read_file(path)
    if data is None:
        raise ReachError("no such file; check the path")
    values = parse_json(decode(data))
    if not values:
        raise ReachError("the file is empty; save it again")
    return values


def listing_rows(values: list[Any]) -> list[Any]:
    """Flatten JSON arrays and list responses, in any mix, into their rows.

    Refuse a listing whose last page is missing.
    """
    rows = []
    next_page = None
    for value in values:
        if not isinstance(value, list):
            value = [value]
        for item in value:
            if isinstance(item, dict) and isinstance(item.get("data"), list):
                rows += item["data"]
                next_page = item.get("next_page")
            else:
                rows.append(item)
    if next_page:
        raise ReachError("the listing is incomplete: its last page has a next_page; save every page")
    return rows


def count_directories(memories: Iterable[str]) -> int:
    """Count the distinct directories in these memories' paths."""
    top: dict[str, Any] = {}
    count = 0
    for path in memories:
        directory = top
        for name in path.lstrip("/").split("/")[:-1]:
            if name not in directory:
                directory[name] = {}
                count += 1
            directory = directory[name]
    return count


def read_listing(path: str) -> Listing:
    """Read a hosted store's saved listing. Refuse one that is malformed or incomplete."""
    from bisect import bisect

    paths = set()
    prefixes = set()
    for number, row in enumerate(listing_rows(read_json(path)), 1):
        if not isinstance(row, dict):
            row = {"path": row}
        name = row.get("path")
        if not isinstance(name, str) or not name:
            raise ReachError(f"not a listing: row {number} is neither a path nor a memory with one; save it again")
        if row.get("type") == "memory_prefix":
            prefixes.add(name.rstrip("/") + "/")
        else:
            paths.add(name)
    memories = sorted(paths)
    for prefix in sorted(prefixes):
        following = bisect(memories, prefix)
        if following == len(memories) or not memories[following].startswith(prefix):
            raise ReachError(f"the listing is incomplete: nothing is under {prefix}; list again without `depth`")
    return Listing(path, memories, count_directories(memories))


def match_prefix(prefix: str, paths: Iterable[str]) -> PrefixMatch:
    """Count the paths that a `path_prefix` matches: as a plain string, as written, and with a final slash."""
    whole_segments = prefix.removesuffix("/") + "/"
    matches = [path for path in paths if path.startswith(prefix)]
    lost = [path for path in matches if not path.startswith(whole_segments)]
    siblings: Counter[str] = Counter()
    for path in lost:
        segment_end, slash, _ = path.removeprefix(prefix).partition("/")
        siblings[prefix + segment_end + slash] += 1
    normalized = len(matches) - len(lost)
    as_written = 0
    if prefix.endswith("/"):
        as_written = normalized
    return PrefixMatch(prefix, len(matches), as_written, normalized, len(lost), siblings)


def snapshots_in(report: Json) -> dict[str, Snapshot]:
    """Return a snapshot of each folder and listing in a `check --json` report, by its real path."""
    snapshots = {}
    for folder in report["folders"]:
        notes = folder["notes"]
        buried = [name for name, note in notes.items() if note["steps"] is None or note["steps"] > REACH]
        snapshots[real_path_of(usable_path(folder["path"]))] = Snapshot("folder", notes, buried)
    for listing in report.get("listings", []):
        snapshots[real_path_of(usable_path(listing["path"]))] = Snapshot("listing", listing["memories"])
    return snapshots


def read_baseline(path: str) -> dict[str, Snapshot]:
    """Read a saved `check --json` report, and return its snapshots by path. Refuse any other file."""
    advice = "save one with `check --json`"
    report, *more = read_json(path)
    if more or not isinstance(report, dict) or report.get("schema") != SCHEMA:
        raise ReachError(f"not a report of this tool with schema {SCHEMA}; update this tool, or {advice}")
    try:
        return snapshots_in(report)
    except (AttributeError, KeyError, TypeError, ReachError) as error:
        raise ReachError(f"not a whole `check` report ({error!r}); {advice}") from error


def is_on_disk(folder: str, name: str) -> bool:
    """Tell whether a folder has a file of this name, in either Unicode form."""
    with suppress(ValueError):  # no file can have this name
        paths = [path_of(folder, form) for form in (name, normalize("NFD", name))]
        return any(may_have_type(stat.S_IFREG, path) for path in paths)
    return False


def baseline_diff_of(path: str, old: Snapshot, new: Snapshot) -> BaselineDiff:
    """Compare two snapshots of one folder or listing. A note that is still on disk has not vanished."""
    if old.kind != new.kind:
        raise ReachError(f"it is the baseline of a {old.kind}, and this is a {new.kind}; give the matching one")
    vanished = sorted(old.names - new.names)
    if new.kind == "folder":
        vanished = [name for name in vanished if not is_on_disk(path, name)]
    recovered = old.buried & (new.names - new.buried)
    return BaselineDiff(path, False, vanished, sorted(new.buried - old.buried), sorted(recovered), in_baseline=True)


def compare_with_baseline(baseline: dict[str, Snapshot], now: dict[str, Snapshot]) -> Iterator[BaselineDiff]:
    """Yield what has changed since the baseline, path by path.

    A folder that this run did not check is compared with the disk, for vanished notes only.
    """
    # If no path matches, the baseline was made somewhere else, and says nothing of what is new here.
    is_from_elsewhere = baseline and baseline.keys().isdisjoint(now)
    for path in sorted(baseline.keys() | now.keys()):
        if path not in baseline:
            buried = []
            if not is_from_elsewhere:
                buried = sorted(now[path].buried)
            yield BaselineDiff(path, False, [], buried, [], in_baseline=False)
        elif path in now:
            yield baseline_diff_of(path, baseline[path], now[path])
        elif os.path.isdir(path) and holds_memory(path):
            diff = baseline_diff_of(path, baseline[path], Snapshot("folder", []))
            if diff.is_worse:
                yield diff
        elif not os.path.isfile(path):
            yield BaselineDiff(path, True, sorted(baseline[path].names), [], [], in_baseline=True)


# ======================================================================================
# Why a note is where it is
# ======================================================================================


MOST_SUGGESTIONS = 5
MentionFate = Literal[Zone, "ambiguous"]


class Mention(NamedTuple):
    """A line of `file` that names the note in `names`, or tries to."""

    file: str
    line: int | None
    names: str
    fate: MentionFate  # every line of a note counts as loaded
    loads_even_so: bool = False  # it is past the cut only by the count in bytes


class NoteTrace(NamedTuple):
    """The answer to --why: how far a note is from the index, and what names it."""

    note: str
    steps: int | None
    mentions: list[Mention]  # the hops of the note's route or, if it has none, the lines that name it anyway


def first_mentions(folder: Folder, source: str, name: str) -> dict[MentionFate, Mention]:
    """Return the first line of `source` that names this file, for each fate: loaded, past the cut and so on."""
    load = folder.load
    if source != INDEX:
        load = load._replace(parts=[IndexPart("loaded", 1, decode(folder.read(source)))])
    first: dict[MentionFate, Mention] = {}
    for line in load.lines_in(*BODY_ZONES, *DROPPED_ZONES):
        for candidates in folder.scan(line.text.encode(), source):
            fate: MentionFate = line.zone
            if len(candidates) > 1:
                fate = "ambiguous"
            if name in candidates:
                loads_even_so = fate == "past-cut" and line.line < folder.load_by_chars.first_lost_line()
                first.setdefault(fate, Mention(source, line.line, name, fate, loads_even_so))
    return first


def find_asked_note(folder: Folder, asked: str) -> str:
    """Return the one note that --why's argument means.

    Raise ReachError, with suggestions, if there are none or several.
    """
    candidates = folder.catalog.find_file(asked.replace(os.sep, "/"), "") or folder.catalog.find_wikilink(asked, "")
    notes = [name for name in candidates if name in folder.notes]
    if len(notes) == 1:
        return notes[0]
    advice = "give a note's file name"
    if suggestions := notes or nearest_notes(folder, asked):
        advice = f"did you mean {' or '.join(suggestions[:MOST_SUGGESTIONS])}?"
    raise ReachError(f"no single note is called {asked}; {advice}")


def nearest_notes(folder: Folder, asked: str) -> list[str]:
    """Return the notes whose names contain the asked text, the shortest first, or else those that are spelled alike."""
    from difflib import get_close_matches

    wanted = loose_form(stem_of(base_name(asked)))
    notes_by_stem = group_by(lambda name: loose_form(stem_of(base_name(name))), folder.notes)
    stems = sorted((stem for stem in notes_by_stem if wanted in stem), key=len)
    return [name for stem in stems or get_close_matches(wanted, notes_by_stem) for name in notes_by_stem[stem]]


def trace_note(folder: Folder, asked: str) -> NoteTrace:
    """Answer --why: return the hops from the index to a note or, if there is no route, the lines that name it anyway.

    Raise ReachError if `asked` means no single note.
    """
    note = find_asked_note(folder, asked)
    routes = walk(folder, folder.load, folder.archive)
    mentions: list[Mention] = []
    if note not in routes:
        sources = [INDEX, *(name for name in folder.notes if name != note)]
        if folder.archive:
            sources.append(ARCHIVE)
        for source in sources:
            mentions += first_mentions(folder, source, note).values()
        return NoteTrace(note, None, mentions)
    name = note
    while name != INDEX:
        source = routes[name].via
        mentions.append(first_mentions(folder, source, name).get("loaded", Mention(source, None, name, "loaded")))
        name = source
    return NoteTrace(note, routes[note].steps, mentions[::-1])


# ======================================================================================
# Reports: what was asked, and what came of it
# Nothing above prints or exits.
# ======================================================================================


DEFAULT_SHOW = 10


class Options(NamedTuple):
    """The command line's arguments."""

    command: Literal["check", "archive"] = "check"
    folders: Sequence[str] = ()
    all: bool = False
    show: int = DEFAULT_SHOW
    is_show_given: bool = False
    unit: Unit = "bytes"
    json: bool = False
    hook: bool = False
    strict: bool = False
    why: str | None = None
    baseline: str | None = None
    prefix: Sequence[str] = ()
    apply: bool = False
    force: bool = False
    undo: bool = False


class Report(NamedTuple):
    """All that a run found or did in one folder or listing. What was not asked for stays empty."""

    path: str
    audit: Audit | None = None
    why: NoteTrace | None = None
    listing: Listing | None = None
    prefixes: Sequence[PrefixMatch] = ()
    archived: Archived | None = None
    reach: Reach = Reach(0, 0, 0)  # for a hook, which needs no whole audit
    findings: Sequence[Finding] = ()  # the findings to report if there is no audit
    imported_by: str | None = None  # the importing file, if there is no audit
    unread: Sequence[Problem] = ()  # errors that give away a note's name
    error: str | None = None
    way_out: str | None = None  # the command that the error tells the person to run


class Displaced(NamedTuple):
    """The lines of an index that would load but for our line."""

    path: str
    lines: dict[int, str]  # by number


class Run(NamedTuple):
    """All that one run found or did. Text, JSON and hook output are each rendered from it."""

    reports: list[Report]
    arguments: dict[str, str]  # for each folder, what a command calls it
    row_names: dict[str, str]  # for each folder, what its row calls it
    warnings: Sequence[Problem] = ()
    strays: Sequence[Stray] = ()
    diffs: Sequence[BaselineDiff] = ()
    handovers: Sequence[Handover] = ()  # for the strays that are no guess, unless every folder was asked for
    pair: Stray | None = None  # if the arguments were OLD_FOLDER PROJECT
    retirement: Retirement | None = None  # if the one folder asked for has no project
    unchecked: Sequence[Place] = ()  # the folders whose indexes are imported, and which this run did not cover
    subagents: Sequence[Place] = ()  # the folders of its projects' subagents, which it did not cover either
    possible_pair: Stray | None = None  # if the arguments were two projects, of which the first may have been renamed
    found_nothing_here: bool = False  # it was asked about this project, which has no memory
    displaced: Displaced | None = None  # for a hook, what our line keeps from loading in its conversation
    searched: Sequence[str] = ()  # under --all, the client's directories,
    profiles: Sequence[str] = ()  # and the others beside them

    @property
    def audits(self) -> list[Audit]:
        return [report.audit for report in self.reports if report.audit]

    @property
    def errors(self) -> list[Problem]:
        return [Problem(report.path, error_with_way_out(report)) for report in self.reports if report.error]

    @property
    def unread(self) -> list[Problem]:
        return [problem for report in self.reports for problem in report.unread]

    def has_report_on(self, path: str) -> bool:
        return any(report.path == path for report in self.reports)


def error_with_way_out(report: Report) -> str:
    """Return a report's error on one line, which ends in the command to run if there is one."""
    if report.way_out:
        return f"{report.error}: {report.way_out}"
    return str(report.error)


def problem_text(problem: Problem) -> str:
    """Return a problem as "path: message", or just the message if that starts with the path."""
    if problem.message.startswith(problem.path):
        return problem.message
    return f"{problem.path}: {problem.message}"


# ======================================================================================
# Reports: the screen, and rows that fit it
# ======================================================================================


# Bold is for a heading, red for what does not load, yellow for other findings, and green for what is well.
Colour = Literal["bold", "red", "yellow", "green"]
ANSI_BY_COLOUR: dict[Colour, int] = {"bold": 1, "red": 31, "green": 32, "yellow": 33}
GAP = "  "  # between columns
ELLIPSIS = "..."


class Phrase(NamedTuple):
    """A piece of a line on the screen, and its colour."""

    text: str
    colour: Colour | None = None


class Row(NamedTuple):
    """One folder's row in a table of several."""

    name: str
    figure: Phrase
    phrases: list[Phrase]
    remarks: Sequence[str] = ()  # each gets a line under it


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character with its escape, so that text from a file cannot steer the terminal."""
    escapes = {ord(character): ascii(character)[1:-1] for character in set(text) if not character.isprintable()}
    return text.translate(escapes)


def width_of(character: str) -> int:
    """Return a character's width in terminal columns.

    A combining accent, or the rest of a Korean syllable, takes none.
    """
    if category(character) in ("Mn", "Me") or "\u1160" <= character <= "\u11ff":
        return 0
    if east_asian_width(character) in ("W", "F"):
        return 2
    return 1


def with_tilde(path: str) -> str:
    """Shorten a path in the home directory to start with `~`."""
    for home in os.path.expanduser("~"), real_path_of(os.path.expanduser("~")):
        if path == home or path.startswith(home + os.sep):
            return "~" + path.removeprefix(home)
    return path


class Screen:
    """Prints to one output stream, with the wrapping and colour that it can show.

    The stream is None if it was closed before we started.
    """

    def __init__(self, stream: TextIO | None, show: int = 0) -> None:
        self.stream = stream or TextIOWrapper(BytesIO(), "utf-8")  # output to a closed stream is discarded
        self.show = show
        self.encoding = getattr(stream, "encoding", None) or "utf-8"
        self.is_terminal = self.stream.isatty()
        is_old_console = sys.platform == "win32" and "WT_SESSION" not in os.environ
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or is_old_console
        self.has_colour = self.is_terminal and not is_plain

    @cached_property
    def width(self) -> int:
        """The terminal's width in columns, or sys.maxsize for a pipe."""
        if not self.is_terminal:
            return sys.maxsize
        from shutil import get_terminal_size

        return get_terminal_size().columns or 80  # before Python 3.11, it passes on a terminal's 0 for "unknown"

    def showable(self, text: str) -> str:
        """Return a text with escapes for what is unprintable, or what the stream's encoding lacks."""
        return escape_unprintable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def columns(self, text: str) -> int:
        """Return how many columns a text takes on this screen."""
        return sum(map(width_of, self.showable(text)))

    def start_of(self, text: str, room: int) -> str:
        """Return as much of a text as fits in `room` columns, but at least one character."""
        used = 0
        for length, character in enumerate(text):
            used += self.columns(character)
            if used > room and length:
                return text[:length]
        return text

    def clipped(self, text: str) -> str:
        """Return a text cut to the screen's width, with an ellipsis if anything was cut."""
        if self.columns(text) <= self.width:
            return text
        return self.start_of(text, self.width - len(ELLIPSIS)) + ELLIPSIS

    def phrases(self, *phrases: Phrase) -> None:
        """Print these phrases in their colours as one line, however long."""
        for text, colour in phrases:
            shown = self.showable(text)
            if colour and self.has_colour:
                shown = f"\x1b[{ANSI_BY_COLOUR[colour]}m{shown}\x1b[0m"
            self.stream.write(shown)
        self.stream.write("\n")

    def line(self, text: str = "", colour: Colour | None = None) -> None:
        self.phrases(Phrase(text, colour))

    def long_line(self, text: str, colour: Colour | None = None, indent: str = "") -> None:
        """Print a text, breaking it at the screen's edge wherever that falls. Lines after the first get `indent`."""
        start = self.start_of(text, self.width)
        self.line(start, colour)
        while text := text.removeprefix(start):
            start = self.start_of(text, self.width - len(indent))
            self.line(indent + start, colour)

    def prose(self, text: str, colour: Colour | None = None, *, lead: str = "") -> None:
        """Print sentences after a lead, such as an indent. A terminal gets them wrapped, and ~ for the home."""
        for line in self._wrapped(text, lead):
            self.line(line, colour)

    def quoting_prose(self, text: str, colour: Colour | None = None, *, lead: str = "") -> None:
        """Print prose that quotes the user's text.

        Long words are broken, since some scripts have no spaces to wrap at.
        """
        for line in self._wrapped(text, lead):
            self.long_line(line, colour, indent=lead)

    def _wrapped(self, text: str, lead: str) -> list[str]:
        """Return a text's lines after a lead, wrapped on a terminal.

        No word is broken, and a long path gets a line to itself.
        """
        if not self.is_terminal:
            return [lead + text]
        from textwrap import TextWrapper

        def padded(text: str) -> str:
            """Add a NUL after each wide character, so that the wrapper, which counts characters, counts columns."""
            return "".join(character.ljust(width_of(character), "\0") for character in self.showable(text))

        home = os.path.expanduser("~")
        short = re.sub(rf"(?<!\S){re.escape(home)}(?=[/\\])", "~", text)
        indent = " " * min(self.columns(lead), self.width // 2)
        lines = []
        if lead.strip() and self.columns(lead + short.partition(" ")[0]) > self.width:
            lines.append(lead.rstrip())
            lead = indent = 2 * GAP
        wrapper = TextWrapper(self.width, padded(lead), indent, break_long_words=False, break_on_hyphens=False)
        return lines + [line.replace("\0", "") for line in wrapper.wrap(padded(short))]

    def heading(self, path: str) -> None:
        """Print the path of a folder or a listing in bold, above its report."""
        if self.is_terminal:
            path = with_tilde(path)
        self.line(path, "bold")

    def names(self, title: str, names: Sequence[str]) -> None:
        """Print a title with a count, and then the names, capped by --show. Print nothing if there are none."""
        if names:
            self.line(f"  {title}: {len(names):,}")
        for name in self.capped(names):
            self.prose(name, lead="    ")

    def capped(self, names: Sequence[str]) -> Sequence[str]:
        """Return the first --show names, and then a count of the others if there are any."""
        if len(names) <= self.show:
            return names
        return [*names[: self.show], more_text(len(names) - self.show)]

    def file_or_note(self, folder: str, file: str) -> str:
        """Return a file's path. Under --show 0, a file in this folder is just called "a note"."""
        if self.show:
            return file
        return file_or_note(folder, file)

    def listed(self, names: Sequence[str]) -> str:
        """Return ": a, b" to end a sentence that has counted these names.

        It is capped by --show, and empty under --show 0.
        """
        if not self.show:
            return ""
        return ": " + ", ".join(self.capped(names))

    def step(self, advice: str, *commands: str, lead: str = "") -> None:
        """Print wrapped advice, and then each command or request on one unwrapped line."""
        self.prose(advice, lead=lead)
        for command in commands:
            self.line(f"  {command}")


def more_text(number: int) -> str:
    return f"{ELLIPSIS} and {number:,} more (--show N)"


def print_rows(out: Screen, rows: Sequence[Row]) -> None:
    """Print rows in aligned columns.

    A name that is too long for its column stands above its row, and phrases that do not fit continue below.
    """
    figure_width = max(len(row.figure.text) for row in rows)
    shared_room = out.width - figure_width - 2 * len(GAP)
    longest_phrase = max(len(f"{phrase.text},") for row in rows for phrase in row.phrases)
    room_for_names = min(shared_room // 2, shared_room - longest_phrase)
    name_width = max((width for row in rows if (width := out.columns(row.name)) <= room_for_names), default=0)
    indent = name_width + figure_width + 2 * len(GAP)
    for row in rows:
        name = row.name
        if out.columns(name) > name_width:
            out.long_line(name)
            name = ""
        padding = " " * (name_width - out.columns(name) + figure_width - len(row.figure.text))
        first, *others = wrap_phrases(row.phrases, out.width - indent)
        out.phrases(Phrase(name + padding + GAP), row.figure, Phrase(GAP), *first)
        for line in others:
            out.phrases(Phrase(" " * indent), *line)
        for remark in row.remarks:
            print_remark(out, remark)


def print_remark(out: Screen, remark: str) -> None:
    """Print a remark under a row, clipped to the screen. If it is too wide, what it quotes gets a line of its own."""
    fact, colon, quote = remark.partition(": ")
    if colon and out.columns(f"    {remark}") > out.width:
        out.line(out.clipped(f"    {fact}:"))
        remark = f"  {quote}"
    out.line(out.clipped(f"    {remark}"))


def wrap_phrases(phrases: Sequence[Phrase], room: int) -> list[list[Phrase]]:
    """Join phrases with commas, and break them into lines of at most `room` columns."""
    lines = [[phrases[0]]]
    for phrase in phrases[1:]:
        lines[-1].append(Phrase(","))
        used = sum(len(piece.text) for piece in lines[-1])
        if used + len(f" {phrase.text},") <= room:
            lines[-1] += [Phrase(" "), phrase]
        else:
            lines.append([phrase])
    return lines


def row_name(run: Run, path: str) -> str:
    """Return what a folder's row calls it. An argument that could not be resolved goes by its path."""
    return with_tilde(run.row_names.get(path, path))


def folders_text(run: Run, number: int) -> str:
    """Return a count such as "6 folders", and under --all where we looked: "6 folders under ~/.claude"."""
    text = counted(number, "folder")
    if run.searched:
        text += " under " + " and ".join(map(with_tilde, run.searched))
        if not all(any(lies_in(report.path, config) for config in run.searched) for report in run.reports):
            text += " and elsewhere"
    return text


# ======================================================================================
# Reports: commands and requests to paste
# ======================================================================================


PROGRAM = "memory-reach"
# What cmd, PowerShell or Git Bash acts on even between double quotes, or what cannot be shown.
LIVE_IN_QUOTES = '[%!$`"\u201c-\u201e]|' + CONTROL


def shell_quoted(word: str) -> str:
    """Quote a word so that the shell reads it back unchanged, even if it has characters that cannot be shown."""
    from shlex import quote

    if sys.platform == "win32":  # its three shells agree only on slashes and double quotes
        word = word.replace("\\", "/")
        if re.fullmatch(r"(?a)[-\w:/.]+", word):
            return word
        return f'"{word}"'
    if Screen(sys.stdout).showable(word) != word or "\\" in word:  # fish reads backslashes even in single quotes
        escapes = "".join(f"\\{byte:03o}" for byte in os.fsencode(word))
        return f"\"$(printf '{escapes}')\""
    short = with_tilde(word)
    if short != word and short.startswith("~/"):
        return "~/" + quote(short.removeprefix("~/"))
    return quote(word)


def python_name() -> str:
    """Return the command that starts Python in the user's shell."""
    if sys.platform != "win32":
        return "python3"
    from shutil import which

    is_on_path = any(same_file(directory, os.path.dirname(sys.executable)) for directory in os.get_exec_path())
    if is_on_path or "WindowsApps" in sys.executable:  # the Store puts an alias there, and has no launcher
        return "python"
    if which("py"):
        return "py -3"  # without -3, the launcher may follow our first line to the Store's stub
    return shell_quoted(sys.executable)


def python_command(script: str) -> str:
    """Return a command that runs this Python code alike in cmd, PowerShell and Git Bash.

    -I keeps the current directory's modules out.
    """
    return f'{python_name()} -I -c "{script}"'


def our_file() -> str:
    """Return this file's path. If Python got our text through a pipe or with -c, return the name to save it under."""
    with suppress(NameError):
        if os.path.isfile(__file__):
            return __file__
    return "memory_reach.py"


def installed_command() -> str | None:
    """Return the command for this run if it was started as `memory-reach`, or else None.

    It is that name or, if PATH does not lead to it, the program's path.
    """
    directory, name = os.path.split(sys.argv[0])
    if name not in (PROGRAM, f"{PROGRAM}.exe"):
        return None
    from shutil import which

    on_path = which(PROGRAM)
    if on_path and same_file(os.path.dirname(on_path), directory):
        return PROGRAM
    if sys.platform != "win32" and which(sys.argv[0]):  # PowerShell runs no path that needs quotes
        return shell_quoted(os.path.abspath(sys.argv[0]))
    return None


def our_command(*words: str) -> str:
    """Return the shell command that runs this program with these arguments, spelled as this run was started."""
    if sys.platform == "win32" and re.search(LIVE_IN_QUOTES, "".join([our_file(), *words])):
        arguments = ", ".join(map(python_literal, [our_file(), *words]))
        return python_command(
            f"import runpy, sys; sys.argv = [{arguments}]; runpy.run_path(sys.argv[0], run_name='__main__')"
        )
    program = installed_command() or f"{python_name()} {shell_quoted(our_file())}"
    return " ".join([program, *map(shell_quoted, words)])


def command_on(options: Options, *words: str) -> str:
    """Return our command with these arguments, and with this run's --unit if that is not the default."""
    if options.unit != "bytes":
        return our_command(*words, "--unit", options.unit)
    return our_command(*words)


def archive_command(options: Options, run: Run, folders: Iterable[str], *flags: str) -> str:
    """Return the `archive` command for these folders. If this run was just --all, the command says --all too."""
    if options.all and not options.folders:
        return command_on(options, "archive", "--all", *flags)
    return command_on(options, "archive", *(run.arguments[folder] for folder in folders), *flags)


def copy_command(old: str, new: str) -> str:
    """Return a command that copies the files of the old folder's Inventory.

    It overwrites nothing, so it is safe even if it is run late or twice.
    """
    if sys.platform == "win32":  # cmd and PowerShell share no such command
        return python_command(
            f"import os, shutil; top = {python_literal(old)}; "
            f"shutil.copytree(top, {python_literal(new)}, dirs_exist_ok=True, "
            "ignore=lambda at, names: [name for name in names if at == top and name[0] == '.'], "
            "copy_function=lambda old, new: os.path.lexists(new) or not os.path.isfile(old) "
            "or shutil.copystat(old, shutil.copyfile(old, new)))"
        )
    return f"mkdir -p {shell_quoted(new)} && cp -RLnp {shell_quoted(old)}/* {shell_quoted(new)}"


def move_command(old: str, new: str) -> str:
    """Return a command that moves a folder, and creates the new parent first."""
    if sys.platform == "win32":
        return python_command(f"import os; os.renames({python_literal(old)}, {python_literal(new)})")
    return f"mkdir -p {shell_quoted(os.path.dirname(new))} && mv {shell_quoted(old)} {shell_quoted(new)}"


def python_literal(path: str) -> str:
    """Return a Windows path as a Python string literal, with no character that a shell there would expand."""
    escaped = re.sub(r"(?a)[^-\w:/. ]", lambda odd: f"\\U{ord(odd[0]):08x}", path.replace("\\", "/"))
    return f"'{escaped}'"


def check_until_clean_text(options: Options, argument: str) -> str:
    """Return the sentence of a request that has the agent run `check --strict` until it passes."""
    command = command_on(options, "check", argument, "--strict")
    if "`" in command:  # a backtick would end the code span
        command = f"``` {command} ```"
    else:
        command = f"`{command}`"
    return f"Then run {command} and fix what it finds until it exits 0."


def quoted_in_prose(path: str) -> str:
    escaped = path.replace('"', '\\"')
    return f'"{escaped}"'


# The wording of the next two requests was measured on real indexes. The agent's backup ends in .md, because the
# client asks no permission to write such a file.


def edit_request(options: Options, folder: str, argument: str) -> str:
    """Return the request, to paste into Claude Code, that has the agent mend a folder's index."""
    return (
        f"In {quoted_in_prose(folder)}, copy {INDEX} to a new name that starts with a dot and ends in .md. "
        f"{check_until_clean_text(options, argument)} "
        "Keep the standing rules (what to always or never do) in the index, in words, and the entries for feedback "
        "and user notes too. If they do not all fit, keep those that matter most whole, and tell me what you left "
        "out. Move other text into notes word for word, and delete no fact."
    )


def merge_request(options: Options, stray: Stray, argument: str) -> str:
    """Return the request, to paste into Claude Code, that has the agent merge an old folder into its destination."""
    return (
        f"Bring the notes of {quoted_in_prose(stray.path)} into {quoted_in_prose(stray.destination)}, and change "
        "nothing in the first folder. Copy each file that the second still lacks, unchanged. Merge each file of the "
        f"same name that differs, {INDEX} included. Delete no fact. {check_until_clean_text(options, argument)} "
        "Keep the standing rules (what to always or never do) in the index, in words."
    )


# ======================================================================================
# Reports: `check` on one folder
# ======================================================================================


BAR_WIDTH = 30
BESIDE_BAR = 48  # columns of a chart's row that the bar does not get
COUNTS_CHARACTERS = "Claude Code counts characters (--unit chars)"
WORD_BY_UNIT: dict[Unit, str] = {"bytes": "byte", "chars": "character"}
NO_ROUTE_BY_FATE: dict[MentionFate, str] = {
    "comment": "in a comment, which does not load",
    "frontmatter": "in frontmatter, which does not load",
    "loaded": "but nothing leads to that file",
    "ambiguous": "by a name that fits another note too",
}


def percentage(part: int, whole: int) -> int:
    """Return a share as a rounded percentage. It is 0 only for none, and 100 only for all."""
    if part == 0:
        return 0
    if part == whole:
        return 100
    rounded = int(100 * part / whole + 0.5)
    return min(max(rounded, 1), 99)


def wants_fixed_lines(out: Screen, options: Options) -> bool:
    """Tell whether to print the three fixed summary lines, as a pipe and --show get them."""
    return not out.is_terminal or options.is_show_given


def print_fixed_lines(out: Screen, audit: Audit, unit: Unit) -> None:
    """Print a folder's path and its three summary lines.

    People grep for those, so their wording never changes, even for "1 lines".
    """
    index = audit.index_size
    counts = audit.counts
    out.line(audit.path, "bold")
    out.line(
        f"  {INDEX} (as measured): {index.lines} lines, {index.size_in(unit):,} {unit}; "
        f"{index.lines_past_cut} line(s) past the load cut ({MAX_LINES} lines / {MAX_SIZE:,} {unit})"
    )
    out.line(
        f"  notes: {counts.notes}   named in the loaded index: {counts.in_index}   "
        f"named by a file the index names: {counts.via_file}   listed in the archive tier: {counts.in_archive}"
    )
    colour: Colour | None = None
    if counts.beyond:
        colour = "red"
    share = percentage(counts.beyond, counts.notes)
    out.line(f"  NOT within two steps of the loaded index: {counts.beyond} ({share}% of notes)", colour)
    print_import(out, audit)


def print_plain_lines(out: Screen, audit: Audit, unit: Unit) -> None:
    """Print a folder's path, and the size of its index beside the limits, in plain words."""
    index = audit.index_size
    out.heading(audit.path)
    text = f"{INDEX} has {counted(index.lines, 'line')} and {counted(index.size_in(unit), WORD_BY_UNIT[unit])}."
    if audit.has_cut:
        text += f" The limits are {MAX_LINES} and {MAX_SIZE:,}."
    if index.lines:  # with no lines, there may be no such file
        out.prose(text, lead="  ")
    print_import(out, audit)


def print_summary(out: Screen, options: Options, audit: Audit) -> None:
    if wants_fixed_lines(out, options):
        print_fixed_lines(out, audit, options.unit)
    else:
        print_plain_lines(out, audit, options.unit)


def print_import(out: Screen, audit: Audit) -> None:
    """Print which file imports the index, if any does, and whether the index is still cut."""
    if not audit.imported_by:
        return
    effect = "so it has no cut"
    if audit.has_cut:
        effect = "but as auto memory it is still cut"
    out.prose(f"{out.file_or_note(audit.path, audit.imported_by)} imports it, {effect}.", lead="  ")


def print_other_unit(out: Screen, audit: Audit, unit: Unit) -> None:
    """Print the buried count or the size by the other unit, if bytes and characters cut in different places."""
    if audit.other_unit is None:
        return
    counter = COUNTS_CHARACTERS
    if unit == "chars":
        counter = "The default is to count bytes (--unit bytes)"
    figure = f"by which {counted(audit.other_unit.beyond, 'is', 'are')} buried"
    if audit.other_unit.beyond == audit.counts.beyond:
        figure = f"of which it has {audit.index_size.size_in(OTHER_UNIT[unit]):,}"
    out.prose(f"{counter}, {figure}.", lead="  ")


def print_chart(out: Screen, counts: Counts) -> None:
    """Print three bars, for the notes at step 1, at step 2 and buried."""
    from math import ceil

    share = f"{percentage(counts.beyond, counts.notes)}% of {counted(counts.notes, 'note')}"
    rows: list[tuple[str, int, str, Colour | None]] = [
        ("step 1", counts.in_index, "named in the part that loads", None),
        ("step 2", counts.via_file + counts.in_archive, "via a note or the archive", None),
        ("buried", counts.beyond, share, "red"),
    ]
    digits = len(f"{counts.notes:,}")
    bar_width = min(BAR_WIDTH, out.width - BESIDE_BAR)
    out.line()
    for label, count, meaning, colour in rows:
        bar = "#" * ceil(bar_width * count / counts.notes)
        out.line(out.clipped(f"  {label}  {bar.ljust(bar_width, '.')}  {count:>{digits},}  {meaning}"), colour)


def print_buried(out: Screen, audit: Audit) -> None:
    """List the buried notes, and mark those that the index names below the cut.

    A shorter index would bring those back.
    """
    names = []
    for name in audit.buried:
        if name in audit.named_past_cut:
            name += f" (named in a line that {past_cut_wording(audit.imported_by)})"
        names.append(name)
    out.line()
    out.names("buried", names)


def colour_of(code: Code) -> Colour:
    if code in ("past-cut", "stranded"):
        return "red"
    return "yellow"


def finding_groups(findings: Iterable[Finding]) -> Iterable[list[Finding]]:
    """Group findings that have the same code and the same advice."""
    return group_by(lambda finding: finding.code + finding.advice, findings).values()


def heading_of(group: Sequence[Finding]) -> str:
    """Return the heading for a group of findings: its code and its fact. A heading never names a note."""
    first = group[0]
    if first != NOT_AN_INDEX and (wording := WORDING_BY_CODE.get(first.code)):
        return f"{first.code}: {counted(len(group), wording.one, wording.many)}"
    return f"{first.code}: {first.fact}"


def print_findings(out: Screen, findings: Iterable[Finding]) -> None:
    """Print each group of findings: its heading, its lines up to --show, and its advice once."""
    for group in finding_groups(findings):
        shown = group[: out.show] or [finding for finding in group if not finding.private]
        spots = [(file_and_line(finding.file, spot.line), spot.text) for finding in shown for spot in finding.spots]
        width = max((out.columns(place) for place, _ in spots), default=0)
        out.line()
        out.prose(heading_of(group), colour_of(group[0].code))
        for place, text in spots:
            padding = " " * (width - out.columns(place))
            out.prose(text, lead=f"  {out.showable(place)}{padding}  ")
        if len(shown) < len(group):
            out.line(f"  {more_text(len(group) - len(shown))}")
        out.prose(group[0].advice, lead="  help: ")


def print_why(out: Screen, why: NoteTrace, imported_by: str | None) -> None:
    """Print the answer to --why: each line that names the note, and then the verdict."""
    out.line()
    for mention in why.mentions:
        text = f"{file_and_line(mention.file, mention.line)} names {mention.names}"
        if why.steps is None:
            text += f", {why_it_is_no_route(mention, imported_by)}"
        out.prose(text, lead="  ")
    out.prose(*verdict_on(why))


def why_it_is_no_route(mention: Mention, imported_by: str | None) -> str:
    """Say why a line that names a note does not bring it into reach."""
    if mention.loads_even_so:
        return f"in a line that loads, but past the {MAX_SIZE:,} bytes that are counted"
    if mention.fate == "past-cut":
        return f"in a line that {past_cut_wording(imported_by)}"
    return NO_ROUTE_BY_FATE[mention.fate]


def verdict_on(why: NoteTrace) -> tuple[str, Colour]:
    """Return the last line of --why, which says whether the note is in reach or buried, and its colour."""
    if why.steps is None and not why.mentions:
        return f"{why.note} is named in no file: buried", "red"
    if why.steps is None:
        return f"{why.note} has no route from the index: buried", "red"
    if why.steps > REACH:
        return f"{why.note} is at step {why.steps}, more than {REACH} from the index: buried", "red"
    return f"{why.note} is at step {why.steps}: in reach", "green"


def print_prefixes(out: Screen, matches: Sequence[PrefixMatch]) -> None:
    row = "  {:<24}  {:>9}  {:>10}  {:>10}  {:>6}".format
    out.line(row("path_prefix", "substring", "as-written", "normalized", "lost"))
    for match in matches:
        out.line(row(match.prefix, match.substring, match.as_written, match.normalized, match.lost))
    for match in matches:
        if not match.prefix.endswith("/"):
            out.prose(f"{match.prefix} lacks its final slash, so it matches nothing; write {match.prefix}/", lead="  ")
            out.names("siblings lost", [f"{name} ({count:,})" for name, count in match.siblings.items()])


def print_in_full(out: Screen, options: Options, audit: Audit) -> None:
    """Print the whole report on one folder: its summary, its chart, its buried notes and its findings."""
    print_summary(out, options, audit)
    if audit.buried:
        print_chart(out, audit.counts)
    print_other_unit(out, audit, options.unit)
    if audit.buried:
        print_buried(out, audit)
    print_findings(out, audit.findings)


def print_in_short(out: Screen, audit: Audit, unit: Unit) -> None:
    """Print the short report on one folder among several: its summary, buried names and findings, with no advice."""
    print_fixed_lines(out, audit, unit)
    print_other_unit(out, audit, unit)
    if audit.buried and out.show:
        out.prose(", ".join(out.capped(audit.buried)), lead="  buried: ")
    for group in finding_groups(audit.findings):
        out.prose(heading_of(group), lead="  ")


# ======================================================================================
# Reports: `check` on several folders
# ======================================================================================


# What a row says for each finding, the gravest first. Where there are two forms, it counts them.
TROUBLE_BY_CODE: dict[Code, str | tuple[str, str]] = {
    "merge-conflict": "merge conflict",
    "hidden-entry": ("hidden entry", "hidden entries"),
    "stale-archive": "archive out of date",
    "dead-link": ("dead link", "dead links"),
    "near-cut": "index nearly full",
    "encoding": ("file not UTF-8", "files not UTF-8"),
    "conflict-copy": ("sync conflict", "sync conflicts"),
    "duplicate-entry": ("duplicate entry", "duplicate entries"),
    "long-file": ("note too long to read", "notes too long to read"),
    "partly-scanned": ("huge note", "huge notes"),
}


def buried_in(audit: Audit) -> int:
    """Count a folder's buried notes.

    A folder that nothing loads counts none, since no archive would bring them back.
    """
    if is_stranded(audit.findings):
        return 0
    return audit.counts.beyond


def buried_by_other_unit(audit: Audit) -> int:
    """Count a folder's buried notes by characters if this run counts bytes, and the other way round.

    A folder that nothing loads counts none.
    """
    if audit.other_unit and not is_stranded(audit.findings):
        return audit.other_unit.beyond
    return buried_in(audit)


def loads_here(audit: Audit) -> bool:
    """Tell whether a folder loads on this machine, as far as we know: it is neither stranded nor without a project."""
    return not has_code(audit.findings, "no-project", "stranded")


def severity(audit: Audit) -> tuple[int, int]:
    """Return a sort key that is higher for a worse folder: the notes and lines that fail to load, then its findings."""
    lost_notes = audit.counts.beyond
    if not loads_here(audit):
        lost_notes = audit.counts.notes
    return lost_notes + audit.lines_not_loaded, len(audit.findings)


def troubles_of(audit: Audit) -> Iterator[Phrase]:
    """Yield a short phrase for each kind of trouble in a folder, for its row."""
    codes = Counter(finding.code for finding in audit.findings if finding != NOT_AN_INDEX)
    if NOT_AN_INDEX in audit.findings:
        yield Phrase("index may be encrypted or a placeholder", "red")
    if codes["stranded"]:
        yield Phrase("never loaded", "red")
    if codes["no-project"]:
        yield Phrase("no project here", "yellow")
    if buried_in(audit):
        yield Phrase(f"{audit.counts.beyond:,} buried", "red")
    if audit.lines_not_loaded:
        yield Phrase(counted(audit.lines_not_loaded, "index line") + " cut", "red")
    if audit.unread:
        yield Phrase(f"{len(audit.unread):,} not readable", "red")
    for code, trouble in TROUBLE_BY_CODE.items():
        if not codes[code]:
            continue
        if not isinstance(trouble, str):
            trouble = counted(codes[code], *trouble)
        yield Phrase(trouble, "yellow")


def print_audit_rows(out: Screen, run: Run) -> None:
    """Print a row for each folder, the worst last. A pair keeps its order: the old folder, and then the project."""
    audits = run.audits
    if not run.pair:
        audits = sorted(audits, key=severity)
    rows = []
    for audit in audits:
        troubles = list(troubles_of(audit)) or [Phrase("ok", "green")]
        notes = counted(audit.counts.notes, "note ", "notes")  # of one length, so that the numbers line up
        rows.append(Row(row_name(run, audit.path), Phrase(notes), troubles))
    if run.pair and not holds_memory(run.pair.destination):
        rows.append(Row(with_tilde(str(run.pair.project)), Phrase("0 notes"), [Phrase("no memory yet")]))
    if rows:
        print_rows(out, rows)
        out.line()


def is_all_well(options: Options, run: Run) -> bool:
    """Tell whether a run may say "Nothing is wrong": it found no trouble or warning, and left nothing unchecked."""
    has_trouble = any(audit.buried or audit.findings for audit in run.audits)
    is_more_to_check = run.unchecked or run.subagents or run.profiles
    return not (has_trouble or is_more_to_check or run.strays or run.warnings or exit_code(options, run))


def totals_text(options: Options, run: Run) -> str:
    """Return the sentences under the rows of `check`: how many notes there are, and how many are out of reach."""
    notes = sum(audit.counts.notes for audit in run.audits)
    buried = sum(map(buried_in, run.audits))
    never_loaded = sum(audit.counts.notes for audit in run.audits if is_stranded(audit.findings))
    verb = "hold"
    if len(run.audits) == 1:
        verb = "holds"
    sentences = [f"{folders_text(run, len(run.audits))} {verb} {counted(notes, 'note')}."]
    if is_all_well(options, run):
        sentences.append("Nothing is wrong.")
    elif buried:
        verb = "are"
        if buried == 1:
            verb = "is"
        meaning = f"more than two links away from the part of {INDEX} that loads"
        sentences.append(f"{buried:,} ({percentage(buried, notes)}%) {verb} buried: {meaning}.")
        by_chars = sum(map(buried_by_other_unit, run.audits))
        if options.unit == "bytes" and by_chars != buried:
            sentences.append(f"{COUNTS_CHARACTERS}, by which {counted(by_chars, 'is', 'are')}.")
    elif not never_loaded:
        sentences.append("None is buried.")
    if never_loaded:
        sentences.append(f"{counted(never_loaded, 'note is', 'notes are')} never loaded.")
    if run.errors:
        sentences.append(f"{len(run.errors):,} more could not be checked.")
    return " ".join(sentences)


def print_baseline_diffs(out: Screen, diffs: Sequence[BaselineDiff]) -> None:
    for diff in diffs:
        if not diff.in_baseline:
            out.prose(f"{diff.path} has no counterpart in the baseline, which matches folders by path")
        elif diff.gone:
            out.prose(f"Since the baseline: {diff.path} has vanished")
        elif diff.is_worse or diff.recovered:
            out.prose(f"Since the baseline: {diff.path}")
        out.names("vanished", diff.vanished)
        out.names("newly buried", diff.newly_buried)
        out.names("recovered", diff.recovered)
    if not any(diff.in_baseline for diff in diffs):
        out.prose("No folder matched the baseline, so nothing was compared; save a new one from here.")
    elif not any(diff.is_worse for diff in diffs):
        out.prose("Since the baseline: nothing vanished and nothing is newly buried.")


# ======================================================================================
# Reports: memory that a project left behind
# ======================================================================================


USED_ELSEWHERE = "another machine or a container uses the old folder"
SHARING_ADVICE = (
    f'If another machine or project uses the old folder, you can share it instead: set "{FOLDER_SETTING}" to it in '
    "this project's .claude/settings.local.json, and run `check` in the project."
)

AdviceStep = tuple[str, ...]  # the advice, and then anything to type or paste


def guess_text(guess: Stray) -> str:
    """Describe a folder that a project may have left behind: its number of notes, its last write, and the clue."""
    contents = "only an index"
    if guess.notes:
        contents = counted(guess.notes, "note")
    day = time.strftime("%Y-%m-%d", time.localtime(max(guess.written, 0)))
    return f"{contents}, last written {day}; {guess.guessed_from}"


def pairing_command(options: Options, stray: Stray) -> str:
    """Return the `check` command that prints the steps for bringing a left-behind folder's notes over."""
    if stray.project is None:
        return command_on(options, "check", stray.path)
    return command_on(options, "check", stray.path, stray.project)


def print_guesses(out: Screen, options: Options, run: Run) -> None:
    """Name the folders that a project may have left behind, each with its `check` command.

    Whether a guess is right is for the person to say.
    """
    guesses = [stray for stray in run.strays if stray.guessed_from]
    for project, shown in group_by(lambda guess: str(guess.project), guesses[: out.show]).items():
        which = "this folder"
        advice = "If so, this says how to bring the notes over:"
        if len(shown) > 1:
            which = "one of these folders"
            advice = "If so, the command for that one says how to bring its notes over:"
        out.prose(f"{with_tilde(project)} may have left {which} behind:")
        for guess in shown:
            out.prose(guess_text(guess), lead=f"  {out.showable(parent_name(guess.path))}  ")
        out.step(advice, *(pairing_command(options, guess) for guess in shown))
    if len(guesses) > out.show:
        out.prose(f"Folders that may have been left behind: {len(guesses) - out.show:,} more (--show N)")


def print_handovers(out: Screen, options: Options, run: Run) -> None:
    """Print the steps that are open for each folder that a project left behind: copy, merge, and move to .retired/."""
    for handover in run.handovers:
        needs_a_heading = len(run.handovers) > 1 or not run.has_report_on(handover.stray.path)
        if needs_a_heading:
            out.prose(f"Nothing loads the notes in {handover.stray.path}.", "red")
        if handover.is_open:
            print_whose_notes(out, handover)
            print_way_to_keep_sync(out, handover, "To copy the notes all the same:")
            for number, step in enumerate(open_steps(out, options, run, handover), 1):
                out.step(*step, lead=f"{number}. ")
        else:
            print_way_to_keep_sync(out, handover, "If you do without the sync:")
            print_last_step(out, handover)
        if handover is not run.handovers[-1]:
            out.line()
    if any(handover.is_open and handover.can_share and not handover.synced_as for handover in run.handovers):
        out.prose(SHARING_ADVICE)


def print_way_to_keep_sync(out: Screen, handover: Handover, otherwise: str) -> None:
    """If the old folder is synced, warn that a copy is not.

    Where it is safe, also show how to share the folder instead. The sentence `otherwise` then introduces the steps
    for a copy.
    """
    if not handover.synced_as:
        return
    fact = f"The old folder {handover.synced_as}, and a copy of it is not synced."
    if not handover.can_share:
        out.prose(fact, "yellow")
        return
    import json

    real = from_disk(real_path_of(handover.stray.path))
    advice = (
        f"{fact} To keep the sync, share the folder instead. "
        "Merge this into the project's .claude/settings.local.json, and run `check` in the project:"
    )
    out.prose(advice, "yellow")
    out.line("  " + json.dumps({FOLDER_SETTING: real}, ensure_ascii=out.showable(real) != real))
    out.line()
    out.prose(otherwise)


def print_last_step(out: Screen, handover: Handover) -> None:
    """Say that the notes are copied, and then how to move the old folder to .retired/, or why it stays."""
    out.prose("The notes are copied, and there is nothing to merge.")
    if links := handover.inventory.folder_links:
        out.prose(f"That leaves out what is behind {counted(len(links), 'link')} to a folder{out.listed(links)}.")
    if handover.used_by:
        user = out.file_or_note(handover.stray.path, handover.used_by)
        out.prose(f"The old folder stays where it is, as {user} uses it.")
    elif handover.retirement:
        out.step(*retire_step(out, handover.retirement, f"Unless {USED_ELSEWHERE}, retire it:"))


def print_whose_notes(out: Screen, handover: Handover) -> None:
    """Print samples of the old folder's notes, and warn if something still uses it.

    A copy cannot be taken back, so a wrong pairing must be seen first.
    """
    if handover.used_by:
        user = out.file_or_note(handover.stray.path, handover.used_by)
        out.prose(f"Take care: {user} uses the old folder, so these may be another project's notes.", "red")
    if samples := handover.samples[: out.show]:
        out.prose("The old folder has notes such as these. Go on only if they are this project's:")
        for sample in samples:
            out.line(out.clipped(f"  {sample}"))
    else:
        out.prose("Go on only if the old folder's notes are this project's.")
    out.line()


def open_steps(out: Screen, options: Options, run: Run, handover: Handover) -> Iterator[AdviceStep]:
    """Yield every step that is left to bring an old folder's notes over: copy, merge, and retire or check again.

    All come at once, as a person who stopped after the copy would never learn of the merge.
    """
    check_again = ("Run this check again, to see what is left.",)
    if links := handover.inventory.folder_links:  # the agent might follow them too, so there is no request either
        yield (
            f"The old folder has {counted(len(links), 'link')} to a folder{out.listed(links)}. A copy would take all "
            "that is behind such a link, so it has to go first. Move the link itself out of the old folder, and "
            "leave what it leads to alone.",
        )
        yield check_again
        return
    if links := handover.untrusted:
        yield (
            f"A copy or a merge would go through {counted(len(links), 'symlink')} that may have come with a clone"
            f"{out.listed(links)}. See where each leads, in both folders. If it is a note of yours, put a copy of "
            "that note in the link's place. If not, move the link itself out of the folder.",
        )
        yield check_again
        return
    if handover.enters_git:
        yield (
            f"The new folder, {handover.stray.destination}, is in a git checkout. So git may take these notes, and "
            "share them. If they are private, first have git ignore that folder.",
        )
    if handover.missing:
        yield copy_advice(out, handover), copy_command(handover.stray.path, handover.stray.destination)
    if handover.differing or handover.may_fall_short:
        request = merge_request(options, handover.stray, run.arguments[handover.stray.destination])
        yield merge_advice(out, handover), request
    if handover.retirement:
        yield retire_step(out, handover.retirement, f"After the merge, unless {USED_ELSEWHERE}, retire it:")
    else:
        yield check_again


def copy_advice(out: Screen, handover: Handover) -> str:
    """Return the sentence above the copy command, which counts and names what is missing."""
    names = handover.missing
    what = counted(len(names), "missing file")
    if notes := handover.missing_notes:
        others = sorted(set(handover.missing) - {INDEX, *notes})
        names = notes + others
        what = counted(len(notes), "missing note")
        if others:
            what += f" and {counted(len(others), 'other file')}"
    if out.show:
        what += f" ({', '.join(out.capped(names))})"
    advice = f"Copy the {what}. This overwrites nothing, and may say so"
    if broken := len(handover.inventory.broken_links):
        advice += f". It may also complain of {counted(broken, 'broken link')}, and still copies the rest"
    return f"{advice}:"


def merge_advice(out: Screen, handover: Handover) -> str:
    """Return the sentence that names the files which differ in the two folders, and introduces the prompt to paste."""
    if not handover.differing:
        return "Some kinds of cp skip a subfolder that both folders have. If yours does, paste this into Claude Code:"
    files = counted(len(handover.differing), "file differs", "files differ")
    return (
        f"{files} in the two folders{out.listed(handover.differing)}. "
        "If your agent has not merged them yet, paste this into Claude Code:"
    )


def retire_step(out: Screen, retirement: Retirement, advice: str) -> AdviceStep:
    """Return the advice and the command that move a folder to .retired/.

    If a symlink or an import leads into the folder, return a warning instead.
    """
    reference = retirement.reference
    if reference is None:
        return advice, move_command(retirement.path, retirement.new_path)
    shown = reference.path
    if not out.show:
        shown = f"something in {os.path.dirname(reference.path)}"
    fact = f"{shown} links into it"
    if reference.is_import:
        fact = f"{shown} imports a file in it"
    return (f"Do not retire the old folder yet: {fact}. Point that at a copy, and check again.",)


# ======================================================================================
# Reports: the whole of `check`, and what to type next
# ======================================================================================


MOST_STRANDED = 3  # stranded folders for which a run on several gives a command


def needs_an_edit(audit: Audit) -> bool:
    """Tell whether a folder that loads has a finding that only an edit of its index ends."""
    return loads_here(audit) and any(finding.file == INDEX and finding != NOT_AN_INDEX for finding in audit.findings)


def needs_more_than_archive(audit: Audit) -> bool:
    """Tell whether a folder that loads has any finding other than `stale-archive`."""
    return loads_here(audit) and any(finding.code != "stale-archive" for finding in audit.findings)


def offer_archive(out: Screen, options: Options, run: Run) -> None:
    """Print the command that previews `archive`, if that would bring buried notes back or renew a stale archive."""
    worth_it = [audit for audit in run.audits if can_archive_help(audit.findings)]
    folders = [audit.path for audit in worth_it if audit.buried or has_code(audit.findings, "stale-archive")]
    aim = "bring the archive up to date"
    if any(audit.buried for audit in worth_it):
        aim = "bring the buried notes back"
    is_skipped_by_all = any(MISSING_ARCHIVE in audit.findings and not audit.buried for audit in worth_it)
    if is_skipped_by_all:  # --all leaves alone a folder with no archive and nothing buried
        options = options._replace(all=False)
    if folders:
        out.step(f"To {aim}, start with a preview, which writes nothing:", archive_command(options, run, folders))


def print_steps_for_one(out: Screen, options: Options, run: Run) -> None:
    """Print what to do next about one folder: archive, retire it, or have the agent edit the index."""
    (audit,) = run.audits
    offer_archive(out, options, run)
    if run.retirement:
        out.step(*retire_step(out, run.retirement, "Only if its project is gone for good, retire it:"))
    has_advice_on_a_link = audit.untrusted_target and has_code(audit.findings, "encoding", "stranded")
    if needs_an_edit(audit) or has_advice_on_a_link:
        offer_edit(out, options, audit, run.arguments[audit.path])


def offer_edit(out: Screen, options: Options, audit: Audit, argument: str) -> None:
    """Print the request that has an agent mend the index, unless the agent could write through an untrusted symlink."""
    if audit.untrusted_target:
        target = out.file_or_note(audit.path, audit.untrusted_target)
        fact = f"{INDEX} leads through a symlink to {target}. That link may have come with a clone."
        out.prose(f"{fact} Edit or copy that file only if it is meant to be the index.", "yellow")
    elif links := untrusted_links_out_of(audit.path):
        symlinks_lead = counted(len(links), "symlink here leads", "symlinks here lead")
        fact = f"{symlinks_lead} out of the folder{out.listed(links)}."
        out.prose(f"{fact} An agent could copy or change such a file, so edit the index yourself.", "yellow")
    else:
        request = edit_request(options, audit.path, argument)
        out.step("To have your agent edit the index, paste this into Claude Code:", request)


def print_steps_for_several(out: Screen, options: Options, run: Run) -> None:
    """Print what to do next about several folders: archive, and then `check` the worst of each kind of trouble.

    A folder's own report has the detailed advice.
    """

    def commands_for(audits: Sequence[Audit]) -> list[str]:
        return [command_on(options, "check", run.arguments[audit.path]) for audit in audits]

    worst_first = sorted(run.audits, key=severity)[::-1]
    offer_archive(out, options, run)

    edits = sorted(filter(needs_an_edit, worst_first), key=lambda audit: -audit.lines_not_loaded)
    others = list(filter(needs_more_than_archive, worst_first))
    if edits:
        fact = counted(len(edits), "index needs", "indexes need") + " an edit"
        out.step(f"{fact}. To see what {it_or_the_worst(edits)} needs:", *commands_for(edits[:1]))
    elif others:
        fact = counted(len(others), "folder has", "folders have") + " other findings"
        out.step(f"{fact}. To see what {it_or_the_worst(others)} needs:", *commands_for(others[:1]))

    handed_over = {handover.stray.path for handover in run.handovers}
    stranded = [audit for audit in worst_first if is_stranded(audit.findings) and audit.path not in handed_over]
    if stranded:
        advice = f"Nothing loads {counted(len(stranded), 'folder')}. To see why, and what to do"
        if len(stranded) > MOST_STRANDED:
            advice += ", start with the largest"
        out.step(f"{advice}:", *commands_for(stranded[:MOST_STRANDED]))

    if orphans := [audit for audit in worst_first if not loads_here(audit) and not is_stranded(audit.findings)]:
        fact = counted(len(orphans), "folder has", "folders have") + " no project on this machine"
        advice = "If a project was renamed or moved, run `check` in its new directory. If that does not help, see:"
        out.step(f"{fact}. {advice}", *commands_for(orphans[:1]))


def it_or_the_worst(audits: Sequence[Audit]) -> str:
    if len(audits) == 1:
        return "it"
    return "the worst one"


def print_unchecked(out: Screen, options: Options, run: Run) -> None:
    """Name the imported indexes that the run did not cover, with one command that checks them.

    They are not checked unasked, as such a folder may be a team's or a stranger's.
    """
    if not run.unchecked:
        return
    advice = "1 more index loads through a CLAUDE.md, and may be a team's. To check it:"
    if len(run.unchecked) > 1:
        advice = f"{len(run.unchecked):,} more indexes load through a CLAUDE.md, and may be a team's. To check them:"
    out.step(advice, command_on(options, "check", *(run.arguments[place.path] for place in run.unchecked)))


def print_subagents(out: Screen, options: Options, run: Run) -> None:
    """Name the subagents' folders that the run did not cover, with one command that checks them."""
    if not run.subagents:
        return
    names = {place.subagent for place in run.subagents}  # a worktree has a second folder for each
    fact = counted(len(names), "subagent keeps its", "subagents keep their") + " own memory"
    if len(options.folders) <= 1 and all(place.project for place in run.subagents):
        fact += " in this project"
    command = command_on(options, "check", *(run.arguments[place.path] for place in run.subagents))
    out.step(f"{fact}. To check it:", command)


def print_profiles(out: Screen, options: Options, run: Run) -> None:
    """Name each other profile that has notes, with the command that checks it."""
    for profile in run.profiles:
        fact = f"Another profile has notes too, in {with_tilde(os.path.join(profile, 'projects'))}."
        command = command_on(options, "check", "--all")
        if sys.platform == "win32":  # each of its shells sets a variable in its own way
            out.step(f"{fact} To check it, set CLAUDE_CONFIG_DIR to {profile}, and run:", command)
        else:
            out.step(f"{fact} To check it:", f"CLAUDE_CONFIG_DIR={shell_quoted(profile)} {command}")


def print_each_report(out: Screen, options: Options, run: Run, has_rows: bool) -> None:
    """Print each listing and each folder's details.

    If rows follow, a terminal gets no details unless it asked for them.
    """
    is_detail_wanted = wants_fixed_lines(out, options) or options.prefix
    for report in run.reports:
        if listing := report.listing:
            out.heading(listing.path)
            # Programs read this summary line, so like the three of a folder it keeps its form.
            out.line(f"  {len(listing.memories)} memories, {listing.directories} directory nodes")
        elif report.audit and not has_rows:
            print_in_full(out, options, report.audit)
        elif report.audit and is_detail_wanted:
            print_in_short(out, report.audit, options.unit)
        else:
            continue
        if report.prefixes:
            print_prefixes(out, report.prefixes)
        out.line()


def print_check_report(out: Screen, options: Options, run: Run) -> None:
    """Print the whole text report of `check`.

    The totals and the next commands come last, as the rest may scroll away.
    """
    if options.why:
        for report in run.reports:
            if report.audit and report.why:
                print_summary(out, options, report.audit)
                print_other_unit(out, report.audit, options.unit)
                print_why(out, report.why, report.audit.imported_by)
        return

    has_rows = len(run.audits) > 1 or run.pair is not None
    print_each_report(out, options, run, has_rows)
    if has_rows:
        print_audit_rows(out, run)
    print_verdict(out, options, run)
    if run.diffs:
        print_baseline_diffs(out, run.diffs)

    print_guesses(out, options, run)
    print_handovers(out, options, run)
    if not run.pair:  # a pair's own steps come first, and may end the other troubles
        print_next_steps(out, options, run)


def print_next_steps(out: Screen, options: Options, run: Run) -> None:
    """Print the commands that end a `check` report, including those for what the run did not cover."""
    if len(run.audits) > 1 or (options.all and run.strays):
        print_steps_for_several(out, options, run)
    elif run.audits:
        print_steps_for_one(out, options, run)
    elif run.found_nothing_here and not run.strays:
        out.step("To check every memory folder on this machine:", command_on(options, "check", "--all"))
    print_unchecked(out, options, run)
    print_subagents(out, options, run)
    print_profiles(out, options, run)
    if run.possible_pair:
        advice = "If the first project was renamed to the second, this says how to bring its notes over:"
        out.step(advice, pairing_command(options, run.possible_pair))


def print_verdict(out: Screen, options: Options, run: Run) -> None:
    """Print the totals of several folders or, for one folder, that its notes are in reach if they are."""
    if run.pair or not run.audits:
        return
    if len(run.audits) > 1 or options.all:
        out.prose(totals_text(options, run))
        if not is_all_well(options, run):
            out.line()
        return
    (audit,) = run.audits
    if is_all_well(options, run):
        out.prose(f"{in_reach_text(audit.counts.notes)} Nothing is wrong in this folder.", "green")
    elif not (audit.buried or audit.unread or is_stranded(audit.findings)):
        out.prose(in_reach_text(audit.counts.notes))


def in_reach_text(notes: int) -> str:
    if notes == 0:
        return "There are no notes."
    if notes == 1:
        return "The one note is in reach."
    return f"All {notes:,} notes are in reach."


# ======================================================================================
# Reports: `archive`
# ======================================================================================


COLOUR_BY_STATE: dict[State, Colour] = {"confirmed": "green", "failed": "red"}
PAST_TENSE: dict[Action, str] = {"create": "created", "update": "updated", "remove": "removed"}
MAX_QUOTE = 500  # characters of an index line that has stopped loading
RESTRICTED = "fewer users may read the archive, as it quotes a note that is private"
CUT_MARK = f" [{ELLIPSIS} only its start; the rest is in {INDEX}]"


def quote_of(line: str) -> str:
    """Return an index line for quoting.

    A long line is cut and marked as cut, since the rest may reverse its meaning.
    """
    if len(line) <= MAX_QUOTE:
        return line
    return line[:MAX_QUOTE] + CUT_MARK


def has_work(archived: Archived) -> bool:
    """Tell whether the plan changes any file, be it previewed or applied."""
    return any(outcome.action for outcome in archived.changes)


def was_changed(archived: Archived) -> bool:
    """Tell whether a run wrote something, and confirmed all of it."""
    return archived.after is not None and any(outcome.changed for outcome in archived.changes)


def did_change(archived: Archived, file: str) -> bool:
    """Tell whether a run changed this file, even if it failed afterwards.

    Such a change must be reported now, as a rerun cannot see which lines it took away.
    """
    return any(outcome.changed and os.path.basename(outcome.file) == file for outcome in archived.changes)


def removed_text(lines: int, is_done: bool) -> str:
    """Say how many archive lines that may be the user's moved to the backups, or would if `is_done` is False."""
    number = counted(lines, "archive line")
    if is_done:
        return f"{number} removed, maybe yours: see {BACKUPS}/*.kept"
    return f"{number}, maybe yours, would move to {BACKUPS}/*.kept"


def remarks_on(out: Screen, archived: Archived, is_done: bool) -> list[str]:
    """Return a remark for each unusual effect of a plan, such as an index line pushed past the cut.

    `is_done` is False in a preview. After a failure, only the part that was carried out counts.
    """
    has_failed = archived.after is None
    remarks: list[str] = []
    if not has_failed or did_change(archived, INDEX):
        remarks += remarks_on_index(out, archived, is_done)
    if archived.details.removed and (not has_failed or did_change(archived, ARCHIVE)):
        remarks.append(removed_text(archived.details.removed, is_done))
    if archived.details.is_restricted and not has_failed:
        remarks.append(RESTRICTED)
    if (links := archived.details.unquoted) and has_work(archived) and not has_failed:
        fact = counted(len(links), "note is a symlink, and is", "notes are symlinks, and are")
        remarks.append(f"{fact} listed by name alone, never quoted{out.listed(links)}")
    return remarks


def pushed_out_wording(archived: Archived, is_done: bool) -> str:
    """Return the words for an index line that the pointer pushes past the cut, such as "no longer loads"."""
    if archived.imported_by and is_done:
        return "now loads only through the import"
    if archived.imported_by:
        return "would load only through the import"
    if is_done:
        return "no longer loads"
    return "would not load"


def remarks_on_index(out: Screen, archived: Archived, is_done: bool) -> Iterator[str]:
    """Yield a remark for each index line that is pushed past the cut, or that links to the archive after an undo.

    `is_done` is False in a preview.
    """
    details = archived.details
    fate = pushed_out_wording(archived, is_done)
    for number, text in list(details.pushed.items())[: out.show]:
        yield f"{INDEX}:{number} {fate}, to make room: {quote_of(text)}"
    if len(details.pushed) > out.show:
        yield f"index lines pushed out to make room: {len(details.pushed) - out.show:,} more (--show N)"
    for number in details.leftovers:
        yield f"{INDEX}:{number} still leads to the archive; it is your line, so delete it"


def print_outcome(out: Screen, folder: str, outcome: Outcome) -> None:
    """Print what happens to one file, and its backup. A terminal gets their names, and a pipe their full paths."""

    def shown(path: str) -> str:
        if out.is_terminal:
            return path.removeprefix(os.path.join(folder, ""))
        return path

    action = f"{outcome.action} "
    if outcome.state == "unchanged":
        action = ""
    elif outcome.action and outcome.state == "confirmed" and out.is_terminal:  # programs read a pipe's wording
        action = f"{PAST_TENSE[outcome.action]} "
    state = Phrase(outcome.state, COLOUR_BY_STATE.get(outcome.state))
    out.phrases(Phrase("  "), state, Phrase(f": {action}{shown(outcome.file)}"))
    if outcome.action and is_link(outcome.file):
        out.prose(f"which is a link to {out.file_or_note(folder, real_path_of(outcome.file))}", "yellow", lead="    ")
    if outcome.backup:
        out.line(f"    backup: {shown(outcome.backup)}")


def nothing_to_do_text(archived: Archived, undo: bool) -> str:
    """Say why `archive` has no file to change in this folder."""
    if undo:
        return "Nothing to do: this tool has no archive or index line here."
    if archived.listed:
        return f"Nothing to do: the archive is up to date, and lists {counted(archived.listed, 'note')}."
    if archived.beyond_before:  # the folder has no index, which its finding says
        return "Nothing to do."
    return "Nothing to do: no note is buried."


def print_archived(out: Screen, options: Options, archived: Archived) -> None:
    """Print what `archive` did, or would do, in one folder."""
    out.heading(archived.path)
    if not has_work(archived):
        out.prose(nothing_to_do_text(archived, options.undo))
    else:
        for outcome in archived.changes:
            print_outcome(out, archived.path, outcome)
        if archived.after:
            print_plan(out, archived)
    for remark in remarks_on(out, archived, options.apply):
        out.quoting_prose(remark, "yellow", lead="  ")
    for finding in archived.findings:
        if finding.code == "stranded":
            out.prose(f"{heading_of([finding])}. No archive mends that; `check` says what does.", "red", lead="  ")
    if has_work(archived):
        out.line()


def print_plan(out: Screen, archived: Archived) -> None:
    """Print what the archive lists, adds, drops and carries over, and the buried count before and after."""
    details = archived.details
    if archived.listed:
        listed = counted(archived.listed, "note")
        out.prose(f"the archive lists {listed} (each note that the loaded index leaves out)", lead="  ")
    out.names("added", details.added)
    out.names("dropped", details.dropped)
    if details.dropped:
        out.line("  (these only leave the archive's list; no note is deleted)")
    if details.carried:
        out.prose(f"carried over to its end: {counted(details.carried, 'line')} that someone else added", lead="  ")
    if not is_stranded(archived.findings):
        out.line(f"  buried: {archived.beyond_before:,} before, {archived.beyond_after:,} after")


def archive_row(out: Screen, options: Options, run: Run, report: Report) -> Row | None:
    """Return a folder's row for `archive` on several folders, or None if there is nothing to say about it."""
    name = row_name(run, report.path)
    archived = report.archived
    remarks = []
    if archived:
        remarks = remarks_on(out, archived, options.apply)
    if report.error or archived is None:
        return Row(name, Phrase("failed", "red"), [Phrase("see the error below")], remarks)
    if not (has_work(archived) or remarks or is_stranded(archived.findings)):
        return None

    state: State = "unchanged"
    when = "now"
    if was_changed(archived):
        state = "confirmed"
    elif has_work(archived):
        state = "planned"
        when = "then"
    phrases = [Phrase(f"{archived.beyond_before:,} buried, {when} {archived.beyond_after:,}")]
    if is_stranded(archived.findings):
        phrases = [Phrase("never loaded", "red")]
    elif not (archived.beyond_before or archived.beyond_after):
        phrases = [Phrase("none buried")]
    if archived.listed:
        listing = f"archive lists {archived.listed:,}"
        listed_before = archived.listed - len(archived.details.added) + len(archived.details.dropped)
        if listed_before not in (0, archived.listed):
            listing += f" (was {listed_before:,})"
        phrases.append(Phrase(listing))
    return Row(name, Phrase(state, COLOUR_BY_STATE.get(state)), phrases, remarks)


def archive_totals_text(options: Options, run: Run, finished: Sequence[Archived]) -> str:
    """Return the sentences under the rows of `archive`. Buried notes are counted as `check` counts them."""
    busy = list(filter(has_work, finished))
    loading = [archived for archived in finished if not is_stranded(archived.findings)]
    before = counted(sum(archived.beyond_before for archived in loading), "buried note")
    after = sum(archived.beyond_after or 0 for archived in loading)
    folders = folders_text(run, len(run.reports))
    files = f"In each, only {ARCHIVE} and one line of {INDEX} are touched, with backups in {BACKUPS}/."
    if not finished:
        text = "No folder could be done."
    elif not busy:
        text = f"There is nothing to do in {folders_text(run, len(finished))}."
    elif options.apply:
        text = f"{len(busy):,} of {folders} changed: {before} before, {after:,} now. {files}"
    else:
        text = f"{len(busy):,} of {folders} would change: {before} before, {after:,} after. {files}"
    if run.errors:
        text += f" {counted(len(run.errors), 'folder')} failed."
    if len(loading) < len(finished):
        text += f" Nothing loads {counted(len(finished) - len(loading), 'folder')}; `check` says what to do."
    return text


def print_lines_still_lost(out: Screen, run: Run, finished: Sequence[Archived]) -> None:
    """Say how many index lines are still past the cut after `archive`.

    Indexes that are also imported get a sentence of their own.
    """
    lost = {archived.path: archived.as_loaded.lines_past_cut for archived in finished if archived.as_loaded}
    too_long = [archived for archived in finished if lost.get(archived.path)]
    for first, *others in group_by(lambda archived: past_cut_wording(archived.imported_by), too_long).values():
        number = sum(lost[archived.path] for archived in (first, *others))
        lines = f"{counted(number, 'index line')} that {past_cut_wording(first.imported_by, number)}"
        if len(run.reports) == 1:
            out.prose(f"That leaves {lines}; `check` says more.", "red")
        elif others:
            out.prose(f"That leaves {1 + len(others):,} folders with {lines}; `check` them.", "red")
        else:
            out.prose(f"That leaves {row_name(run, first.path)} with {lines}; `check` it.", "red")


def undo_command(options: Options, run: Run, finished: Sequence[Archived]) -> str | None:
    """Return the command that undoes the archives which this run created, or None if it created none.

    Undo takes back every run, so it is no way back from a mere update.
    """
    created = list(filter(undo_reverts_only_this_run, finished))
    if not created:
        return None
    folders = [archived.path for archived in created]
    has_older_archive = any(has_archive(archived) and archived.path not in folders for archived in finished)
    if has_older_archive or run.errors:  # --all would undo older archives too, and a folder that failed may have one
        options = options._replace(all=False)
    return archive_command(options, run, folders, "--undo", "--apply")


def undo_reverts_only_this_run(archived: Archived) -> bool:
    """Tell whether an undo would take back just what this run did, because the run created the archive.

    If an untrusted linked index already had the pointer, undo would remove a line that this run did not add.
    """
    has_anothers_line = not did_change(archived, INDEX) and untrusted_links(archived.path, [INDEX])
    return was_changed(archived) and archived.details.is_first and not has_anothers_line


def has_archive(archived: Archived) -> bool:
    """Tell whether a folder has our archive or our index line, once the plan is carried out."""
    return bool(archived.listed or archived.details.pointer or archived.details.carried)


def print_archive_steps(out: Screen, options: Options, run: Run, finished: Sequence[Archived]) -> None:
    """Print the command that carries out a preview, or the one that undoes a first archive."""
    busy = list(filter(has_work, finished))
    if busy and options.undo:
        out.prose("If you have a hook that runs `archive`, take it out too, or it will write the archive again.")
    if busy and not options.apply:
        flags = []
        if options.undo:
            flags.append("--undo")
        if options.force:
            flags.append("--force")
        command = archive_command(options, run, [archived.path for archived in busy], *flags, "--apply")
        out.step("This was a preview. To carry it out:", command)
    elif undo := undo_command(options, run, finished):
        out.step("To undo it:", undo)


def print_archive_report(out: Screen, options: Options, run: Run) -> None:
    folders = [report.archived for report in run.reports if report.archived]
    finished = [archived for archived in folders if archived.after]
    is_several = len(run.reports) > 1
    for archived in folders:
        if not is_several or (options.is_show_given and has_work(archived)):
            print_archived(out, options, archived)
    if is_several:
        if rows := [row for report in run.reports if (row := archive_row(out, options, run, report))]:
            print_rows(out, rows)
            out.line()
        out.prose(archive_totals_text(options, run, finished))

    has_pointer = any(archived.details.pointer for archived in filter(has_work, finished))
    if has_pointer and not (is_several and options.apply):
        out.prose(f"This line of {INDEX} leads to the archive:")
        out.prose(POINTER, lead="  ")
    print_lines_still_lost(out, run, finished)
    print_profiles(out, options, run)
    print_archive_steps(out, options, run, finished)


# ======================================================================================
# Reports: JSON
# ======================================================================================


# Programs read this JSON. Its keys, named tuples' fields among them, may be added to but never changed.


def fields_of(record: Any, *names: str) -> Json:
    """Return these fields of a record as a JSON object. If the record is None, each field is None."""
    if record is None:
        return dict.fromkeys(names)
    return {name: getattr(record, name) for name in names}


def audit_json(audit: Audit) -> Json:
    entry: Json = {
        "path": audit.path,
        "kind": "project",
        "project": audit.project,
        "index": audit.index_size._asdict(),
        "counts": audit.counts._asdict(),
        "notes": {name: fields_of(route, "steps", "via") for name, route in audit.notes.items()},
        "findings": [fields_of(finding, "code", "file", "line", "message") for finding in audit.findings],
    }
    if audit.subagent:
        entry["kind"] = "subagent"
    if audit.imported_by:
        entry["index"]["imported_by"] = audit.imported_by
    return entry


def archived_json(archived: Archived) -> Json:
    entry = fields_of(archived, "path", "listed", "beyond_before", "beyond_after")
    entry["changes"] = [fields_of(outcome, "file", "backup", "state", "changed") for outcome in archived.changes]
    entry.update(fields_of(archived.after, "lines_past_cut"))
    entry["removed_lines"] = archived.details.removed
    entry["leftover_lines"] = list(archived.details.leftovers)
    return entry


def all_warnings(run: Run) -> list[Problem]:
    """Return the JSON's warnings: the run's own, and those findings and unchecked folders that have no other key."""
    warnings = list(run.warnings)
    for report in run.reports:
        warnings += [Problem(report.path, f"{finding.code}: {finding.message}") for finding in report.findings]
    for place in run.unchecked:
        warnings.append(Problem(place.path, "a CLAUDE.md imports this index, which was not checked; give its path"))
    for place in run.subagents:
        warnings.append(Problem(place.path, "a subagent keeps its memory here, which was not checked; give its path"))
    for profile in run.profiles:
        warnings.append(Problem(profile, "another profile has notes too; to check it, set CLAUDE_CONFIG_DIR to it"))
    return warnings


def reports_json(reports: Iterable[Report]) -> Json:
    """Return the JSON's `folders`, and its `listings` if there are any."""
    whole: Json = {"folders": []}
    for report in reports:
        extras: Json = {}
        if report.prefixes:
            extras["prefixes"] = [match._asdict() for match in report.prefixes]
        if why := report.why:
            mentions = [fields_of(mention, "file", "line", "names", "fate") for mention in why.mentions]
            extras["why"] = {**why._asdict(), "mentions": mentions}
        if report.audit:
            whole["folders"].append({**audit_json(report.audit), **extras})
        elif report.archived:
            whole["folders"].append(archived_json(report.archived))
        elif listing := report.listing:
            whole.setdefault("listings", []).append({**listing._asdict(), "count": len(listing.memories), **extras})
    return whole


def run_json(run: Run) -> Json:
    errors = [error._asdict() for error in run.unread + run.errors]
    whole: Json = {"schema": SCHEMA, "errors": errors, **reports_json(run.reports)}
    for key, records in ("warnings", all_warnings(run)), ("baseline", run.diffs):
        if records:
            whole[key] = [record._asdict() for record in records]
    if run.strays:
        whole["strays"] = [fields_of(stray, "path", "destination", "guessed_from") for stray in run.strays]
    return whole


# ======================================================================================
# Reports: hooks
# ======================================================================================


MOST_STRAYS = 3  # how many strays a hook reports
MAX_NEWS = 2000  # characters
MAX_CONTEXT = 10_000  # UTF-16 units; of a longer text, the client gives the agent a reference to a file instead


class HookNews(NamedTuple):
    """One item that a hook reports, to the person and perhaps to the agent.

    It quotes nothing of the user's but an index line that has just stopped loading.
    """

    for_person: str
    for_agent: str = ""
    is_urgent: bool = False  # it comes first, so that it is not among the lines that are only counted
    in_short: str = ""  # for the person, if room is short: only its urgent part


def news_of_repair(options: Options, archived: Archived) -> Iterator[HookNews]:
    """Yield what a hook's `archive` changed: the notes listed, archive lines removed, and index lines pushed out."""
    if was_changed(archived) and archived.listed:
        path = os.path.join(archived.path, ARCHIVE)
        fact = f"{path} now lists {counted(archived.listed, 'note')}"
        change = f"{archived.beyond_before:,} buried before, {archived.beyond_after:,} now"
        yield HookNews(f"{fact} ({change}).", f"{fact}. {POINTER_END}")
        if is_link(path):  # its target may be in git, while the notes that it quotes are not
            yield HookNews(f"It is a link to {real_path_of(path)}.")
        if archived.details.is_restricted:
            yield HookNews(f"Now {RESTRICTED}.")

    if did_change(archived, ARCHIVE) and archived.details.removed:
        yield HookNews(f"{removed_text(archived.details.removed, is_done=True)}.", is_urgent=True)
    if did_change(archived, INDEX) and archived.details.pushed and options.show:
        lines = ", ".join(f'"{quote_of(line)}"' for line in archived.details.pushed.values())
        fate = pushed_out_wording(archived, is_done=True)
        fact = f"To make room in {INDEX} for the link to the archive, this {fate}: {lines}."
        yield HookNews(fact, is_urgent=True)


def is_left_buried(report: Report) -> bool:
    """Tell whether a hook's report has buried notes that an archive would bring back."""
    return bool(report.reach.beyond) and can_archive_help(report.findings)


def findings_to_tell(report: Report) -> list[Finding]:
    """Return the findings that a hook lists by their headings.

    `past-cut` and `no-project` have wordings of their own.
    """
    return [finding for finding in report.findings if finding.code not in ("past-cut", "no-project")]


def news_of_state(report: Report) -> Iterator[HookNews]:
    """Yield what is still wrong in a folder: buried notes, index lines past the cut, and findings."""
    reach = report.reach
    if is_left_buried(report):
        fact = f"{counted(reach.beyond, 'note is', 'notes are')} buried, more than two links away from the index."
        yield HookNews(fact, f"{fact} Search that folder when the index has nothing on a topic.")
    if reach.lines_past_cut:
        fact = lost_lines_text(reach.lines_past_cut, report.imported_by)
        if reach.lines_naming_no_note:
            fact += f", {reach.lines_naming_no_note:,} with no link to a note"
        yield HookNews(f"{fact}.", f"{fact}. Search that file when its loaded part has nothing on a topic.")
    for group in finding_groups(findings_to_tell(report)):
        heading = heading_of(group)
        if NOT_AN_INDEX in group:
            heading += f"; {WAY_TO_AN_INDEX}"
        yield HookNews(f"{heading}.")


def news_of_folder(options: Options, run: Run, report: Report, with_buried: list[str]) -> list[HookNews]:
    """Return a hook's news of one folder as one line, and a second line if there is a second command to give.

    `with_buried` lists the run's folders that have buried notes. The first of them gets the command for all.
    """
    facts: list[HookNews] = []
    if report.archived:
        facts += news_of_repair(options, report.archived)
    if report.error and not report.way_out:
        facts.append(HookNews(f"{report.error}."))
    facts += news_of_state(report)
    if report.way_out:  # any other command would only repeat it, or be refused in the same way
        return [join_news(report, [*facts, HookNews(error_with_way_out(report))])]
    if not facts:
        return []

    commands = []
    if report.reach.lines_past_cut or findings_to_tell(report):
        commands.append(HookNews(f"To see what to do: {command_on(options, 'check', run.arguments[report.path])}"))
    if with_buried and report.path == with_buried[0]:  # one command serves them all
        commands.append(HookNews(f"To preview a fix for buried notes: {archive_command(options, run, with_buried)}"))
    return [join_news(report, facts + commands[:1]), *commands[1:]]


def join_news(report: Report, items: Sequence[HookNews]) -> HookNews:
    """Join the items about one folder into one that starts with its path.

    The agent is told nothing of a stranded folder.
    """
    for_person = problem_text(Problem(report.path, " ".join(item.for_person for item in items)))
    for_agent = ""
    told = [item.for_agent for item in items if item.for_agent]
    if told and not is_stranded(report.findings):  # the person may have switched memory off
        for_agent = problem_text(Problem(report.path, " ".join(told)))
    if urgent := [item.for_person for item in items if item.is_urgent]:
        return HookNews(for_person, for_agent, True, problem_text(Problem(report.path, " ".join(urgent))))
    return HookNews(for_person, for_agent)


def news_of_strays(options: Options, run: Run) -> Iterator[HookNews]:
    """Yield news of the first few folders that the project left behind, for the person alone.

    A folder that has a report of its own is left out, unless it is a guess.
    """
    strays = [stray for stray in run.strays if stray.guessed_from or not run.has_report_on(stray.path)]
    for stray in strays[:MOST_STRAYS]:
        fact = f"Nothing loads the notes in {stray.path}."
        if stray.guessed_from:
            fact = f"This project may have left a folder behind: {stray.path} ({guess_text(stray)})."
        yield HookNews(f"{fact} To see how to bring the notes over: {pairing_command(options, stray)}", is_urgent=True)


def all_news(options: Options, run: Run) -> list[HookNews]:
    """Return all that a hook has to report, the urgent items first."""
    news: list[HookNews] = []
    with_buried = [report.path for report in run.reports if is_left_buried(report) and not report.way_out]
    for report in run.reports:
        news += news_of_folder(options, run, report, with_buried)
    news += news_of_strays(options, run)
    if orphans := [report for report in run.reports if has_code(report.findings, "no-project")]:
        folders = counted(len(orphans), "folder has", "folders have")
        news.append(HookNews(f"{folders} no project on this machine; `check --all` says more."))
    if run.unread:
        news.append(HookNews(f"{counted(len(run.unread), 'note')} could not be read; `check` names them."))
    news += [HookNews(problem_text(warning)) for warning in run.warnings]
    return sorted(news, key=lambda item: not item.is_urgent)


def fit_to_hook_limit(lines: Sequence[str], rest: str) -> str:
    """Join the first line, however long, and as many more as fit in MAX_NEWS.

    If any are left out, end with `rest`, formatted with their number.
    """
    shown = list(lines[:1])
    room = MAX_NEWS - len(rest.format(len(lines)))
    for line in lines[1:]:
        if len("\n".join([*shown, line])) >= room:
            shown.append(rest.format(len(lines) - len(shown)))
            break
        shown.append(line)
    return "\n".join(shown)


def message_for_person(news: Sequence[HookNews]) -> str:
    """Join a hook's news into its `systemMessage`, one line an item, within MAX_NEWS characters.

    If the urgent items alone would be too long, each is replaced by its short form, `in_short`.
    """
    rest = PROGRAM + ": ... and {:,} more; see `check --all`."
    lines = [f"{PROGRAM}: {escape_unprintable(item.for_person)}" for item in news]
    urgent = [line for line, item in zip(lines, news) if item.is_urgent]
    if len("\n".join([*urgent, rest.format(len(news))])) > MAX_NEWS:
        lines = [f"{PROGRAM}: {escape_unprintable(item.in_short or item.for_person)}" for item in news]
    return fit_to_hook_limit(lines, rest)


def displaced_text(options: Options, displaced: Displaced) -> str:
    """Return the text that hands the agent the index lines which our line keeps from loading.

    They are whole, unless even MAX_CONTEXT cannot hold them. Under --show 0, it only says where they are.
    """
    fact = f"In {escape_unprintable(displaced.path)}, the link to the archive takes the room of"
    if not options.show:
        return f"{fact} line {', '.join(map(str, displaced.lines))}. Read that now, as part of the index."
    lines = [f"{fact} this text, which holds like the rest of the index:"]
    for line in displaced.lines.values():  # tabs, wide spaces and joiners stay, as they would if the line loaded
        lines.append(re.sub(rf"(?!\t){CONTROL}", lambda control: escape_unprintable(control[0]), line))
    text = "\n".join(lines)
    if size_of(text, "chars", "utf-8") <= MAX_CONTEXT:
        return text
    room = MAX_CONTEXT - len(CUT_MARK)
    return text.encode("utf-16-le")[: 2 * room].decode("utf-16-le", "ignore") + CUT_MARK


def context_for_agent(options: Options, news: Sequence[HookNews], displaced: Displaced | None) -> str:
    """Return a hook's `additionalContext`: the agent's news, and then the displaced lines.

    If the client would not take both, the news is left out.
    """
    lines = [escape_unprintable(item.for_agent) for item in news if item.for_agent]
    told = fit_to_hook_limit(lines, "... and {:,} more.")
    if displaced is None:
        return told
    handed_over = displaced_text(options, displaced)
    both = f"{told}\n{handed_over}".lstrip()
    if size_of(both, "chars", "utf-8") <= MAX_CONTEXT:
        return both
    return handed_over


def hook_json(options: Options, run: Run) -> Json:
    """Return the JSON object that a hook prints, which is empty if there is nothing to say."""
    news = all_news(options, run)
    whole: Json = {}
    if news:
        whole["systemMessage"] = message_for_person(news)
    if context := context_for_agent(options, news, run.displaced):
        whole["hookSpecificOutput"] = {"hookEventName": "SessionStart", "additionalContext": context}
    return whole


# ======================================================================================
# Command line: the arguments
# ======================================================================================


HELP_EPILOG = """\
examples:
  memory-reach check                    this project's memory
  memory-reach check --all              every folder on this machine
  memory-reach check --why old_note.md  a note's route, or why it has none
  memory-reach check OLD NEW            how to bring notes over after a rename
  memory-reach check --json > base.json, and later: check --baseline base.json
  memory-reach archive                  preview the fix for this project
  memory-reach archive --all --apply    fix every folder that needs it
  memory-reach archive --undo --apply   take the fix out again

exit codes:
  0  fine
  1  (check only) buried notes; with --baseline, only what got worse; with
     --strict, any finding too; or a --prefix without its final slash
  2  error or refusal
"""
HELP_DESCRIPTION = """\
Claude Code loads only the top of MEMORY.md, the index of its notes. A note
that is more than two links away from that part is buried. `check` finds such
notes, and `archive` lists them in one file that the index links to.
"""
CLASHING_FLAGS = {
    "hook": ("json", "why", "baseline", "prefix", "undo", "force"),
    "undo": ("force",),
    "why": ("all", "baseline", "prefix"),
}


class Parser(argparse.ArgumentParser):
    """An argument parser that raises ReachError on bad usage, where argparse would print and exit."""

    def __init__(self, **settings: Any) -> None:
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=79)  # asking the terminal slows every start
        super().__init__(epilog=HELP_EPILOG, formatter_class=formatter, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ReachError(f"{message}; see `{self.prog} --help`")


def build_parsers() -> tuple[Parser, dict[str, Parser]]:
    """Return the program's parser, and each subcommand's by its name."""
    parser = Parser(prog=PROGRAM, description=HELP_DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    # Without `prog`, Python 3.14.0 makes one that has colour codes in it.
    commands = parser.add_subparsers(dest="command", required=True, metavar="check|archive", prog=PROGRAM)
    to_check = commands.add_parser("check", help="report the buried notes").add_argument
    to_archive = commands.add_parser("archive", help="bring them back in reach").add_argument
    for add in to_check, to_archive:
        add("folders", nargs="*", metavar="FOLDER", help="a memory folder, its index, or a project (default: this one)")
        add("--all", action="store_true", help="every memory folder on this machine")
        add(
            "--show",
            type=int,
            metavar="N",
            help="each folder's details, with N names in a list (default 10; 0 for none)",
        )
        add(
            "--unit", choices=("bytes", "chars"), default="bytes", help="of the index's limit; Claude Code counts chars"
        )
        add("--json", action="store_true", help="print one JSON object, with every name")
        add("--hook", action="store_true", help="run as a SessionStart hook of Claude Code")
    to_check("--strict", action="store_true", help="exit 1 on any finding too")
    to_check("--why", metavar="NOTE", help="show a note's route, or why it has none")
    to_check("--baseline", metavar="REPORT.json", help="fail only on what got worse since this --json report")
    to_check("--prefix", action="append", default=[], metavar="P", help="what a path_prefix matches in a LISTING.json")
    to_archive("--apply", action="store_true", help="write, with backups; without this it is a preview")
    to_archive(
        "--force",
        action="store_true",
        help="replace another's archive file, or edit an index whose symlink may have come with a clone",
    )
    to_archive("--undo", action="store_true", help="take out the archive, and the index line that links to it")
    return parser, commands.choices


def refuse_row_name(argument: str) -> None:
    """Refuse an argument that is a folder's name under projects/, and give its path instead.

    A row may show that name, and people then type it.
    """
    for config in sorted(Settings().configs):
        folder = os.path.join(config, "projects", argument.removesuffix("/memory"), "memory")
        if os.path.lexists(folder):
            raise ReachError(f"{argument} is only a row's name; give the folder's path, {folder}")


def refuse_false_flags(argv: Iterable[str]) -> None:
    """Refuse an argument such as -home-me-shop, which is no flag of ours, and which argparse would take for -h."""
    for argument in argv:
        if re.match("-[A-Za-z].|-[^=]+-", argument):
            refuse_row_name(argument)
            raise ReachError(f"unrecognized argument {argument}; give a folder by its path, or see `{PROGRAM} --help`")


def parse_options(argv: Sequence[str]) -> Options:
    """Parse and validate the command line, in which folders and flags may come in any order."""
    words = list(takewhile(lambda argument: argument != "--", argv))
    only_folders = argv[len(words) + 1 :]  # argparse's own handling of `--` differs between Pythons
    refuse_false_flags(words)
    parser, parser_by_command = build_parsers()
    if not words or words[0] not in parser_by_command:
        parser.parse_args(words)  # this prints the help or the version and exits, or else refuses
    command = parser.parse_args(words[:1]).command
    values = vars(parser_by_command[command].parse_intermixed_args(words[1:]))
    values["folders"] += only_folders
    if values["show"] is None:
        del values["show"]
    options = Options(command, **values, is_show_given="show" in values)
    require_sensible_options(parser, options)
    for argument in filterfalse(os.path.lexists, options.folders):
        refuse_row_name(argument)
    return options


def require_sensible_options(parser: Parser, options: Options) -> None:
    """Refuse flags that clash, and values that cannot be meant."""
    if options.show < 0:
        parser.error(f"--show takes 0 or more, not {options.show}")
    for flag, others in CLASHING_FLAGS.items():
        for other in others:
            if getattr(options, flag) and getattr(options, other):
                parser.error(f"--{flag} and --{other} make no sense together, so drop one")
    if "" in (options.why, options.baseline, *options.folders):
        parser.error("an argument is empty, perhaps from an unset variable")
    if options.why and not options.show:
        parser.error("--why prints names and --show 0 forbids that, so drop one")
    if (options.why or options.hook) and any(map(is_listing, options.folders)):
        parser.error("--why and --hook need a memory folder, not a listing")
    if not all(prefix.startswith("/") for prefix in options.prefix):
        parser.error("a --prefix starts with /, as in /projects/alpha/")


# ======================================================================================
# Command line: the job for each folder
# ======================================================================================


HOOK_WAIT = 1.0  # seconds to wait for the event on stdin
MAX_EVENT = 16 * MIB
PROGRESS_WAIT = 0.5  # seconds before a run on several folders shows how far it is


def read_event() -> bytes:
    """Read a hook's event from stdin. Give up after HOOK_WAIT, so that a stdin which never ends cannot hold us up."""
    from threading import Thread

    event = bytearray()

    def read() -> None:
        with suppress(OSError, ValueError):
            while len(event) < MAX_EVENT and (chunk := os.read(sys.stdin.fileno(), 64 * 1024)):
                event.extend(chunk)

    if sys.stdin is not None and not sys.stdin.isatty():
        reader = Thread(target=read, daemon=True)
        reader.start()
        reader.join(HOOK_WAIT)
    return bytes(event)


def hook_directory() -> str | None:
    """Return the directory in which a hook's conversation started.

    The event's `cwd` is second best, since it follows the agent's `cd`.
    """
    if project := os.environ.get("CLAUDE_PROJECT_DIR"):
        return project
    with suppress(ReachError, LookupError, TypeError):
        return usable_path(parse_json(decode(read_event()))[0]["cwd"])
    return working_directory()


def run_job(job: Callable[[Place, Options], Report], place: Place, options: Options) -> Report:
    """Run a job on one folder, and return its report.

    A failure becomes the report, so one bad folder stops no other.
    """
    try:
        return job(place, options)
    except FAILURES as failure:
        report = failure_report(place.path, failure)
    if options.show or options.json:
        return report
    return report._replace(error=without_linked_note(str(report.error), place.path))


def without_linked_note(error: str, folder: str) -> str:
    """Put "a note" for the name of the note that a folder's index is a symlink to, if it is one, for --show 0."""
    index = os.path.join(folder, INDEX)
    target = real_path_of(index)
    if not is_link(index) or file_or_note(folder, target) == target:
        return error
    spellings = map(re.escape, [target, link_target(index), os.path.basename(target)])
    return re.sub(rf"(?<!\S)(?:{'|'.join(spellings)})(?!\w)", "a note", error)


def failure_report(path: str, failure: BaseException) -> Report:
    if isinstance(failure, ReachError):
        return Report(path, archived=failure.archived, unread=failure.unread, error=str(failure))
    return Report(path, error=error_text(failure))


def check_report(place: Place, options: Options) -> Report:
    """Run `check` on one folder or listing, with --why and --prefix if they were given."""
    if is_listing(place.path):
        listing = read_listing(place.path)
        prefixes = [match_prefix(prefix, listing.memories) for prefix in options.prefix]
        return Report(place.path, listing=listing, prefixes=prefixes)
    audit = check(place, unit=options.unit)
    why = None
    if options.why:
        why = trace_note(Folder(place, options.unit), options.why)
    prefixes = [match_prefix(prefix, ("/" + name for name in audit.notes)) for prefix in options.prefix]
    return Report(place.path, audit, why, prefixes=prefixes, unread=audit.unread)


def archive_report(place: Place, options: Options) -> Report:
    """Run `archive` on one folder."""
    try:
        archived = archive(place, apply=options.apply, undo=options.undo, force=options.force, unit=options.unit)
    except NeedsAPerson as refusal:
        return Report(place.path, error=str(refusal), way_out=command_on(options, refusal.command, place.path))
    return Report(place.path, archived=archived, findings=archived.findings, imported_by=place.imported_by)


def state_report(place: Place, options: Options) -> Report:
    """Return a hook's report on how a folder stands, without changing it.

    It counts characters, since what is said at every start must be true for the client.
    """
    folder = Folder(place_to_work_on(place), "chars")
    if options.strict:
        findings = list(all_findings(folder))
    else:
        findings = list(blocking_findings(folder))
    reach = Reach(0, 0, 0)
    if folder.index is not None and not folder.may_be_no_index:
        reach = folder.reach()
    return Report(
        place.path, reach=reach, findings=findings, imported_by=place.imported_by, unread=sorted(folder.unread)
    )


def repair_report(place: Place, options: Options) -> Report:
    """Run a hook's `archive` on one folder, and report what it did and how the folder then stands."""
    if is_stranded(place.findings):  # the person may have switched memory off, so the folder is left alone
        return state_report(place, options)
    repair = run_job(archive_report, place, options)
    if options.apply and repair.archived and repair.archived.as_loaded:
        return repair._replace(reach=repair.archived.as_loaded)
    state = run_job(state_report, place, options)
    if repair.error:  # a refusal says that already, or else names a graver doubt about the file
        state = state._replace(findings=[finding for finding in state.findings if finding != NOT_AN_INDEX])
    return state._replace(archived=repair.archived, error=repair.error or state.error, way_out=repair.way_out)


def report_on_each(job: Callable[[Place, Options], Report], places: Sequence[Place], options: Options) -> list[Report]:
    """Run a job on each folder, with a progress line, and return the reports."""
    reports = []
    with progress_line(len(places)) as show_progress:
        for number, place in enumerate(places, 1):
            show_progress(number)
            reports.append(run_job(job, place, options))
    return reports


@contextmanager
def progress_line(total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that shows "folder N of TOTAL" on a terminal's stderr once a run is slow.

    Erase the line at the end.
    """
    screen = Screen(sys.stderr)
    started = time.monotonic()
    shown = ""

    def overwrite_line(text: str) -> None:
        with suppress(OSError):  # a terminal that has gone must not stop the work
            screen.stream.write(f"{text}\r")
            screen.stream.flush()

    def show(number: int) -> None:
        nonlocal shown
        if screen.is_terminal and time.monotonic() - started > PROGRESS_WAIT:
            shown = f"folder {number:,} of {total:,}"
            overwrite_line(shown)

    try:
        yield show
    finally:
        if shown:
            overwrite_line(" " * len(shown))


# ======================================================================================
# Command line: what a run is about, and all that it gathers
# ======================================================================================


DROPPED_OUT = (
    "this folder of the baseline was not checked, as --all does not find it, so nothing may load it any more; "
    f"if a project has lost its {FOLDER_SETTING}, set that again, and else save a new baseline"
)


class RunScope(NamedTuple):
    """The folders and projects that a command line asks about, and the arguments that failed."""

    places: list[Place]
    projects: list[str]  # the projects' directories, whether or not they have memory
    failures: list[Report]
    without_memory: list[Report]  # for the projects that have none, which is an error to all but a hook
    pair: Stray | None = None
    possible_pair: Stray | None = None  # as for a Run
    subagents: Sequence[str] = ()  # the folders in an agent-memory directory that was given


def scope_of(finder: Finder, options: Options, includes_here: bool) -> RunScope:
    """Resolve a run's arguments, and --all, into its scope. `includes_here` adds the project of the start directory."""
    resolutions = []
    failures = []
    for argument in options.folders:
        try:
            resolutions.append(resolve_argument(finder, absolute(argument)))
        except FAILURES as failure:
            failures.append(failure_report(argument, failure))

    possible_pair = None
    if options.command == "check" and len(options.folders) == 2 and not options.all and not failures:
        if pair := pair_of(finder, *resolutions):
            return scope_of_pair(finder, pair)
        possible_pair = pair_of_projects(finder, *resolutions)

    if includes_here:
        resolutions.append(resolve_start_directory(finder))
    if options.undo:
        resolutions = with_lone_archives(finder, resolutions, options.all)
    places = [resolution.place for resolution in resolutions if resolution.place]
    if options.all:
        places += all_places(finder)
    elif len(resolutions) == 1 and (place := place_of_sole_argument(finder, resolutions[0])):
        places = [place]
    refused = [resolution for resolution in resolutions if resolution.refusal]
    failures += [
        Report(resolution.path, error=resolution.refusal) for resolution in refused if resolution.kind != "project"
    ]
    return RunScope(
        places=without_repeats(places),
        projects=[resolution.path for resolution in resolutions if resolution.kind == "project"],
        failures=failures,
        without_memory=[
            Report(resolution.path, error=resolution.refusal) for resolution in refused if resolution.kind == "project"
        ],
        possible_pair=possible_pair,
        subagents=[folder for resolution in resolutions for folder in resolution.subagents],
    )


def with_lone_archives(finder: Finder, resolutions: list[ResolvedArgument], everywhere: bool) -> list[ResolvedArgument]:
    """Extend an undo's arguments to the folders that hold nothing but our archive, which any other run calls empty."""

    def has_lone_archive(folder: str) -> bool:
        return has_our_archive(folder) and not holds_memory(folder)

    extended = []
    for resolution in resolutions:
        if resolution.kind == "project" and has_lone_archive(folder := finder.memory_of_project(resolution.path).path):
            extended.append(resolve_as_folder(finder, folder))
        else:
            extended.append(resolution)
    if everywhere:
        extended += [resolve_as_folder(finder, folder) for folder in all_folders(finder, has_lone_archive)]
    return extended


def without_repeats(places: Iterable[Place]) -> list[Place]:
    """Drop repeats of one folder. The first mention is kept, unless a later one knows that the folder is loaded."""
    kept = []
    for mentions in group_by(lambda place: identity(place.path), places).values():
        kept.append(min(mentions, key=lambda mention: (mention.loader == "import", len(mention.findings))))
    return kept


def scope_of_pair(finder: Finder, pair: Stray) -> RunScope:
    """Return the scope of `check OLD_FOLDER PROJECT`.

    Neither folder needs an index, and the project's need not exist.
    """
    both = [finder.place_of(pair.path), finder.place_of(pair.destination, pair.project)]
    places = [place._replace(needs_index=False) for place in both if holds_memory(place.path)]
    return RunScope(places, projects=[], failures=[], without_memory=[], pair=pair)


def find_strays(
    search: StraySearch, scope: RunScope, of_project: Callable[[StraySearch, str], list[Stray]]
) -> list[Stray]:
    """Return the folders that this run should report as left behind, the surest and then the newest first.

    Those are the scope's own folders that another has replaced, and whatever `of_project` finds for each project.
    """
    if scope.pair:
        return [scope.pair]
    strays = {}  # maps each stray as the survey has it to the stray as this run spells it
    for place in scope.places:
        if place.findings and (known := search.left_behind().strays.get(identity(place.path))):
            strays[known] = known._replace(path=place.path)
    for project in scope.projects:
        for stray in of_project(search, project):
            strays.setdefault(stray, stray)
    return sorted(strays.values(), key=lambda stray: (CLUES.index(stray.guessed_from), -stray.written))


def find_warnings(finder: Finder, scope: RunScope, options: Options) -> list[Problem]:
    """Return the warnings about the settings and the subagents' links that bear on this run, each once."""
    warnings: list[Problem] = []
    projects = scope.projects
    if options.all or not projects:
        projects = projects + [place.project for place in scope.places if place.project]
    for project in projects:
        warnings += finder.warnings_about(project)
    for start in starts_concerned(finder, scope, options):
        warnings += finder.settings.warnings(start)
        if options.all or not options.hook:  # a hook without --all says nothing of subagents
            warnings += finder.warnings_of_links(start)
    return list(dict.fromkeys(warnings))


def starts_concerned(finder: Finder, scope: RunScope, options: Options) -> Iterator[str]:
    """Yield the directories whose settings bear on this run.

    Other projects' settings are read too, but not warned of.
    """
    yield OUTSIDE_PROJECTS
    projects = list(scope.projects)
    for place in scope.places:
        if place.project:
            projects.append(place.project)
        elif not place.discovered:
            home = os.path.expanduser("~")
            projects += [holder for holder in finder.projects_holding(place.path) if not same_file(holder, home)]
    if scope.pair and scope.pair.project:
        projects.append(scope.pair.project)
    if options.all:
        projects += finder.survey().projects
    for project in dict.fromkeys(projects):
        yield from finder.possible_starts(project)


def find_arguments(finder: Finder, scope: RunScope, places: Iterable[Place]) -> dict[str, str]:
    """Map each folder's path to the argument by which a printed command names it."""
    start = next(iter(scope.projects), None)
    return {place.path: argument_for(finder, place, start) for place in places}


def find_row_names(finder: Finder, arguments: dict[str, str]) -> dict[str, str]:
    """Map each folder's path to its row's name: its project, else its name under projects/, else its path.

    `arguments` maps each folder's path to how a printed command names it.
    """
    names = dict(arguments)
    for path, argument in arguments.items():
        if argument == path and path in finder.default_folders:
            names[path] = parent_name(path)
    return names


def find_unchecked(finder: Finder, scope: RunScope, options: Options) -> list[Place]:
    """Return the folders with an imported index that a run does not cover.

    Those are its projects' or, under --all, any known project's.
    """
    projects = scope.projects
    if options.all:
        projects = [OUTSIDE_PROJECTS, *scope.projects, *finder.survey().projects]
    starts = dict.fromkeys(start for project in projects for start in (project, finder.project_of(project).root))
    folders = {identity(os.path.join(folder, INDEX)): folder for folder in imported_folders(finder, starts)}
    checked = {identity(os.path.join(place.path, INDEX)) for place in scope.places}
    return [finder.place_of(folder) for key, folder in folders.items() if key not in checked]


def find_subagents(finder: Finder, scope: RunScope, told_of: Iterable[Place]) -> list[Place]:
    """Return the subagents' folders of a run's projects and arguments, less those that it tells of already."""
    folders = list(scope.subagents)
    for project in scope.projects:
        folders += subagent_folders(finder, project)
    known = {identity(place.path) for place in told_of}
    return without_repeats(finder.place_of(folder) for folder in folders if identity(folder) not in known)


class StraySteps(NamedTuple):
    """What is left to do about the folders that nothing uses."""

    handovers: Sequence[Handover] = ()
    retirement: Retirement | None = None
    failures: Sequence[Report] = ()


def find_steps(search: StraySearch, reports: Sequence[Report], strays: Sequence[Stray]) -> StraySteps:
    """Work out the open steps for each stray that is no guess or, for a single orphan, how to retire it."""
    finder = search.finder
    audits = [report.audit for report in reports if report.audit]
    may_retire = not any(report.error for report in reports)  # a failed argument may be the mistyped new directory
    is_one_orphan = len(audits) == 1 and NO_PROJECT in audits[0].findings and not strays
    if may_retire and is_one_orphan and (default := default_path_of(finder, audits[0].path)):
        return StraySteps(retirement=retirement_of(default, references_on_machine(finder, ())))
    sure = [stray for stray in strays if not stray.guessed_from and not dangling_link(stray.path)]
    if not sure:
        return StraySteps()

    references = references_on_machine(finder, sure)
    handovers = []
    failures = []
    for stray in sure:
        try:
            handovers.append(handover_of(search, stray, references))
        except FAILURES as failure:
            failures.append(failure_report(stray.path, failure))
    if not may_retire:
        handovers = [handover._replace(retirement=None) for handover in handovers]
    return StraySteps(handovers, failures=failures)


def find_baseline_diffs(
    options: Options, reports: Sequence[Report], baseline: dict[str, Snapshot]
) -> list[BaselineDiff]:
    """Compare this run's reports with a baseline.

    One folder is compared with a baseline of one folder, whatever their paths.
    """
    now = snapshots_in(reports_json(reports))
    is_one_against_one = len(baseline) == 1 and len(now) == 1
    has_errors = any(report.error for report in reports)
    if is_one_against_one and not options.all and not has_errors:  # a copy, a move, or a later listing
        baseline = dict(zip(now, baseline.values()))
    return list(compare_with_baseline(baseline, now))


def dropped_out_of_all(reports: Sequence[Report], baseline: dict[str, Snapshot]) -> Iterator[Problem]:
    """Yield a warning for each folder of the baseline that is still on disk, and that --all no longer found."""
    checked = {identity(report.path) for report in reports}
    for path in sorted(baseline):
        if identity(path) not in checked and os.path.isdir(path) and holds_memory(path):
            yield Problem(path, DROPPED_OUT)


def place_for_hook(finder: Finder, place: Place) -> Place:
    """Return a place as a hook treats it: as a folder that nobody picked, even if it is an argument.

    A subagent's folder behind a link out of its project is stranded. Our line may push no line out of a subagent's
    index, since a hook can hand such a line only to its own conversation.
    """
    uses = uses_of(finder, os.path.join(place.path, INDEX), place.project)
    if not uses and link_out_of_project(place.path):
        place = place._replace(findings=(Obstacle(LINK_OUT_CAUSE, LINK_OUT).as_finding(),))
    is_subagents = place.subagent is not None or any(use.by_subagent and not use.obstacle for use in uses)
    return place._replace(discovered=True, needs_index=False, may_push_out=not is_subagents)


def find_displaced(finder: Finder) -> Displaced | None:
    """Return what our line keeps from loading in the conversation that is starting, or None if it keeps nothing.

    No other index counts, as another project's rule would mislead the agent.
    """
    if finder.start_directory is None:
        return None
    use = finder.used_from(finder.start_directory)
    index = os.path.join(use.path, INDEX)
    with suppress(*FAILURES):  # the folder's own report names the failure
        if not use.obstacle and (lines := displaced_lines(read_file(index) or b"")):
            return Displaced(index, lines)
    return None


def gather_for_hook(options: Options) -> Run:
    """Do a hook's job, and return the run, which is about the conversation's project, under --all too."""
    finder = Finder(hook_directory(), in_conversation=True)
    scope = scope_of(finder, options, includes_here=not options.folders)
    places = [place_for_hook(finder, place) for place in scope.places]
    arguments = find_arguments(finder, scope, places)
    job = state_report
    if options.command == "archive":
        job = repair_report
    reports = report_on_each(job, places, options)
    return Run(
        reports=scope.failures + reports,
        arguments=arguments,
        row_names={},
        warnings=find_warnings(finder, scope, options),
        strays=find_strays(StraySearch(finder), scope, strays_for_hook),
        displaced=find_displaced(finder),
    )


def gather_for_person(options: Options) -> Run:
    """Do the job of a run that is no hook, and return the run.

    A baseline is read first, so that a bad one costs no time.
    """
    if not options.baseline:
        return visit_folders(options, None)
    try:
        baseline = read_baseline(options.baseline)
    except FAILURES as failure:
        return failed_run(options.baseline, failure)
    return visit_folders(options, baseline)


def visit_folders(options: Options, baseline: dict[str, Snapshot] | None) -> Run:
    """Do the job in each folder, gather what else there is to say, and build the run from those parts."""
    finder = Finder(working_directory())
    is_bare = not options.folders and not options.all
    scope = scope_of(finder, options, includes_here=is_bare)
    arguments = find_arguments(finder, scope, scope.places)  # before a write outdates what the finder knows
    job = check_report
    if options.command == "archive":
        job = archive_report
    reports = scope.failures + scope.without_memory + report_on_each(job, scope.places, options)

    search = StraySearch(finder)
    strays: list[Stray] = []
    unchecked: list[Place] = []
    subagents: list[Place] = []
    steps = StraySteps()
    if options.command == "check":
        strays = find_strays(search, scope, strays_of)
        unchecked = find_unchecked(finder, scope, options)
        subagents = find_subagents(finder, scope, scope.places + unchecked)
    if options.command == "check" and not (options.all or options.json or options.why):
        steps = find_steps(search, reports, strays)
        reports += steps.failures

    searched: list[str] = []
    profiles: list[str] = []
    if options.all:
        searched = sorted(finder.settings.configs)
        profiles = other_profiles(finder.settings)
    if options.all and not reports:
        advice = "give a folder or, if Claude Code keeps its files elsewhere, set CLAUDE_CONFIG_DIR"
        reports.append(Report("", error=f"no memory folder was found under {finder.projects}; {advice}"))

    warnings = find_warnings(finder, scope, options)
    if options.all and baseline:
        warnings += dropped_out_of_all(reports, baseline)
    diffs: list[BaselineDiff] = []
    if baseline is not None:
        try:
            diffs = find_baseline_diffs(options, reports, baseline)
        except FAILURES as failure:
            reports.append(failure_report(str(options.baseline), failure))

    destinations = [finder.place_of(handover.stray.destination, handover.stray.project) for handover in steps.handovers]
    arguments = find_arguments(finder, scope, unchecked + subagents + destinations) | arguments
    return Run(
        reports=reports,
        arguments=arguments,
        row_names=find_row_names(finder, arguments),
        warnings=warnings,
        strays=strays,
        diffs=diffs,
        handovers=steps.handovers,
        pair=scope.pair,
        retirement=steps.retirement,
        unchecked=unchecked,
        subagents=subagents,
        possible_pair=scope.possible_pair,
        found_nothing_here=is_bare and bool(scope.without_memory),
        searched=searched,
        profiles=profiles,
    )


def failed_run(path: str, failure: BaseException) -> Run:
    """Return a run that holds nothing but this failure."""
    return Run([failure_report(path, failure)], arguments={}, row_names={})


def gather_or_report_failure(gather: Callable[[Options], Run], options: Options) -> Run:
    """Call `gather`, and return its run. A failure that is no single folder's becomes a run with just that error."""
    try:
        return gather(options)
    except FAILURES as failure:
        return failed_run("", failure)


# ======================================================================================
# Command line: output, exit codes and `main`
# ======================================================================================


def exit_code(options: Options, run: Run) -> int:
    """Return 2 for any error, else 1 for buried notes or whatever else the flags make a failure, else 0."""
    if run.errors or run.unread:
        return 2
    if options.baseline:
        has_failed = any(diff.is_worse for diff in run.diffs)
    else:
        has_failed = any(audit.buried for audit in run.audits)
    has_findings = any(audit.findings for audit in run.audits)
    lacks_slash = not all(prefix.endswith("/") for prefix in options.prefix)
    if has_failed or (options.strict and has_findings) or lacks_slash:
        return 1
    return 0


def print_json(out: Screen, whole: Json) -> None:
    """Print a JSON object on one line, unless it is empty."""
    if whole:
        import json

        out.line(json.dumps(whole))


def print_report(options: Options, run: Run) -> None:
    """Print a run to stdout, as JSON or as the text of its command."""
    out = Screen(sys.stdout, options.show)
    if options.json:
        print_json(out, run_json(run))
    elif options.command == "check":
        print_check_report(out, options, run)
    else:
        print_archive_report(out, options, run)
    out.stream.flush()


def close_broken_stream(stream: TextIO) -> None:
    """Close a stream that cannot be written. Otherwise Python would try again on exit, and change the exit code."""
    with suppress(OSError):
        stream.close()


def print_to_stderr(problems: Iterable[AdviceStep]) -> None:
    """Print each problem to stderr after the program's name, and below it the command to run, if it has one.

    If stderr cannot be written, give up quietly, so that the exit code is still right.
    """
    if sys.stderr is None or sys.stderr.closed:
        return
    try:
        for text, *commands in problems:
            Screen(sys.stderr).step(f"{PROGRAM}: {text}", *commands)
    except OSError:
        close_broken_stream(sys.stderr)


def problems_to_print(options: Options, run: Run) -> Iterator[AdviceStep]:
    """Yield what goes to stderr: the warnings, with files that share one joined, and then the errors."""
    for message, warnings in group_by(lambda warning: warning.message, run.warnings).items():
        yield (f"warning: {', '.join(warning.path for warning in warnings)}: {message}",)
    for problem in run.unread[: options.show]:
        yield (problem_text(problem),)
    for report in run.reports:
        if report.error and report.way_out:
            yield problem_text(Problem(report.path, f"{report.error}:")), report.way_out
        elif report.error:
            yield (problem_text(Problem(report.path, report.error)),)
    if len(run.unread) > options.show:
        yield (f"{counted(len(run.unread), 'note')} could not be read; --show N names them",)


def print_for_hook(options: Options, run: Run) -> None:
    """Print a hook's JSON object, if it has anything to say."""
    out = Screen(sys.stdout)
    try:
        print_json(out, hook_json(options, run))
        out.stream.flush()
    except OSError:
        close_broken_stream(sys.stdout)


def print_for_person(options: Options, run: Run) -> int:
    """Print the report and the problems, and return the exit code."""
    code = exit_code(options, run)
    problems = list(problems_to_print(options, run))
    if options.command == "check" and not run.audits:  # the errors come first, as the report says what to do about them
        print_to_stderr(problems)
        problems = []
    try:
        print_report(options, run)
    except OSError as failure:
        close_broken_stream(sys.stdout)
        code = 2
        if failure.errno not in (errno.EPIPE, errno.EINVAL):  # a closed pipe, which is EINVAL on Windows
            problems.append((f"the report could not be printed: {cause_of(failure)}",))
    print_to_stderr(problems)
    return code


def run_command(argv: Sequence[str]) -> int:
    """Parse the arguments, do the job, print the result, and return the exit code."""
    try:
        options = parse_options(argv)
    except ReachError as misuse:
        return print_for_person(Options(json="--json" in argv), failed_run("", misuse))
    if options.hook:
        print_for_hook(options, gather_or_report_failure(gather_for_hook, options))
        return 0  # the client ignores the output of a hook that fails
    return print_for_person(options, gather_or_report_failure(gather_for_person, options))


def use_utf8_on_windows() -> None:
    """Switch stdout and stderr to UTF-8 on Windows.

    A pipe's 8-bit code page there cannot spell every path that we print.
    """
    if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, TextIOWrapper):
                stream.reconfigure(encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    if argv is None:  # then the process is ours, and so are its streams
        argv = sys.argv[1:]
        use_utf8_on_windows()
    if not argv:
        parser, _ = build_parsers()
        parser.print_help(sys.stderr)
        return 2
    try:
        return run_command(argv)
    except KeyboardInterrupt:
        print_to_stderr([("interrupted; every file is whole, so run again to finish",)])
        return 130


if __name__ == "__main__":
    sys.exit(main())
