//! Errors: NCCL's result code, and a sentence that names the cause.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The values of `ncclResult_t` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[repr(u8)]
pub enum Code {
    Cuda = 1,
    System = 2,
    Internal = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    Remote = 6,
    /// No failure: a non-blocking communicator is still being set up.
    InProgress = 7,
    Timeout = 8,
}

/// Boxed, so that a `Result` travels in a register on the paths that succeed.
#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{}", .0.1)]
pub struct Error(Box<(Code, String)>);

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Box::new((code, message.into())))
    }

    pub fn code(&self) -> Code {
        self.0.0
    }
}

impl From<oxccl_socket::Error> for Error {
    fn from(error: oxccl_socket::Error) -> Self {
        match error {
            oxccl_socket::Error::Setting(message) => Self::new(Code::InvalidUsage, message),
            oxccl_socket::Error::System(message) => Self::new(Code::System, message),
        }
    }
}

/// Runs `work`, and turns a panic into an error.
#[inline]
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::new(Code::Internal, format!("a bug in oxccl: {text}")))
    })
}

/// Returns early with a [`Code`] and a formatted sentence.
macro_rules! fail {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::error::Error::new($crate::error::Code::$code, format!($($message)+)))
    };
}
pub(crate) use fail;

/// Turns an operating-system failure into "cannot ACTION: CAUSE".
pub trait OrSystem<T> {
    fn or_cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> OrSystem<T> for Result<T, E> {
    fn or_cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::new(Code::System, format!("cannot {action}: {}", cause.into())))
    }
}
