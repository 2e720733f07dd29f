"""Keep compiled code between processes."""

import os
import time
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_VERIFIED_MARKER = ".verified"
_CLOCK_MARGIN = 2  # seconds, for file systems with coarse modification times


def cache_compilations(folder: str | os.PathLike[str] | None = None) -> Path:
    """Turn on JAX's persistent cache for the rest of this process.

    Later processes that call this load what was compiled before. It holds for all JAX code, not
    only jclogit's. The directory is safe to delete, and truncated entries are removed from it.

    Args:
        folder: The cache directory. By default the one that JAX was given, or else `jclogit` in
            `XDG_CACHE_HOME` or `~/.cache`.

    Returns:
        The cache directory.

    Raises:
        PermissionError: If other users can reach into the directory or, for the one that JAX was
            given, write to it. JAX runs what it finds there.
    """
    configured = jax.config.values["jax_compilation_cache_dir"]
    if folder is not None or not configured:
        directory = _get_default_directory() if folder is None else Path(folder).expanduser()
        directory = _prepare_directory(directory, forbidden_mode=0o077)
        jax.config.update("jax_compilation_cache_dir", str(directory))
        compilation_cache.reset_cache()  # or else JAX keeps the directory that it opened first
    elif "://" in configured:  # A bucket has no file modes, and its writes are atomic.
        directory = Path(configured)
    else:
        directory = _prepare_directory(Path(configured), forbidden_mode=0o022)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return directory


def _get_default_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jclogit"


def _prepare_directory(directory: Path, forbidden_mode: int) -> Path:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = directory.resolve()
    status = directory.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & forbidden_mode):
        raise PermissionError(
            f"Other users can use {directory}, and JAX would run code that they put there. Name a "
            "new directory, or empty this one and chmod it to 700."
        )
    with suppress(OSError):  # The cache may be read-only, or another process may be pruning it.
        _remove_truncated_entries(directory)
    return directory


def _remove_truncated_entries(directory: Path) -> None:
    """Check the entries that changed since the last call. JAX never overwrites a damaged one."""
    from jax._src.compilation_cache import decompress_executable  # There is no public reader.

    marker = directory / _VERIFIED_MARKER
    verified_until = marker.stat().st_mtime if marker.exists() else 0
    start = time.time() - _CLOCK_MARGIN
    for entry in directory.glob("*-cache"):
        if entry.is_file() and entry.stat().st_mtime >= verified_until:
            content = entry.read_bytes()
            try:
                decompress_executable(content)
            except Exception:  # Its type depends on the compression library.
                entry.unlink(missing_ok=True)
    marker.touch()
    os.utime(marker, (start, start))
