//! Keeps the library's file descriptors out of the program's way.

pub use oxccl_socket::above_stdio;
