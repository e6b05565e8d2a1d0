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


class Model:
    def __init__(self, content: ray.ObjectRef) -> None:
        # Ray hands out GPUs through CUDA_VISIBLE_DEVICES, which Vulkan ignores.
        gpus = ray.get_gpu_ids()
        device = f"gpu:{gpus[0]}" if gpus else "cpu"
        self.session = gg.InferenceSession(ray.get(content), device=device, threads=1)

    def __call__(self, batch: Batch) -> Batch:
        feeds = {each.name: batch.pop(each.name) for each in self.session.get_inputs()}
        return batch | dict(zip([each.name for each in self.session.get_outputs()], self.session.run(None, feeds)))


def infer(rows: ray.data.Dataset, model: Path, workers: int, batch_size: int = 64) -> ray.data.Dataset:
    return rows.map_batches(
        Model,
        fn_constructor_args=[ray.put(model.read_bytes())],  # so that other machines need no copy of the file
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
        num_gpus=1 if ray.cluster_resources().get("GPU") else 0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs")
    parser.add_argument("outputs")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()

    ray.init()
    infer(ray.data.read_parquet(arguments.inputs), arguments.model, arguments.workers).write_parquet(arguments.outputs)


if __name__ == "__main__":
    main()
