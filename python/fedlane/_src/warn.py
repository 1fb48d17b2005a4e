"""Warnings that point at the user's line, however deep in Fedlane they arise."""

from __future__ import annotations

import os
import sys
import warnings

from fedlane import errors

_PACKAGE = os.path.dirname(errors.__file__) + os.sep


def is_own_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def warn(message: str, *, every_time: bool = False) -> None:
    """Python shows a message once for each line; `every_time` lifts that, but not the filters."""
    frame = sys._getframe()
    while is_own_file(frame.f_code.co_filename) and frame.f_back is not None:
        frame = frame.f_back
    warnings.warn_explicit(
        message,
        errors.FedlaneWarning,
        frame.f_code.co_filename,
        frame.f_lineno,
        module=frame.f_globals.get("__name__", "<unknown>"),
        registry=None if every_time else frame.f_globals.setdefault("__warningregistry__", {}),
    )
