"""How a command fails. Importing this loads no numerical code."""


class CommandError(Exception):
    """The message is for the user."""


def message_of(error: Exception) -> str | None:
    """What to tell the user; None for a fault in dppserve, which keeps its traceback."""
    if isinstance(error, CommandError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
    if isinstance(error, MemoryError):
        return "The machine has too little free memory for this. Use less data or ask for less."

    from pydantic import ValidationError

    from dppserve.errors import DppError
    from dppserve_service.base.errors import invalid_input

    if isinstance(error, ValidationError):
        return str(invalid_input(error.errors()))
    return str(error) if isinstance(error, DppError) else None
