"""Our session, with ONNX Runtime's providers, exceptions and remaining methods."""

import inspect
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.core.device import default_threads
from ggml_py.errors import Error, InvalidType, MissingFeed
from ggml_py.onnx import session
from ggml_py.onnx.graph import Model
from ggml_py.onnx.options import RunOptions, config_entry
from ggml_py.ort.binding import IOBinding
from ggml_py.ort.denormals import denormals_as_zero
from ggml_py.ort.errors import translated
from ggml_py.ort.logs import logger
from ggml_py.ort.options import SessionOptions, check_entries, flushes_denormals, wants_floats
from ggml_py.ort.providers import device_for, providers_on
from ggml_py.ort.swap import overrides
from ggml_py.ort.tuning import ignore

_SETTINGS = [
    name
    for name, parameter in inspect.signature(session.InferenceSession).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]
_defaults: dict[str, Any] = {}


def set_seed(seed: int) -> None:
    """The seed of the random operators in sessions made from now on."""
    _defaults["seed"] = int(np.int64(seed).astype(np.uint64))


class InferenceSession(session.InferenceSession):
    """Takes `gg.InferenceSession`'s keywords too. Other keywords tune ONNX Runtime, and have no effect."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        if sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            raise InvalidType(f"sess_options must be a SessionOptions or None, not {type(sess_options).__name__}")
        self._sess_options = sess_options or SessionOptions()
        check_entries(self._sess_options)
        for name in ("enable_profiling", "optimized_model_filepath"):
            if getattr(self._sess_options, name):
                warnings.warn(f"ggml_py writes no file for SessionOptions.{name}", stacklevel=2)
        settings: dict[str, Any] = _defaults | overrides()
        settings["threads"] = max(self._sess_options.intra_op_num_threads, 0) or None
        settings["external_data"] = config_entry(self._sess_options, session.EXTERNAL_DATA_KEY)
        settings |= {name: keywords[name] for name in _SETTINGS if name in keywords}
        if "device" not in settings:
            settings["device"] = device_for(providers, provider_options)
        try:
            super().__init__(path_or_bytes, **settings)
        except Error as error:
            raise translated(error) from error
        self._flushes_denormals = flushes_denormals(self._sess_options) and not self.device.is_gpu
        self._threads = settings["threads"] or default_threads()
        # Private in ONNX Runtime too, and yet clients read them.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        where = f"{self.device.name} ({self.device.description})"
        if self.device.is_gpu and settings["device"] == "auto":
            where += ", or on the CPU for work too small to gain"
        model = self._model_path or f"the model {self.get_modelmeta().graph_name!r}"
        logger.info("running %s on %s, precision %s", model, where, settings.get("precision", "exact"))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` on another thread. The error is "" if all went well."""
        needed = [each.name for each in self._inputs if not each.type.startswith("optional")]
        if missing := [name for name in needed if name not in input_feed]:
            raise MissingFeed(f"nothing is fed for {missing}")

        def work(feeds: Mapping[str, Any]) -> None:
            try:
                outputs, fault = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                outputs, fault = [], str(error) or type(error).__name__
            callback(outputs, user_data, fault)

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def get_providers(self) -> list[str]:
        return list(providers_on(self.device))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return providers_on(self.device)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model again."""
        source, settings = super().__getstate__()
        kept = {name: value for name, value in settings.items() if name != "device"}
        InferenceSession.__init__(self, source, self._sess_options, providers, provider_options, **kept)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def disable_fallback(self) -> None:
        """A failed run is never tried again on another device."""

    enable_fallback = disable_fallback
    set_ep_dynamic_options = set_tuning_results = release_captured_graph = ignore

    def get_tuning_results(self) -> list[Any]:
        return []

    def end_profiling(self) -> str:
        """No file's name, as when profiling is off. `explain` and `ggml-py bench` profile."""
        return ""

    def __getstate__(self) -> Any:
        return self._sess_options, super().__getstate__()

    def __setstate__(self, state: Any) -> None:
        options, (source, settings) = state
        InferenceSession.__init__(self, source, options, **settings)

    def _load(self, source: Any, weights: str | None, external_data: Path | None, *, coarse: bool = True) -> Model:
        model = super()._load(source, weights, external_data, coarse=coarse and not wants_floats(self._sess_options))
        if isinstance(self._sess_options, SessionOptions):  # the real runtime's do not tell their overrides
            self._sess_options.free_dimensions.fix(model)
        return model

    def _run(self, *arguments: Any) -> list[Any]:
        try:
            if self._flushes_denormals:
                with denormals_as_zero(self._threads):
                    return super()._run(*arguments)
            return super()._run(*arguments)
        except MissingFeed:
            raise  # a ValueError there too
        except Error as error:
            raise translated(error) from error
