//! What the library and its InfiniBand plugin share to open TCP connections and prove who is at the
//! other end: the choice of interface and port, the settings for those, the accept policy and the
//! challenge.

#![forbid(unsafe_code)]

mod accept;
mod descriptor;
pub mod env;
mod handshake;
mod interface;
mod key;
mod polled;
mod routes;
mod settings;
mod tcp;

pub use accept::{ACCEPT_BATCH, AcceptQueue, Admission, is_starvation};
pub use descriptor::above_stdio;
pub use handshake::{Handshake, Side};
pub use interface::{Interface, fixed_root, interfaces};
pub use key::Key;
pub use polled::{Acceptor, Dialer};
pub use routes::{LocalAddress, local_addresses};
pub use settings::{Family, SocketSettings};
pub use tcp::{FlowControl, connect, connect_from, is_hang_up, listen, listen_at, set_options};

/// A sentence that names the cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A variable cannot be read, or asks for what this host lacks.
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    System(String),
}

impl Error {
    fn cannot(action: impl std::fmt::Display, cause: std::io::Error) -> Self {
        Self::System(format!("cannot {action}: {cause}"))
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;
