"""Detectors that select their boxes in the graph. Each output has a row for each detection."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.zoo.cache import Builder, Cache, seeded
from benchmarks.zoo.material import UNIT, nchw, photos
from benchmarks.zoo.torch_exports import calibrate, export_torch

_RESULTS = ["boxes", "scores", "labels"]
_ANY_SIZE = {"images": {2: "height", 3: "width"}}

# What Ultralytics' export with `nms=True` does. The threshold is low, as the photographs show
# nothing that these weights know. Boxes of different classes are moved apart before suppression.
_SUPPRESSION = """
<ir_version: 8, opset_import: ["" : 17]>
suppression (float[1, 22, N] rows) => (float[D, 4] boxes, float[D] scores, int64[D] labels)
<int64 zero = {0}, int64[1] first = {0}, int64[1] second = {1}, int64[2] outer = {0, 1},
 int64 last = {2}, int64[3] widths = {2, 2, 18}, float half = {0.5}, float apart = {4096},
 float least = {0.00001}, int64[1] most_candidates = {1000}, int64[1] most = {300},
 float[1] overlap = {0.45}>
{
    image = Gather(rows, zero)
    anchors = Transpose(image)
    centers, sides, classes = Split<axis = 1>(anchors, widths)
    best = ReduceMax<axes = [1], keepdims = 0>(classes)
    is_likely = Greater(best, least)
    found = NonZero(is_likely)
    likely = Squeeze(found, first)
    likely_scores = Gather(best, likely)
    count = Shape(likely)
    k = Min(count, most_candidates)
    top_scores, order = TopK(likely_scores, k)
    top = Gather(likely, order)
    reach = Mul(sides, half)
    starts = Sub(centers, reach)
    ends = Add(centers, reach)
    corners = Concat<axis = 1>(starts, ends)
    top_boxes = Gather(corners, top)
    top_classes = Gather(classes, top)
    top_labels = ArgMax<axis = 1>(top_classes)
    numbers = Cast<to = 1>(top_labels)
    offsets = Mul(numbers, apart)
    moved = Add(top_boxes, offsets)
    batch_boxes = Unsqueeze(moved, first)
    batch_scores = Unsqueeze(top_scores, outer)
    selected = NonMaxSuppression(batch_boxes, batch_scores, most, overlap)
    kept = Gather<axis = 1>(selected, last)
    boxes = Gather(top_boxes, kept)
    scores = Gather(top_scores, kept)
    kept_labels = Gather(top_labels, kept)
    labels = Squeeze(kept_labels, second)
}
"""


def build_yolo_with_nms(build_yolo: Builder, cache: Cache, out: Path) -> None:
    import onnx

    build_yolo(cache, out)
    network = onnx.load(out)
    suppression = onnx.parser.parse_model(_SUPPRESSION)
    suppression.ir_version = network.ir_version
    joint = [(network.graph.output[0].name, "rows")]
    onnx.save(onnx.compose.merge_models(network, suppression, joint), out)


def _photographs(cache: Cache, count: int, height: int, width: int) -> Any:
    import torch

    return torch.from_numpy(nchw(photos(cache, seeded("detectors"), count, height, width), UNIT))


def _export_torchvision(net: Any, images: Any, outputs: list[str], out: Path) -> None:
    def detect(net: Any, images: Any) -> tuple[Any, ...]:
        (found,) = net([images[0]])
        return tuple(found[name] for name in outputs)

    export_torch(net, detect, {"images": images[:1]}, outputs, _ANY_SIZE, out, opset=17)


def build_mask_rcnn(cache: Cache, out: Path) -> None:
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    torch.manual_seed(0)
    net = maskrcnn_resnet50_fpn(weights_backbone=None, min_size=600, max_size=1000)
    images = _photographs(cache, 2, 300, 400)
    calibrate(net, lambda: net.backbone(net.transform.normalize(images)))
    # As they are drawn, all classes are about equally likely, and none reaches the threshold.
    net.roi_heads.box_predictor.cls_score.weight.data *= 4
    _export_torchvision(net, images, [*_RESULTS, "masks"], out)


def build_ssdlite(cache: Cache, out: Path) -> None:
    import torch
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    torch.manual_seed(0)
    net = ssdlite320_mobilenet_v3_large(weights_backbone=None)
    images = _photographs(cache, 8, 320, 320)
    calibrate(net, lambda: net.head(list(net.backbone(2 * images - 1).values())))
    _export_torchvision(net, images, _RESULTS, out)


def build_rt_detr(cache: Cache, out: Path) -> None:
    import torch
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    def detect(net: Any, images: Any) -> tuple[Any, ...]:
        found = net(images)
        scores, places = found.logits[0].sigmoid().flatten().topk(300)
        return found.pred_boxes[0][places // classes], scores, places % classes

    torch.manual_seed(0)
    classes, widths = 80, [64, 128, 256, 512]
    backbone = RTDetrResNetConfig(
        depths=[2] * 4, hidden_sizes=widths, layer_type="basic", out_indices=[2, 3, 4]
    )
    config = RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=classes,
    )
    net, images = RTDetrForObjectDetection(config), _photographs(cache, 2, 640, 640)
    calibrate(net, lambda: net(images))
    export_torch(net, detect, {"images": images[:1]}, _RESULTS, {}, out, opset=17)
