"""`EfficientNMS_TRT`: suppression among an image's best scores, whatever their classes."""

from __future__ import annotations

import math

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import guarded
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.families.plugins import detections
from lockstep.compiler.ops.families.plugins.declaring import plugin
from lockstep.compiler.ops.families.plugins.detections import NONE, Boxes, Detections, in_order
from lockstep.compiler.ops.shared import activations
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.sorting import key_type
from lockstep.dtypes import DType

# The plugin looks at no more scores of an image, on every card since the Jetson TX2.
_MOST_CANDIDATES = 5000


@plugin("EfficientNMS_TRT")
def efficient_nms(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: int = 0,
    box_coding: int = 0,
    class_agnostic: int = 0,
) -> list[Tensor]:
    detections.require_floats(boxes, scores, anchors or boxes)
    detections.require_limits(b, iou_threshold, max_output_boxes=max_output_boxes)
    require_choice(b, "box_coding", box_coding, (0, 1))
    # TensorRT's samples leave the scores a last axis of one.
    require_rank(b, scores, 3 + (scores.rank == 4), "scores")
    require_shape(b, scores, (*scores.shape[:3], 1)[: scores.rank], "scores")
    shape = scores.shape[:3]
    corners = _decoder(b, boxes, anchors, shape, are_centered=bool(box_coding))
    lowest = _logit(score_threshold) if score_activation else score_threshold

    def score(*at: Size) -> Expr:
        return scores[(*at, 0)[: scores.rank]]

    def key(image: Size, place: Size) -> Expr:
        box, label = sizes.unflatten_index(place, shape[1:])
        own = score(image, box, label)
        return detections.descending_key(own, (own >= lowest) & ~ex.equal(label, background_class))

    def confidence(*at: Size) -> Expr:
        return activations.sigmoid(score(*at)) if score_activation else score(*at)

    def outline(image: Size, box: Size, label: Size, coordinate: Size) -> Expr:
        return in_order(lambda index: corners(image, box, label, index), coordinate)

    keys = b.map(key_type(scores.dtype), (shape[0], shape[1] * shape[2]), key)
    order = detections.best(b, keys, _MOST_CANDIDATES)

    def candidate(image: Size, rank: Size) -> Expr:
        place = order[image, rank]
        return ex.select(detections.is_candidate(keys[image, ex.to_size(place)]), place, NONE)

    candidates = Detections(b, b.map(DType.INT64, order.shape, candidate), shape[2])
    outlines = candidates.column(boxes.dtype.computed, outline, 4)
    found = _survivors(candidates, outlines, iou_threshold, max_output_boxes, bool(class_agnostic))
    return [
        found.count(1),
        found.column(boxes.dtype, corners, 4),
        found.column(scores.dtype, confidence),
        found.column(DType.INT32, lambda image, box, label: label),
    ]


def _logit(probability: float) -> float:
    if 0 < probability < 1:
        return math.log(probability / (1 - probability))
    return -math.inf if probability <= 0 else math.inf


def _survivors(
    candidates: Detections, outlines: Tensor, threshold: float, most: int, ignores_classes: bool
) -> Detections:
    """The candidates that suppression keeps.

    The candidates are sorted, so a rank among them serves as their key.
    """
    b, picks = candidates.b, candidates.picks
    groups = 1 if ignores_classes else candidates.classes
    labels = candidates.column(DType.INT32, lambda *at: at[2] * (not ignores_classes), padding=NONE)

    def key(image: Size, group: Size, rank: Size) -> Expr:
        is_member = ex.equal(labels[image, rank], ex.scalar(group, DType.INT32))
        return ex.select(is_member, ex.scalar(rank, DType.INT32), DType.INT32.limits[1])

    keys = b.map(DType.INT32, (picks.shape[0], groups, picks.shape[1]), key)
    # Here an overlap that only reaches the threshold suppresses. Even boxes that lie apart reach 0.
    overlap = float(np.nextafter(*np.array([threshold, 0], outlines.dtype.numpy)))
    ranks = detections.suppress(b, keys, outlines, overlap, most if threshold else 1)

    def pick(image: Size, group: Size, turn: Size) -> Expr:
        rank = ranks[image, group, turn]
        return ex.select(rank >= 0, guarded(picks[image, ex.to_size(rank)], rank >= 0), NONE)

    kept = b.map(DType.INT64, ranks.shape, pick)
    chosen = detections.merged(b, kept, lambda *at: ex.cast(ranks[at], DType.INT32), most)
    return Detections(b, chosen, candidates.classes)


def _decoder(
    b: Builder, boxes: Tensor, anchors: Tensor | None, shape: tuple[Size, ...], are_centered: bool
) -> Boxes:
    """Reads the boxes as corners. With anchors, the boxes are corrections to them."""
    images, count, classes = shape
    is_shared = boxes.rank != 4 or b.guard(ex.equal(boxes.shape[2], 1))
    middle = () if boxes.rank != 4 else (1 if is_shared else classes,)
    require_shape(b, boxes, (images, count, *middle, 4), "boxes")
    if anchors is not None:
        require_rank(b, anchors, 3, "anchors")
        fits = ex.equal(anchors.shape[0], 1) | ex.equal(anchors.shape[0], images)
        b.require(fits, "the anchors are for {} images, not 1 or {}", anchors.shape[0], images)
        require_shape(b, anchors, (anchors.shape[0], count, 4), "anchors")

    def corner(image: Size, box: Size, label: Size, coordinate: Size) -> Expr:
        def given(index: Size) -> Expr:
            return boxes[image, box, *[0 if is_shared else label] * len(middle), index]

        def anchor(index: Size) -> Expr:
            assert anchors is not None
            own = (
                image if anchors.shape[0] == images else sizes.minimum(image, anchors.shape[0] - 1)
            )
            return anchors[own, box, index]

        if not are_centered:
            if anchors is None:
                return given(coordinate)
            return in_order(given, coordinate) + in_order(anchor, coordinate)
        axis = coordinate % 2
        center, side = given(axis), given(axis + 2)
        if anchors is not None:
            center = center * anchor(axis + 2) + anchor(axis)
            side = anchor(axis + 2) * ex.apply("exp", side)
        return ex.select(ex.less(coordinate, 2), center - side / 2, center + side / 2)

    return corner
