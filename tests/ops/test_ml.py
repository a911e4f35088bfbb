import numpy as np
import onnx
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.models import parse, random

from lockstep.compiler.ops.families.ml import descent
from lockstep.errors import InvalidArgument, InvalidGraph

FEATURES = [{"x": random(9, 3)}, {"x": random(1, 3)}]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
CLASSIFIED = "int64 label, float y"


def ml_model(operator, inputs="float[N, F] x", outputs="float y", version=3, **attributes):
    model = parse(f"({inputs}) => ({outputs}) {{}}", domains={"ai.onnx.ml": version})
    names = [[port.name for port in ports] for ports in (model.graph.input, model.graph.output)]
    model.graph.node.append(
        onnx.helper.make_node(operator, *names, domain="ai.onnx.ml", **attributes)
    )
    return model


def floats(*shape):
    return random(*shape).ravel().tolist()


def ladders(prefix, targets_by_tree, depth=4, modes=MODES):
    """Trees in which every branch has a leaf on one side, with random tests and weights."""
    rng, nodes, votes = np.random.default_rng(depth), [], []
    for tree, targets in enumerate(targets_by_tree):
        for node in range(2 * depth + 1):
            is_leaf = node % 2 or node == 2 * depth
            mode = "LEAF" if is_leaf else str(rng.choice(modes))
            children = (0, 0) if is_leaf else (node + 1, node + 2)
            test = int(rng.integers(3)), mode, node / 8 - 2 + depth % 3, int(rng.integers(2))
            nodes.append((tree, node, *test, *children))
            votes += [(tree, node, target, rng.normal()) for target in targets if is_leaf]
    names = (
        "treeids nodeids featureids modes values missing_value_tracks_true truenodeids falsenodeids"
    )
    columns = [f"nodes_{name}" for name in names.split()]
    columns += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(columns, [*zip(*nodes, strict=True), *zip(*votes, strict=True)], strict=True))


def rows_on_thresholds():
    x = (random(60, 3) * 8).round() / 8
    x[::7, ::2] = np.nan
    return [{"x": x}, {"x": x[:1]}]


@pytest.mark.parametrize(
    ("aggregate", "trees"),
    [
        ("SUM", ladders("target", [[0], [1], [0]] * 3)),
        ("AVERAGE", ladders("target", [[0, 1]] * 2, depth=30, modes=MODES[:1])),
        ("MIN", ladders("target", [[0, 1], [1]])),
        ("MAX", ladders("target", [[1], [0], [1]], depth=0)),
    ],
)
def test_tree_regressors(device, aggregate, trees):
    model = ml_model(
        "TreeEnsembleRegressor",
        n_targets=2,
        aggregate_function=aggregate,
        base_values=[0.5, 2.0],
        **trees,
    )
    runner = assert_matches_onnxruntime(model, rows_on_thresholds(), device)
    assert runner.run({"x": random(0, 3)})[0].shape == (0, 2)


@pytest.mark.parametrize(
    ("labels", "targets", "transform"),
    [([4, 9], [[0]] * 3, "LOGISTIC"), ([4, 9, 2], [[0], [1], [2]] * 2, "SOFTMAX")],
)
def test_tree_classifiers(device, labels, targets, transform):
    attributes = {"classlabels_int64s": labels, "post_transform": transform}
    model = ml_model(
        "TreeEnsembleClassifier", outputs=CLASSIFIED, **attributes, **ladders("class", targets)
    )
    assert_matches_onnxruntime(model, rows_on_thresholds(), device)


def test_a_forest_whose_links_need_64_bits(device, monkeypatch):
    monkeypatch.setattr(descent, "_LARGEST_NARROW_ENTRY", 0)
    model = ml_model("TreeEnsembleRegressor", n_targets=1, **ladders("target", [[0]] * 11, depth=5))
    assert_matches_onnxruntime(model, rows_on_thresholds(), device)


def test_tree_ensemble_tests_membership(device):
    members = np.float32([7, 1, 4, 9, 2, np.nan])
    model = ml_model(
        "TreeEnsemble",
        version=5,
        n_targets=1,
        tree_roots=[0],
        nodes_modes=onnx.numpy_helper.from_array(np.uint8([6])),
        nodes_splits=onnx.numpy_helper.from_array(np.float32([0])),
        membership_values=onnx.numpy_helper.from_array(members),
        leaf_weights=onnx.numpy_helper.from_array(np.float32([0, 1])),
        leaf_targetids=[0, 0],
        nodes_featureids=[0],
        nodes_falsenodeids=[0],
        **dict.fromkeys(["nodes_truenodeids", "nodes_trueleafs", "nodes_falseleafs"], (1,)),
    )
    x = np.float32([*range(11), np.nan])[:, None]
    assert_same(run(model, {"x": x}, device), [np.float32(np.isin(x, members))])


def test_broken_trees_and_missing_features_are_refused(device):
    trees = ladders("target", [[0]], depth=1)
    for child, message in [(0, "has a cycle"), (5, "tree 0 has no node 5")]:
        broken = trees | {"nodes_truenodeids": [child, 0, 0]}
        with pytest.raises(InvalidGraph, match=message):
            open_model(ml_model("TreeEnsembleRegressor", **broken), device)
    model = ml_model("TreeEnsembleRegressor", **trees | {"nodes_featureids": [3, 0, 0]})
    with pytest.raises(InvalidArgument, match="feature 3, but its input has only 3"):
        run(model, FEATURES[0], device)


def test_a_linear_classifier_with_string_labels_and_dictionaries(device):
    model = parse(
        """(float[N, 3] x) => (string label, seq(map(string, float[])) chances) {
            label, scores = ai.onnx.ml.LinearClassifier <
                coefficients = [1.0, -2.0, 0.5], intercepts = [0.25],
                classlabels_strings = ["no", "yes"], post_transform = "LOGISTIC"> (x)
            chances = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (scores)
        }""",
        domains={"ai.onnx.ml": 3},
    )
    assert_matches_onnxruntime(model, FEATURES, device)


@pytest.mark.parametrize(
    ("kernel", "more"), [("POLY", {}), ("RBF", {"prob_a": [-2.0, -1.0, -3.0], "prob_b": floats(3)})]
)
def test_support_vector_classifiers(device, kernel, more):
    model = ml_model(
        "SVMClassifier",
        outputs=CLASSIFIED,
        classlabels_ints=[3, 1, 8],
        vectors_per_class=[2, 1, 2],
        support_vectors=floats(5, 3),
        coefficients=floats(2, 5),
        rho=[0.1, -0.2, 0.0],
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 3.0],
        **more,
    )
    assert_matches_onnxruntime(model, FEATURES, device)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        (
            "LinearRegressor",
            {
                "coefficients": floats(2, 3),
                "targets": 2,
                "post_transform": "SOFTMAX_ZERO",
                "intercepts": [1.0, 2.0],
            },
        ),
        (
            "SVMRegressor",
            {"coefficients": floats(3), "rho": [0.5], "kernel_params": [0.0] * 3, "one_class": 1},
        ),
        ("Scaler", {"offset": floats(3), "scale": [2.0, 3.0, 4.0]}),
        ("Normalizer", {"norm": "L2"}),
        ("Imputer", {"imputed_value_floats": [1.0, 2.0, 3.0]}),
        ("FeatureVectorizer", {"inputdimensions": [5]}),
    ],
)
def test_operators_on_feature_rows(device, operator, attributes):
    x = np.float32([[0, 0, 0], [1, -2, 0], [3, 0.5, 4]])
    assert_matches_onnxruntime(ml_model(operator, **attributes), {"x": x}, device)


def test_label_encoder_finds_nan_and_the_last_of_repeated_keys(device):
    keys = [5.0, np.nan, -1.0, 5.0, 0.0, 9.0]
    model = ml_model(
        "LabelEncoder", "float[N] x", "string y", keys_floats=keys, values_strings=list("abcdef")
    )
    (y,) = run(model, {"x": np.float32([9, 5, np.nan, -0.0, -1, 4, -7, 10])}, device)
    assert y.tolist() == [*"fdbec", *["_Unused"] * 3]


@pytest.mark.parametrize(
    "keys",
    [[3, -2, 7, 3, 0], [-(2**63), 5 - 2**63], [2**63 - 1, 2**63 - 4], [10**9, 4, 4, -(2**63)]],
)
def test_label_encoder_finds_integers_that_lie_close_or_far_apart(device, keys):
    values = {"keys_int64s": keys, "values_int64s": list(range(len(keys)))}
    x = [*keys, -3, 1, 8, 2**63 - 1, 2**63 - 2, -(2**63), 1 - 2**63]
    (y,) = run(ml_model("LabelEncoder", "int64[N] x", "int64 y", **values), {"x": x}, device)
    positions = {key: position for position, key in enumerate(keys)}
    assert y.tolist() == [positions.get(key, -1) for key in x]


def test_one_hot_encoder_can_refuse_unknown_categories(device):
    model = ml_model("OneHotEncoder", "string[N] x", cats_strings=["red", "", "blue"], zeros=0)
    runner = assert_matches_onnxruntime(model, {"x": np.array(["blue", "", "red"], object)}, device)
    with pytest.raises(InvalidArgument, match="1 of its input values are in no category"):
        runner.run({"x": np.array(["red", "green"], object)})


@pytest.mark.parametrize(
    ("operator", "attributes", "expected"),
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 2, 0]}, [1.5, 0, 4]),
        ("CastMap", {}, [4, 1.5]),
        ("CastMap", {"map_form": "SPARSE", "max_map": 5}, [4, 0, 0, 1.5, 0]),
    ],
)
def test_dictionaries_become_rows(device, operator, attributes, expected):
    model = ml_model(operator, "map(int64, float[]) x", **attributes)
    assert_same(run(model, {"x": {3: 1.5, 0: 4.0}}, device), [np.float32([expected])])


COMPARISONS = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_test_of_a_tree_at_the_edges_of_the_floats(device, dtype):
    edges = [0.0, -0.0, 0.1, -0.1, 1.0, 1e-45, -1e-50, 1e300, np.inf, -np.inf, np.nan]
    stumps = [(mode, x, flag) for mode in COMPARISONS for x in edges for flag in (0, 1)]
    modes, thresholds, flags = (np.repeat(column, 3) for column in zip(*stumps, strict=True))
    trees, ids = np.divmod(np.arange(len(modes)), 3)
    node = onnx.helper.make_node(
        "TreeEnsembleRegressor",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=len(stumps),
        nodes_treeids=trees,
        nodes_nodeids=ids,
        nodes_modes=np.where(ids == 0, modes, "LEAF").tolist(),
        nodes_featureids=0 * ids,
        nodes_values_as_tensor=onnx.numpy_helper.from_array(thresholds),
        nodes_missing_value_tracks_true=flags,
        nodes_falsenodeids=0 * ids + 1,
        nodes_truenodeids=0 * ids + 2,
        target_treeids=trees[::3],
        target_nodeids=ids[2::3],
        target_ids=trees[::3],
        target_weights=[1.0] * len(stumps),
    )
    name = "float" if dtype is np.float32 else "double"
    model = parse(f"({name}[N, 1] x) => (float y) {{ y = Identity(x) }}", domains={"ai.onnx.ml": 3})
    model.graph.node[0].CopyFrom(node)
    with np.errstate(over="ignore"):
        near = np.array(edges).astype(dtype)
        x = np.concatenate([near, np.nextafter(near, dtype(9)), np.nextafter(near, dtype(-9))])
    passes = [
        COMPARISONS[mode](x.astype(np.float64), threshold) | (np.isnan(x) & bool(flag))
        for mode, threshold, flag in stumps
    ]
    assert_same(run(model, {"x": x[:, None]}, device), [np.float32(passes).T], 0, 0)


def test_distances_between_any_numbers_of_points(device):
    graph = """(float[N, 5] x, float[M, 5] z) => (float y) {
        y = com.microsoft.CDist <metric = "sqeuclidean"> (x, z)
    }"""
    runner = open_model(parse(graph, domains={"com.microsoft": 1}), device)
    for x, z in ((random(3, 5), random(70, 5)), (random(1, 5), random(2, 5))):
        assert_same(runner.run({"x": x, "z": z}), [((x[:, None] - z) ** 2).sum(-1)])
