"""Of onnxruntime.transformers, only what optimum needs to run a model."""
