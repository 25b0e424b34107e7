"""Calls the hooks of one set of plugins, together or one plugin at a time."""

import errno
from collections.abc import Iterator, Mapping
from pathlib import Path
from traceback import extract_tb

import pluggy

from toolkit import hookspecs
from toolkit.support.findings import Finding, UserError, bad_path, summarize
from toolkit.support.redaction import redact

_PATH_ERRORS = (errno.ENAMETOOLONG, errno.EACCES, errno.ELOOP)


class Hooks:
    """`modules` maps plugin names to their modules, in the order in which they are called."""

    def __init__(self, modules: Mapping[str, object]) -> None:
        self._manager = pluggy.PluginManager("toolkit")
        self._manager.add_hookspecs(hookspecs)
        for name, module in reversed(list(modules.items())):  # pluggy calls the latest first.
            self._manager.register(module, name)
        self._manager.check_pending()
        self.call = self._manager.hook

    def implemented_by(self, module: object) -> tuple[str, ...]:
        return tuple(caller.name for caller in self._manager.get_hookcallers(module) or ())

    def each(self, hook: str) -> Iterator[tuple[str, pluggy.HookCaller]]:
        """A caller for each plugin that has `hook`, so that one's failure skips no other."""
        owners = {
            impl.plugin_name: impl.plugin
            for impl in reversed(getattr(self.call, hook).get_hookimpls())
        }
        for name, module in owners.items():
            others = [other for other in owners.values() if other is not module]
            yield name, self._manager.subset_hook_caller(hook, others)

    def explain(self, hook: str, error: BaseException, plugin: str | None = None) -> list[Finding]:
        """An exception from a hook as findings that name the plugin."""
        if isinstance(error, UserError):
            return error.findings
        if isinstance(error, OSError) and error.errno in _PATH_ERRORS and error.filename:
            return [bad_path(error)]
        frames = extract_tb(error.__traceback__)
        if plugin is None:
            owners = {
                impl.function.__code__.co_filename: impl.plugin_name
                for impl in getattr(self.call, hook).get_hookimpls()
            }
            blamed = [owners[frame.filename] for frame in frames if frame.filename in owners]
            plugin = blamed[-1] if blamed else " or ".join(owners.values())
        place = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}"
        message = redact(f"Plugin {plugin} failed in {hook} ({place}): {summarize(error)}")
        fix = "Report it to the plugin's author. TOOLKIT_DISABLE_PLUGINS=NAME turns a plugin off."
        return [Finding("error", "plugin", message, fix)]
