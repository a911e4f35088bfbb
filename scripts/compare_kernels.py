"""Shows whether a change alters the generated kernels or the packed weights.

    python scripts/compare_kernels.py record before.json MODEL.onnx ...
    python scripts/compare_kernels.py compare before.json after.json
    python scripts/compare_kernels.py compare ../parent . MODEL.onnx ...

Each side of a comparison is a record or a checkout. Sources are generated but never compiled, so no
target has to be present. The status is 1 if anything differs.
"""

import argparse
import dataclasses
import hashlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

TARGETS = ("avx2", "avx512-vnni", "avx512-bf16", "amx", "neon", "sm_61", "sm_80", "sm_90")
_MOST_SHOWN = 6


def record(checkout, models, targets, precisions, sources):
    """The digests of each case, which is a model with a target and a precision."""
    sys.path.insert(0, str(checkout.resolve() / "src"))
    from lockstep.compiler.frontend.load import load_model

    cases = {}
    for path in models:
        model = load_model(path)
        for name in targets:
            target, supported = _target(name)
            for precision in (x for x in supported if not precisions or x in precisions):
                case = f"{path.parent.name}/{path.stem} {name} {precision}"
                print(case, file=sys.stderr)
                cases[case] = _digests(model, target, precision, sources)
    return cases


def _target(name):
    """With its precisions. It is the same on every machine, with or without Triton."""
    from lockstep.program.target import CPU_PRECISIONS, CPU_TARGETS, PRECISIONS
    from lockstep.tools.targets import named_target

    if name in CPU_TARGETS:
        return CPU_TARGETS[name], CPU_PRECISIONS
    with mock.patch("importlib.metadata.version", return_value="any"):
        return dataclasses.replace(named_target(name), host=CPU_TARGETS["avx2"]), PRECISIONS


def _digests(model, target, precision, sources):
    from lockstep.compiler.codegen.toolchain import Toolchain
    from lockstep.compiler.pipeline import compile_model
    from lockstep.errors import LockstepError, some_of
    from lockstep.program.placement import placement_of
    from lockstep.program.target import Options

    try:
        with mock.patch.multiple(Toolchain, add=lambda *_: None, finish=lambda _: ((), ())):
            compiled = compile_model(model, target, Options(precision), {})
    except LockstepError as error:
        return {"error": str(error)}
    texts = {name: f"{x.settings}\n{x.text}" for name, x in compiled.sources.items()}
    if sources:
        sources.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (sources / name).write_text(text)
    # A function's name ends in the digest of its source.
    program, repeats = compiled.program, Counter()
    weights = hashlib.sha256("".join(x.digest for x in program.weights).encode()).hexdigest()
    digests = {"weights": f"{program.weight_bytes} bytes, {weights[:16]}"}
    for step in placement_of(program, "device"):
        repeats[kernel := f"{step.kind} of {some_of(step.nodes, most=3)}"] += 1
        digests[f"{kernel} #{repeats[kernel]}"] = " ".join(step.functions)
    launched = {name for functions in digests.values() for name in functions.split()}
    return digests | {"plans and helpers": " ".join(sorted(texts.keys() - launched))}


def differences(before, after):
    """The lines that name what differs between two records."""
    for case in dict.fromkeys([*before, *after]):
        if case not in before or case not in after:
            yield f"{case}: only {'before' if case in before else 'after'}"
            continue
        old, new = before[case], after[case]
        if ("error" in old) != ("error" in new):
            yield f"{case}: fails {'before' if 'error' in old else 'after'}: {(old | new)['error']}"
            continue
        changed = [x for x in dict.fromkeys([*old, *new]) if old.get(x) != new.get(x)]
        if changed:
            yield f"{case}: {len(changed)} of {len(old | new)} differ"
        for item in changed[:_MOST_SHOWN]:
            yield f"    {item}: {old.get(item, 'absent')} -> {new.get(item, 'absent')}"


def _side(path, arguments):
    """A checkout is recorded in a process of its own, which imports that lockstep."""
    if not path.is_dir():
        return json.loads(path.read_text())
    if not arguments.models:
        sys.exit(f"Name the models that the checkout {path} is to compile.")
    options = ["--targets", *arguments.targets, "--precisions", *arguments.precisions]
    options += ["--sources", arguments.sources] if arguments.sources else []
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "record.json"
        command = [__file__, "record", output, *arguments.models, "--checkout", path, *options]
        subprocess.run([sys.executable, *command], check=True)
        return json.loads(output.read_text())


def _parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("output", type=Path)
    recording.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    for command, count in ((recording, "+"), (comparing, "*")):
        command.add_argument("models", type=Path, nargs=count)
        command.add_argument("--targets", nargs="+", default=TARGETS)
        command.add_argument("--precisions", nargs="*", default=(), help="all, unless given")
        command.add_argument("--sources", type=Path, help="a folder for each function's source")
    return parser


def main():
    arguments = _parser().parse_args()
    if arguments.command == "record":
        chosen = arguments.models, arguments.targets, arguments.precisions
        cases = record(arguments.checkout, *chosen, arguments.sources)
        arguments.output.write_text(json.dumps(cases, indent=1))
        return 0
    before, after = _side(arguments.before, arguments), _side(arguments.after, arguments)
    lines = list(differences(before, after))
    print("\n".join(lines) or f"All {len(before)} cases are the same.")
    return int(bool(lines))


if __name__ == "__main__":
    sys.exit(main())
