"""Models in files."""

from jaxml._saving._file import load, save

__all__ = ["load", "save"]
