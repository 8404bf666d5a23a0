"""A list of what a working folder holds, and copies of the files that a trial could overwrite."""

import filecmp
import os
import re
import shutil
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

type Stamp = tuple[int, int]
"""A file's size and the time of its last change."""

MOST_ENTRIES = 50_000
MOST_IN_A_FOLDER = 5_000
MOST_COPIES = 5_000
MOST_COPIED_BYTES = 4 * 2**30
MOST_COPIED_DATA_BYTES = 100 * 2**20
_SMALLEST_LINKED = 2**20

_SOURCE = re.compile(
    r"\.(pyx?|(ba|z)?sh|slurm|sbatch|r|jl|lua|pl|rb|awk|m|[cm]?js|ts|c|cc|cpp|cu|h|hpp|rs|go|java)$", re.I
)
_DATA = re.compile(
    r"(?<![a-z])(data(sets?)?|downloads?|cache|corpus|corpora|mnist|cifar)(?![a-z])"
    r"|(\.(gz|tgz|bz2|xz|zst|zip|tar|parquet|arrow)|ubyte)$",
    re.I,
)
_CHECKPOINT = re.compile(r"ckpt|checkpoint|(?<![a-z])(last|latest|best|resume|state)(?![a-z])", re.I)
# Tools and editors change these at any time, and no training script resumes from them.
_NEVER_WATCHED = re.compile(
    r"\.(stepsize|git|hg|svn|idea|vscode|ipynb_checkpoints|hypothesis|DS_Store|nfs\w+|\w+_cache|\w+_history|#.*)"
    r"|__pycache__|node_modules|site-packages|wandb|stepsize-\w{8}|.*\.(ipynb|lock|trials|sw[nop])|.*~|#.*#"
)


def is_source(path: str) -> bool:
    """Whether a file's name is that of source code."""
    return _SOURCE.search(path) is not None


def is_data(path: str) -> bool:
    """Whether a path's name is that of a data set or a download, and not of a checkpoint."""
    return _DATA.search(path) is not None and not _CHECKPOINT.search(path)


def stamp(path: str | Path) -> Stamp | None:
    """Return a file's stamp, or None if it is gone."""
    try:
        status = os.stat(path)  # noqa: PTH116  (Twice as fast as a Path, for many thousands of files.)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class Inventory(msgspec.Struct):
    """The entries of a folder, nearest first and up to a bound. Paths are relative to `root`."""

    root: str
    files: dict[str, Stamp] = {}
    links: dict[str, str] = {}
    listed: list[str] = []
    """The folders whose entries are known."""
    others: set[str] = set()
    """All entries but the files."""

    @classmethod
    def of(cls, root: Path, unwatched: Collection[str], also: Collection[str]) -> Inventory:
        """List a folder, without the `unwatched` paths, and with some files that may lie outside it."""
        self = cls(str(root))
        waiting, visited = deque([""]), {root}
        while waiting and len(self.files) + len(self.others) < MOST_ENTRIES:
            folder = waiting.popleft()
            entries = self._entries(folder, MOST_IN_A_FOLDER + 1 if folder else None)
            if folder and (len(entries) > MOST_IN_A_FOLDER or {"pyvenv.cfg", "conda-meta"} & entries.keys()):
                continue
            self.listed.append(folder)
            for path, entry in self._watched(folder, entries, unwatched):
                if entry.is_symlink():
                    self.links[path] = str(Path(entry).readlink())
                if entry.is_file() and (found := stamp(entry.path)):
                    self.files[path] = found
                    continue
                self.others.add(path)
                real = Path(entry).resolve() if entry.is_dir() else root
                # A link to a data set leads to a place that others use too.
                if real not in visited and not (entry.is_symlink() and (is_data(path) or real in root.parents)):
                    visited.add(real)
                    waiting.append(path)
        self.files |= {path: found for path in also if (found := stamp(root / path))}
        return self

    def changed(self) -> list[str]:
        """Return the files and links that have been written to, replaced or removed."""
        root = Path(self.root)
        relinked = [path for path, to in self.links.items() if not _leads_to(root / path, to)]
        written = [path for path, known in self.files.items() if stamp(os.path.join(self.root, path)) != known]  # noqa: PTH118
        return list(dict.fromkeys(relinked + written))

    def added(self, unwatched: Collection[str]) -> list[str]:
        """Return the new files and folders, without what is inside those."""
        entries = (
            path for folder in self.listed for path, _ in self._watched(folder, self._entries(folder), unwatched)
        )
        return [path for path in entries if path not in self.files and path not in self.others]

    def _entries(self, folder: str, most: int | None = None) -> dict[str, os.DirEntry[str]]:
        with suppress(OSError), os.scandir(Path(self.root, folder)) as entries:
            return {entry.name: entry for entry in islice(entries, most)}
        return {}

    def _watched(
        self, folder: str, entries: dict[str, os.DirEntry[str]], unwatched: Collection[str]
    ) -> Iterator[tuple[str, os.DirEntry[str]]]:
        is_home = not folder and Path(self.root) == Path.home()
        for name, entry in entries.items():
            path = f"{folder}/{name}" if folder else name
            is_journal = f"{name}.trials" in entries or (name.endswith(".jsonl") and f"{name}.lock" in entries)
            is_settings = is_home and (name.startswith(".") or name in ("Library", "AppData"))
            if not (_NEVER_WATCHED.fullmatch(name) or is_journal or is_settings or path in unwatched):
                yield path, entry


class Copies:
    """The files of an inventory as they were, kept in a folder."""

    def __init__(self, folder: Path, inventory: Inventory) -> None:
        self._folder, self._inventory, self._root = folder, inventory, Path(inventory.root)

    def update(self, earlier: Inventory | None) -> None:
        """Copy the files that are new since an earlier inventory: sources first, data last, and small before large.

        A large file past the bounds gets a hard link, which saves it from being removed or replaced but not from
        being written over.
        """
        files = self._inventory.files
        fresh = {path for path, known in files.items() if not earlier or earlier.files.get(path) != known}
        if not fresh:
            return
        room = min(MOST_COPIED_BYTES, shutil.disk_usage(self._folder.parent).free // 4)
        rooms = {False: room, True: min(room, MOST_COPIED_DATA_BYTES)}
        ranked = sorted((not is_source(path), is_data(path), size, path) for path, (size, _) in files.items())
        for place, (_, data, size, path) in enumerate(ranked):
            fits = place < MOST_COPIES and size <= rooms[data]
            rooms[data] -= size * fits
            if path in fresh and (fits or (not data and (place < MOST_COPIES or size >= _SMALLEST_LINKED))):
                copy = self._place(path)
                with suppress(OSError):  # Unreadable, or on another disk: `original` then finds none.
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.unlink(missing_ok=True)
                    (shutil.copy2 if fits else os.link)((self._root / path).resolve(), copy)

    def original(self, path: str) -> Path | None:
        """Return the copy of a file, if there is a good one."""
        copy = self._place(path)
        return copy if path in self._inventory.files and stamp(copy) == self._inventory.files[path] else None

    def is_intact(self, path: str) -> bool:
        """Whether a file holds what it did, although it may have been written again."""
        file, link = self._root / path, self._inventory.links.get(path)
        if link and not _leads_to(file, link):
            return False
        if stamp(file) == self._inventory.files.get(path):
            return True
        original = self.original(path)
        return original is not None and file.is_file() and filecmp.cmp(original, file, shallow=False)

    def put_back(self, path: str, aside: Path) -> bool:
        """Restore a file or link, and keep what is there now at `aside`. Return whether that was possible."""
        file, link, original = self._root / path, self._inventory.links.get(path), self.original(path)
        aside.parent.mkdir(parents=True, exist_ok=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        if link and not _leads_to(file, link):
            if os.path.lexists(file):
                shutil.move(file, aside)
            file.symlink_to(link)
            return True
        if original is None:
            return False
        if file.is_dir() or (file.is_symlink() and not link):
            shutil.move(file, aside)
        elif file.exists():
            shutil.copy2(file, aside)
        shutil.copy2(original, file)
        return True

    def _place(self, path: str) -> Path:
        return self._folder / Path(path).relative_to(Path(path).anchor)


def _leads_to(link: Path, target: str) -> bool:
    return link.is_symlink() and str(link.readlink()) == target
