"""`python -m tests.standin ARGS...` runs `python ARGS...` on the stand-in."""

import os
import sys

from tests.standin.build import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
