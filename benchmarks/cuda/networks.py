"""The networks in PyTorch, and their ONNX files."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.random_weights import randomise

FOLDER = Path.home() / ".cache/ggml_py/cuda"
CASES = [
    *("gemm:1", "resnet50:1", "resnet50:32", "vit_base_patch16_224:1", "vit_base_patch16_224:32", "efficientnet_b0:1"),
    *("efficientnet_b0:32", "densenet121:8", "bert:8", "whisper-small:1", "wav2vec2:1", "sam:1", "unet:2", "vae:1"),
    "lstm:8",
]
RECURRENT = ("lstm", "gru")
_IMAGE = (3, 224, 224)
_WIDTH = 4096  # of the bare products


class Network(NamedTuple):
    make: Callable[[], Any]
    shapes: tuple[tuple[int, ...], ...]  # of its inputs, without the batch
    vocabulary: int = 0  # if they are tokens


def _products() -> Any:
    from torch import nn

    return nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(4)))


def _recurrent(kind: str) -> Any:
    from torch import nn

    return getattr(nn, kind)(256, 512, num_layers=2, bidirectional=True, batch_first=True)


def _transformer(family: str, **settings: Any) -> Any:
    import transformers

    return getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**settings))


def _whisper_encoder() -> Any:
    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    return _transformer("Whisper", **sizes).encoder


def _unet() -> Any:
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768)


def _vae_decoder() -> Any:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, block_out_channels=(128, 256, 512, 512), layers_per_block=2)


def _classifier(name: str) -> Any:
    """timm's own weights will not do: whole branches of a ResNet are zero, and EfficientNet's activations vanish."""
    import timm

    model = timm.create_model(name)
    randomise(model, {"x": np.random.default_rng(1).standard_normal((2, *_IMAGE), np.float32)})
    return model


_NETWORKS = {
    "gemm": Network(_products, ((_WIDTH, _WIDTH),)),
    "bert": Network(lambda: _transformer("Bert"), ((384,),), vocabulary=1000),
    "whisper-small": Network(_whisper_encoder, ((80, 3000),)),
    "wav2vec2": Network(lambda: _transformer("Wav2Vec2"), ((160_000,),)),
    "sam": Network(lambda: _transformer("SamVision", initializer_range=0.02), ((3, 1024, 1024),)),
    "unet": Network(_unet, ((4, 64, 64), (), (77, 768))),
    "vae": Network(_vae_decoder, ((4, 64, 64),)),
    "lstm": Network(lambda: _recurrent("LSTM"), ((200, 256),)),
    "gru": Network(lambda: _recurrent("GRU"), ((200, 256),)),
}


def _network(case: str) -> Network:
    name = case.partition(":")[0]
    return _NETWORKS.get(name) or Network(lambda: _classifier(name), (_IMAGE,))


def feeds_of(case: str) -> dict[str, np.ndarray]:
    network, batch, random = _network(case), int(case.partition(":")[2] or 1), np.random.default_rng(0)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        if network.vocabulary:
            return random.integers(network.vocabulary, size=(batch, *shape))
        if not shape:  # a diffusion model's time step
            return np.full(batch, 500, np.float32)
        return random.standard_normal((batch, *shape), np.float32)

    return {f"x{at}": draw(shape) for at, shape in enumerate(network.shapes)}


def module_of(case: str) -> Any:
    """With the same weights in every process, and only its first output."""
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # TF32 has no more digits than float16

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = _network(case).make()

        def forward(self, *inputs: Any) -> Any:
            outputs = self.network(*inputs)
            return outputs if isinstance(outputs, torch.Tensor) else outputs[0]

    return FirstOutput().eval()


def exported(case: str, folder: Path) -> Path:
    """A folder with `model.onnx` and PyTorch's float32 result, `expected.npy`. It is written once."""
    target = folder / case.replace(":", "-")
    if target.exists():
        return target
    import torch

    device, feeds = "cuda" if torch.cuda.is_available() else "cpu", feeds_of(case)
    module, inputs = module_of(case).to(device), tuple(torch.from_numpy(each).to(device) for each in feeds.values())
    draft = Path(tempfile.mkdtemp(dir=folder))
    np.save(draft / "expected.npy", module(*inputs).cpu().numpy())
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(feeds), "output_names": ["y"]}
        torch.onnx.export(module, inputs, str(draft / "model.onnx"), dynamo=False, opset_version=17, **names)
    return draft.rename(target)
