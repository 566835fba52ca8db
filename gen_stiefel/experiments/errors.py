"""Failures that the user can act on, and how a command shows them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


class ExperimentError(Exception):
    """Its message is the whole story, so commands print it without a traceback."""


class RunInUse(ExperimentError):
    """Another process is training in the same folder."""


class Diverged(ExperimentError):
    """The loss or the weights stopped being finite."""


def require_memory(size: int, what: str) -> None:
    """Refuse, before anything is allocated, what would not fit in `size` bytes of free memory."""
    free = psutil.virtual_memory().available
    if size > free:
        raise ExperimentError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free."
        )


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the process with one message where a traceback would tell the user nothing."""
    try:
        yield
    except (ExperimentError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last whole epoch.", file=sys.stderr)
        sys.exit(130)
