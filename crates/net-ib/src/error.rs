//! Errors: NCCL's result code, and a sentence that names the cause.

use std::fmt::Display;

use oxccl_net_abi::{INVALID_USAGE, SYSTEM_ERROR, Status};

#[derive(Clone, Debug)]
pub struct Error {
    pub status: Status,
    pub message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<oxccl_socket::Error> for Error {
    fn from(error: oxccl_socket::Error) -> Self {
        match error {
            oxccl_socket::Error::Setting(message) => Self { status: INVALID_USAGE, message },
            oxccl_socket::Error::System(message) => Self { status: SYSTEM_ERROR, message },
        }
    }
}

/// An [`Error`] from the name of a status and a formatted sentence.
macro_rules! error {
    ($status:ident, $($message:tt)+) => {
        $crate::error::Error { status: oxccl_net_abi::$status, message: format!($($message)+) }
    };
}

/// Returns early with an [`error!`].
macro_rules! fail {
    ($($arguments:tt)+) => {
        return Err($crate::error::error!($($arguments)+))
    };
}
pub(crate) use {error, fail};

/// Turns an operating-system failure into "cannot ACTION: CAUSE".
pub trait OrSystem<T> {
    fn or_cannot(self, action: impl Display) -> Result<T>;
}

impl<T> OrSystem<T> for std::io::Result<T> {
    fn or_cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| {
            // Queues and registrations are pinned, and containers allow little of that by default.
            let advice = match cause.raw_os_error() {
                Some(libc::ENOMEM) => "; raise the limit on locked memory (ulimit -l)",
                _ => "",
            };
            error!(SYSTEM_ERROR, "cannot {action}: {cause}{advice}")
        })
    }
}
