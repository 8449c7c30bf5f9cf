"""Runs an app, and prints the heap that it holds when a line comes on stdin."""

import _thread
import gc
import json
import sys

import machine  # noqa: F401
import network  # noqa: F401


def held_bytes():
    gc.collect()
    return gc.mem_alloc()


def report():
    sys.stdin.readline()
    print("result", held_bytes() - before)


with open("job.json") as file:
    job = json.load(file)
_thread.start_new_thread(report, ())
before = held_bytes()
if job["client"] == "mqnode":
    from mqnode.launch import launch

    launch(job["app"])
else:
    with open(job["app"]) as file:
        exec(file.read())
