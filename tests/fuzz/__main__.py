"""`python -m tests.fuzz`: every damaged file must be read or refused, quickly."""

import argparse
import faulthandler
import resource
import shutil
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

from tests.fuzz.cases import CPU_SECONDS, try_case, write_case
from tests.fuzz.readers import READERS

_ADDRESS_SPACE = 3 << 30
_MOST_SAVED = 20


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each reader")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--failures", type=Path, default=Path("outputs/fuzz"), help="saved here")
    parser.add_argument("--replay", type=Path, nargs="+", metavar="FOLDER", help="saved failures")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    faulthandler.enable()
    if options.replay:
        verdicts = [try_case(folder.name.partition("-")[0], folder) for folder in options.replay]
        print(*verdicts, sep="\n")
        sys.exit(not {"read", "refused"}.issuperset(verdicts))
    sys.exit(any([fuzz(reader, options) for reader in options.readers]))  # noqa: C419 (run all)


def fuzz(reader, options):
    """Returns the number of failures."""
    tally, end = Counter(), time.monotonic() + options.seconds
    for number in count():
        if time.monotonic() > end or tally["failed"] == _MOST_SAVED:
            break
        # Written where failures are kept, so that a crash or a hang in C code leaves it there.
        folder = options.failures / f"{reader}-{options.seed}-{number}"
        write_case(reader, options.seed, number, folder)
        faulthandler.dump_traceback_later(12 * CPU_SECONDS, exit=True)
        verdict = try_case(reader, folder)
        faulthandler.cancel_dump_traceback_later()
        if verdict in ("read", "refused"):
            tally[verdict] += 1
            shutil.rmtree(folder)
        else:
            tally["failed"] += 1
            print(f"--replay {folder}\n{verdict}", flush=True)
    counts = ", ".join(f"{tally[name]:,} {name}" for name in ("read", "refused", "failed"))
    print(f"{reader}: {counts}", flush=True)
    return tally["failed"]


if __name__ == "__main__":
    main()
