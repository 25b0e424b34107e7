"""The model and the task, which run in the workers and in the planning subprocess (`probe`)."""

import logging

# On some CPUs bitsandbytes warns, as it is imported, that it lacks a kernel which we never call.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
