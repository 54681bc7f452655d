"""The failures that are reported in a line or two, with no traceback."""


class UserError(ValueError):
    """A mistake in what the user typed or supplied. The message names the cause and the fix."""


class NumericalError(ArithmeticError):
    """A NaN or an infinity appeared. The message names where."""
