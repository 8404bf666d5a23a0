"""Putting the working folder back as it was before a trial.

Nothing tells who wrote a file, a trial or the user, so what is in the way is set aside rather than deleted.
"""

import filecmp
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from stepsize.search.commands.inventory import Copies, Inventory, is_data, is_source, stamp

_SMALLEST_DOWNLOAD = 2**16  # A smaller file may be a marker, such as "done", and costs nothing to make again.
_LARGEST_KEPT_TWICE = 2**24
_MOST_NAMED = 5


class WorkingFolder(msgspec.Struct):
    """What a search knows of its working folder. Paths are relative to `root`."""

    root: str
    copies: str
    aside: str
    entry_files: list[str]
    unwatched: set[str]
    inventory: Inventory | None = None
    has_been_used: bool = False
    """Whether a trial has run to its end, and so has fetched its data."""
    downloads: set[str] = set()
    """What a trial made and the later ones may share."""
    never_shared: set[str] = set()
    set_aside: dict[str, tuple[str, float]] = {}
    """Where each thing that a trial left went last, and that trial's peak."""
    times_tidied: int = 0
    times_littered: int = 0
    """How often a trial was found to have left something that others must not see."""
    times_misjudged: int = 0
    """How often what was taken for a download turned out to change from trial to trial."""
    problem: str | None = None
    """Why the search must stop."""

    def take_stock(self) -> None:
        """Accept the folder as it is now, while no trial runs, unless the job's source has been edited."""
        if self.inventory:
            copies = Copies(Path(self.copies), self.inventory)
            edited = [path for path in self.inventory.files if self._is_source(path) and not copies.is_intact(path)]
            self._complain([self._keep_original(path, copies) for path in edited])
        mine = _open_for_writing([psutil.Process()])
        self.unwatched |= {os.path.relpath(path, self.root) for path in mine if path.is_relative_to(self.root)}
        self._list()

    def is_disturbed(self) -> bool:
        """Whether anything has changed since the folder was last listed."""
        return bool(self.inventory and (self.inventory.added(self.unwatched) or self.inventory.changed()))

    def tidy(self, peak: float, *, completed: bool) -> None:
        """Undo what has changed. No trial may be running. The arguments describe the last one."""
        assert self.inventory
        self.times_tidied += 1
        copies = Copies(Path(self.copies), self.inventory)
        added, changed = self.inventory.added(self.unwatched), self.inventory.changed()
        # What another program holds open, as `tee` does our output, is that program's.
        ours = {psutil.Process(), *psutil.Process().children(recursive=True)}
        busy = _open_for_writing(set(psutil.process_iter()) - ours)
        for path in added + changed:
            real = Path(self.root, path).resolve()
            if any(file.is_relative_to(real) for file in busy):
                self.unwatched.add(path)
        added = [path for path in added if path not in self.unwatched and not is_source(path)]
        changed = [path for path in changed if path not in self.unwatched and not copies.is_intact(path)]

        misjudged = {top for top in self.downloads if any(Path(path).is_relative_to(top) for path in added + changed)}
        self.downloads -= misjudged
        self.never_shared |= misjudged
        self.times_misjudged += bool(misjudged)
        added, changed = (
            [path for path in paths if not any(map(Path(path).is_relative_to, misjudged))] for paths in (added, changed)
        )
        self.downloads |= {path for path in added if completed and self._is_download(path, peak)}
        litter = [path for path in (*misjudged, *added) if path not in self.downloads]
        self.times_littered += bool(litter)
        self._set_aside(litter, peak)
        self._complain([self._undo(path, copies) for path in changed])
        self._list()

    def _list(self) -> None:
        earlier, self.inventory = self.inventory, Inventory.of(Path(self.root), self.unwatched, self.entry_files)
        Copies(Path(self.copies), self.inventory).update(earlier)

    def _is_source(self, path: str) -> bool:
        is_code = is_source(path) and not any(map(Path(path).is_relative_to, self.downloads))
        return is_code or path in self.entry_files

    def _is_download(self, path: str, peak: float) -> bool:
        """Whether something new is named as data by the first trial, or comes out the same at two peaks."""
        if path in self.never_shared:
            return False
        top = Path(self.root, path)
        files = _files_in(top)
        if not self.has_been_used and files and all(is_data(f"{path}/{name}".removesuffix("/.")) for name in files):
            return True
        earlier, earlier_peak = self.set_aside.get(path, ("", peak))
        return (
            earlier_peak != peak
            and sum(files.values()) >= _SMALLEST_DOWNLOAD
            and files == _files_in(Path(earlier))
            and all(filecmp.cmp(top / name, Path(earlier, name), shallow=False) for name in files)
        )

    def _aside(self, path: str) -> Path:
        place = Path(self.aside, f"{self.times_tidied:03}", Path(path).relative_to(Path(path).anchor))
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def _set_aside(self, paths: list[str], peak: float) -> None:
        if paths and not self.set_aside:
            print(
                f"{', '.join(paths[:_MOST_NAMED])} appeared in the working folder during a trial. So that no trial "
                f"sees another's files, all such are moved to {self.aside}, and trials run one at a time.",
                file=sys.stderr,
            )
        for path in paths:
            if path in self.set_aside:  # It comes back with each trial, so it is theirs, and would fill a disk.
                earlier = Path(self.set_aside[path][0])
                for name, size in _files_in(earlier).items():
                    if size > _LARGEST_KEPT_TWICE and not earlier.is_symlink():
                        (earlier / name).unlink()
            with suppress(FileNotFoundError):
                self.set_aside[path] = str(shutil.move(Path(self.root, path), self._aside(path))), peak

    def _keep_original(self, path: str, copies: Copies) -> str:
        """An edit to the source is most likely the user's, so it stays."""
        original = copies.original(path)
        kept = f" Its earlier text is in {shutil.copy2(original, self._aside(path))}." if original else ""
        return f"{path} was edited while the search ran, and trials of two jobs cannot be compared.{kept}"

    def _undo(self, path: str, copies: Copies) -> str:
        if self._is_source(path) and Path(self.root, path).exists():
            return self._keep_original(path, copies)
        aside = self._aside(path)
        if not copies.put_back(path, aside):
            return f"{path} was changed during a trial. It is past the bounds on copies, and could not be put back."
        newer = f"; the changed one is in {aside}" if os.path.lexists(aside) else ""
        return f"{path} was changed during a trial. It has been put back{newer}."

    def _complain(self, problems: list[str]) -> None:
        if problems and not self.problem:
            more = [f"{len(problems) - _MOST_NAMED:,} more were treated alike."] * (len(problems) > _MOST_NAMED)
            advice = (
                "The search has stopped. A trial must write only under trial.dir. If a path has no bearing on the "
                "scores and may change, name it with unwatched=."
            )
            self.problem = "\n".join([*problems[:_MOST_NAMED], *more, advice])


def _files_in(top: Path) -> dict[str, int]:
    """Return the size of each file in a folder, or under the name `.` that of a lone file."""
    files = [Path(folder, name) for folder, _, names in os.walk(top) for name in names] if top.is_dir() else [top]
    return {file.relative_to(top).as_posix(): found[0] for file in files if (found := stamp(file))}


def _open_for_writing(processes: Iterable[psutil.Process]) -> set[Path]:
    files: set[Path] = set()
    for process in processes:
        with suppress(psutil.Error):
            files |= {Path(file.path) for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return files
