"""Run accuracy protocols and print one table. With no PROTOCOL, run all but the optional ones."""

import argparse
import ast
import json
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import aedfast
from benchmarks.accuracy import ALL_PROTOCOLS, OPTIONAL_PROTOCOLS
from benchmarks.accuracy.runner import format_results, run_protocol
from benchmarks.data import MissingDataError


def parse_option(text):
    """Parse NAME=VALUE. VALUE is a Python literal, or else a string."""
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except ValueError, SyntaxError:
        return name, value


def build_parser():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "protocols",
        nargs="*",
        choices=ALL_PROTOCOLS,
        metavar="PROTOCOL",
        help=", ".join(ALL_PROTOCOLS),
    )
    parser.add_argument("--quick", action="store_true", help="use less data and one split per seed")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="run seeds 0 to N - 1")
    parser.add_argument(
        "--set",
        type=parse_option,
        action="append",
        default=[],
        dest="options",
        metavar="NAME=VALUE",
        help="a Detector parameter, such as n_threads=1 or fmax=4000; may be repeated",
    )
    parser.add_argument("--jsonl", type=Path, metavar="FILE", help="append a JSON line per run")
    return parser


def main():
    arguments = build_parser().parse_args()
    options, results = dict(arguments.options), []
    names = arguments.protocols or [
        name for name in ALL_PROTOCOLS if name not in OPTIONAL_PROTOCOLS
    ]
    for name, seed in product(names, range(arguments.seeds)):
        # The cache key ignores source changes, so cached frames must not outlive a run.
        with tempfile.TemporaryDirectory() as cache:
            parameters = {"cache": cache, "random_state": seed} | options
            metrics = run_protocol(name, partial(aedfast.Detector, **parameters), arguments.quick)
        result = {
            "protocol": name,
            "seed": parameters["random_state"],
            "quick": arguments.quick,
            "options": options,
            "metrics": metrics,
        }
        results.append(result)
        print(f"{name}, seed {seed}: {metrics['cpu_seconds']:.1f} CPU-seconds", file=sys.stderr)
        if arguments.jsonl:
            with arguments.jsonl.open("a") as file:
                print(json.dumps(result), file=file)
    print(format_results(results))


if __name__ == "__main__":
    try:
        main()
    except MissingDataError as error:
        sys.exit(str(error))
