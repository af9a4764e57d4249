"""Runs a script once its fellows are ready too: DIRECTORY COUNT MODULE SCRIPT [ARGUMENT...].

Ready means that MODULE is imported, so a slow import does not count against the others' time-outs.
"""

import importlib
import os
import runpy
import sys
import time
from pathlib import Path

_, directory, count, module, *sys.argv = sys.argv
importlib.import_module(module)
Path(directory, str(os.getpid())).touch()
while len(os.listdir(directory)) < int(count):
    time.sleep(0.02)
runpy.run_path(sys.argv[0], run_name="__main__")
