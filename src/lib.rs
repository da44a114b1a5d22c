//! An NCCL-compatible collective library.
