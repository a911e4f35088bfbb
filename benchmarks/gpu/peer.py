"""PyTorch on the GPU: exact results, and `torch.compile` at its best."""

import copy

import torch

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp64": torch.float64}


def _on_gpu(network, feed, precision):
    dtype = _TYPES.get(precision, torch.float32)
    module = copy.deepcopy(network.module).to("cuda", dtype, memory_format=torch.channels_last)
    inputs = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    if "images" in inputs:
        inputs["images"] = inputs["images"].to(memory_format=torch.channels_last)
    return module, list(inputs.values())


@torch.no_grad()
def exact_outputs(network, feed):
    module, inputs = _on_gpu(network, feed, "fp64")
    outputs = [output.cpu().numpy() for output in module(*inputs)]
    del module, inputs
    torch.cuda.empty_cache()
    return outputs


@torch.no_grad()
def compiled_run(network, feed, precision, gpu_lock):
    """A function that replays the compiled graph and waits, and the outputs that it gives."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    module, inputs = _on_gpu(network, feed, precision)
    with gpu_lock:
        # cuDNN times its kernels now, while no other trial does, and remembers the fastest.
        module(*inputs)
        torch.cuda.synchronize()
    torch.cuda.empty_cache()
    compiled = torch.compile(module, dynamic=False)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch._inductor.config.patch(freezing=True), torch.cuda.stream(stream):
        for _ in range(3):
            compiled(*inputs)
        with torch.cuda.graph(graph, stream=stream):
            outputs = compiled(*inputs)
    current = torch.cuda.current_stream()

    def replay(kept_alive=(compiled, inputs)):
        graph.replay()
        current.synchronize()

    replay()
    return replay, [output.float().cpu().numpy() for output in outputs]
