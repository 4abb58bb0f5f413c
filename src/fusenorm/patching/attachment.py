"""The path under which a pickle of format 1 can hold `attached`."""

from ..sites.attachment import attached

__all__ = ["attached"]
