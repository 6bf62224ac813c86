"""Locks for which a fork waits.

A child has only the thread that forked. It would inherit any other thread's locks, imports and
paused garbage collector as they were at that moment, and nobody would ever finish with them.
"""

import os
import threading

opening_source = threading.RLock()
# Held by a client's thread while it works, and never while it waits for the network.
client_working = threading.RLock()


def _hold() -> None:
    opening_source.acquire()  # first, since whoever opens a source waits for the client's thread
    client_working.acquire()


def _release() -> None:
    client_working.release()
    opening_source.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)
