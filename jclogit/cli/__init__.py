"""The command line: `jclogit fit FILE "FORMULA"`."""

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import jclogit
from jclogit.errors import JclogitWarning

_EXIT_USAGE_ERROR = 2
_EXIT_NOT_CONVERGED = 3
_EXIT_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_USAGE_ERROR, f"jclogit: error: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jclogit", description=jclogit.__doc__)
    parser.add_argument("--version", action="version", version=jclogit.__version__)
    fit = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "fit",
        help="fit a model to a file",
        epilog="A formula is evaluated as Python code: use only one that you trust.",
        argument_default=argparse.SUPPRESS,
    )
    fit.add_argument("file", type=Path, help="text, Parquet, Excel, R, Stata, SPSS or SAS data")
    fit.add_argument("formula", help="as in 'case ~ exposure + strata(matched_set)'")
    add = fit.add_argument_group("files").add_argument
    add("-o", "--output", type=Path, help="write here, in the format of its suffix")
    add(
        "--format",
        choices=["text", "csv", "tsv", "json", "xlsx"],
        help="text is the summary; the others are tables",
    )
    add("--alpha", type=float, help="0.05, the default, for 95%% intervals")
    add("--intervals", choices=["wald", "profile"])
    add(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark of a text file: . or ,",
    )
    add(
        "--thousands",
        choices=list(",. '"),
        metavar="MARK",
        help="the mark between groups of digits",
    )
    add(
        "--missing",
        action="append",
        metavar="TEXT",
        help="a missing value, in place of NA and its like; may be repeated",
    )
    add("--sheet", help="a sheet of a workbook, or a data frame of an .RData file")
    add("--encoding", help="of a text file, if not UTF-8, or of R, SPSS or SAS data")
    add("--no-cache", action="store_true", help="do not keep compiled code between runs")
    add = fit.add_argument_group("the options of jclogit.clogit").add_argument
    add("--subset", metavar="CONDITION", help="the rows to fit, as in 'age > 40'")
    for name in ("trials", "offset", "freq-weights", "sampling-weights", "cluster"):
        add(f"--{name}", metavar="COLUMN")
    for name in ("counts", "overdispersion", "firth", "crossed-clusters"):
        add(f"--{name}", action="store_true")
    add("--cov-type", choices=["nonrobust", "robust", "CR1"])
    add("--points", type=int, help="for random slopes; 1 is Laplace's approximation")
    add("--optimizer", choices=["newton", "lbfgs"])
    add("--start", type=float, nargs="+", metavar="COEF")
    add("--tol", type=float)
    add("--max-iter", type=int)
    add("--method", choices=["auto", "recursion"])
    add("--batch-size", type=int)
    add("--dtype", choices=["float64", "float32"])
    add("--devices", help="all, cpu, gpu or tpu")
    add("--progress", action=argparse.BooleanOptionalAction)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        with _exit_on_interrupt():
            options = vars(_parser().parse_args(arguments))
            from jclogit.cli.command import run_fit
        with warnings.catch_warnings():
            warnings.simplefilter("always", JclogitWarning)
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            return 0 if run_fit(**options) else _EXIT_NOT_CONVERGED
    except (ValueError, TypeError, OSError, LookupError, ImportError, MemoryError) as error:
        _print_message("error", error)
        return _EXIT_USAGE_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED


@contextmanager
def _exit_on_interrupt() -> Iterator[None]:
    """Exit at once on Ctrl-C. An extension module would turn it into an ImportError, or crash."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(_EXIT_INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _print_message(kind: str, message: object) -> None:
    print(f"jclogit: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
