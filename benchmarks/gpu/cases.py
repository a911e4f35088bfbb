"""The inputs of each network. The networks themselves need PyTorch, and these do not."""

import functools

import numpy as np

GPT2_CACHE = [f"{layer}.{part}" for layer in range(12) for part in ("key", "value")]


def images(batch, height=224, width=224):
    rng = np.random.default_rng(0)
    return {"images": rng.standard_normal((batch, 3, height, width), np.float32)}


def spectrograms(batch):
    """Of 30 seconds, as Whisper takes them."""
    return {"features": np.random.default_rng(0).standard_normal((batch, 80, 3000), np.float32)}


def tokens(batch, length):
    """The first row is full, and the others are padded."""
    rng = np.random.default_rng(length)
    used = np.append(length, rng.integers(length // 2, length, batch - 1))
    mask = (np.arange(length) < used[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def decoding(batch, past, length=1):
    rng = np.random.default_rng(past)
    return {
        "input_ids": rng.integers(50000, size=(batch, length)),
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
    } | {f"past.{x}": rng.standard_normal((batch, 12, past, 64), np.float32) for x in GPT2_CACHE}


def _batches(make, counts, *extents):
    suffix = "".join(f"x{extent}" for extent in extents)
    return {f"{count}{suffix}": functools.partial(make, count, *extents) for count in counts}


# For each network, the function that makes the feed of each timed case.
CASES = {
    "resnet50": _batches(images, (1, 32), 224, 224),
    "efficientnet-b0": _batches(images, (1, 32), 224, 224),
    "bert-base": _batches(tokens, (1, 32), 128) | _batches(tokens, (1, 32), 512),
    "vit-b16": _batches(images, (1, 32), 224, 224),
    "detr": _batches(images, (1, 4), 800, 1066),
    "whisper-encoder": _batches(spectrograms, (1,)),
    "gpt2": {"1, after 128": functools.partial(decoding, 1, 128)},
}
