"""`make families`: one LoRA step on each causal-LM family, or on those given as arguments."""

import gc
import json
import os
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

# Before the libraries read them. A process that has started threads cannot be forked safely.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(CUDA_VISIBLE_DEVICES="")

import bitsandbytes  # noqa: F401 (once, and not in each child)
import peft.utils.transformers_weight_conversion  # noqa: F401
import transformers

from tests.families import verdict
from tests.families.shrinking import CAUSAL
from tests.sft import tiny
from tests.sft.one_step import ALONE
from toolkit.plugins.registry import Registry
from toolkit.training.torch.distributed import process_group

SECONDS, BYTES = 60, 3 * 2**30
MOST_UNTESTED = 5  # With more, `shrinking.py` has fallen behind transformers.


def main(families):
    if unknown := [family for family in families if family not in CAUSAL]:
        sys.exit(f"transformers has no causal LM of the model_type {', '.join(unknown)}.")
    Registry.discover()
    tiny.tokenizer("smollm2")
    gc.freeze()
    counts = Counter()
    for family in families:
        began = time.monotonic()
        outcome, note = _in_a_child(family)
        counts[outcome] += 1
        print(f"{family:26} {time.monotonic() - began:4.1f} s  {outcome}  {note}", flush=True)
    summary = ", ".join(f"{outcome}: {count}" for outcome, count in counts.most_common())
    print(f"{len(families)} families of transformers {transformers.__version__}. {summary}")
    faults = counts.keys() - {verdict.WORKS, verdict.REFUSED, verdict.UNTESTED}
    sys.exit(bool(faults) or counts[verdict.UNTESTED] > MOST_UNTESTED)


def _in_a_child(family):
    with TemporaryDirectory(prefix="toolkit-families-") as folder:
        answer, log = Path(folder, "verdict.json"), Path(folder, "log")
        if not (child := os.fork()):
            try:
                os.chdir(folder)
                os.environ["XDG_CACHE_HOME"] = os.environ["TMPDIR"] = folder
                with log.open("w") as stream:
                    os.dup2(stream.fileno(), 1)
                    os.dup2(stream.fileno(), 2)
                resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
                signal.alarm(SECONDS)
                with process_group(ALONE, 0):
                    answer.write_text(json.dumps(verdict.judge(family)))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if answer.exists():
            return json.loads(answer.read_text())
        return "NO VERDICT", f"exit status {status}\n{log.read_text()[-1000:]}"


if __name__ == "__main__":
    main(sys.argv[1:] or [*CAUSAL])
