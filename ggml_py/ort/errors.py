"""ONNX Runtime's exceptions. As there, they are of no built-in kind; each is a `gg.Error` too."""

from ggml_py import errors


class Fail(errors.Error):
    """A run failed or was stopped."""


class InvalidArgument(errors.Error):
    """A wrong name, type, size or index."""


class NoSuchFile(errors.Error):
    """The model is absent."""


class InvalidProtobuf(errors.Error):
    """The file is no ONNX model."""


class InvalidGraph(errors.Error):
    """The file is ONNX, and breaks its rules."""


class NotImplemented(errors.Error):
    """The model, or an option, needs what ggml_py lacks."""


class EPFail(errors.Error):
    """The device is absent, or failed."""


class RuntimeException(errors.Error):
    """Memory ran out."""


class NoModel(errors.Error):
    """Never raised; clients name it."""


class EngineError(errors.Error):
    """Never raised; clients name it."""


class ModelLoaded(errors.Error):
    """Never raised; clients name it."""


_KINDS: dict[type, type[errors.Error]] = {
    errors.InvalidArgument: InvalidArgument,
    errors.InvalidType: InvalidArgument,
    errors.OutOfRange: InvalidArgument,
    errors.FileNotFound: NoSuchFile,
    errors.NotAModel: InvalidProtobuf,
    errors.InvalidModel: InvalidGraph,
    errors.Unsupported: NotImplemented,
    errors.DeviceError: EPFail,
    errors.OutOfMemory: RuntimeException,
}


def translated(error: errors.Error) -> errors.Error:
    return next((theirs for ours, theirs in _KINDS.items() if isinstance(error, ours)), Fail)(str(error))
