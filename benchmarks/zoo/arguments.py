"""The command-line arguments with which every script chooses its models."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarks.zoo.cache import DEFAULT_CACHE, Cache
from benchmarks.zoo.models import GROUPS, MODELS


def add_model_arguments(parser: ArgumentParser, default: list[str]) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        default=default,
        help="models, all (the fourteen) or detectors",
    )
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="default: %(default)s")


def chosen_models(
    parser: ArgumentParser, arguments: Namespace, *, must_exist: bool = True
) -> tuple[Cache, list[str]]:
    cache = Cache(arguments.cache.expanduser().absolute())
    names = [name for given in arguments.names for name in GROUPS.get(given, [given])]
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    if must_exist and (missing := [name for name in names if not cache.has(name)]):
        parser.error(f"not built yet: run `python -m benchmarks.zoo get {' '.join(missing)}`")
    return cache, names
