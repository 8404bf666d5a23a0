"""What a command and a function in a file share: they run the user's files, in the user's folder."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from stepsize.search.commands.watch import Watch
from stepsize.search.journal.identity import Identified


class Program(Identified):
    """A job whose working folder is watched during its trials."""

    _watch: Watch
    keeps_its_log = False

    @contextmanager
    def searched(self, own_paths: Sequence[Path] = ()) -> Iterator[None]:
        """Surround a search until its last worker has ended, given where the search itself writes."""
        self._watch.unwatch(own_paths)
        with closing(self._watch):
            yield
