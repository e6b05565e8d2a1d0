"""Piper speaks a sentence, and Whisper writes down what it hears (downloads of 215 MB).

    python examples/speak_and_transcribe.py [--device gpu] [--save speech.wav] [phonemes]

Piper reads phonemes, which `espeak-ng -q --ipa "some text"` prints for any text.
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ggml_py as gg

PIPER, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER, WHISPER_ONNX = "openai/whisper-tiny", "Xenova/whisper-tiny"
PHONEMES = "ɡˈʊd mˈɔːɹnɪŋ, wiː wɪl wˈɔːk tə ðə ɹˈɪvɚ tədˈeɪ."
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MOST_TOKENS = 200


def settings_of(repository: str, file: str) -> dict:
    return json.loads(Path(hf_hub_download(repository, file)).read_bytes())


def speak(phonemes: str, device: str) -> tuple[np.ndarray, int]:
    """The samples, and how many make a second."""
    voice = settings_of(PIPER, VOICE + ".json")
    ids = [number for symbol in "_".join(f"^{phonemes}$") for number in voice["phoneme_id_map"][symbol]]
    scales = [voice["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    with gg.InferenceSession(hf_hub_download(PIPER, VOICE), device=device, seed=0) as piper:
        (sound,) = piper.run(None, {"input": [ids], "input_lengths": [len(ids)], "scales": scales})
    return sound.ravel(), voice["audio"]["sample_rate"]


def log_mel_spectrogram(sound: np.ndarray, rate: int) -> np.ndarray:
    """Whisper's input: 30 seconds at 16 kHz, as 80 bands by 3,000 frames."""
    settings = settings_of(WHISPER, "preprocessor_config.json")
    window, ratio = settings["n_fft"], settings["sampling_rate"] / rate
    sound = np.fft.irfft(np.fft.rfft(sound), round(len(sound) * ratio))[: settings["n_samples"]] * ratio
    sound = np.pad(np.pad(sound, (0, settings["n_samples"] - len(sound))), window // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(sound, window)[: -1 : settings["hop_length"]]
    power = abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1])) ** 2
    bands = np.log10(np.maximum(np.array(settings["mel_filters"]) @ power.T, 1e-10))
    return np.maximum(bands, bands.max() - 8) / 4 + 1


def transcribe(sound: np.ndarray, rate: int, device: str) -> str:
    encoder = gg.InferenceSession(hf_hub_download(WHISPER_ONNX, "onnx/encoder_model.onnx"), device=device)
    decoder = gg.InferenceSession(hf_hub_download(WHISPER_ONNX, "onnx/decoder_model_merged.onnx"), device=device)
    tokenizer = Tokenizer.from_file(hf_hub_download(WHISPER, "tokenizer.json"))
    (heard,) = encoder.run(["last_hidden_state"], {"input_features": log_mel_spectrogram(sound, rate)[None]})

    names = [each.name for each in decoder.get_inputs() if each.name.startswith("past")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in names)]
    cache = dict.fromkeys(names, np.zeros((1, 6, 0, 64), np.float32))
    vocabulary = tokenizer.get_vocab()
    tokens, end = [vocabulary[token] for token in PROMPT], vocabulary["<|endoftext|>"]
    while tokens[-1] != end and len(tokens) < MOST_TOKENS:
        cached = len(tokens) > len(PROMPT)
        feeds = {"input_ids": [tokens[-1:] if cached else tokens], "use_cache_branch": [cached]}
        logits, *present = decoder.run(wanted, feeds | cache | {"encoder_hidden_states": heard})
        # The keys and values of the sound come only from the first step.
        cache |= {name: value for name, value in zip(names, present) if ".decoder." in name or not cached}
        tokens.append(int(logits[0, -1, : end + 1].argmax()))
    return tokenizer.decode(tokens).strip()


def save(path: str, sound: np.ndarray, rate: int) -> None:
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((sound.clip(-1, 1) * 32767).astype("<i2").tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("phonemes", nargs="?", default=PHONEMES)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--save", metavar="FILE", help="write the speech to a WAV file")
    arguments = parser.parse_args()

    sound, rate = speak(arguments.phonemes, arguments.device)
    if arguments.save:
        save(arguments.save, sound, rate)
    print(f"Piper said, in {len(sound) / rate:.1f} s: {arguments.phonemes}")
    print(f"Whisper heard: {transcribe(sound, rate, arguments.device)}")


if __name__ == "__main__":
    main()
