"""The two ways in which a round can be cut short and still be run again."""

from fedlane.errors import WorkerError


class WorkerLostError(Exception):
    """The worker died, froze or cannot be reached. The message completes "The worker ..."."""


class BackendClosedError(WorkerError):
    """Another thread closed the backend."""
