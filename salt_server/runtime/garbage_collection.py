"""Keeps full garbage collections, which pause all calls for 0.3 s once torch is imported, out of a running server."""

import gc


def collect_and_freeze() -> None:
    """Free all unreachable cycles, and exclude the remaining objects from collections until the next call."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
