"""Run by DeePMD-kit's Python: each line of the given file is a `dp` command. One start saves many minutes."""

import shlex
import sys
from pathlib import Path

from deepmd.main import main

for line in Path(sys.argv[1]).read_text().splitlines():
    print("dp", line, flush=True)
    main(shlex.split(line))
