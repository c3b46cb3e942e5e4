"""One module for each subcommand, with `add_arguments(parser)` and `run(arguments)`."""


class CommandError(Exception):
    """A failure that the user can mend. It is printed as one line, without a traceback."""


def printable(text: str) -> str:
    """Names in a model are the user's text: control characters in them are shown, not obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
