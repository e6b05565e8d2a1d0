"""SmolLM2's perplexity beside ONNX Runtime's on the same file. Random weights hide faults that trained ones show.

    python -m benchmarks.language_models.perplexity --device cpu
    GGML_PY_GPU_PROFILE=hardware python -m benchmarks.language_models.perplexity --device gpu --tokens 128

The text is read twice: as one prompt, and token by token. The files are written once, into --folder.
q4 and q4f32 have the same weights, but q4 lets a runtime round activations to 8 bits, each in its own way.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.accuracy import perplexity_of, relative_error
from benchmarks.language_models.checkpoint import TrainedWeights
from benchmarks.language_models.decoder import Decoder, room_for
from benchmarks.language_models.onnx_twin import FORMS, write_onnx
from benchmarks.language_models.presets import FOLDER, PRESETS
from benchmarks.report import table

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGEST_GAP = 0.005
_TEXT = Path(__file__).parents[2] / "docs" / "architecture.md"


def logits_of(decoder: Decoder, ids: np.ndarray, at_once: int) -> np.ndarray:
    decoder.start(room=room_for(len(ids)))
    turns = np.split(ids[None], range(at_once, len(ids), at_once), axis=1)
    return np.concatenate([decoder.step(tokens)[0] for tokens in turns], dtype=np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--forms", nargs="+", choices=FORMS, default=["q4f16", "q4", "q4f32", "f16"])
    add("--device", default="gpu")
    add("--precision", default="exact")
    add("--threads", type=int)
    add("--text", type=Path, default=_TEXT)
    add("--tokens", type=int, default=1024, help="from the start of the text")
    add("--folder", type=Path, default=FOLDER)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    ids, is_right = np.array(tokenizer.encode(given.text.read_text()).ids[: given.tokens]), True
    print(table(["File", "Read", "ggml_py", "ONNX Runtime", "Gap, %", "Logits' error"], []), flush=True)
    for form in given.forms:
        if not (path := given.folder / f"smollm2-{form}.onnx").exists():
            write_onnx(TrainedWeights(REPOSITORY, PRESETS["135m"]), form, path, all_logits=True)
        expected = logits_of(Decoder(path, reference=True, threads=given.threads), ids, len(ids))
        ours = Decoder(path, device=given.device, precision=given.precision, threads=given.threads)
        for how, at_once in {"as a prompt": len(ids), "token by token": 1}.items():
            logits = logits_of(ours, ids, at_once)
            actual, theirs = (perplexity_of(each, ids) for each in (logits, expected))
            gap, error = actual / theirs - 1, relative_error(logits, expected)
            is_right &= abs(gap) <= LARGEST_GAP
            print(f"| {form} | {how} | {actual:.3f} | {theirs:.3f} | {100 * gap:+.2f} | {error:.1e} |", flush=True)
    raise SystemExit(not is_right)


if __name__ == "__main__":
    main()
