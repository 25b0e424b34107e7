"""Dummy data for `--rehearse`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from toolkit import Run
from toolkit_bit.data.samples import ByteFile
from toolkit_bit.settings import BitSettings


def stand_in(run: Run[BitSettings], say: Callable[[str], None]) -> dict[str, Any]:
    zeros = run.folder / "zeros"  # The folder is the rehearsal's own.
    zeros.write_bytes(bytes(run.settings.seq_length))
    say("zeros for the data")
    return {"corpus": [asdict(ByteFile(zeros.name, None, str(zeros)))]}
