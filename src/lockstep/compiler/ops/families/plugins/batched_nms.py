"""TensorRT's `BatchedNMS` and mmdeploy's form of it: suppression among each class's best scores."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import guarded
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.families.plugins import detections
from lockstep.compiler.ops.families.plugins.declaring import plugin
from lockstep.compiler.ops.families.plugins.detections import NONE, Boxes, Detections, in_order
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.sorting import key_type
from lockstep.dtypes import DType


@dataclass(frozen=True)
class _Predictions:
    """A detector's boxes and scores.

    `boxes` is `[images, N, classes, 4]`, or has one box for all classes if it `is_shared`.
    """

    boxes: Tensor
    scores: Tensor
    is_shared: bool

    @staticmethod
    def checked(
        b: Builder, boxes: Tensor, scores: Tensor, classes: int, is_shared: bool
    ) -> _Predictions:
        detections.require_floats(boxes, scores)
        require_rank(b, boxes, 4, "boxes")
        shape = (*boxes.shape[:2], classes)
        require_shape(b, boxes, (*shape[:2], 1 if is_shared else classes, 4), "boxes")
        require_shape(b, scores, (*shape, 1) if scores.rank == 4 else shape, "scores")
        return _Predictions(boxes, views.reshape(b, scores, shape), is_shared)

    def corner(self, image: Size, box: Size, label: Size, coordinate: Size) -> Expr:
        return self.boxes[image, box, 0 if self.is_shared else label, coordinate]

    def score(self, *at: Size) -> Expr:
        return self.scores[at]

    def reported(self, is_clipped: int) -> Boxes:
        return (lambda *at: activations.clip(self.corner(*at), 0, 1)) if is_clipped else self.corner

    def keys(self, b: Builder, threshold: float, background: int) -> Tensor:
        def key(image: Size, label: Size, box: Size) -> Expr:
            own = self.score(image, box, label)
            return detections.descending_key(own, (own > threshold) & ~ex.equal(label, background))

        images, count, classes = self.scores.shape
        return b.map(key_type(self.scores.dtype), (images, classes, count), key)


@dataclass(frozen=True)
class _Outlines:
    """The boxes as `Suppress` takes them, with `count` measures each."""

    measure: Boxes
    count: int
    dtype: DType


@plugin("BatchedNMS_TRT")
@plugin("BatchedNMSDynamic_TRT")
def batched_nms(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    *,
    shareLocation: int,
    backgroundLabelId: int,
    numClasses: int,
    topK: int,
    keepTopK: int,
    scoreThreshold: float,
    iouThreshold: float,
    isNormalized: int = 1,
    clipBoxes: int = 1,
    scoreBits: int = 16,
    caffeSemantics: int = 1,
) -> list[Tensor]:
    """TensorRT's plugin. `scoreBits` allows a coarser sort, and ours is exact."""
    detections.require_limits(b, iouThreshold, topK=topK, keepTopK=keepTopK, numClasses=numClasses)
    given = _Predictions.checked(b, boxes, scores, numClasses, bool(shareLocation))

    def outline(image: Size, box: Size, label: Size, measure: Size) -> Expr:
        """A box's corners and its area.

        In pixels, a side includes both its ends: in areas always, in overlaps only as Caffe.
        """

        def end(coordinate: Size) -> Expr:
            return in_order(lambda i: given.corner(image, box, label, i), coordinate)

        pixel = 0 if isNormalized else 1
        area = (end(2) - end(0) + pixel) * (end(3) - end(1) + pixel)
        upper = end(measure) + (pixel if caffeSemantics else 0)
        edge = ex.select(ex.less(measure, 2), end(measure), upper)
        return ex.select(ex.less(measure, 4), edge, area)

    keys = given.keys(b, scoreThreshold, backgroundLabelId)
    found = _detect(
        b, keys, _Outlines(outline, 5, boxes.dtype.computed), iouThreshold, topK, keepTopK
    )
    return [
        found.count() if b.node.op_type == "BatchedNMS_TRT" else found.count(1),
        found.column(boxes.dtype, given.reported(clipBoxes), 4),
        found.column(scores.dtype, given.score),
        found.column(boxes.dtype, lambda image, box, label: label, padding=NONE),
    ]


@plugin("TRTBatchedNMS")
def mmdeploy_batched_nms(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    *,
    num_classes: int,
    background_label_id: int,
    topk: int,
    keep_topk: int,
    score_threshold: float,
    iou_threshold: float,
    is_normalized: int = 0,
    clip_boxes: int = 1,
    return_index: int = 0,
) -> list[Tensor]:
    """mmdeploy's form of the plugin.

    Its sides never gain a pixel. Labels and indices are int64, as in the exported graph.
    """
    detections.require_limits(b, iou_threshold, keep_topk=keep_topk, num_classes=num_classes)
    require_rank(b, boxes, 4, "boxes")
    is_shared, count = b.guard(ex.equal(boxes.shape[2], 1)), boxes.shape[1]
    given = _Predictions.checked(b, boxes, scores, num_classes, is_shared)
    keys = given.keys(b, score_threshold, background_label_id)
    outlines = _Outlines(given.corner, 4, boxes.dtype.computed)
    found = _detect(b, keys, outlines, iou_threshold, topk if topk > 0 else count, keep_topk)

    def entry(image: Size, box: Size, label: Size, column: Size) -> Expr:
        corner = given.reported(clip_boxes)(image, box, label, sizes.minimum(column, 3))
        return ex.select(ex.less(column, 4), corner, given.score(image, box, label))

    def index(image: Size, box: Size, label: Size) -> Size:
        return box if is_shared else label * count + box

    labels = found.column(DType.INT64, lambda image, box, label: label, padding=NONE)
    indices = [found.column(DType.INT64, index, padding=NONE)] if return_index else []
    return [found.column(boxes.dtype, entry, 5), labels, *indices]


def _detect(
    b: Builder, keys: Tensor, outlines: _Outlines, overlap: float, top: Size, most: int
) -> Detections:
    """Suppresses within each class, and merges the classes' survivors.

    Each class of each image has its own `top` boxes, so to `Suppress` it is an image.
    """
    images, classes, _ = keys.shape
    order = detections.best(b, keys, top)
    rows = images * classes, order.shape[2]

    def box_at(image: Size, label: Size, rank: Size) -> Size:
        return ex.to_size(order[image, label, rank])

    def key_at(image: Size, label: Size, rank: Size) -> Expr:
        return keys[image, label, box_at(image, label, rank)]

    def outline(row: Size, rank: Size, measure: Size) -> Expr:
        image, label = sizes.unflatten_index(row, (images, classes))
        return outlines.measure(image, box_at(image, label, rank), label, measure)

    sorted_keys = views.reshape(b, b.map(keys.dtype, order.shape, key_at), (rows[0], 1, rows[1]))
    boxes = b.map(outlines.dtype, (*rows, outlines.count), outline)
    ranks = detections.suppress(b, sorted_keys, boxes, overlap, most)
    ranks = views.reshape(b, ranks, (images, classes, ranks.shape[2]))

    def pick(image: Size, label: Size, turn: Size) -> Expr:
        rank = ranks[image, label, turn]
        place = ex.scalar(box_at(image, label, ex.to_size(rank)) * classes + label)
        return ex.select(rank >= 0, guarded(place, rank >= 0), NONE)

    def key(image: Size, label: Size, turn: Size) -> Expr:
        return key_at(image, label, ex.to_size(ranks[image, label, turn]))

    picks = b.map(DType.INT64, ranks.shape, pick)
    return Detections(b, detections.merged(b, picks, key, most), classes)
