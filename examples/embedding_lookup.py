"""Look up rows of a table. Usage: python examples/embedding_lookup.py [cpu|gpu]"""

import sys

import numpy as np

import ggml_py as gg

backend = gg.Backend(*sys.argv[1:])
with gg.Context() as ctx:
    table = ctx.tensor(np.arange(15, dtype=np.float32).reshape(5, 3), name="table")
    tokens = ctx.new_tensor_1d(gg.Type.I32, 2)
    rows = ctx.get_rows(table, tokens)
    graph = ctx.graph(rows)
    print(graph)

    backend.alloc(ctx)
    tokens.set([4, 1])
    backend.compute(graph)
    print(rows.numpy())

    tokens.set([4, 5])
    try:
        backend.compute(graph)
    except gg.OutOfRange as error:
        print(error)
