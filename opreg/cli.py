"""The `opreg` command."""

import argparse
from collections.abc import Sequence

import opreg
from opreg import catalog, report
from opreg.bench import command as bench
from opreg.preference import current, request_for


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opreg", description=opreg.__doc__)
    parser.add_argument("--version", action="version", version=f"opreg {opreg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    reporting = commands.add_parser("report", help="show the machine, its backends and the ops")
    reporting.set_defaults(run=lambda options: report.run())
    timing = commands.add_parser("bench", help="verify and time each backend beside eager torch and a copy")
    bench.add_arguments(timing)
    timing.set_defaults(run=bench.run)
    options = parser.parse_args(argv)
    try:
        request_for(catalog.public_names()[0], current())  # refuses a bad OPREG_ variable
        return options.run(options)
    except ValueError as error:
        parser.exit(2, f"opreg: {error}\n")
