"""ONNX Runtime's options. Those that only tune it are accepted; those that change a result are followed or refused."""

import operator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from ggml_py.errors import InvalidState
from ggml_py.onnx import options
from ggml_py.ort import errors
from ggml_py.ort.free_dimensions import FreeDimensions
from ggml_py.ort.swap import lacking

# Entries with which ONNX Runtime computes something else than the model defines, each with the value that turns it off.
_REFUSED_ENTRIES = {
    "mlas.use_lut_gemm": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.gqa_value_layout": "BNSH",
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False)
class _Configurable:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidState(f"no configuration entry has the key {key!r}")
        return self._entries[key]


@dataclass(eq=False)
class SessionOptions(_Configurable):
    intra_op_num_threads: int = 0
    """The CPU threads; 0 or less is one for each core. ONNX Runtime's other fields have no effect."""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    free_dimensions: FreeDimensions = field(default_factory=FreeDimensions, repr=False)

    add_session_config_entry = _Configurable._add_entry
    get_session_config_entry = _Configurable._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_dimensions.by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.free_dimensions.by_denotation[denotation.lower()] = operator.index(size)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented(lacking("libraries of custom operators"))

    def add_initializer(self, *_: object) -> NoReturn:
        raise errors.NotImplemented(lacking("way to replace a model's initializers"))

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer

    def add_provider(self, *_: object) -> NoReturn:
        raise errors.NotImplemented("ggml_py takes providers only through InferenceSession's `providers`")

    add_provider_for_devices = set_provider_selection_policy = set_provider_selection_policy_delegate = add_provider

    def has_providers(self) -> bool:
        return False

    def set_load_cancellation_flag(self, value: bool) -> None:
        if value:
            raise errors.NotImplemented(lacking("way to cancel a load"))


@dataclass
class RunOptions(_Configurable, options.RunOptions):
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Configurable._add_entry
    get_run_config_entry = _Configurable._get_entry

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise errors.NotImplemented(lacking("LoRA adapters"))


def flushes_denormals(sess_options: SessionOptions) -> bool:
    return options.config_entry(sess_options, "session.set_denormal_as_zero") == "1"


def wants_floats(sess_options: SessionOptions) -> bool:
    """With either entry, ONNX Runtime computes `MatMulNBits` in floats whatever its `accuracy_level`."""
    keys = "mlas.qnbit.force_fp32", "session.disable_prepacking"
    return any(options.config_entry(sess_options, key) == "1" for key in keys)


def check_entries(sess_options: SessionOptions) -> None:
    for key, off in _REFUSED_ENTRIES.items():
        if (value := options.config_entry(sess_options, key)) not in ("", off):
            raise errors.NotImplemented(
                f"the configuration entry {key}={value!r} changes a model's results, and ggml_py lacks it; "
                f"remove it, or set it to {off!r}"
            )
