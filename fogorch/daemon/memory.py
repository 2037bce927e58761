"""The C library's heap, for processes through which large arrays pass again and again."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_freed_memory(*, in_all_threads: bool = False) -> None:
    """Keeps freed pages, which would otherwise go back to the kernel and be faulted in a moment later.

    With `in_all_threads`, what one thread has freed serves the others, which lowers the peak.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # Only glibc has it.
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_TRIM_THRESHOLD, 128 * 2**20)
        if in_all_threads:
            mallopt(_ARENA_MAX, 1)
