"""The drop-in's log. Like ONNX Runtime's, it goes to standard error unasked."""

import logging

from ggml_py.errors import InvalidArgument

logger = logging.getLogger("ggml_py.ort")
logger.setLevel(logging.INFO)
logger.propagate = False
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("ggml_py: %(message)s"))
logger.addHandler(_handler)

# The line that says who runs a model shows at ONNX Runtime's default severity, 2.
_LEVELS = {0: logging.DEBUG, 1: logging.INFO, 2: logging.INFO, 3: logging.ERROR, 4: logging.CRITICAL}


def set_default_logger_severity(severity: int) -> None:
    if severity not in _LEVELS:
        raise InvalidArgument(f"a severity is from 0 (verbose) to 4 (fatal), not {severity!r}")
    logger.setLevel(_LEVELS[severity])


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is only one."""


def disable_telemetry_events() -> None:
    """ggml_py sends no telemetry either way."""


enable_telemetry_events = disable_telemetry_events
