"""One case: a folder of damaged files, and the verdict on reading them."""

import resource
import shutil
import signal
import traceback
from random import Random

from tests.fuzz.readers import READERS
from toolkit import UserError

CPU_SECONDS = 5
GROWTH_BYTES = 400 << 20


class _TooSlow(BaseException):
    """Not an `Exception`, which a reader may report as damage."""


def write_case(reader, seed, number, folder, most_bytes=200_000):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, data in READERS[reader][0](Random(f"{reader} {seed} {number}"), most_bytes).items():
        (folder / name).write_bytes(data)


def try_case(reader, folder):
    """Returns "read", "refused", or else what went wrong."""

    def too_slow(*_):
        raise _TooSlow(f"over {CPU_SECONDS} CPU seconds")

    peak, handler = _peak_bytes(), signal.signal(signal.SIGPROF, too_slow)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        READERS[reader][1](folder)
        verdict = "read"
    except UserError as error:
        verdict = "ran out of memory" if "MemoryError" in str(error) else "refused"
    except (Exception, _TooSlow):
        verdict = traceback.format_exc(limit=-4)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    growth = _peak_bytes() - peak
    return f"took {growth >> 20} MiB more memory" if growth > GROWTH_BYTES else verdict


def _peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
