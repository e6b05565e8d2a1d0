"""ONNX Runtime's shared allocators and thread pools. Programs may set them up; no session uses them."""

from enum import IntEnum


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


def ignore(*_: object, **__: object) -> None:
    """Tunes what only ONNX Runtime has."""


class OrtArenaCfg:
    __init__ = ignore


class OrtMemoryInfo:
    __init__ = ignore


create_and_register_allocator = create_and_register_allocator_v2 = set_global_thread_pool_sizes = ignore
