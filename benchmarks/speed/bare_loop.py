"""A run's own task with no driver, torchrun or loop. Its arguments are two folders: RUN OUT."""

import json
import sys
import time
from pathlib import Path

from toolkit import Worker
from toolkit.plugins.registry import Registry
from toolkit.runs.folder import RUN_FILE
from toolkit.runs.run import read_run_file, restore_run
from toolkit.settings.schedule import learning_rate
from toolkit.training.loop import share_of_step
from toolkit.training.torch.distributed import process_group


def main(run_file: Path, folder: Path) -> None:
    stored, registry = read_run_file(run_file), Registry.discover()
    recipe = registry.find(stored["recipe"])
    run, hooks = restore_run(run_file, stored, recipe.settings, 0), registry.hooks_for(recipe)
    settings, lines = run.settings, []
    worker = Worker(0, 1, 0, "cpu" if settings.device == "cpu" else "cuda:0")
    with process_group(worker, settings.seed):
        model = hooks.call.build_model(run=run, worker=worker)
        objective = hooks.call.build_objective(run=run)
        task = hooks.call.build_task(run=run, worker=worker, model=model, objective=objective)
        for step in range(1, settings.max_steps + 1):
            batches = share_of_step(task, settings, step)
            tally = task.backward(step, batches)
            task.scale_gradients(1 / tally.targets)
            task.update(learning_rate(settings, step))
            lines.append(
                {"time": time.time(), "tokens": tally.tokens, "loss": tally.loss / tally.targets}
            )
        common = {"event": "metrics", "peak_memory_bytes": task.peak_memory_bytes()}
    folder.mkdir()
    (folder / "events.jsonl").write_text(
        "".join(json.dumps(common | line) + "\n" for line in lines)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1], RUN_FILE), Path(sys.argv[2]))
