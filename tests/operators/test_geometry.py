"""Windows, resizing and sampling, in one to three spatial axes."""

import numpy as np
import pytest
from node_trials import f32, i64, one_node, oracle, session_of, trials

AUTO_PADS = ("SAME_UPPER", "SAME_LOWER", "VALID")
COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def window(t, rank):
    """Attributes of a window, and an image that it fits."""
    kernel, auto_pad = t.ints(rank, 1, 3), t.pick(None, None, None, *AUTO_PADS)
    dilations = None if auto_pad else t.maybe(t.ints(rank, 1, 2))  # ONNX Runtime lacks the two together
    strides = [t.int(1, size if auto_pad else 3) for size in kernel]
    pads = None if auto_pad else t.maybe([t.int(0, size - 1) for size in kernel * 2])
    return t.ints(rank, 5, 9), {
        "kernel_shape": kernel,
        "strides": t.maybe(strides),
        "dilations": dilations,
        "pads": pads,
        "auto_pad": auto_pad,
    }


@trials(60)
def test_conv(t):
    (image, geometry), groups, (inputs, outputs) = window(t, t.int(1, 3)), t.int(1, 3), t.ints(2, 1, 3)
    w = t.floats(groups * outputs, inputs, *geometry["kernel_shape"])
    t.check(
        "Conv",
        t.floats(t.int(1, 3), groups * inputs, *image),
        w,
        t.maybe(t.floats(len(w))),
        group=groups,
        grow=(0, 2, 3, 4),
        **geometry,
    )


@trials(60)
def test_conv_transpose(t):
    (image, geometry), groups, (inputs, outputs) = window(t, t.int(1, 3)), t.int(1, 3), t.ints(2, 1, 3)
    strides, kernel = geometry["strides"] or [1] * len(image), geometry["kernel_shape"]
    if not geometry["pads"] and t.int(0, 2) == 0:
        geometry["output_shape"] = [
            (size - 1) * stride + k - t.int(0, 3) for size, stride, k in zip(image, strides, kernel)
        ]
    t.check(
        "ConvTranspose",
        t.floats(t.int(1, 2), groups * inputs, *image),
        t.floats(groups * inputs, outputs, *kernel),
        t.maybe(t.floats(groups * outputs)),
        group=groups,
        grow=[0] if "output_shape" in geometry else (2, 3, 4),
        output_padding=t.maybe([t.int(0, stride - 1) for stride in strides]),
        **geometry,
    )


@trials(60)
def test_pooling(t):
    image, geometry = window(t, t.int(1, 3))
    x, geometry["ceil_mode"] = t.floats(2, t.int(1, 3), *image) - 4, t.int(0, 1)
    t.check("MaxPool", x, grow=(2, 3, 4), **geometry)
    t.check("AveragePool", x, count_include_pad=t.int(0, 1), grow=(2, 3, 4), **geometry)
    t.check("LpPool", x, p=t.int(1, 3), **geometry)


@pytest.mark.parametrize(("opset", "ceil_mode", "expected"), [(11, 0, 0.5), (11, 1, 1), (19, 0, 1), (19, 1, 1)])
def test_average_of_a_window_larger_than_its_input(device, opset, ceil_mode, expected):
    """Without ceil_mode the standard gives no result, so these are ONNX Runtime's. With it, they are PyTorch's too."""
    settings = {"kernel_shape": [2], "strides": [2], "count_include_pad": 1, "ceil_mode": ceil_mode, "opset": opset}
    model, feeds = one_node("AveragePool", f32([[[1]]]), **settings)
    for session in session_of(model, device), oracle(model):
        assert session.run(None, feeds)[0].tolist() == [[[expected]]]


@trials(12)
def test_windows_may_be_larger_than_their_input(t):
    image = t.ints(t.int(1, 3), 1, 3)
    settings = {"kernel_shape": [size + t.int(0, 2) for size in image], "strides": [3] * len(image)}
    settings |= {"pads": [t.int(0, min(size - 1, 1)) for size in settings["kernel_shape"] * 2]}
    settings |= {"count_include_pad": t.int(0, 1)}
    t.check("AveragePool", t.floats(1, 2, *image), ceil_mode=t.int(0, 1), opset=t.pick(11, 19), **settings)
    levels, unit = np.full((1, 2, *image), 251, np.uint8), (f32(1), np.uint8(0))
    t.check("QLinearAveragePool", levels, *unit, f32(1.001), unit[1], domain="com.microsoft", opset=1, **settings)


@trials(24)
def test_max_pool_finds_the_first_of_equal_cells(t):
    image, geometry = window(t, t.int(1, 3))
    t.check(
        "MaxPool", t.between(-3, 0, 2, 2, *image, dtype=np.float32), outputs=2, storage_order=t.int(0, 1), **geometry
    )


@trials(18)
def test_col2im_and_deformable_conv(t):
    image, kernel, strides, pads = t.ints(2, 4, 6), t.ints(2, 1, 3), t.ints(2, 1, 2), t.ints(4, 0, 2)
    counts = (i64(image) + pads[:2] + pads[2:] - kernel) // strides + 1
    taps, groups, offset_groups = np.prod(kernel), t.int(1, 2), t.int(1, 2)
    t.check("Col2Im", t.floats(2, 3 * taps, counts.prod()), i64(image), i64(kernel), strides=strides, pads=pads)
    t.check(
        "DeformConv",
        t.floats(2, 4, *image),
        t.floats(6, 4 // groups, *kernel),
        t.floats(2, offset_groups * taps * 2, *counts),
        t.maybe(t.floats(6)),
        t.maybe(t.floats(2, offset_groups * taps, *counts)),
        group=groups,
        offset_group=offset_groups,
        strides=strides,
        pads=pads,
    )


@trials(9)
def test_what_exporters_get_away_with(t):
    """ONNX Runtime runs these, so models rely on them."""
    x = t.floats(1, 2, 2, 3)
    t.check(t.pick("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], strides=[2, 2])
    t.check("Conv", x, t.floats(1, 2, 2, 2), auto_pad="", pads=[1, 0, 0, 1])
    t.check("Resize", x, None, f32([1, 1, 1.2, 1.2]), mode="linear")
    t.check("Resize", t.between(0, 255, 1, 2, 4, 5, dtype=np.uint8), None, f32([1, 1, 2, 2]), mode="linear")
    t.check("Concat", t.floats(0, 0, 0, 0), x, axis=t.axis(4))


@trials(3)
def test_an_empty_batch(t):
    x, w = t.floats(0, 2, 4, 4), t.floats(2, 2, 2, 2)
    t.check("Conv", x, w)
    t.check("ConvTranspose", x, w, strides=[2, 2])
    t.check(t.pick("MaxPool", "AveragePool"), x, kernel_shape=[2, 2], pads=[1, 1, 1, 1])
    t.check("Resize", x, None, f32([1, 1, 2, 2]), mode=t.pick("nearest", "linear"))
    t.check(t.pick("Softmax", "LogSoftmax", "Hardmax"), x, axis=t.axis(4))


def target(t):
    """Scales or sizes for the last two of four axes."""
    scales = f32([1, 1, *(t.pick(0.3, 0.5, 0.6, 0.7, 1.25, 1.5, 2, 2, 3, 2.4) for _ in "hw")])
    return t.pick((scales, None), (None, i64([2, 3, *t.ints(2, 1, 15)])))


@trials(90)
def test_resize_nearest(t):
    t.check(
        "Resize",
        t.floats(2, 3, *t.ints(2, 4, 10)),
        None,
        *target(t),
        nearest_mode=t.pick(*ROUNDINGS),
        coordinate_transformation_mode=t.pick(*COORDINATES),
        grow=(2, 3),
    )


@trials(60)
def test_resize_blending(t):
    t.check(
        "Resize",
        t.floats(2, 3, *t.ints(2, 4, 10)),
        None,
        *target(t),
        mode=t.pick("linear", "cubic"),
        coordinate_transformation_mode=t.pick(*COORDINATES),
        antialias=t.pick(0, 0, 1),
        cubic_coeff_a=t.maybe(-0.5),
        terms=1,
        grow=(2, 3),
    )


@trials(24)
def test_resize_of_old_opsets(t):
    x, mode, scales = t.floats(1, 2, 4, 6), t.pick("nearest", "linear"), [1, 1, *(t.pick(1.25, 2, 3.5) for _ in "hw")]
    t.check("Upsample", x, opset=7, mode=mode, scales=f32(scales))
    t.check("Upsample", x, f32(scales), opset=9, mode=mode)
    t.check("Resize", x, f32(scales) ** t.pick(1, -0.5), opset=10, mode=mode)
    t.check(
        "Resize",
        x,
        f32([]),
        f32([]),
        i64([1, 2, 7, 5]),
        opset=11,
        mode=mode,
        coordinate_transformation_mode=t.pick("tf_half_pixel_for_nn", "asymmetric"),
    )


@trials(18)
def test_resize_crops_and_keeps_aspect(t):
    x, sizes, mode = t.floats(1, 2, 6, 9), i64([t.pick(2, 5, 7, 12), t.pick(1, 4, 10, 12)]), t.pick("nearest", "linear")
    t.check(
        "Resize",
        x,
        f32(t.random.uniform(-0.2, 1.2, 4)),
        None,
        sizes,
        axes=[2, 3],
        mode=mode,
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
    )
    t.check(
        "Resize",
        x,
        None,
        None,
        sizes,
        axes=[3, 2],
        mode="linear",
        keep_aspect_ratio_policy=t.pick("not_larger", "not_smaller"),
    )


@trials(45)
def test_grid_sample(t):
    rank, align = t.int(2, 3), t.int(0, 1)
    t.check(
        "GridSample",
        t.floats(2, 3, *t.ints(rank, 2, 5)),
        t.floats(2, *t.ints(rank, 1, 4), rank) * t.pick(1, 3),
        mode=t.pick("linear", "nearest", "cubic" if rank == 2 else None),
        align_corners=align,
        padding_mode=t.pick("zeros", "border", "reflection"),
        terms=1,
        grow=(2, 3),
    )
    t.check("AffineGrid", t.floats(2, rank, rank + 1), i64([2, 3, *t.ints(rank, 2, 4)]), align_corners=align)


@trials(30)
def test_regions_of_interest(t):
    x, count, (height, width) = t.floats(2, 3, 9, 11), t.int(0, 5), t.ints(2, 1, 4)
    corners = t.random.uniform(-4, 18, (count, 2))
    boxes, images = f32(np.hstack([corners, corners + t.random.uniform(0, 12, (count, 2))])), t.between(0, 1, count)
    opset, coordinates = t.pick((10, None), (16, "half_pixel"), (16, "output_half_pixel"))
    t.check(
        "RoiAlign",
        x,
        boxes,
        images,
        opset=opset,
        coordinate_transformation_mode=coordinates,
        output_height=height,
        output_width=width,
        mode=t.pick("avg", "max"),
        sampling_ratio=t.int(0, 2),
        spatial_scale=0.5,
        terms=1,
    )
    t.check("MaxRoiPool", x, f32(np.column_stack([images, boxes])), pooled_shape=[height, width], spatial_scale=0.5)


@trials(45)
def test_non_max_suppression(t):
    """Whole coordinates and few scores, so that ties and exact thresholds are common."""
    batch, count = t.int(1, 2), t.int(0, 30)
    t.check(
        "NonMaxSuppression",
        t.between(0, 5, batch, count, 4, dtype=np.float32),
        t.between(-1, 3, batch, t.int(1, 3), count, dtype=np.float32),
        t.pick(None, i64([3]), i64([2**62]), i64([9])),
        t.maybe(f32([t.pick(0, 0.25, 0.5, 1)])),
        t.maybe(f32([t.int(0, 2)])),
        center_point_box=t.int(0, 1),
    )
