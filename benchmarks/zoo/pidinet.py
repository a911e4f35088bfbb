"""An edge detector of pixel-difference convolutions, with the widths and depths of PiDiNet.

Its kernels are computed from the weights in the graph. PyTorch exports the assignments to a part
of a tensor that this takes as ScatterND.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.zoo.cache import Cache
from benchmarks.zoo.torch_exports import IMAGE, export_torch

# Places in a flat kernel of 3 by 3: around the center, and each one's neighbour on that ring.
_RING, _NEXT_ON_RING = [0, 1, 2, 3, 5, 6, 7, 8], [3, 0, 1, 6, 2, 7, 8, 5]
# The same directions in a flat kernel of 5 by 5, at the distances 1 and 2.
_INNER, _OUTER = [6, 7, 8, 11, 13, 16, 17, 18], [0, 2, 4, 10, 14, 20, 22, 24]
_WIDTHS, _BLOCKS_IN_A_STAGE, _SIDE_WIDTH = (60, 120, 240, 240), 4, 24


def _kernel(weights: Any, kind: int) -> Any:
    """Differences from the center, along the ring or along the radius, or none."""
    flat = weights.flatten(2)
    if kind == 2:
        wide = flat.new_zeros(*flat.shape[:2], 25)
        wide[:, :, _OUTER], wide[:, :, _INNER] = flat[:, :, _RING], -flat[:, :, _RING]
        return wide.reshape(*flat.shape[:2], 5, 5)
    changed = flat.clone()
    if kind == 0:
        changed[:, :, 4] = flat[:, :, 4] - flat.sum(2)
    elif kind == 1:
        changed[:, :, _RING] = flat[:, :, _RING] - flat[:, :, _NEXT_ON_RING]
    return changed.reshape(weights.shape)


def _layers() -> Any:
    from torch import nn

    def stage(given: int, width: int) -> Any:
        blocks = [
            nn.ModuleList([nn.Conv2d(width, width, 3, groups=width), nn.Conv2d(width, width, 1)])
            for _ in range(_BLOCKS_IN_A_STAGE)
        ]
        dilated = [nn.Conv2d(_SIDE_WIDTH, _SIDE_WIDTH, 3, 1, x, x) for x in (5, 7, 9, 11)]
        gate = nn.Conv2d(_SIDE_WIDTH, 4, 1), nn.Conv2d(4, 1, 3, padding=1), nn.Sigmoid()
        entry = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(given, width, 1))
        return nn.ModuleDict(
            {
                "entry": nn.Conv2d(3, width, 3, padding=1) if given == 3 else entry,
                "blocks": nn.ModuleList(blocks),
                "narrow": nn.Conv2d(width, _SIDE_WIDTH, 1),
                "dilated": nn.ModuleList(dilated),
                "gate": nn.Sequential(*gate),
                "edges": nn.Conv2d(_SIDE_WIDTH, 1, 1),
            }
        )

    stages = nn.ModuleList(map(stage, (3, *_WIDTHS), _WIDTHS))
    return nn.ModuleDict({"stages": stages, "blend": nn.Conv2d(len(_WIDTHS), 1, 1)})


def _edges(net: Any, images: Any) -> Any:
    import torch
    from torch.nn import functional

    x, sides = images, []
    for stage in net.stages:
        x = stage.entry(x)
        for kind, (depthwise, pointwise) in enumerate(stage.blocks):
            kernel = _kernel(depthwise.weight, kind)
            padding = 2 if kind == 2 else 1
            y = functional.conv2d(x, kernel, padding=padding, groups=depthwise.groups)
            x = x + pointwise(y.relu())
        narrow = stage.narrow(x.relu())
        side = sum(convolution(narrow) for convolution in stage.dilated)
        side = stage.edges(side * stage.gate(side.relu()))
        sides.append(functional.interpolate(side, images.shape[2:], mode="bilinear"))
    return net.blend(torch.cat(sides, 1)).sigmoid()


def build_pidinet(cache: Cache, out: Path) -> None:
    import torch

    torch.manual_seed(0)
    example, axes = {"images": torch.zeros(1, 3, 64, 64)}, {"images": IMAGE}
    export_torch(_layers(), _edges, example, ["edges"], axes, out, opset=17)
