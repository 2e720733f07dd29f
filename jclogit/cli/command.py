"""Run `jclogit fit`: read the file, fit the model and write the result."""

import sys
from pathlib import Path
from typing import Any

import jax

from jclogit.aliases import Interval
from jclogit.caching import cache_compilations
from jclogit.checks import significance
from jclogit.cli import export
from jclogit.cli.cells import CellFormat
from jclogit.cli.files import read_file
from jclogit.cli.grid import Request
from jclogit.errors import JclogitWarning, warn
from jclogit.fitting import clogit


def run_fit(
    file: Path,
    formula: str,
    output: Path | None = None,
    format: str | None = None,
    alpha: float = 0.05,
    intervals: Interval | None = None,
    sheet: str | None = None,
    no_cache: bool = False,
    decimal: str | None = None,
    thousands: str | None = None,
    missing: list[str] | None = None,
    encoding: str | None = None,
    **options: Any,
) -> bool:
    """Take the parsed command line, and return whether the fit converged."""
    significance(alpha)
    if output is not None and not output.resolve().parent.is_dir():
        raise ValueError(f"There is no directory {output.parent} to write to.")
    if output is not None and output.exists() and file.exists() and output.samefile(file):
        raise ValueError("The output would overwrite the data.")
    format = export.choose_format(output, format)
    if thousands == (decimal or "."):
        raise ValueError("--thousands must differ from the decimal mark: pass --decimal too.")
    _configure_cache(is_enabled=not no_cache)
    numeric_options = ("trials", "offset", "freq_weights", "sampling_weights")
    numbers = tuple(options[name] for name in numeric_options if name in options)
    request = Request(formula, options.get("subset"), options.get("cluster"), numbers)
    cell_format = CellFormat(
        decimal=decimal, thousands=thousands, missing=missing, encoding=encoding
    )
    result = clogit(formula, read_file(file, request, cell_format, sheet), context={}, **options)
    content = export.render(result, format, alpha, intervals)
    if output is None:
        sys.stdout.write(str(content))
    else:
        export.write_atomically(output, content)
    return result.converged


def _configure_cache(is_enabled: bool) -> None:
    """Use a private cache directory or none, whatever JAX_COMPILATION_CACHE_DIR says."""
    if is_enabled:
        try:
            cache_compilations()
            return
        except (OSError, RuntimeError) as error:  # the latter if there is no home directory
            if jax.config.values["jax_compilation_cache_dir"]:
                warn(f"Compiled code is not cached. {error}", JclogitWarning)
    jax.config.update("jax_compilation_cache_dir", None)
