"""Writes torchvision's Mask R-CNN, with seeded random weights, to the path given. The example image is beside it."""

import sys
from pathlib import Path

import numpy as np
import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

target = Path(sys.argv[1])
image = torch.from_numpy(np.load(target.with_suffix(".npy")))
torch.manual_seed(0)
limits = {"min_size": 128, "max_size": 192, "rpn_post_nms_top_n_test": 30, "box_detections_per_img": 8}
model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=5, **limits)

with torch.no_grad():
    # Activations of a steady size, and scores far enough apart that rounding does not reorder them.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.4, 0.8)
            layer.bias.uniform_(0.4, 0.8)
            layer.momentum = 1.0
        elif getattr(layer, "bias", None) is not None:
            layer.bias.normal_(0, 0.01)  # the exporter shares equal biases in a way that the quantiser cannot follow
    model.backbone.train()(model.transform.normalize(image)[None])
    model.rpn.head.cls_logits.weight.mul_(2)
    model.roi_heads.box_predictor.cls_score.weight.mul_(3)

torch.onnx.export(
    model.eval(),
    ([image],),
    target,
    input_names=["image"],
    output_names=["boxes", "labels", "scores", "masks"],
    dynamic_axes={"image": [1, 2], "boxes": [0], "labels": [0], "scores": [0], "masks": [0, 2, 3]},
    opset_version=17,
    dynamo=False,
)
