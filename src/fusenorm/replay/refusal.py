"""Why a call is not replayed."""

from __future__ import annotations


class Refused(BaseException):
    """It passes through the user's code, whose `except Exception` must not take it."""


class Kept(Refused):
    """A tensor of a recording has outlived it."""
