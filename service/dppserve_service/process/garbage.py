"""How often Python looks for reference cycles."""

import gc


def collect_garbage_seldom() -> None:
    """Importing and parsing make many objects and few cycles; Python looks for cycles after every 700."""
    gc.set_threshold(20_000)
