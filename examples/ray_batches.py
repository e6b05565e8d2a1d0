"""Run a model over a table on Ray Data, with one copy of the model in each worker, and one GPU if there are any.

    pip install "ray[data]"
    python examples/ray_batches.py [--workers 2] model.onnx inputs/ outputs/

The folders hold Parquet files. Each input of the model is a column, and each output becomes one. The program joins
the cluster that RAY_ADDRESS names, or else starts one on this machine. Ray restarts a worker that dies, and runs its
batches again.
"""

import argparse
from pathlib import Path

import numpy as np
import ray

import ggml_py as gg

Batch = dict[str, np.ndarray]


def assigned_device() -> str:
    """Ray hands out GPUs through CUDA_VISIBLE_DEVICES, which Vulkan ignores. It counts cards in their PCI order."""
    if not (assigned := ray.get_gpu_ids()):
        return "cpu"
    gpus = [each for each in gg.devices() if each.is_gpu]
    cards = sorted([each for each in gpus if not each.is_integrated] or gpus, key=lambda each: each.pci_address)
    if int(assigned[0]) >= len(cards):
        raise gg.DeviceError(f"Ray assigned GPU {assigned[0]}, and Vulkan has {len(cards)} here; see `ggml-py devices`")
    return cards[int(assigned[0])].name


def dense(column: np.ndarray) -> np.ndarray:
    """Parquet's lists arrive as arrays of arrays."""
    is_nested = column.dtype == object and isinstance(column[0], np.ndarray)
    return np.stack([dense(row) for row in column]) if is_nested else column


class Model:
    def __init__(self, content: ray.ObjectRef) -> None:
        self.session = gg.InferenceSession(ray.get(content), device=assigned_device(), threads=1)

    def __call__(self, batch: Batch) -> Batch:
        feeds = {each.name: dense(batch.pop(each.name)) for each in self.session.get_inputs()}
        return batch | dict(zip([each.name for each in self.session.get_outputs()], self.session.run(None, feeds)))


def infer(rows: ray.data.Dataset, model: Path, workers: int, batch_size: int = 64) -> ray.data.Dataset:
    return rows.map_batches(
        Model,
        fn_constructor_args=[ray.put(model.read_bytes())],  # so that other machines need no copy of the file
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        **({"num_gpus": 1, "num_cpus": 0} if ray.cluster_resources().get("GPU") else {"num_cpus": 1}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs")
    parser.add_argument("outputs", help="a folder that does not exist yet")
    parser.add_argument("--workers", type=int, help="at most; default: one for each GPU, or else for each core but one")
    arguments = parser.parse_args()

    ray.init()
    resources = ray.cluster_resources()
    # Workers that held every core would wait for ever for their rows to be read.
    if not (room := int(resources.get("GPU") or resources["CPU"] - 1)):
        parser.error("the cluster needs a GPU or a second core")
    rows = infer(ray.data.read_parquet(arguments.inputs), arguments.model, min(arguments.workers or room, room))
    rows.write_parquet(arguments.outputs, mode=ray.data.SaveMode.ERROR)  # by default, a second run would add its rows


if __name__ == "__main__":
    main()
