"""Compiled kernels: C code on the vector types of simd.h, with Cython bindings.

libgomp deadlocks in a forked child if any code in the parent used it. ``import aedfast`` runs this
module, so ``is_forked_child`` is correct regardless of which submodules were loaded before the
fork.
"""

import os
import sys

FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def _has_inherited_libgomp() -> bool:
    """Return whether this process was forked, before this import, with libgomp loaded."""
    try:
        # pathlib would take longer to import than the whole package does.
        with open("/proc/self/stat", "rb") as stat, open("/proc/self/maps", "rb") as maps:  # noqa: PTH123
            flags = int(stat.read().rpartition(b")")[2].split()[6])
            return bool(flags & FORKED_WITHOUT_EXEC) and b"libgomp" in maps.read()
    except OSError:
        return False


def _record_fork() -> None:
    global is_forked_child
    is_forked_child = True


is_forked_child = sys.platform == "linux" and _has_inherited_libgomp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
