"""MSCCLang: say where chunks go, and get a verified plan.

A small program takes less time to compile than `typing` and `dataclasses` take to import, so this
package does without them at run time.
"""

from oxccl._native import Ref
from oxccl.lang._chunks import Buffer, Chunk, ReduceChunk
from oxccl.lang._errors import ProgramError
from oxccl.lang._program import XML, Check, MSCCLProgram, ThreadblockPolicy, chunk

__all__ = [
    "XML",
    "Buffer",
    "Check",
    "Chunk",
    "MSCCLProgram",
    "ProgramError",
    "ReduceChunk",
    "Ref",
    "ThreadblockPolicy",
    "chunk",
]
