import os
import sys
from pathlib import Path

# `python -m` imports from the current folder first, which must not hold for a run's.
if not sys.flags.safe_path and any(map(os.path.exists, ("run.json", "../../run.json"))):
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]

from zoo.cli import main

raise SystemExit(main())
