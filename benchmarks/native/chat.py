"""Chats through onnxruntime-genai, and prints the answer, first logits and times as JSON."""

import json
import sys
import time

import onnxruntime_genai as genai

QUESTION = "Describe the journey of a river from the mountains to the sea."


def answer(model, tokenizer, most_tokens):
    messages = json.dumps([{"role": "user", "content": QUESTION}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, max_length=len(prompt) + most_tokens)
    generator, tokens, times = genai.Generator(model, settings), [], []
    generator.append_tokens(prompt)
    logits = generator.get_logits().ravel().tolist()
    while not generator.is_done():
        began = time.perf_counter()
        generator.generate_next_token()
        times.append(time.perf_counter() - began)
        tokens.append(int(generator.get_next_tokens()[0]))
    return {"tokens": tokens, "text": tokenizer.decode(tokens), "logits": logits, "seconds": times}


if __name__ == "__main__":
    folder, most_tokens, threads = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    config = genai.Config(folder)
    session_options = {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session_options}}}))
    model = genai.Model(config)
    print(json.dumps(answer(model, genai.Tokenizer(model), most_tokens)))
