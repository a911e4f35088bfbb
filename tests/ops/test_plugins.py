"""TensorRT's plugins, against plain statements of what they are described to do."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support.compiling import compile_for
from support.engines import assert_same, open_model, run
from support.models import random

from lockstep import InvalidArgument, InvalidGraph
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.rows.prover import Prover
from lockstep.program.target import CPU_TARGETS

EFFICIENT = {"score_threshold": 0.4, "iou_threshold": 0.3, "max_output_boxes": 12}
BATCHED = {
    "shareLocation": 1,
    "backgroundLabelId": -1,
    "numClasses": 3,
    "topK": 14,
    "keepTopK": 14,
    "scoreThreshold": 0.25,
    "iouThreshold": 0.3,
}
MMDEPLOY = {
    "num_classes": 3,
    "background_label_id": -1,
    "topk": -1,
    "keep_topk": 20,
    "score_threshold": 0.25,
    "iou_threshold": 0.3,
    "is_normalized": 0,
    "clip_boxes": 0,
    "return_index": 1,
}


def model_of(name, feed, outputs, domain="TRT", constants=(), **attributes):
    """The first two extents of each input are free."""
    names = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(name, list(feed), names, "plugin", domain=domain, **attributes)
    inputs = [
        helper.make_tensor_value_info(
            key, helper.np_dtype_to_tensor_dtype(x.dtype), [None, None, *x.shape[2:]][: x.ndim]
        )
        for key, x in feed.items()
        if key not in constants
    ]
    weights = [onnx.numpy_helper.from_array(feed[key], key) for key in constants]
    results = [helper.make_empty_tensor_value_info(x) for x in names]
    graph = helper.make_graph([node], "test", inputs, results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])


def predictions(images, count, *classes_of_boxes, classes=3, dtype=np.float32):
    """Crowded boxes on a grid, some with their corners swapped, and scores of which many tie."""
    generator = np.random.default_rng([images, count])
    lower = generator.integers(0, 8, (images, count, *classes_of_boxes, 2))
    sides = generator.choice([-5, 4, 5, 6, 7, 8], lower.shape)
    scores = generator.integers(0, 32, (images, count, classes)) / 32
    boxes = np.concatenate([lower, lower + sides], -1)
    return {"boxes": boxes.astype(dtype), "scores": scores.astype(dtype)}


def ordered(box):
    return np.concatenate([np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])])


def overlap(one, other, in_common=0, in_area=0):
    sides = np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]) + in_common
    if min(sides) <= 0:
        return 0
    areas = [np.prod(x[2:] - x[:2] + in_area) for x in (one, other)]
    return np.float32(sides.prod()) / np.float32(sum(areas) - sides.prod())


def table(rows, most, padding, dtype):
    """Each image's rows, filled up."""
    filled = [[*own[:most], *[padding] * (most - len(own))] for own in rows]
    return np.array(filled, dtype).reshape(len(rows), most, *np.shape(padding))


def box_of(boxes, image, box, label):
    own = boxes[image, box].reshape(-1, 4).astype(np.float32)
    return own[label % len(own)]


def efficient_nms(boxes, scores, anchors=None, **given):
    def corners(image, box, label):
        own = box_of(boxes, image, box, label)
        anchor = None if anchors is None else anchors[image % len(anchors), box]
        if not given.get("box_coding"):
            return own if anchor is None else ordered(own) + ordered(anchor)
        center, size = own[:2], own[2:]
        if anchor is not None:
            center, size = anchor[:2] + center * anchor[2:], anchor[2:] * np.exp(size)
        return np.concatenate([center - size / 2, center + size / 2])

    found, most = [], given["max_output_boxes"]
    for image, own in enumerate(scores.reshape(scores.shape[:3])):
        own, kept = 1 / (1 + np.exp(-own)) if given.get("score_activation") else own, []
        passed = zip(*np.nonzero(own >= np.float32(given["score_threshold"])), strict=True)
        passed = [at for at in passed if at[1] != given.get("background_class")]
        for box, label in sorted(passed, key=lambda at: -own[at])[:5000]:
            new = corners(image, box, label)
            rivals = [x[0] for x in kept if given.get("class_agnostic") or x[2] == label]
            threshold = np.float32(given["iou_threshold"])
            if all(overlap(ordered(x), ordered(new)) < threshold for x in rivals):
                kept.append((new, own[box, label], label))
        found.append(kept[:most])
    return [
        np.int32([len(x) for x in found]).reshape(-1, 1),
        table([[x[0] for x in own] for own in found], most, [0] * 4, boxes.dtype),
        table([[x[1] for x in own] for own in found], most, 0, boxes.dtype),
        table([[x[2] for x in own] for own in found], most, 0, np.int32),
    ]


def detections_by_class(boxes, scores, background, top, lowest, suppresses):
    """For each image, the corners, score, label and box of its detections."""
    found = []
    for image, own in enumerate(scores.reshape(scores.shape[:3])):
        kept = []
        for label in (x for x in range(own.shape[1]) if x != background):
            passed = np.flatnonzero(own[:, label] > lowest)
            for box in passed[np.argsort(-own[passed, label], kind="stable")][:top]:
                new = box_of(boxes, image, box, label)
                if not any(x[2] == label and suppresses(x[0], new) for x in kept):
                    kept.append((new, own[box, label], label, box))
        found.append(sorted(kept, key=lambda x: -x[1]))
    return found


def batched_nms(boxes, scores, **given):
    pixel = 1 - given.get("isNormalized", 1)

    def suppresses(one, other):
        share = overlap(ordered(one), ordered(other), pixel * given.get("caffeSemantics", 1), pixel)
        return share > np.float32(given["iouThreshold"])

    limits = given["backgroundLabelId"], given["topK"], given["scoreThreshold"]
    found, most = detections_by_class(boxes, scores, *limits, suppresses), given["keepTopK"]
    corners = table([[x[0] for x in own] for own in found], most, [0] * 4, boxes.dtype)
    return [
        np.int32([min(len(x), most) for x in found]).reshape(-1, 1),
        corners.clip(0, 1) if given.get("clipBoxes", 1) else corners,
        table([[x[1] for x in own] for own in found], most, 0, boxes.dtype),
        table([[x[2] for x in own] for own in found], most, -1, boxes.dtype),
    ]


@pytest.mark.parametrize(
    ("classes_of_boxes", "dtype", "attributes"),
    [
        ((), np.float32, {"background_class": -1, "box_coding": 1, "plugin_version": "1"}),
        ((3,), np.float16, {"background_class": 1, "iou_threshold": 0.5, "max_output_boxes": 70}),
        ((1,), np.float32, {"class_agnostic": 1, "score_activation": 1, "score_threshold": 0.6}),
    ],
)
def test_efficient_nms(device, classes_of_boxes, dtype, attributes):
    shapes = [(2, 40), (1, 2), (2, 0), (0, 3)]
    feeds = [predictions(*shape, *classes_of_boxes, dtype=dtype) for shape in shapes]
    attributes = EFFICIENT | attributes
    runner = open_model(model_of("EfficientNMS_TRT", feeds[0], 4, **attributes), device)
    for feed in feeds:
        assert_same(runner.run(feed), efficient_nms(**feed, **attributes))


@pytest.mark.parametrize(("box_coding", "images"), [(0, 2), (1, 1)])
def test_efficient_nms_decodes_with_anchors(device, box_coding, images):
    feed = predictions(2, 30) | {"anchors": abs(predictions(images, 30)["boxes"]) + 1}
    feed["boxes"] = random(2, 30, 4) / 4
    attributes = EFFICIENT | {"box_coding": box_coding}
    model = model_of("EfficientNMS_TRT", feed, 4, domain="", **attributes)
    assert_same(run(model, feed, device), efficient_nms(**feed, **attributes))


@pytest.mark.parametrize(("threshold", "kept"), [(0.0, 1), (0.5, 2), (0.51, 3)])
def test_efficient_nms_suppresses_at_the_threshold(threshold, kept):
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6], [7, 7, 8, 8]]])
    feed = {"boxes": boxes, "scores": np.float32([[[0.9], [0.8], [0.4], [np.nan]]])}
    model = model_of("EfficientNMS_TRT", feed, 4, **EFFICIENT | {"iou_threshold": threshold})
    assert run(model, feed, "reference")[0] == kept


def test_efficient_nms_looks_at_the_5000_best_scores():
    boxes = np.tile(np.float32([0, 0, 1, 1]), (1, 5001, 1))
    boxes[0, -2:] += np.float32([[2], [4]])
    feed = {"boxes": boxes, "scores": np.linspace(1, 0.5, 5001, dtype="f").reshape(1, -1, 1, 1)}
    count, found, *_ = run(model_of("EfficientNMS_TRT", feed, 4, **EFFICIENT), feed, "reference")
    assert count == 2 and found[0, 1, 0] == 2


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("BatchedNMS_TRT", {"backgroundLabelId": 0, "shareLocation": 0}),
        ("BatchedNMSDynamic_TRT", {"isNormalized": 0, "clipBoxes": 0, "scoreBits": 16}),
        ("BatchedNMSDynamic_TRT", {"isNormalized": 0, "clipBoxes": 0, "caffeSemantics": 0}),
    ],
)
def test_batched_nms(device, name, attributes):
    attributes = BATCHED | attributes
    shapes, own = [(2, 40), (1, 2), (2, 0), (0, 3)], 1 if attributes["shareLocation"] else 3
    feeds = [predictions(*shape, own) for shape in shapes]
    runner = open_model(model_of(name, feeds[0], 4, **attributes), device)
    for feed in feeds:
        feed["boxes"] /= 8 if attributes.get("isNormalized", 1) else 1
        count, *rest = batched_nms(**feed, **attributes)
        assert_same(runner.run(feed), [count if "Dynamic" in name else count.ravel(), *rest])


@pytest.mark.parametrize("classes_of_boxes", [1, 3])
def test_mmdeploys_batched_nms(device, classes_of_boxes):
    feed = predictions(2, 9, classes_of_boxes)
    found = detections_by_class(
        *feed.values(), -1, None, 0.25, lambda *pair: overlap(*pair) > np.float32(0.3)
    )
    stride = 9 * (classes_of_boxes > 1)
    expected = [
        table([[[*x[0], x[1]] for x in own] for own in found], 20, [0] * 5, np.float32),
        table([[x[2] for x in own] for own in found], 20, -1, np.int64),
        table([[x[2] * stride + x[3] for x in own] for own in found], 20, -1, np.int64),
    ]
    model = model_of("TRTBatchedNMS", feed, 3, "mmdeploy", **MMDEPLOY)
    assert_same(run(model, feed, device), expected)


def attention_feed(batch, queries, shapes, dtype=np.float32, integers=np.int64):
    areas = np.prod(shapes, 1)
    locations = 0.5 + random(batch, queries, 2, len(shapes), 3, 2) / 2
    locations.flat[:3] = np.nan, 0.5, np.inf
    return {
        "values": random(batch, areas.sum(), 2, 20).astype(dtype),
        "shapes": np.array(shapes, integers),
        "starts": (np.cumsum(areas) - areas).astype(integers),
        "locations": locations.astype(dtype),
        "weights": random(*locations.shape[:-1]).astype(dtype),
    }


def deformable_attention(values, shapes, starts, locations, weights):
    """Bilinear sampling as a tent around each pixel's center."""
    result = 0
    for level, ((height, width), start) in enumerate(zip(shapes, starts, strict=True)):
        image = values[:, start : start + height * width].astype(float)
        image = image.reshape(len(values), height, width, *values.shape[2:])
        tents = [
            1 - abs(locations[:, :, :, level, :, axis, None].astype(float) * n - np.arange(n) - 0.5)
            for axis, n in ((1, height), (0, width))
        ]
        rows, columns = (np.fmax(x, 0) for x in tents)
        own = weights[:, :, :, level]
        result += np.einsum("nyxmd,nqmpy,nqmpx,nqmp->nqmd", image, rows, columns, own)
    return result.astype(values.dtype)


def test_deformable_attention_with_levels_from_data(device):
    feeds = [attention_feed(2, 5, [(6, 4), (3, 2)]), attention_feed(1, 3, [(1, 5), (2, 2)])]
    model = model_of("MultiscaleDeformableAttnPlugin_TRT", feeds[0], 1, "nvidia")
    runner = open_model(model, device)
    for feed in feeds:
        assert_same(runner.run(feed), [deformable_attention(**feed)])
    with pytest.raises(InvalidArgument, match=r"'plugin'.*reach outside the pixels"):
        runner.run(feeds[0] | {"starts": np.int64([0, 25])})


def test_mmdeploys_deformable_attention_with_constant_levels(device):
    feed = attention_feed(2, 5, [(6, 4), (3, 2), (2, 1)], np.float16, np.int32)
    name, constants = "MMCVMultiScaleDeformableAttention", ("shapes", "starts")
    model = model_of(name, feed, 1, "mmdeploy", constants, im2col_step=64)
    actual = run(model, {key: x for key, x in feed.items() if key not in constants}, device)
    assert_same(actual, [deformable_attention(**feed).reshape(2, 5, 40)], rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "attributes"), [("EfficientNMS_TRT", EFFICIENT), ("BatchedNMSDynamic_TRT", BATCHED)]
)
def test_suppression_is_one_segment_and_keeps_images_apart(name, attributes):
    model = model_of(name, feed := predictions(2, 9, 1), 4, **attributes)
    assert len(compile_for(model, CPU_TARGETS["avx2"]).program.body.steps) == 1
    prover = Prover(lambda: load_model(model.SerializeToString()), ())
    assert prover.obstacle({key: x.shape for key, x in feed.items()}) is None


def test_attributes_may_be_lists_and_tensors_of_one_number():
    feed, most = predictions(1, 9), onnx.numpy_helper.from_array(np.int32([12]))
    given = {"score_threshold": [0.4], "max_output_boxes": most, "box_coding": 0.0}
    model = model_of("EfficientNMS_TRT", feed, 4, **EFFICIENT | given, plugin_namespace="")
    assert_same(run(model, feed, "reference"), efficient_nms(**feed, **EFFICIENT))


@pytest.mark.parametrize(
    ("attributes", "problem"),
    [
        ({"max_output_boxes": 0}, "max_output_boxes is 0"),
        ({"max_output_boxes": 1.5}, "max_output_boxes must be a single int"),
        ({"max_output_boxes": None}, "missing.*max_output_boxes"),
        ({"iou_threshold": 45.0}, "overlap is 45"),
        ({"box_coding": 2}, "box_coding is 2"),
        ({"is_rotated": 1}, "is_rotated"),
    ],
)
def test_a_bad_attribute_is_named(attributes, problem):
    model = model_of("EfficientNMS_TRT", predictions(1, 9), 4, **EFFICIENT | attributes)
    with pytest.raises(InvalidGraph, match=f"'plugin'.*{problem}"):
        open_model(model, "reference")
