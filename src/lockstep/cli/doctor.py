"""The `doctor` command."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import lockstep
from lockstep.cli import options
from lockstep.cli.commands import FAULT_FOUND
from lockstep.cli.operators import OperatorFile
from lockstep.cli.terminal import print_json, print_table, say
from lockstep.errors import InvalidArgument
from lockstep.program.shapes import parse_shapes
from lockstep.runtime.cuda.card import spell_capability
from lockstep.runtime.cuda.driver import spell_version
from lockstep.tools.hub import locate_model
from lockstep.tools.inputs.reading import read_saved
from lockstep.tools.trtexec.plans import refuse_tensorrt_plan

if TYPE_CHECKING:
    from lockstep.tools.doctor.environment import Cuda, Environment, Trial


def doctor(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A model or engine to try on each device.")
    ] = None,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    seconds: Annotated[
        float, Option(min=1, max=86_400, help="How long each probe may take.")
    ] = 120.0,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Check the CPU, GPUs, onnxruntime and TensorRT, and give fixes."""
    from lockstep.tools.doctor import ModelRequest, diagnose, examine
    from lockstep.tools.doctor.environment import PROBLEM

    request = None
    if model is not None:
        if inputs is not None:
            read_saved(inputs)  # A bad file is the caller's mistake, and no finding.
        given = None if shapes is None else parse_shapes(shapes)
        request = ModelRequest(locate_model(model), inputs, given)
        refuse_tensorrt_plan(request.path)
    elif inputs is not None or shapes is not None:
        raise InvalidArgument("--inputs and --shapes describe a model's feed. Name the MODEL too.")
    environment = examine(request, seconds)
    findings = diagnose(environment)
    problems = sum(finding.level == PROBLEM for finding in findings)
    if as_json:
        described = dataclasses.asdict(environment)
        for gpu, fields in zip(environment.cuda.gpus, described["cuda"]["gpus"], strict=True):
            fields["tiers"] = environment.cuda.tiers(gpu)
        print_json({"lockstep": lockstep.__version__}, described, {"findings": findings})
    else:
        print_table(["lockstep", lockstep.__version__], list(_inventory(environment)))
        say("")
        rows = [_trial_row("test network", x) for x in environment.kernel_trials]
        rows += [_trial_row(str(model), x) for x in environment.model_trials]
        print_table(["tried", "device", "kernels", "result"], rows)
        for finding in findings:
            say("", f"{finding.level}: {finding.message}", f"  fix: {finding.fix}")
        say("", f"{problems} problem(s) found." if problems else "No problem found.")
    if problems:
        raise typer.Exit(FAULT_FOUND)


def _inventory(environment: "Environment") -> Iterator[list[str]]:
    cpu, onnxruntime, tensorrt = environment.cpu, environment.onnxruntime, environment.tensorrt
    yield ["CPU", f"{cpu.name}, {cpu.threads} core(s), kernels: {cpu.target or 'none'}"]
    yield ["vector features", " ".join(cpu.features) or "none"]
    yield from _cuda_inventory(environment.cuda)
    if (native := environment.native) is not None:
        works = native.compiler and native.has_libpython and not native.failure
        yield ["native library", f"starts, with {native.libpython}" if works else "does not start"]
    if onnxruntime is None:
        yield ["onnxruntime", "not installed"]
    else:
        parts = {"": onnxruntime.version, "CUDA ": onnxruntime.cuda, "cuDNN ": onnxruntime.cudnn}
        working = [x.name for x in onnxruntime.trials if x.used == x.name and not x.failure]
        versions = [f"{name}{version}" for name, version in parts.items() if version]
        yield ["onnxruntime", ", ".join([*versions, f"runs on: {' '.join(working) or 'nothing'}"])]
    if tensorrt is None:
        yield ["TensorRT", "not installed"]
    else:
        untried = "fails" if tensorrt.failure else "no engine was built"
        state = "builds an engine" if tensorrt.has_built else untried
        yield ["TensorRT", f"{tensorrt.version or 'unknown version'}, {state}"]


def _cuda_inventory(cuda: "Cuda") -> Iterator[list[str]]:
    parts = [cuda.release, cuda.version and f"for CUDA {spell_version(cuda.version)}"]
    yield ["NVIDIA driver", ", ".join(x for x in parts if x) or "none"]
    for gpu in cuda.gpus:
        tier = (cuda.tiers(gpu) or ["none"])[-1]
        yield [
            f"GPU {gpu.ordinal}",
            f"{gpu.name}, compute capability {spell_capability(gpu.capability)}, "
            f"{gpu.memory / (1 << 30):.1f} GiB, kernels: {tier}",
        ]
    yield ["Triton", cuda.triton or "not installed"]


def _trial_row(subject: str, trial: "Trial") -> list[str]:
    result = "loads and runs" if trial.error is None else f"runs, relative error {trial.error:.1e}"
    return [
        subject,
        trial.device,
        trial.kernels,
        f"does not {trial.stage}" if trial.failure else result,
    ]
