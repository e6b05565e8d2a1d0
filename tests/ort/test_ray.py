"""The Ray example on two nodes of this machine. It needs `ray[data]`."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).parents[2]
ROWS = 4096


def lose_a_worker_part_way(folder):
    import ray
    from ray.cluster_utils import Cluster

    from examples import ray_batches

    class Mortal(ray_batches.Model):
        def __call__(self, batch):
            if batch["id"][0] == ROWS // 2 and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch) | {
                "node": np.full(len(batch["id"]), ray.get_runtime_context().get_node_id())
            }

    node = {"num_cpus": 1, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        table = [{"id": row, "x": np.float32([row, -row])} for row in range(ROWS)]
        ray_batches.Model = Mortal
        rows = ray_batches.infer(
            ray.data.from_items(table, override_num_blocks=64), folder / "model.onnx", 2
        ).take_all()
        np.savez(folder / "rows.npz", **{name: [row[name] for row in rows] for name in ("id", "y", "node")})
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ray"), reason="ray is not installed")
def test_no_row_is_lost_with_a_worker(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> twice (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    # Ray stays on loopback. Without this file it would ask cloud metadata servers where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    private = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run(
        [sys.executable, __file__, tmp_path], env=os.environ | private | {"PYTHONPATH": str(ROOT)}, check=True
    )
    rows = np.load(tmp_path / "rows.npz")
    assert (tmp_path / "killed").exists() and len(set(rows["node"])) == 2
    assert sorted(rows["id"]) == list(range(ROWS))
    np.testing.assert_array_equal(rows["y"], rows["id"][:, None] * [2, -2])


if __name__ == "__main__":
    lose_a_worker_part_way(Path(sys.argv[1]))
