"""Paths in the build under test. ctest sets LOCKSTEP_BUILD_DIR."""

import os
from pathlib import Path

BUILD_DIR = Path(os.environ["LOCKSTEP_BUILD_DIR"]).resolve()
PROGRAMS_DIR = BUILD_DIR / "bin"
RELEASED_PROGRAMS_DIR = BUILD_DIR / "released/bin"  # Built by scripts/lib/released.sh.
