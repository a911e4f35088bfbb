"""The operators of scikit-learn's pipelines: trees, linear models, encoders and strings."""

import functools

import numpy as np
from onnx.numpy_helper import from_array

from benchmarks.operators.case import MICROSOFT, ML, single
from benchmarks.operators.operands import integers, normal, texts, uniform, vocabulary

FEATURES, CLASSES, SUPPORT_VECTORS = 50, 3, 500

classical = functools.partial(single, domain=ML)


def cases():
    for rows in (1, 10000):
        for family in (_trees, _linear_models, _preprocessing, _strings):
            yield from family(rows)


def _numbers(count):
    return np.random.default_rng(count).standard_normal(count).tolist()


def _grown(trees, leaves):
    """For each node: its tree, its number there, and its first child's, or 0 for a leaf."""
    rng, nodes = np.random.default_rng(leaves), []
    for tree in range(trees):
        children, open_nodes = [0], [0]
        for _ in range(leaves - 1):
            children[open_nodes.pop(rng.integers(len(open_nodes)))] = len(children)
            open_nodes += [len(children), len(children) + 1]
            children += [0, 0]
        nodes += [(tree, number, child) for number, child in enumerate(children)]
    return np.array(nodes).T


def _ensemble(trees, leaves, prefix, targets):
    """The attributes of the older operators, whose leaves' attributes begin with `prefix`."""
    tree, number, child = _grown(trees, leaves)
    is_leaf = child == 0
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": number,
        "nodes_featureids": np.random.default_rng(0).integers(FEATURES, size=tree.size),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": _numbers(tree.size),
        "nodes_truenodeids": child,
        "nodes_falsenodeids": np.where(is_leaf, 0, child + 1),
        f"{prefix}_treeids": tree[is_leaf].repeat(targets),
        f"{prefix}_nodeids": number[is_leaf].repeat(targets),
        f"{prefix}_ids": np.tile(np.arange(targets), trees * leaves),
        f"{prefix}_weights": np.abs(_numbers(trees * leaves * targets)) / trees,
    }
    return {name: np.asarray(values).tolist() for name, values in attributes.items()}


def _unified_ensemble(trees, leaves):
    """The attributes of TreeEnsemble, which numbers branches and leaves apart."""
    _, number, child = _grown(trees, leaves)
    is_leaf = child == 0
    place = np.where(is_leaf, is_leaf.cumsum(), (~is_leaf).cumsum()) - 1
    first = (np.arange(child.size) - number + child)[~is_leaf]
    attributes = {
        "tree_roots": place[number == 0].tolist(),
        "nodes_featureids": np.random.default_rng(0).integers(FEATURES, size=first.size).tolist(),
        "nodes_modes": from_array(np.zeros(first.size, np.uint8)),
        "nodes_splits": from_array(np.float32(_numbers(first.size))),
        "leaf_targetids": [0] * (trees * leaves),
        "leaf_weights": from_array(np.float32(_numbers(trees * leaves))),
    }
    for side, target in (("true", first), ("false", first + 1)):
        attributes[f"nodes_{side}nodeids"] = place[target].tolist()
        attributes[f"nodes_{side}leafs"] = is_leaf[target].astype(int).tolist()
    return attributes


def _trees(rows):
    x, labels = normal(rows, FEATURES), list(range(CLASSES))
    boosted = functools.partial(_ensemble, 500, 31, "target", 1)
    yield classical("TreeEnsembleRegressor", x, lazy=boosted, n_targets=1, about="500 boosted")
    forest = {"lazy": functools.partial(_ensemble, 500, 256, "class", CLASSES), "outputs": 2}
    yield classical(
        "TreeEnsembleClassifier", x, **forest, classlabels_int64s=labels, about="forest of 500"
    )
    unified = functools.partial(_unified_ensemble, 500, 31)
    yield classical("TreeEnsemble", x, lazy=unified, n_targets=1, ml_opset=5, about="500 boosted")


def _linear_models(rows):
    x, labels = normal(rows, FEATURES), {"classlabels_ints": list(range(CLASSES)), "outputs": 2}
    yield classical("LinearRegressor", x, coefficients=_numbers(FEATURES), intercepts=[0.5])
    planes = {"coefficients": _numbers(CLASSES * FEATURES), "intercepts": _numbers(CLASSES)}
    yield classical("LinearClassifier", x, **planes, **labels, post_transform="SOFTMAX")
    kernel = {
        "kernel_type": "RBF",
        "kernel_params": [1 / FEATURES, 0.0, 3.0],
        "support_vectors": _numbers(SUPPORT_VECTORS * FEATURES),
        "coefficients": _numbers(SUPPORT_VECTORS),
        "rho": [0.5],
    }
    yield classical("SVMRegressor", x, **kernel, n_supports=SUPPORT_VECTORS)
    halves = {"vectors_per_class": [SUPPORT_VECTORS // 2] * 2, "classlabels_ints": [0, 1]}
    yield classical("SVMClassifier", x, **kernel, **halves, outputs=2)


def _preprocessing(rows):
    x, numbers = normal(rows, FEATURES), _numbers(FEATURES)
    yield classical("ArrayFeatureExtractor", x, list(range(0, FEATURES, 2)))
    yield classical("Binarizer", x)
    yield classical("FeatureVectorizer", x, x, inputdimensions=[FEATURES] * 2)
    yield classical("Imputer", x, imputed_value_floats=numbers, replaced_value_float=np.nan)
    yield classical("Normalizer", x, norm="L2")
    yield classical("Scaler", x, offset=numbers, scale=numbers)
    yield classical("OneHotEncoder", integers(rows, 1, below=100), cats_int64s=list(range(100)))
    yield classical("ZipMap", uniform(rows, CLASSES), classlabels_int64s=list(range(CLASSES)))


def _strings(rows):
    known, numbers = vocabulary(20000), list(range(20000))
    words, sentences = texts(rows, known=len(known)), texts(rows, words=12)
    yield classical("LabelEncoder", words, keys_strings=known, values_int64s=numbers)
    yield classical("CategoryMapper", words, cats_strings=known, cats_int64s=numbers)
    yield single("RegexFullMatch", words, pattern=r"\w+7\d*", opset=20)
    yield single("StringConcat", words, words, opset=20)
    yield single("StringSplit", sentences, outputs=2, opset=20)
    yield single("StringNormalizer", words, case_change_action="UPPER", locale="C")
    tokens = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": r"\w+"}
    yield single("Tokenizer", sentences, **tokens, domain=MICROSOFT)
    lengths = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    pool = {"pool_strings": known[:1000], "ngram_counts": [0], "ngram_indexes": numbers[:1000]}
    yield single("TfIdfVectorizer", texts(rows, 12), mode="TF", **lengths, **pool)
