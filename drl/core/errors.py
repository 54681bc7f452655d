"""The failures that are reported by their message, with no traceback of our own."""


class UserError(ValueError):
    """A `ValueError` for a mistake in what the user typed or supplied. The message names the cause and the fix."""


class NumericalError(ArithmeticError):
    """A NaN or an infinity appeared. The message names where."""


class WorkerError(RuntimeError):
    """A worker process raised or died. The message holds its traceback, which is the one that matters."""
