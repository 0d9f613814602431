"""glibc's allocator, set up for training on a CPU.

By default it hands each large block back to the system, and every step then faults its pages in again, which costs
about a quarter of the speed. Told to keep them, it grows without end: the splinters that aligning a tensor leaves
stay in its per-thread cache, and keep freed blocks from merging. That cache can only be turned off at start-up.
"""

import ctypes
import os
import platform
import sys

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_NO_CACHES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def restart_without_caches() -> None:
    """Replace this process with the same command. Tunables that the user has set are left alone."""
    if _GLIBC and "GLIBC_TUNABLES" not in os.environ:
        environment = {**os.environ, "GLIBC_TUNABLES": f"{_NO_CACHES}:{_HUGE_PAGES}"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def keep_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        if _NO_CACHES in os.environ.get("GLIBC_TUNABLES", ""):
            _GLIBC.mallopt(_M_MMAP_MAX, 0)
        else:  # the largest blocks are the ones that would pile up
            _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)


def release_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
