"""Timing of functions and of Plumeforge commands."""

import statistics
import subprocess
import sys
import time

PLUMEFORGE_COMMAND = (sys.executable, "-m", "plumeforge")


def measure_interleaved(functions, rounds=7, clock=time.perf_counter):
    """Return the median seconds of the named functions, after one warm-up round.

    The calls are interleaved, so that other load on the machine slows all functions equally.
    """
    durations_s = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            start_time = clock()
            function()
            durations_s[name].append(clock() - start_time)
    return {name: statistics.median(seconds[1:]) for name, seconds in durations_s.items()}


def time_command(*arguments, launcher=PLUMEFORGE_COMMAND):
    """Return the seconds that `launcher` takes with `arguments`. If it fails, exit with its output."""
    start_time = time.perf_counter()
    command = [*launcher, *map(str, arguments)]
    completed = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if completed.returncode:
        sys.exit(completed.stdout)
    return time.perf_counter() - start_time
