"""Rank sentences by how near they are in meaning to a question, with MiniLM (a download of 90 MB).

python examples/rank_sentences.py [--device gpu] ["a question" ["a sentence" ...]]
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ggml_py as gg

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How do I make my program run faster?"
SENTENCES = [
    "The soup needs more salt.",
    "She ran the marathon in under four hours.",
    "Profile the code, then optimise its slowest loop.",
    "Interest rates fell again in March.",
    "A graphics card can speed up matrix products.",
]


def embed(session: gg.InferenceSession, texts: list[str]) -> np.ndarray:
    """A unit vector for each text: the mean of its tokens' vectors."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(texts)
    ids, mask = np.array([each.ids for each in encodings]), np.array([each.attention_mask for each in encodings])
    (tokens,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    session = gg.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), device=arguments.device)
    question, *sentences = embed(session, [arguments.question, *arguments.sentences])
    print(arguments.question)
    for similarity, sentence in sorted(zip(sentences @ question, arguments.sentences), reverse=True):
        print(f"{similarity:7.2f}  {sentence}")
    print(f"Ran on {session.device.name}: {session.device.description}")


if __name__ == "__main__":
    main()
