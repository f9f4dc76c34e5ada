"""The command line: `megatron-logfix explain LOG... [--json] [--plot FILE] [--follow]`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
import time
from contextlib import ExitStack, suppress
from typing import Sequence

from .diagnosis import Diagnosis
from .follow import follow
from .reading.reader import Reader
from .reading.sources import Source, Unreadable
from .report import plain, render

PLOT_FORMATS = (".png", ".svg", ".pdf")
PROGRESS_SECONDS = 0.5


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    try:
        return _explain(args)
    except Unreadable as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python would exit with 1, on which a job script cancels the run
        sys.excepthook(*sys.exc_info())
        return _fail("this is a bug in explain, and says nothing about the run")


def _explain(args: argparse.Namespace) -> int:
    with ExitStack() as stack:
        diagnosis = _diagnose(args.logs, args.follow, stack)
        answer = diagnosis.as_dict()
    _print(json.dumps(answer, indent=2) if args.json else render(answer))
    if args.plot:
        from .plot import draw

        try:
            draw(diagnosis, answer, args.plot)
        except OSError as error:
            return _fail(f"cannot write {args.plot}: {error.strerror}")
    return diagnosis.exit_code


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="megatron-logfix", description="Truthful training logs.")
    explain = parser.add_subparsers(dest="command", required=True).add_parser(
        "explain",
        help="say whether a training log is normal",
        description="Say whether a training log is normal, and if not, from which step and what to do.",
        epilog="exit status: 0 fine, 1 broken, 2 unreadable input, 3 the log cannot tell",
    )
    explain.add_argument(
        "logs", nargs="+", metavar="LOG", help="files, oldest first; may be .gz; - is standard input"
    )
    explain.add_argument("--json", action="store_true", help="print the answer as JSON")
    explain.add_argument("--plot", metavar="FILE", help="draw the run to a .png, .svg or .pdf file")
    explain.add_argument(
        "--follow", action="store_true", help="watch the last LOG; exit 1 once the run is certainly dead"
    )
    args = parser.parse_args(argv)
    if args.plot is not None:  # checked now, and not after hours of --follow
        if not args.plot.lower().endswith(PLOT_FORMATS):
            explain.error(f"--plot takes a file that ends in {', '.join(PLOT_FORMATS)}")
        if not os.path.isdir(os.path.dirname(args.plot) or "."):
            explain.error(f"--plot: there is no folder {plain(os.path.dirname(args.plot))}")
        if importlib.util.find_spec("matplotlib") is None:
            explain.error("--plot needs matplotlib: pip install matplotlib")
    return args


def _diagnose(paths: list[str], following: bool, stack: ExitStack) -> Diagnosis:
    sources = [Source(path, stack) for path in paths]
    reader = Reader()
    for source in sources[:-1] if following else sources:
        _read(reader, source)
    if following:
        return follow(reader, sources[-1], stack)
    reader.finish()
    return Diagnosis(reader)


def _read(reader: Reader, source: Source) -> None:
    """Read to the end, with progress on a terminal once it takes a while."""
    due, shown = time.monotonic() + PROGRESS_SECONDS, ""
    try:
        for block in source.blocks():
            reader.feed(source, block)
            if time.monotonic() >= due and sys.stderr.isatty():
                fraction = source.fraction_read()
                shown = f"reading: {source.offset / 1e6:,.0f} MB" + (f" ({fraction:.0%})" if fraction else "")
                print(f"\r{shown}", end="", file=sys.stderr, flush=True)
                due = time.monotonic() + PROGRESS_SECONDS
    finally:
        if shown:
            print("\r" + " " * len(shown), end="\r", file=sys.stderr, flush=True)
    if source.cut_short:
        print(
            f"warning: {plain(source.name)} is an unfinished gzip file; read as far as it goes",
            file=sys.stderr,
        )


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(BrokenPipeError):  # as with `| head -1`; the exit status is still the verdict's
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _fail(message: str) -> int:
    print(f"megatron-logfix: {plain(message)}", file=sys.stderr)
    return 2
