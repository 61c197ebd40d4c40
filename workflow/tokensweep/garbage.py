"""Python's garbage collector."""

import gc


def collect_rarely() -> None:
    """For a short process that keeps what it builds. Python would walk that again and again, for nothing."""
    gc.set_threshold(1_000_000)
