"""One step of a decoder, as a function that a session of lockstep or onnxruntime repeats."""

import itertools
import json
from dataclasses import dataclass

import numpy as np

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
# More than a session remembers graphs for.
_GROWING_STEPS = 32
_GRAPHS = itertools.count(1)


@dataclass(frozen=True, kw_only=True)
class Step:
    """`new` tokens after `past` ones. With a `capacity`, past and present share one buffer.

    If it `grows`, each run binds a mask of another length, as generating does.
    """

    past: int
    new: int = 1
    capacity: int | None = None
    grows: bool = False

    def __str__(self):
        what = f"a token after {self.past:,}" if self.past else f"a prompt of {self.new}"
        what += ", growing" * self.grows
        return f"{what}, shared buffer of {self.capacity:,}" if self.capacity else what


def feed_for(session, model, step):
    generator, total = np.random.default_rng(0), step.past + step.new
    feed = {
        "input_ids": generator.integers(0, 1000, (1, step.new)),
        "attention_mask": np.ones((1, total), np.int64),
    }
    ports = [x for x in session.get_inputs() if x.name.startswith("past")]
    _, heads, _, size = ports[0].shape
    if not isinstance(size, int):
        settings = json.loads(model.with_name("genai_config.json").read_text())
        size = settings["model"]["decoder"]["head_size"]
    cache = np.zeros((1, heads, step.capacity or step.past, size), _TYPES[ports[0].type])
    cache[:, :, : step.past] = generator.standard_normal((1, heads, step.past, size), np.float32)
    return feed | {port.name: cache.copy() for port in ports}


def run_options(package, graph=-1):
    """onnxruntime records a CUDA graph for each number, and none for -1."""
    if package.__name__ != "onnxruntime":
        return None
    options = package.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options


def repeater(package, session, feed, step, device):
    """A function that takes the step, and its logits. The GPU's tensors all stay on the GPU."""
    results = session.run(None, feed, run_options(package))
    if device == "cpu" and step.capacity is None:
        return lambda: session.run(None, feed), results[0]
    binding, placed = session.io_binding(), package.OrtValue.ortvalue_from_numpy
    values = {name: placed(x, device, 0) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for port, result in zip(session.get_outputs(), results, strict=True):
        past = step.capacity and values.get(port.name.replace("present", "past_key_values"))
        values[port.name] = past or placed(np.full_like(result, np.nan), device, 0)
        binding.bind_ortvalue_output(port.name, values[port.name])

    options = run_options(package, next(_GRAPHS))

    def run():
        session.run_with_iobinding(binding, options)

    for _ in range(3):
        run()
    logits = values["logits"].numpy().copy()
    # Under its graph, onnxruntime keeps one mask of the whole capacity.
    if not step.grows or (options is not None and device == "cuda"):
        return run, logits
    lengths = range(step.past + step.new, step.past + step.new + _GROWING_STEPS)
    masks = itertools.cycle([placed(np.ones((1, n), np.int64), device, 0) for n in lengths])

    def run_next():
        binding.bind_ortvalue_input("attention_mask", next(masks))
        run()

    return run_next, logits
