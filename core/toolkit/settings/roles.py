"""Roles tell core what a recipe's settings mean, so that it need not know their names."""

from enum import Enum, auto

from pydantic import BaseModel


class Role(Enum):
    """Declares what a field means to core, as in `epochs: Annotated[float, Role.EPOCHS]`.

    Attributes:
        DATA: Names the training data. If the user gives it, `--hardware` still checks it.
        SEQUENCE_LENGTH: Named in the advice after a worker runs out of memory.
        EPOCHS: The recipe derives `max_steps` from it, so a resume may change it.
        WORKERS: Another way to give `nproc`. A resume that gives one drops the other.
        WORLD_SIZE: The same for `nproc` times `nnodes`.
        ACCUMULATION: Micro-batches in a step. `--fit` raises it as it lowers the micro-batch.
        RESHARDING: A switch that saves memory for a little speed. Given a memory estimate, the
            plan turns it on only if the run needs it, unless the user or an extending recipe chose.
        RECOMPUTATION: The same, but it costs more speed and is tried second.
        PATH: Names a file or a folder on this machine, so the plan refuses a URL.
        BLEND: A string whose flag takes several values, such as `0.3 a 0.7 b`. One value is kept as
            it is, and several are joined with `shlex.join`.
        ADDED: Older checkpoints do not record it, and were trained with its default. A resume
            compares it with that.
    """

    DATA = auto()
    SEQUENCE_LENGTH = auto()
    EPOCHS = auto()
    WORKERS = auto()
    WORLD_SIZE = auto()
    ACCUMULATION = auto()
    RESHARDING = auto()
    RECOMPUTATION = auto()
    PATH = auto()
    BLEND = auto()
    ADDED = auto()


MEMORY_SAVERS = (Role.RESHARDING, Role.RECOMPUTATION)  # The cheapest first.
# Under plugin API 1, a field with one of these names has its role without declaring it.
_IMPLIED = {
    "data_path": Role.DATA,
    "seq_length": Role.SEQUENCE_LENGTH,
    "max_length": Role.SEQUENCE_LENGTH,
    "num_train_epochs": Role.EPOCHS,
    "gpu_count": Role.WORKERS,
    "workers": Role.WORLD_SIZE,
    "gradient_accumulation_steps": Role.ACCUMULATION,
    "activation_checkpointing": Role.RECOMPUTATION,
    "gradient_checkpointing": Role.RECOMPUTATION,
}


def with_role(settings: type[BaseModel], *roles: Role, implied: bool = True) -> list[str]:
    """The names of the fields that have one of `roles`, in the order of `roles`."""
    return [
        name
        for role in roles
        for name, field in settings.model_fields.items()
        if role in field.metadata or (implied and _IMPLIED.get(name) is role)
    ]


def is_blend(settings: type[BaseModel], name: str) -> bool:
    return Role.BLEND in settings.model_fields[name].metadata


def data_fields(settings: type[BaseModel]) -> set[str]:
    """The fields that name data, whether by their role or in `data_settings`."""
    return {*getattr(settings, "data_settings", ()), *with_role(settings, Role.DATA)}
