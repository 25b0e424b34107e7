"""Refuses a name in `--report-to` that no add-on serves: its metrics would go nowhere."""

from collections.abc import Iterator, Sequence

from toolkit.findings import Finding, did_you_mean
from toolkit.hooks import Hooks
from toolkit.registry import DISABLE_VARIABLE, Registry


def check_trackers(names: Sequence[str]) -> Iterator[Finding]:
    if not names:
        return
    plugins = Registry.discover().plugins
    add_ons = Hooks({p.name: p.module for p in plugins if p.usable and not p.recipes})
    served = [name for listed in add_ons.call.register_trackers() for name in listed]
    fix = f"Choose from {', '.join([*served, 'none'])}, or install an add-on that serves it."
    if disabled := [plugin.name for plugin in plugins if plugin.disabled]:
        fix += f" {DISABLE_VARIABLE} has turned off: {', '.join(disabled)}."
    for name in names:
        if name not in served:
            message = f"--report-to names {name!r}, which no add-on serves."
            yield Finding("error", "tracker", message, did_you_mean(name.lower(), served, fix))
