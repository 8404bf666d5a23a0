"""Timing that is fair on a busy machine."""

import time


def fastest(candidates, repeats=9):
    """Run the named functions in turn, `repeats` times over. Return the least CPU seconds of each."""
    best = dict.fromkeys(candidates, float("inf"))
    for _ in range(repeats):
        for name, function in candidates.items():
            started = time.process_time()
            function()
            best[name] = min(best[name], time.process_time() - started)
    return best
