"""Assertions, and waits for a condition."""

import time

DEADLINE_SECONDS = 60


def until(what, look, is_done=bool):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not is_done(seen := look()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}; last saw {seen!r}")
        time.sleep(0.03)
    return seen


def equal(actual, expected):
    if actual != expected:
        raise AssertionError(f"expected {expected!r}, but got {actual!r}")
