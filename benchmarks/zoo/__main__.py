"""Lists the models, or writes NAME.onnx and one NAME.CASE.npz for each input case."""

import argparse
import os
import sys

from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from benchmarks.zoo.cache import Cache
from benchmarks.zoo.models import MODELS


def get(cache: Cache, name: str, force: bool) -> bool:
    try:
        path = cache.build(MODELS[name], force)
        print(f"{path}  ({', '.join(cache.write_inputs(MODELS[name]))})", flush=True)
    except ModuleNotFoundError as error:
        advice = "Install the file of requirements in benchmarks/zoo that is for this model."
        print(f"{name} needs {error.name}. {advice}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("command", choices=["list", "get"])
    add_model_arguments(parser, default=[])
    parser.add_argument("--force", action="store_true", help="rebuild models that are there")
    arguments = parser.parse_intermixed_args()
    cache, names = chosen_models(parser, arguments, must_exist=False)
    if arguments.command == "list":
        for name in names or MODELS:
            print(f"{name:16}{'built' if cache.has(name) else '-':7}{MODELS[name].about}")
        return 0
    if not names:
        parser.error("get needs model names, or 'all'")
    os.environ.setdefault("USE_TORCH", "1")  # Keeps transformers from importing TensorFlow.
    built = [get(cache, name, arguments.force) for name in names]
    return 0 if all(built) else 1


if __name__ == "__main__":
    sys.exit(main())
