"""How far a model's results may be from onnxruntime's."""

from collections.abc import Callable

import numpy as np

from benchmarks.zoo.cache import Array, Feed
from lockstep.diagnosis.tolerances import TOLERANCES, Difference, relative_error
from lockstep.tools.outputs import compare

Outputs = dict[str, Array]

# onnxruntime's own optimization levels differ by 0.004 on this measure.
_COSINE_DISTANCE = 0.01
# Boxes are a thousandth of a pixel apart, and each has four edges.
_MOVED_MASKS = 0.03


def _embeddings(actual: Outputs, expected: Outputs, feed: Feed, precision: str) -> list[Difference]:
    """Dynamic quantization amplifies rounding, so only the mean-pooled directions must agree."""

    def directions(outputs: Outputs) -> Array:
        pooled = (outputs["last_hidden_state"] * feed["attention_mask"][..., None]).sum(1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    cosines = (directions(actual) * directions(expected)).sum(1)
    return [Difference("1 - cosine of embeddings", float(1 - cosines.min()), _COSINE_DISTANCE)]


def _boxes_and_scores(
    actual: Outputs, expected: Outputs, feed: Feed, precision: str
) -> list[Difference]:
    """In one norm, the boxes' pixels would drown any error in the scores."""

    def parts(outputs: Outputs) -> Outputs:
        (rows,) = outputs.values()
        return {"boxes": rows[:, :4], "scores": rows[:, 4:]}

    return compare(parts(actual), parts(expected), precision)


def _detections(actual: Outputs, expected: Outputs, feed: Feed, precision: str) -> list[Difference]:
    """Near-equal scores swap rows, so each detection is compared with its nearest counterpart."""

    def rows(outputs: Outputs) -> Array:
        columns = (outputs[f"detection_{name}"][0] for name in ("boxes", "scores", "classes"))
        return np.column_stack(list(columns)).astype(np.float64)

    def others(outputs: Outputs) -> Outputs:
        return {name: x for name, x in outputs.items() if not name.startswith("detection_")}

    ours, theirs = rows(actual), rows(expected)
    nearest = ours[np.linalg.norm(theirs[:, None] - ours, axis=2).argmin(1)]
    same_classes = np.array_equal(nearest[:, -1], theirs[:, -1])
    error = relative_error(nearest[:, :-1], theirs[:, :-1]) if same_classes else np.inf
    as_set = Difference("detections as a set", error, TOLERANCES[precision])
    return [*compare(others(actual), others(expected), precision), as_set]


def _rows_in_any_order(
    actual: Outputs, expected: Outputs, feed: Feed, precision: str
) -> list[Difference]:
    """Each output has a row for each detection, which is known by its box and its label."""
    ours, theirs = (np.column_stack([x["boxes"], 1000 * x["labels"]]) for x in (actual, expected))
    nearest = np.linalg.norm(theirs[:, None] - ours, axis=2).argmin(1)
    actual = {name: x[nearest] for name, x in actual.items()}
    if "masks" not in expected:
        return compare(actual, expected, precision)
    # A mask fills its box rounded to whole pixels, and an edge may round the other way.
    agree = ((actual["masks"] > 0) == (expected["masks"] > 0)).all((1, 2, 3))
    actual, expected = (x | {"masks": x["masks"][agree]} for x in (actual, expected))
    moved = Difference("share of masks that moved", float(1 - agree.mean()), _MOVED_MASKS)
    return compare(actual, expected, precision) + [moved] * (not moved.is_acceptable)


_SPECIAL: dict[str, Callable[[Outputs, Outputs, Feed, str], list[Difference]]] = {
    "minilm-int8": _embeddings,
    "yolov8n": _boxes_and_scores,
    "efficientdet": _detections,
    **dict.fromkeys(("mask-rcnn", "ssdlite", "rt-detr", "yolov8n-nms"), _rows_in_any_order),
}


def worst_difference(
    model: str, feed: Feed, actual: Outputs, expected: Outputs, precision: str = "fp32"
) -> Difference:
    """One that is not acceptable if there is any, and otherwise the largest."""
    if model in _SPECIAL and all(actual[name].shape == x.shape for name, x in expected.items()):
        differences = _SPECIAL[model](actual, expected, feed, precision)
    else:
        differences = compare(actual, expected, precision)
    return max(differences, key=lambda x: (not x.is_acceptable, x.error))
