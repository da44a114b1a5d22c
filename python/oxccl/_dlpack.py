"""Reads the description in a DLPack capsule."""

import ctypes
from typing import Any

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY = 1
_SIZED_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_OTHER_KINDS = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """`DLTensor`, with its device and type spelled out."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_kind", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("dimensions", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def type_name(self) -> str:
        if self.kind in _SIZED_KINDS:
            name = f"{_SIZED_KINDS[self.kind]}{self.bits}"
        else:
            name = _OTHER_KINDS.get(self.kind, f"with DLPack's code {self.kind}")
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


def borrow(array: Any, stream: int | None) -> tuple[object, Tensor, bool]:
    """A capsule, the description in it, and whether the memory may be written.

    The capsule is not consumed, so it keeps the memory alive, and releases it when it goes.
    """
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = array.__dlpack__(stream=stream)
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        return capsule, managed.tensor, not managed.flags & _READ_ONLY
    return capsule, Tensor.from_address(_contents(capsule, b"dltensor")), True
