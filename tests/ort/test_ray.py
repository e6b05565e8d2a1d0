"""The Ray example, on this machine. It needs `ray[data]`, and `unshare` and `ip` to keep Ray off the network."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).parents[2]
ROWS = 4096
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="ray is not installed")]


def lose_a_worker_part_way(gpus_per_node):
    import ray
    from ray.cluster_utils import Cluster

    from examples import ray_batches

    killed = Path("killed").resolve()

    class Mortal(ray_batches.Model):
        def __call__(self, batch):
            if batch["id"][0] == ROWS // 2 and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            step = next(each for each in self.session.explain({"x": batch["x"]}) if "add" in each.what)
            notes = {"node": ray.get_runtime_context().get_node_id(), "device": self.session.device.name}
            notes |= {"assigned": os.environ.get("CUDA_VISIBLE_DEVICES", ""), "where": step.where}
            return super().__call__(batch) | {name: np.full(len(batch["id"]), note) for name, note in notes.items()}

    node = {"num_cpus": 1, "num_gpus": gpus_per_node, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        table = [{"id": row, "x": np.float32([row, -row])} for row in range(ROWS)]
        ray_batches.Model = Mortal
        blocks, workers = ray.data.from_items(table, override_num_blocks=64), 2 * max(gpus_per_node, 1)
        rows = ray_batches.infer(blocks, Path("model.onnx"), workers).take_all()
        np.savez("rows.npz", **{name: [row[name] for row in rows] for name in rows[0]})
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def python(tmp_path):
    """Runs a program beside model.onnx, with no network but loopback. Its processes end when it does."""
    text = '<ir_version: 10, opset_import: ["": 18]> twice (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    # Without this file, Ray would try to ask cloud metadata servers where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    private = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]

    def run(*arguments):
        command = [*apart, "sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable, *arguments]
        environment = os.environ | private | {"PYTHONPATH": str(ROOT)}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=900)

    return run


def test_no_row_is_lost_with_a_worker(python, device, tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0,0")  # one device, as two
    python(__file__, "2" if device == "gpu" else "0")
    rows = np.load(tmp_path / "rows.npz")
    assert (tmp_path / "killed").exists() and len(set(rows["node"])) == 2
    assert sorted(rows["id"]) == list(range(ROWS)) and set(rows["where"]) == {device}
    np.testing.assert_array_equal(rows["y"], rows["id"][:, None] * [2, -2])
    if device == "gpu":
        assert set(zip(rows["assigned"], rows["device"])) == {("0", "gpu:0"), ("1", "gpu:1")}


def test_the_program_reads_and_writes_parquet(python, tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"id": range(300), "x": [[row, -row] for row in range(300)]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "inputs")
    python(ROOT / "examples/ray_batches.py", "--workers", "1000", "model.onnx", "inputs", "outputs")
    rows = pyarrow.parquet.read_table(tmp_path / "outputs").sort_by("id").to_pylist()
    assert rows == [{"id": row, "y": [2 * row, -2 * row]} for row in range(300)]


def test_ray_counts_discrete_cards_in_pci_order(monkeypatch):
    from examples import ray_batches

    addresses = {"gpu:0": "0000:00:02.0", "gpu:1": "0000:c1:00.0", "gpu:2": "0000:41:00.0"}
    found = [
        SimpleNamespace(name=name, pci_address=address, is_gpu=True, is_integrated=name == "gpu:0")
        for name, address in addresses.items()
    ]
    monkeypatch.setattr(ray_batches.gg, "devices", lambda: found)
    for assigned, expected in ([0], "gpu:2"), (["1"], "gpu:1"), ([], "cpu"):
        monkeypatch.setattr(ray_batches.ray, "get_gpu_ids", assigned.copy)
        assert ray_batches.assigned_device() == expected


if __name__ == "__main__":
    lose_a_worker_part_way(int(sys.argv[1]))
