"""Maps the memory that a local worker offers to share."""

from __future__ import annotations

import mmap
import os

from fedlane._native import fedlane_pb2 as pb

# From linux/fcntl.h. A Python that was built against an old libc lacks their names.
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2


def map_region(offer: pb.Region) -> memoryview | None:
    """The region, or None if it is out of reach, as that of a worker in a container is."""
    import fcntl  # Not on every system that can import Fedlane.

    path = f"/proc/{offer.pid}/fd/{offer.file_descriptor}"
    try:
        if offer.size <= 0 or os.readlink(path) != f"/memfd:{offer.name} (deleted)":
            return None
        with open(path, "r+b", buffering=0) as file:
            # Touching a page beyond the end of the file would kill this process.
            if not fcntl.fcntl(file, _F_GET_SEALS) & _F_SEAL_SHRINK:
                return None
            return memoryview(mmap.mmap(file.fileno(), offer.size))
    except (OSError, ValueError):  # The second is for a file shorter than the offer says.
        return None
