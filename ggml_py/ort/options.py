"""ONNX Runtime's options. Those that only tune it are accepted; those that would change a result are refused."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from ggml_py.errors import InvalidState
from ggml_py.onnx import options
from ggml_py.ort import errors
from ggml_py.ort.swap import lacking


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
    """The CPU threads; 0 or less is one for each core. The other fields have no effect."""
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

    add_session_config_entry = _Configurable._add_entry
    get_session_config_entry = _Configurable._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """A hint that plans do not need: the axis stays free."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented(lacking("libraries of custom operators"))

    def add_initializer(self, *_: object) -> NoReturn:
        raise errors.NotImplemented(lacking("way to replace a model's initializers"))

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass
class RunOptions(_Configurable, options.RunOptions):
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Configurable._add_entry
    get_run_config_entry = _Configurable._get_entry
