//! How a message lies on a link's streams: its length and then its bytes, cut into one piece for
//! each stream if it is long.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;

use super::MAX_STREAMS;

const LENGTH_BYTES: usize = size_of::<u32>();
/// A shorter piece would cost more in system calls than another stream gains.
const SHORTEST_PIECE: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Way {
    Out,
    In,
}

/// A message on its way.
pub struct Frame {
    /// What a sender says, and a receiver is told.
    length: [u8; LENGTH_BYTES],
    /// What each stream has yet to move, counted from the start of the length.
    rest: ArrayVec<Range<usize>, MAX_STREAMS>,
}

impl Frame {
    #[inline]
    pub fn new(bytes: usize, streams: usize) -> Self {
        let length = u32::try_from(bytes).expect("a link's buffer is at most 1 GiB").to_le_bytes();
        let (end, pieces) = (LENGTH_BYTES + bytes, (bytes / SHORTEST_PIECE).clamp(1, streams));
        let rest = (0..pieces).map(|piece| end * piece / pieces..end * (piece + 1) / pieces);
        Self { length, rest: rest.collect() }
    }

    /// One whose length has been read already.
    pub fn after_length(bytes: usize, streams: usize) -> Self {
        let mut frame = Self::new(bytes, streams);
        frame.rest[0].start = LENGTH_BYTES;
        frame
    }

    /// The length of the message, once that much has moved.
    pub fn length(&self) -> Option<usize> {
        (self.rest[0].start >= LENGTH_BYTES).then(|| u32::from_le_bytes(self.length) as usize)
    }

    pub fn is_done(&self) -> bool {
        self.rest.iter().all(Range::is_empty)
    }

    /// The parts of the message that have not moved.
    pub fn rest(&self) -> impl Iterator<Item = Range<usize>> {
        let in_message = |at: usize| at.saturating_sub(LENGTH_BYTES);
        self.rest.iter().map(move |rest| in_message(rest.start)..in_message(rest.end))
    }

    /// Moves what each socket will take or give at once.
    ///
    /// # Safety
    /// Together the two parts are the message, and are valid for moving this way.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        way: Way,
        sockets: &[TcpStream],
        [head, body]: [*mut [u8]; 2],
    ) -> io::Result<()> {
        let parts = [&raw mut self.length[..], head, body];
        for (rest, socket) in self.rest.iter_mut().zip(sockets) {
            if rest.start < rest.end {
                // SAFETY: the caller vouches for the parts, of which these are ranges.
                rest.start += unsafe { transfer(way, socket, &mut select(parts, rest))? };
            }
        }
        Ok(())
    }
}

/// That range of the parts laid end to end.
#[inline]
fn select(parts: [*mut [u8]; 3], range: &Range<usize>) -> ArrayVec<libc::iovec, 3> {
    let (mut vectors, mut offset) = (ArrayVec::new(), 0);
    for part in parts {
        let [start, end] =
            [range.start, range.end].map(|at| at.saturating_sub(offset).min(part.len()));
        if start < end {
            let iov_base = part.cast::<u8>().wrapping_add(start).cast();
            vectors.push(libc::iovec { iov_base, iov_len: end - start });
        }
        offset += part.len();
    }
    vectors
}

/// Gives 0 if the socket is not ready.
///
/// # Safety
/// The vectors are valid for moving this way.
#[inline]
unsafe fn transfer(way: Way, socket: &TcpStream, vectors: &mut [libc::iovec]) -> io::Result<usize> {
    // SAFETY: zeroes are a header with no address and no control data, and the caller vouches for
    // the vectors.
    let moved = unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
        match way {
            Way::Out => libc::sendmsg(socket.as_raw_fd(), &header, libc::MSG_NOSIGNAL),
            Way::In => libc::recvmsg(socket.as_raw_fd(), &mut header, 0),
        }
    };
    match moved {
        1.. => Ok(moved as usize),
        0 => Err(ErrorKind::UnexpectedEof.into()),
        _ => match io::Error::last_os_error() {
            cause if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                Ok(0)
            }
            cause => Err(cause),
        },
    }
}
