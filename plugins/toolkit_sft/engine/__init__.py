"""The model and the task, which run in the workers and in the planning subprocess (`probe`)."""

import logging

# On some CPUs bitsandbytes warns, as it is imported, that it lacks a kernel which we never call.
for _name in ("bitsandbytes.backends.cpu.ops", "kernels"):
    logging.getLogger(_name).setLevel(logging.ERROR)
