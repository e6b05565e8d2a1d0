"""Chat with SmolLM2, whose cache of keys and values stays on the device. Each line of input is a turn.

python -m benchmarks.zoo smollm2      # exports the model; needs the `slow` extra
python examples/chat.py [--device gpu] ~/.cache/ggml_py/zoo/smollm2.onnx
"""

import argparse
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import ggml_py as gg

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING = "<|im_start|>system\nYou are a helpful assistant."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
MOST_TOKENS = 256


class Decoder:
    def __init__(self, session: gg.InferenceSession) -> None:
        self.session, self.binding, self.length = session, session.io_binding(), 0
        logits, *present = session.get_outputs()
        self.binding.bind_output(logits.name)
        for each in present:
            self.binding.bind_output(each.name, "gpu")
        self.cache = {
            each.name: gg.OrtValue.ortvalue_from_shape_and_type([1, each.shape[1], 0, each.shape[3]], np.float32, "gpu")
            for each in session.get_inputs()
            if each.name.startswith("past")
        }

    def next_after(self, tokens: list[int]) -> int:
        positions = np.arange(self.length + len(tokens))[None]
        self.binding.bind_cpu_input("input_ids", np.array([tokens]))
        self.binding.bind_cpu_input("attention_mask", np.ones_like(positions))
        self.binding.bind_cpu_input("position_ids", positions[:, self.length :])
        for name, value in self.cache.items():
            self.binding.bind_ortvalue_input(name, value)
        self.session.run_with_iobinding(self.binding)
        logits, *present = self.binding.get_outputs()
        self.cache, self.length = dict(zip(self.cache, present)), positions.size
        return int(logits.numpy()[0, -1].argmax())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    decoder = Decoder(gg.InferenceSession(arguments.model, device=arguments.device))
    print("Say something; Ctrl-D ends the chat.", file=sys.stderr)
    for line in sys.stdin:
        tokens = tokenizer.encode(("" if decoder.length else OPENING) + TURN.format(line.strip())).ids
        stream = DecodeStream(skip_special_tokens=True)
        for _ in range(MOST_TOKENS):
            tokens = [decoder.next_after(tokens)]
            if tokens[0] == tokenizer.token_to_id("<|im_end|>"):
                break
            print(stream.step(tokenizer, tokens[0]) or "", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
