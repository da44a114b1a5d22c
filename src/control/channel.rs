//! Messages, each with at most one file descriptor, over an abstract Unix socket.
//!
//! Abstract sockets have no file, so nothing is left behind however a process ends.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::deadline::Deadline;
use crate::descriptor::above_stdio;

const MAX_MESSAGE_BYTES: usize = 128 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn new_socket(name: &str) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    Ok((above_stdio(socket)?, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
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
            match net::accept_with(&self.0, FLAGS).and_then(above_stdio).map(Channel) {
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
        deadline: Deadline<'_>,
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
                    deadline.wait_for(&mut [PollFd::new(&self.0, PollFlags::OUT)])?;
                }
                Err(cause) => return Err(cause.into()),
            }
        }
    }

    pub fn receive<T: DeserializeOwned>(
        &self,
        deadline: Deadline<'_>,
    ) -> io::Result<(T, Option<OwnedFd>)> {
        loop {
            if let Some(received) = self.try_receive()? {
                return Ok(received);
            }
            deadline.wait_for(&mut [self.readable()])?;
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
        let file = file.map(above_stdio).transpose()?;
        Ok(Some((postcard::from_bytes(&bytes).map_err(io::Error::other)?, file)))
    }
}
