"""Event files in the run folder, through TensorBoard's own writer: torch's would import torch."""

import json
import time
from collections.abc import Sequence
from textwrap import indent
from typing import Any

from toolkit import Outcome
from toolkit_trackers.tracker import Point, Tracker, home

_FOLDER = "tensorboard"


class TensorBoard(Tracker):
    def libraries(self) -> list[str]:
        return ["tensorboard"]

    def open(self, run_id: str | None) -> str:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = home(self.run) / _FOLDER
        # Files are read in the order of their names, which hold whole seconds and then the host.
        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        self._writer = EventFileWriter(str(folder))
        self._last_step: int | None = None
        if run_id is None:
            self._forget_from(0)
        text = indent(json.dumps(self.run.shareable_settings(), indent=2), "    ")
        settings = {
            "tag": "settings",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [text.encode()]},
        }
        step = self.run.resume.step if self.run.resume else 0
        self._write(step, time.time(), summary={"value": [settings]})
        return _FOLDER

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            if point.split == "train":
                if self._last_step is None or point.step <= self._last_step:
                    self._forget_from(point.step)
                self._last_step = point.step
            values = [{"tag": tag, "simple_value": value} for tag, value in point.tagged.items()]
            self._write(point.step, point.time, summary={"value": values})
        self._writer.flush()

    def close(self, outcome: Outcome) -> None:
        self._writer.close()

    def _forget_from(self, step: int) -> None:
        """TensorBoard's mark of a restart: it drops what it has for this step and later ones."""
        self._write(step, time.time(), session_log={"status": "START"})

    def _write(self, step: int, wall_time: float, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(step=step, wall_time=wall_time, **content))
