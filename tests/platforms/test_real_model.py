"""all-MiniLM-L6-v2 against what onnxruntime gave on x86-64. `make windows` and `make arm` run it.

Run this file with the model's path to store those results again.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support.engines import relative_error, run_onnxruntime

import lockstep

STORED = Path(__file__).with_name("minilm.npy")
# "Hello world", and "Yes" with padding.
TOKENS = np.int64([[101, 7592, 2088, 102], [101, 2748, 102, 0]])
FEED = {"input_ids": TOKENS, "attention_mask": np.sign(TOKENS), "token_type_ids": 0 * TOKENS}


@pytest.mark.skipif("MINILM" not in os.environ, reason="MINILM does not name the model's file")
def test_a_sentence_encoder_gives_the_stored_results_cold_and_warm():
    options = lockstep.SessionOptions()
    options.intra_op_num_threads = 2
    cold, warm = (
        lockstep.InferenceSession(os.environ["MINILM"], options).run(None, FEED)[0] for _ in "ab"
    )
    assert relative_error(cold, np.load(STORED)) < 5e-6
    np.testing.assert_array_equal(warm, cold)


if __name__ == "__main__":
    np.save(STORED, run_onnxruntime(sys.argv[1], FEED)[0])
