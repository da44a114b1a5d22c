//! Messages, each with at most one file descriptor, over an abstract Unix socket.
//!
//! Abstract sockets have no file, so nothing is left behind however a process ends.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_MESSAGE_BYTES: usize = 128 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn new_socket(name: &str) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

/// Blocks until one of `sockets` is ready, a signal arrives or it is `deadline`.
pub fn wait_for(sockets: &mut [PollFd<'_>], deadline: Instant) -> io::Result<()> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let left = Timespec::try_from(left).map_err(io::Error::other)?;
    match poll(sockets, Some(&left)) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(cause.into()),
    }
}

pub struct Listener(OwnedFd);

impl Listener {
    pub fn bind(name: &str) -> io::Result<Self> {
        let (socket, address) = new_socket(name)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(Self(socket))
    }

    /// The next waiting connection. Those of other users are dropped.
    pub fn try_accept(&self) -> io::Result<Option<Channel>> {
        loop {
            match net::accept_with(&self.0, FLAGS).map(Channel) {
                Ok(channel) if channel.is_same_user()? => return Ok(Some(channel)),
                Ok(_) | Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(cause) => return Err(cause.into()),
            }
        }
    }

    pub fn readable(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }
}

pub struct Channel(OwnedFd);

impl Channel {
    /// `None` while nobody listens on `name`, or its queue is full.
    pub fn try_connect(name: &str) -> io::Result<Option<Self>> {
        let (socket, address) = new_socket(name)?;
        match net::connect(&socket, &address).map(|()| Self(socket)) {
            Ok(channel) if channel.is_same_user()? => Ok(Some(channel)),
            Ok(_) => Err(io::Error::other("it runs as another user")),
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(cause) => Err(cause.into()),
        }
    }

    fn is_same_user(&self) -> io::Result<bool> {
        Ok(net::sockopt::socket_peercred(&self.0)?.uid == rustix::process::geteuid())
    }

    pub fn readable(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }

    pub fn send(
        &self,
        message: &impl Serialize,
        file: Option<BorrowedFd<'_>>,
        deadline: Instant,
    ) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        if bytes.len() > MAX_MESSAGE_BYTES {
            return Err(Errno::MSGSIZE.into());
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        loop {
            match net::sendmsg(
                &self.0,
                &[IoSlice::new(&bytes)],
                &mut ancillary,
                SendFlags::NOSIGNAL,
            ) {
                Ok(_) => return Ok(()),
                Err(Errno::AGAIN | Errno::INTR) => {
                    wait_for(&mut [PollFd::new(&self.0, PollFlags::OUT)], deadline)?;
                }
                Err(cause) => return Err(cause.into()),
            }
        }
    }

    pub fn receive<T: DeserializeOwned>(
        &self,
        deadline: Instant,
    ) -> io::Result<(T, Option<OwnedFd>)> {
        loop {
            if let Some(received) = self.try_receive()? {
                return Ok(received);
            }
            wait_for(&mut [self.readable()], deadline)?;
        }
    }

    /// A closed connection is `UnexpectedEof`.
    pub fn try_receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let length = match net::recv(&self.0, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC) {
            Ok((_, 0)) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok((_, length)) => length.min(MAX_MESSAGE_BYTES),
            // A reset is reported once, ahead of what the peer sent before it closed.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => return Ok(None),
            Err(cause) => return Err(cause.into()),
        };
        let mut bytes = vec![0; length];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        let flags =
            match net::recvmsg(self.0.as_fd(), buffers, &mut ancillary, RecvFlags::CMSG_CLOEXEC) {
                Ok(received) => received.flags,
                Err(Errno::CONNRESET) => return Ok(None),
                Err(cause) => return Err(cause.into()),
            };
        if flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        let file = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok(Some((postcard::from_bytes(&bytes).map_err(io::Error::other)?, file)))
    }
}
