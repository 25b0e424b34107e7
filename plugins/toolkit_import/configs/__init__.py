"""Reads the YAML files of Axolotl and LLaMA-Factory."""

from pathlib import Path

from toolkit import UserError, read_mapping
from toolkit_import.configs import axolotl, llama_factory, llama_factory_v1
from toolkit_import.keys import Keys, OtherJob
from toolkit_import.result import Imported

_TOOLS = (axolotl, llama_factory, llama_factory_v1)


def read(path: Path) -> Imported:
    """Raises `UserError` if the file is not a training config of either tool."""
    config = read_mapping(path, depth=3)
    tool = next((tool for tool in _TOOLS if config.keys() >= tool.MARKS), None)
    if tool is None:
        raise UserError(
            f"{path} is not a training config of Axolotl or LLaMA-Factory.",
            "Axolotl's has base_model. LLaMA-Factory's has model_name_or_path, or train_dataset.",
            code="import",
        )
    keys = Keys(config, Imported("qwen-lora-sft"), tool.NAME)
    try:
        tool.translate(keys)
    except OtherJob as job:
        keys = _as_script(keys, job, [*(job.command or tool.COMMAND)], tool.ENV)
    for warning in config.warnings:
        keys.out.report(0, f"{warning.message} {warning.fix}")
    return keys.out


def _as_script(read: Keys, job: OtherJob, command: list[str], env: dict[str, str]) -> Keys:
    """The other tool goes on reading the file, and starts its own workers."""
    keys = Keys(read.section, Imported("script", env=dict(env)), read.tool)
    out, origin = keys.out, f"{read.tool}'s own command"
    out.set("command", [*command, str(read.section.path.absolute())], origin)
    out.set("launcher", "none", f"{read.tool} starts its own workers")
    if env:
        out.set("env", [f"{name}={value}" for name, value in env.items()], origin)
    folder = min(read.roots - {Path.cwd()}, default=Path.cwd())
    out.set("working_dir", str(folder), "where the file's relative paths start")
    out.report(job.line, f"{job.reason} The recipe runs {read.tool} on the file instead.")
    out.remarks.append(f"Every key stays in {read.section.path}, which the run needs.")
    return keys
