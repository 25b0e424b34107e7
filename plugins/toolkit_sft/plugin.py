from toolkit import hookimpl


@hookimpl
def register_recipes() -> None:
    pass
