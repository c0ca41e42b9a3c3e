"""The errors that users are meant to read."""


class CellularityError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""
