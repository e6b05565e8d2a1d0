import subprocess
import sys

import onnx.parser

SCRIPT = """
import sys
import ggml_py as gg

(y,) = gg.InferenceSession(sys.argv[1], device=sys.argv[2]).run(None, {"x": [1, -2]})
assert not {"onnx", "ml_dtypes"} & sys.modules.keys()
import onnx

(again,) = gg.InferenceSession(onnx.load(sys.argv[1]), device=sys.argv[2]).run(None, {"x": y})
print(again)
"""


def test_an_ordinary_model_runs_without_the_slow_imports_and_beside_them(device, tmp_path):
    text = "g (float[2] x) => (float[2] y) { k = Constant<value = float[2] {2, 3}>() y = Mul(x, k) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), tmp_path / "m.onnx")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "m.onnx", device]
    assert subprocess.check_output(command, text=True).strip() == "[  4. -18.]"
