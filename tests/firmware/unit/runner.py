"""Runs each `test_` function of one module, in a fresh folder and on a freshly powered board."""

import gc
import os
import random
import sys

import fakes

gc.threshold(500_000)  # Garbage between what a test keeps would splinter the heap.
module = __import__(sys.argv[1])
home = os.getcwd()
for name in sorted(name for name in dir(module) if name.startswith("test_")):
    os.mkdir(home + "/" + name)
    os.chdir(home + "/" + name)
    random.seed(1)
    fakes.reboot(fakes.machine.PWRON_RESET)
    try:
        getattr(module, name)()
    except Exception as error:
        print("FAIL", name)
        sys.print_exception(error)
    else:
        print("PASS", name)
