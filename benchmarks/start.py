"""Times `import opreg` and each op's first call in new processes: with an empty kernel cache, then with a full one.

    python benchmarks/start.py [OP ...]

The first op of a process also loads the backend.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import measurements

import opreg

CHILD = """
import json, sys, time, torch
start = time.perf_counter()
import opreg
imported = time.perf_counter() - start

from opreg.testing.samples import Make, record_of
device = opreg.get_accelerator().device
times = {}
for name in sys.argv[1:]:
    arguments = next(iter(record_of(name).benchmarks.values()))(Make(device, torch.bfloat16), 1)
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    opreg.get_op(name)(**arguments)
    torch.get_device_module(device).synchronize()
    times[name] = time.perf_counter() - start
print(json.dumps([imported, times]))
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", default=opreg.list_ops(), metavar="OP")
    command = [sys.executable, "-c", CHILD, *measurements.parse_args(parser).ops]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "XDG_CACHE_HOME": cache, "TRITON_CACHE_DIR": cache}
        for state in ("empty cache", "full cache"):
            imported, times = json.loads(subprocess.check_output(command, env=environment))
            for name, seconds in times.items():
                measurements.record("start", name, state, ms=1e3 * seconds)
    measurements.record("start", "import", ms=1e3 * imported)
