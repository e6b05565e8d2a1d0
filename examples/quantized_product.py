"""What quantising a matrix saves, and what it costs. Usage: python examples/quantized_product.py [cpu|gpu]"""

import sys

import numpy as np

import ggml_py as gg

random = np.random.default_rng(0)
weights, x = random.standard_normal((512, 1024), np.float32), random.standard_normal(1024, np.float32)
exact = weights.astype(np.float64) @ x

backend = gg.Backend(*sys.argv[1:])
for kind in (gg.Type.F32, gg.Type.F16, gg.Type.Q8_0, gg.Type.Q4_0):
    with gg.Context() as ctx:
        matrix = ctx.tensor(weights, kind)
        product = backend.evaluate(ctx.mul_mat(matrix, ctx.tensor(x)))
        error = np.linalg.norm(product - exact) / np.linalg.norm(exact)
        print(f"{kind.name:5} {matrix.nbytes // 1024:5} KiB  relative error {error:.1e}")
