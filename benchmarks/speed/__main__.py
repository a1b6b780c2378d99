"""Measure speed and memory, and print Markdown tables."""

import argparse
import pkgutil
import sys
from importlib import import_module

from benchmarks import speed
from benchmarks.data import MissingDataError


def main():
    modules = pkgutil.iter_modules(speed.__path__)
    topics = [module.name for module in modules if not module.name.startswith("_")]
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("topic", choices=topics, metavar="TOPIC", help=", ".join(topics))
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="default: all of the topic's")
    arguments = parser.parse_args()
    tables = import_module(f"{speed.__name__}.{arguments.topic}").TABLES
    for name in arguments.tables:
        if name not in tables:
            parser.error(f"TABLE must be one of {', '.join(tables)}, got {name!r}")
    for name in arguments.tables or tables:
        print(tables[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except MissingDataError as error:
        sys.exit(str(error))
