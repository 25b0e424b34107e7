"""Rules about the source that ruff, mypy and import-linter cannot see."""

import ast
import dataclasses
import pkgutil
import pydoc
import re
import runpy
from importlib import import_module

import pytest

from tests.support import ROOT
from toolkit.plugins.registry import Registry

SOURCE = {
    path: path.read_text("utf-8")
    for folder in ("core", "plugins")
    for path in (ROOT / folder).rglob("*.py")
}


@pytest.mark.slow
def test_every_module_and_function_that_a_string_names_exists():
    nodes = [node for text in SOURCE.values() for node in ast.walk(ast.parse(text))]
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    named = {
        name for text in texts for name in re.findall(r"(?<![\w.-])toolkit\w*(?:[.:]\w+)+", text)
    }
    named -= {"toolkit.plugins", "toolkit.recipe", "toolkit.folder"}  # A group, and MLflow's tags.
    assert {"toolkit.machine.cuda_probe:accelerators", "toolkit.training.worker"} <= named
    for name in named:
        assert pkgutil.resolve_name(name), name


def test_shipped_code_mocks_nothing():
    assert [path.name for path, text in SOURCE.items() if "unittest" in text] == []


def test_core_names_no_plugin_s_setting():
    core = import_module("toolkit").Settings.model_fields
    theirs = {name for r in Registry.discover().recipes for name in r.settings.model_fields}
    telling = {name for name in theirs - {*core, "torch_compile"} if "_" in name}
    # The names that plugin API 1 promised, and the keys of transformers' own config.
    exempt = [path for path in SOURCE if {"roles.py", "gguf", "sampling.py"} & {*path.parts}]
    for path, text in SOURCE.items():
        if path.is_relative_to(ROOT / "core") and path not in exempt:
            assert not telling & {*re.findall(r'"(\w+)"', text)}, path


@pytest.mark.slow
def test_help_describes_every_public_field():
    modules = runpy.run_path(str(ROOT / "docs/reference/generate.py"))["PUBLIC_MODULES"]
    public = [getattr(m, name) for m in map(import_module, modules) for name in m.__all__]
    for kind in [*public, *(recipe.settings for recipe in Registry.discover().recipes)]:
        names = [*getattr(kind, "model_fields", ()), *getattr(kind, "_fields", ())]
        names += (
            [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        )
        shown = pydoc.render_doc(kind, renderer=pydoc.plaintext) if names else ""
        for name in (name for name in names if not name.startswith("_")):
            assert re.search(rf"^ \| +{name}: \S", shown, re.M), f"{kind.__name__}.{name}"
