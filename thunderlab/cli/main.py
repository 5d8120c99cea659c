"""Parses the command line, and turns bad input into a message and an exit code."""

from __future__ import annotations

import argparse
import io
import sys
import traceback
from collections.abc import Sequence

from thunderlab.cli import reports
from thunderlab.cli.outputs import Outputs
from thunderlab.cli.run import ScriptRun
from thunderlab.cli.script import Script
from thunderlab.recording.options import add_options, options_from

BAD_INPUT = 2  # as for argparse's own errors


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "thunderlab", description="A JIT compiler for PyTorch that you can see into."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, more: str) -> argparse.ArgumentParser:
        description = f"{summary.capitalize()}. {more}"
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False)

    run = command(
        "run",
        "run an unedited script, compiled and recorded",
        "It behaves as under python, and the summary goes to standard error.",
    )
    run.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    run.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="a .json report or an .html page; repeat it for both "
        "(default: a new file, SCRIPT.thunderlab.json)",
    )
    run.add_argument(
        "--steps",
        type=_count,
        metavar="N",
        help="write the report after N steps; the script goes on, compiled",
    )
    add_options(run, words_in_a_list=1)
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m")
    run.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    view = command(
        "view", "open reports or profiles in the browser", "The ranks of one run open together."
    )
    view.add_argument("files", nargs="+", metavar="FILE")
    view.add_argument(
        "-o", "--output", metavar="PAGE.html", help="write the page, and open nothing"
    )

    compare = command(
        "compare",
        "say whether the second run is slower than the first",
        f"The exit code is {reports.SLOWER} if it is slower beyond noise, 0 if not, and "
        f"{BAD_INPUT} if the two cannot be read or compared.",
    )
    compare.add_argument("before", metavar="BEFORE.json")
    compare.add_argument("after", metavar="AFTER.json")
    return parser


def _prepared_run(given: argparse.Namespace) -> ScriptRun:
    words = given.program[1:] if given.program[:1] == ["--"] else given.program
    if not words:
        raise ValueError("name a script to run, or a module after -m")
    script = Script(words[0], words[1:], is_module=given.is_module)
    outputs = Outputs(given.output, script.name, inputs=words)
    return ScriptRun(script, outputs, options_from(given), given.catch_nan, given.steps)


def _answer(given: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A CI job's locale may have no "µ".
    if given.command == "view":
        return reports.view(given.files, given.output)
    return reports.compare(given.before, given.after)


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        if given.command != "run":
            return _answer(given)
        run = _prepared_run(given)
    except (ValueError, OSError) as error:
        reason = str(error)
        if isinstance(error, OSError) and error.filename:
            reason = f"{error.filename}: {error.strerror}"
        print(f"thunderlab {given.command}: {reason}", file=sys.stderr)
        return BAD_INPUT
    except Exception:  # Python would exit with 1, which `compare` keeps for a slowdown.
        traceback.print_exc()
        return BAD_INPUT
    run.execute()
    return 0
