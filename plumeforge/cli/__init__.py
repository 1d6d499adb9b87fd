"""The command line. Each module registers its commands on import, and imports the library only when one runs."""

# In the order that `plumeforge --help` lists the commands.
from plumeforge.cli import runs, datasets, models, watch, fds  # isort: skip
from plumeforge.cli.app import main

__all__ = ["datasets", "fds", "main", "models", "runs", "watch"]
