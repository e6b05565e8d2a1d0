"""Reductions, norms and sorts along the innermost axis."""

import numpy as np

import ggml_py as gg
from operator_cases.drawing import case, softmax, tiled, with_inplace


def register(names, reference, *scalars):
    @names
    def _(draw):
        x = draw.floats()
        return [x, *scalars], reference(x)


def standardised(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


register(case("sum"), np.sum)
register(case("sum_rows"), lambda x: x.sum(-1, keepdims=True))
register(case("mean"), lambda x: x.mean(-1, keepdims=True))
register(case("cumsum"), lambda x: x.cumsum(-1))
register(with_inplace("soft_max"), softmax)
register(with_inplace("norm"), lambda x: standardised(x, 0.01), 0.01)
register(with_inplace("rms_norm"), lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.01), 0.01)
register(with_inplace("l2_norm"), lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 0.01), 0.01)


@with_inplace("group_norm")
def _(draw):
    batch, groups, width = draw.sizes(3)
    x = draw.floats(batch, groups * width, *draw.sizes(2))
    return [x, groups, 0.01], standardised(x.reshape(batch, groups, -1), 0.01).reshape(x.shape)


@with_inplace("soft_max_ext")
def _(draw):
    x = draw.floats()
    mask = draw.choice(draw.floats, draw.halves)(*draw.divisor_shape(x.shape[:2]), *x.shape[2:])
    return [x, mask, 0.5, 0.0], softmax(0.5 * x + tiled(mask, x.shape))


@case("argmax")
def _(draw):
    x = draw.floats(*draw.shape()[2:])
    return [x], x.argmax(-1)


@case("argsort")
def _(draw):
    x, order = draw.floats(), draw.choice(*gg.SortOrder)
    return [x, order], np.argsort(x if order == gg.SortOrder.ASC else -x)


@case("argsort_top_k", "top_k")
def _(draw):
    x = draw.floats()
    k = draw.size(1, x.shape[-1])
    return [x, k], np.argsort(-x)[..., :k]


@case("count_equal")
def _(draw):
    a, b = draw.indices(3, 2, *draw.shape())
    return [a, b], (a == b).sum()


@case("cross_entropy_loss")
def _(draw):
    logits = draw.floats()
    labels = draw.floats(*logits.shape, low=0, high=1)
    return [logits, labels], -(labels * np.log(softmax(logits))).sum(-1).mean()


@case("top_k_mask")
def _(draw):
    mask = draw.floats()
    picks = draw.indices(mask.shape[-1], *mask.shape[:3], draw.size())
    kept = (picks[..., None] == np.arange(mask.shape[-1])).any(-2)
    return [mask, picks, None, None, None], np.where(kept, mask, -np.inf)
