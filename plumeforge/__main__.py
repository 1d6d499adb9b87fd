import os
import sys

# `python -m` puts the working directory first on sys.path, where a user's `random.py` or `ray/` would shadow a library.
if sys.path[0] == os.getcwd() and not os.path.isdir("plumeforge"):
    del sys.path[0]

from plumeforge.cli import main

sys.exit(main())
