"""One module for each subcommand, with `add_arguments(parser)` and `run(arguments)`."""


class CommandError(Exception):
    """A failure that the user can mend. It is printed as one line, without a traceback."""
