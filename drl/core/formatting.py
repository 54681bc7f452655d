"""Scores and values as text, at any scale of rewards."""

import math

_SMALLEST_PLAIN, _LARGEST_PLAIN = 1e-4, 1e12


def format_number(value: float, *, decimals: int = 2, digits: int = 3, trim: bool = False) -> str:
    """With `decimals` places, or more where `digits` significant digits need them: 80.00, 0.0123 and 1.23e-05.

    `trim` drops the zeros at the end, so that 80.00 is 80.
    """
    if value and not _SMALLEST_PLAIN <= abs(value) < _LARGEST_PLAIN:  # as NaN and the infinities are
        return f"{value:.{digits}g}"
    needed = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    whole, _, fraction = f"{value:z.{max(decimals, needed)}f}".partition(".")
    fraction = fraction.rstrip("0").ljust(0 if trim else decimals, "0")
    return f"{whole}.{fraction}" if fraction else whole
