import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.core.report.folders import run_folder, steps
from tests.support import ROOT
from toolkit.report.page import write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--no-first-run", "--window-size=1280,1400"),
    *("--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    *("--enable-logging=stderr", "--virtual-time-budget=20000", "--dump-dom"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
# Uses the page as a reader would, and logs what is on it.
READER = """<script>(async () => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const pause = () => new Promise((resume) => setTimeout(resume, 1000));
  const curves = (plot) =>
    all(".scatterlayer path.js-line", plot).filter((path) => path.getTotalLength() > 0).length;
  await pause();
  const [loss, other] = all(".plot"), seen = {};
  seen.curves = all(".plot").map(curves);
  seen.checkpoints = all(".xy2 .point", loss).length;
  seen.restarts = all(".shapelayer path", loss).length;
  Plotly.Fx.hover(loss, { xval: 3 });
  await pause();
  seen.hover = loss.querySelector(".hoverlayer").textContent;
  seen.legend = loss.querySelector(".infolayer .legend").textContent;
  seen.links = all("a, img").length;
  const area = loss.querySelector(".nsewdrag"), box = area.getBoundingClientRect();
  const mouse = (type, share) => {
    const at = { clientX: box.x + box.width * share, clientY: box.y + 50, bubbles: true };
    area.dispatchEvent(new MouseEvent(type, { ...at, buttons: Number(type !== "mouseup") }));
  };
  const range = () => other.layout.xaxis.range.map(Math.round);
  mouse("mousedown", 0.5), mouse("mousemove", 0.75), mouse("mouseup", 0.75);
  await pause();
  seen.zoomed = range();
  for (const type of ["mousedown", "mouseup", "mousedown", "mouseup"]) mouse(type, 0.5);
  await pause();
  seen.restored = range();
  all("[data-run]")[0].click();
  all("figure input")[0].click();
  await pause();
  seen.after = [curves(loss), loss.layout.yaxis.type];
  seen.fetched = performance.getEntriesByType("resource").length;
  console.log(JSON.stringify(seen));
})()</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")
def test_chromium_draws_the_plots_with_no_console_error(tmp_path):
    name = "<a href='x'>run<img src=x onerror=console.error(1)>"
    events = [("start", 0, {}), *steps([4, 3], lr=0.1), ("checkpoint", 2, {}), ("start", 2, {})]
    events += [*steps([2, 1], first=3, lr=0.1), ("checkpoint", 4, {})]
    events.append(("eval", 4, {"loss": 2, f"loss/{name}_b": 3}))
    write_report([run_folder(name, events), ROOT / "tests/stored/sft-v1/run"], Path("page.html"))
    Path("page.html").write_text(Path("page.html").read_text().replace("\n</body>", READER))

    argv = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
    page = (tmp_path / "page.html").as_uri()
    done = subprocess.run([*argv, page], capture_output=True, text=True, check=True)
    console = re.findall(r':CONSOLE\W\d+\)?\] "(.*)", source', done.stderr)
    assert len(console) == 1, done.stderr  # The reader's own line, which proves that we hear them.
    seen = json.loads(console[0])
    assert name in seen.pop("hover")
    assert seen.pop("legend") == f"{name}, held-out, {name}_b"
    assert seen == {
        "curves": [2, 2, 1, 1, 1, 1, 1],  # Only loss and learning rate are in both runs.
        "checkpoints": 3,
        "restarts": 1,
        "links": 0,
        "zoomed": [2, 3],
        "restored": [0, 4],
        "after": [1, "log"],
        "fetched": 0,
    }
