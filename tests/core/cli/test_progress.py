import io

from rich.console import Console

from toolkit import Run, Settings
from toolkit.cli.progress import Progress


def test_each_source_s_loss_has_a_line_of_its_own_under_its_own_name():
    console = Console(file=io.StringIO(), markup=False, emoji=False, soft_wrap=True)
    sources = {"loss/gsm8k_train.jsonl": 1.5, "loss/[b]a_b :x:": None, "loss/x\x1b[2J": 12.0}
    event = {"event": "eval", "step": 5, "loss": 2.0, "bits_per_byte": 3.0, **sources}
    Progress(console, Run("any", Settings(max_steps=9)), [], None).event(event)
    assert console.file.getvalue().splitlines() == [
        "step 5/9  held-out loss 2.0000  bits per byte 3.0000",
        "                        1.5000  gsm8k_train.jsonl",
        "                           nan  [b]a_b :x:",
        "                       12.0000  'x\\x1b[2J'",
    ]
