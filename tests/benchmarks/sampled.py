"""Runs Python code, and writes down what its main thread spent its time on: `python sampled.py REPORT CODE ARGUMENT...`

Another thread looks at its stack a hundred times a second, so the product needs no hooks. What other threads read and
write counts only as far as the main thread waits for it.
"""

import json
import re
import sys
import threading
import time
from collections import Counter
from functools import cache

# Matched against FILE:FUNCTION. Start-up counts anywhere on the stack; of the others, the innermost.
START_UP = (
    "<frozen importlib|/numba/core/|/triton/(compiler|backends)/.*:(compile|_init_handles|__init__)|engine/device.py"
    r"|engine/engine.py:Engine.__init__"
)
PARTS = {
    "reading": r"pictures/(plan|loading|reading)\.py|:one_ahead|enlarging.py:(read_rows|to_tensor)|stages.py:ahead"
    r"|video/(source|planning|reading)\.py|:take_excess|training/(library|stills|sources|cache)\.py|:read$"
    r"|evaluation/(datasets|bicubic)\.py",
    "writing": r"pictures/(writer|upscaling)\.py|:to_samples|:to_planes|transfer.py:Download|stages.py:behind"
    r"|video/(assembly|job|writing)\.py|:upscale_segments|:as_given|training/(checkpoint|export|reports)\.py|commands/bench_tables",
    "model": "himamba_cli/(kernels|models|engine|training|evaluation)/",
}


@cache
def part_of(code):
    place = f"{code.co_filename}:{code.co_qualname}".replace("\\", "/")
    patterns = {"start-up": START_UP} | PARTS
    return next((part for part, pattern in patterns.items() if re.search(pattern, place)), None)


def doing(frame):
    parts = []
    while frame:
        parts += filter(None, [part_of(frame.f_code)])
        frame = frame.f_back
    return "start-up" if "start-up" in parts or not parts else parts[0]


def sample(seconds, finished):
    last = time.perf_counter()
    while not finished.wait(0.01):
        before, last = last, time.perf_counter()
        seconds[doing(sys._current_frames()[threading.main_thread().ident])] += last - before


if __name__ == "__main__":
    report, code, *sys.argv[1:] = sys.argv[1:]
    del sys.path[0]
    seconds, finished = Counter(), threading.Event()
    sampler = threading.Thread(target=sample, args=(seconds, finished))
    sampler.start()
    try:
        exec(code)
    finally:
        finished.set()
        sampler.join()
        with open(report, "w") as file:
            json.dump(seconds, file)
