"""Which inputs of which operators may hold more than real numbers."""

# These only move elements, or ignore them.
_ANY_TYPE = {
    "BitCast", "CenterCropPad", "Compress", "Concat", "ConcatFromSequence", "DepthToSpace", "Expand", "Flatten",
    "Gather", "GatherElements", "GatherND", "Gradient", "Identity", "Loop", "NonZero", "OneHot", "Optional",
    "OptionalGetElement", "OptionalHasElement", "Pad", "RandomNormalLike", "RandomUniformLike", "Reshape", "Resize",
    "ReverseSequence", "Scan", "Scatter", "ScatterElements", "ScatterND", "SequenceAt", "SequenceConstruct",
    "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap", "Shape", "Size", "Slice",
    "SpaceToDepth", "Split", "SplitToSequence", "Squeeze", "TensorScatter", "Tile", "Transpose", "Trilu", "Unique",
    "Unsqueeze", "Upsample", "Where",
}  # fmt: skip
_STRINGS = {
    "ArrayFeatureExtractor", "Cast", "CastLike", "CastMap", "CategoryMapper", "DictVectorizer", "Equal", "LabelEncoder",
    "OneHotEncoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer",
}  # fmt: skip
_COMPLEX = {"Col2Im", "GridSample"}
# The parameters that hold the data, where that is not the first alone. The others are indices, sizes and the like.
_DATA = {
    **dict.fromkeys(
        ["CastLike", "Equal", "Scan", "SequenceInsert", "SequenceMap", "StringConcat", "TensorScatter"], (0, 1)
    ),
    **dict.fromkeys(["Pad", "Scatter", "ScatterElements", "ScatterND"], (0, 2)),
    **dict.fromkeys(["Loop", "OneHot"], (2,)),
    "Where": (1, 2),
}


def refused_kinds(operator: str, parameter: int = 0) -> str:
    """As numpy's `dtype.kind`: "O" for strings and "c" for complex numbers."""
    if parameter not in _DATA.get(operator, (0,)):
        return "Oc"
    return "" if operator in _ANY_TYPE else "c" if operator in _STRINGS else "O" if operator in _COMPLEX else "Oc"
