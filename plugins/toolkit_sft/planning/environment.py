"""The workers' environment variables, following the original launch script."""

import os
import sys

from toolkit_sft.settings import SftSettings

_UNLESS_SET = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "TOKENIZERS_PARALLELISM": "false",
}
# In bf16, oneDNN keeps a kernel of about 1 MiB for each shape, and nearly every batch has new ones.
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_GPUS = {0: [0], 1: [1], 2: [0, 1]}


def chosen_gpus(settings: SftSettings) -> list[int]:
    """Indices into the visible GPUs. Empty when `--nproc` sets the workers."""
    return _GPUS[settings.gpu_count] if settings.gpu_count is not None else []


def worker_environment(settings: SftSettings) -> dict[str, str]:
    env = {name: os.environ.get(name) or value for name, value in _UNLESS_SET.items()}
    if settings.device != "cuda":
        return env | {name: os.environ.get(name, "128") for name in _KERNEL_CACHES}
    if gpus := chosen_gpus(settings):
        # Counted within what is visible, so that a job keeps to the GPUs that it was given.
        visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
        names = [visible[gpu] if gpu < len(visible) else str(gpu) for gpu in gpus]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    if conda := os.environ.get("CONDA_PREFIX"):  # Where bitsandbytes finds CUDA's libraries.
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        folders = ("lib", "targets/x86_64-linux/lib", f"lib/{python}/site-packages/nvidia/cu13/lib")
        paths = [*(f"{conda}/{folder}" for folder in folders), os.environ.get("LD_LIBRARY_PATH")]
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    return env
