"""Models exported from PyTorch, which is imported only when one is built."""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.zoo.cache import Cache, PackageFile, seeded
from benchmarks.zoo.cases import GPT2, GPT2_KV
from benchmarks.zoo.downloads import hub_file
from benchmarks.zoo.material import IMAGENET, nchw, photos

Axes = Mapping[str, Mapping[int, str]]


def load_module(source: bytes | str, name: str) -> types.ModuleType:
    """Run one source file (a network definition) without importing its package."""
    module = types.ModuleType(name)
    exec(compile(source, name, "exec"), module.__dict__)
    return module


def export_torch(
    net: Any,
    call: Callable[..., Any],
    example: Mapping[str, Any],
    outputs: Sequence[str],
    axes: Axes,
    out: Path,
    *,
    opset: int,
    dynamo: bool = False,
    external_data: bool = False,
) -> None:
    """Export `call(net, *example.values())`. `axes` names the dynamic axes of each tensor."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.m = net

        def forward(self, *args: Any) -> Any:
            return call(self.m, *args)

    options: dict[str, Any] = {"dynamic_axes": axes}
    if dynamo:
        shapes = (tuple(dict(axes[name]) for name in example),)
        options = {"dynamic_shapes": shapes, "external_data": external_data, "verbose": False}
    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(),
            tuple(example.values()),
            str(out),
            input_names=list(example),
            output_names=list(outputs),
            opset_version=opset,
            dynamo=dynamo,
            **options,
        )


BATCH = {0: "batch"}
IMAGE = {0: "batch", 2: "height", 3: "width"}
TEXT = {0: "batch", 1: "sequence"}


def build_resnet50(cache: Cache, out: Path) -> None:
    import torch
    from transformers import ResNetForImageClassification

    net = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    example = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    axes = {"pixel_values": IMAGE, "logits": BATCH}
    export_torch(net, lambda m, x: m(x).logits, example, ["logits"], axes, out, opset=13)


def build_bert(cache: Cache, out: Path) -> None:
    import torch
    from transformers import BertModel

    net = BertModel.from_pretrained("google-bert/bert-base-uncased", attn_implementation="eager")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    example = {name: torch.ones(2, 16, dtype=torch.long) for name in names}
    outputs = ["last_hidden_state", "pooler_output"]
    axes = dict.fromkeys([*names, "last_hidden_state"], TEXT) | {"pooler_output": BATCH}
    export_torch(net, lambda m, *x: m(*x).to_tuple(), example, outputs, axes, out, opset=17)


def build_vit(cache: Cache, out: Path) -> None:
    import torch
    from transformers import ViTForImageClassification

    net = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    example, axes = {"pixel_values": torch.zeros(2, 3, 224, 224)}, {"pixel_values": BATCH}
    how: dict[str, Any] = {"opset": 20, "dynamo": True, "external_data": True}
    export_torch(net, lambda m, x: m(x).logits, example, ["logits"], axes, out, **how)


def load_detr() -> Any:
    """The published weights on transformers' own ResNet, so that timm is not needed."""
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    repo = "facebook/detr-resnet-50"
    config = DetrConfig.from_pretrained(repo)
    config.use_timm_backbone = config.use_pretrained_backbone = False
    config.backbone = config.backbone_kwargs = None
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    kinds = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    renames: dict[str, Callable[[re.Match[str]], str]] = {
        r"(?<=model\.)(conv|bn)1": lambda m: f"embedder.embedder.{kinds[m[1]]}",
        r"(conv|bn)(\d)": lambda m: f"layer.{int(m[2]) - 1}.{kinds[m[1]]}",
        r"downsample\.(\d)": lambda m: f"shortcut.{kinds[m[1]]}",
        r"layer(\d)": lambda m: f"encoder.stages.{int(m[1]) - 1}.layers",
    }
    weights = {}
    for key, value in load_file(hub_file(repo, "model.safetensors")).items():
        if ".backbone." in key:
            for pattern, replacement in renames.items():
                key = re.sub(pattern, replacement, key)
        weights[key] = value
    net = DetrForObjectDetection(config)
    net.load_state_dict(weights)
    return net.eval()


def build_detr(cache: Cache, out: Path) -> None:
    import torch

    example, outputs = {"pixel_values": torch.zeros(2, 3, 320, 416)}, ["logits", "pred_boxes"]
    axes = {"pixel_values": IMAGE, "logits": BATCH, "pred_boxes": BATCH}
    export_torch(load_detr(), lambda m, x: m(x)[:2], example, outputs, axes, out, opset=12)


def build_gpt2(cache: Cache, out: Path) -> None:
    import torch
    from transformers import DynamicCache, GPT2LMHeadModel

    def step(net: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        kv = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = net(ids, past_key_values=kv, attention_mask=mask, position_ids=positions).logits
        return logits, *(x for layer in kv.layers for x in (layer.keys, layer.values))

    past = {f"past_key_values.{kv}": torch.zeros(2, 12, 5, 64) for kv in GPT2_KV}
    lengths = {"input_ids": 3, "attention_mask": 8, "position_ids": 3}
    example = {name: torch.ones(2, n, dtype=torch.long) for name, n in lengths.items()} | past
    axes = {"input_ids": TEXT, "attention_mask": {0: "batch", 1: "total"}, "position_ids": TEXT}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    outputs = ["logits", *(f"present.{kv}" for kv in GPT2_KV)]
    net = GPT2LMHeadModel.from_pretrained(GPT2)
    export_torch(net, step, example, outputs, axes, out, opset=18, dynamo=True)


def calibrate(net: Any, run: Callable[[], object]) -> None:
    """Gives random norms the statistics of one `run`, so that activations stay healthy."""
    import torch

    net.eval()
    for layer in net.modules():
        if "Norm" in type(layer).__name__ and hasattr(layer, "weight"):
            layer.train().momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.5, 1.0)
            torch.nn.init.normal_(layer.bias, 0.2, 0.2)
    with torch.no_grad():
        run()
    net.eval()


def build_osnet(cache: Cache, out: Path) -> None:
    import torch

    source = PackageFile(
        "torchreid==0.2.5", "torchreid-0.2.5/torchreid/reid/models/osnet.py", "c7c1c29187d6330f"
    )
    torch.manual_seed(0)
    net = load_module(cache.read(source), "osnet").osnet_ibn_x1_0(pretrained=False)
    images = torch.from_numpy(nchw(photos(cache, seeded("osnet"), 16, 256, 128), IMAGENET))
    calibrate(net, lambda: net(images))
    example, axes = {"images": images[:2]}, {"images": BATCH, "output": BATCH}
    export_torch(net, lambda m, x: m(x), example, ["output"], axes, out, opset=12)
