"""A notebook's ways to the screen, which go by no file descriptor."""

import io
import logging
import sys
from types import SimpleNamespace

from stepsize.trials.output import captured


def test_a_logger_that_holds_a_notebooks_stream_writes_to_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", cell := io.StringIO())
    (logger := logging.Logger("job")).addHandler(logging.StreamHandler())
    with captured(log := tmp_path / "000" / "log.txt"):
        logger.warning("during")
    logger.warning("after")
    assert (log.read_text(), cell.getvalue()) == ("during\n", "after\n")


def test_what_a_trial_displays_in_a_notebook_stays_out_of_the_cell(tmp_path, monkeypatch):
    cell = ["Trial 0"]
    publisher = SimpleNamespace(publish=lambda data, **_: cell.append(data), clear_output=lambda wait: cell.clear())
    shell = SimpleNamespace(display_pub=publisher)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    with captured(log := tmp_path / "001" / "log.txt"):
        publisher.publish(data={"text/plain": "a bar"}, metadata={})
        publisher.publish(data={"text/plain": "a longer bar"}, update=True)
        publisher.clear_output(wait=True)
    publisher.publish("after")
    assert (log.read_text(), cell) == ("a bar\n", ["Trial 0", "after"])
