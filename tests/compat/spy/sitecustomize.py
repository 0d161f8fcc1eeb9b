"""Keeps a copy of the job that a worker hands to `python -m servetune.tuning.builder`."""

import json
import os
import sys

if sys.orig_argv[-2:] == ["-m", "servetune.tuning.builder"]:
    with open(0, "rb", closefd=False) as given:
        job = given.read()
    path = os.path.join(os.environ["COMPAT_FOLDER"], json.loads(job)["model"] + ".job")
    with open(path + ".new", "wb") as copy:
        copy.write(job)
    os.replace(path + ".new", path)
    os.dup2(os.open(path, os.O_RDONLY), 0)
