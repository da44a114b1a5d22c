//! The ranks' own channel, for the unique id and for adding up results.
//!
//! It is apart from the library, so that a fault there cannot also hide the count of wrong elements.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use oxccl::config::Settings;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;

use super::Result;
use super::launch::Seat;

const RETRY: Duration = Duration::from_millis(2);

pub struct Team {
    pub rank: u32,
    pub ranks: u32,
    /// On rank 0, one for each other rank. On those, the one to rank 0.
    streams: Vec<UnixStream>,
}

impl Team {
    pub fn gather(seat: &Seat) -> Result<Self> {
        let name = format!("oxccl-bench-{}-{}", geteuid().as_raw(), seat.job);
        let address = SocketAddr::from_abstract_name(&name)?;
        let deadline = Instant::now() + Settings::init_timeout();
        let streams: io::Result<_> = if seat.rank == 0 {
            let listener = UnixListener::bind_addr(&address)
                .map_err(|cause| format!("cannot listen on the socket {name}: {cause}"))?;
            listener.set_nonblocking(true)?;
            (1..seat.ranks).map(|_| meet(deadline, || Ok(listener.accept()?.0))).collect()
        } else {
            meet(deadline, || UnixStream::connect_addr(&address)).map(|stream| vec![stream])
        };
        let streams = streams.map_err(|cause| format!("cannot meet the other ranks: {cause}"))?;
        Ok(Self { rank: seat.rank, ranks: seat.ranks, streams })
    }

    /// Gives every rank the bytes of rank 0.
    pub fn broadcast(&mut self, bytes: &mut [u8]) -> Result<()> {
        for stream in &mut self.streams {
            let moved =
                if self.rank == 0 { stream.write_all(bytes) } else { stream.read_exact(bytes) };
            moved.map_err(lost)?;
        }
        Ok(())
    }

    /// Waits for all ranks.
    pub fn sum(&mut self, mut value: u64) -> Result<u64> {
        for stream in &mut self.streams {
            let mut bytes = value.to_ne_bytes();
            if self.rank == 0 {
                stream.read_exact(&mut bytes).map_err(lost)?;
                value += u64::from_ne_bytes(bytes);
            } else {
                stream.write_all(&bytes).map_err(lost)?;
            }
        }
        let mut bytes = value.to_ne_bytes();
        self.broadcast(&mut bytes)?;
        Ok(u64::from_ne_bytes(bytes))
    }
}

fn lost(_: io::Error) -> &'static str {
    "another rank has stopped"
}

/// Retries until the other side is there. It must be this user's, as the unique id is a secret.
fn meet(deadline: Instant, attempt: impl Fn() -> io::Result<UnixStream>) -> io::Result<UnixStream> {
    use io::ErrorKind::{ConnectionRefused, WouldBlock};

    while Instant::now() < deadline {
        match attempt() {
            Ok(stream) if socket_peercred(&stream)?.uid == geteuid() => return Ok(stream),
            Err(cause) if ![ConnectionRefused, WouldBlock].contains(&cause.kind()) => {
                return Err(cause);
            }
            _ => thread::sleep(RETRY),
        }
    }
    Err(io::Error::other("not all came within OXCCL_TIMEOUT"))
}
