//! The two ends of a link over TCP.
//!
//! `vmsplice` would save a copy of large messages, but the kernel would then read a buffer after its
//! call had returned.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use oxccl_socket::is_hang_up;

use super::connector::Streams;
use super::frame::{Flow, Frame};
use crate::base::error::{Code, Error, Result, fail};
use crate::transport::net::{Endpoint, Memory, RecvComm, Region, SendComm, Span};

/// An end that waits looks at the clock after so many polls, which take up to 50 ms each.
const POLLS_PER_CHECK: u8 = 8;

fn register(kind: Memory<'_>) -> Result<Region> {
    match kind {
        Memory::Host => Ok(Region::default()),
        _ => fail!(Internal, "TCP takes only host memory"),
    }
}

/// The first `bytes` of a span, as a message's two parts.
fn parts(span: Span, bytes: usize) -> [*mut [u8]; 2] {
    [bytes, 0].map(|bytes| slice_from_raw_parts_mut(span.start(), bytes))
}

impl Streams {
    #[cold]
    fn broken(&self, cause: io::Error) -> Error {
        if is_hang_up(&cause) {
            let why = "that rank has died, aborted or destroyed its communicator";
            return Error::new(Code::Remote, format!("{} closed the connection: {why}", self.peer));
        }
        let setting =
            if cause.kind() == io::ErrorKind::TimedOut { " (OXCCL_HOST_TIMEOUT)" } else { "" };
        Error::new(Code::System, format!("lost the connection to {}: {cause}{setting}", self.peer))
    }

    /// # Safety
    /// As for [`Frame::advance`].
    #[inline]
    unsafe fn carry(&self, frame: &mut Frame, flow: Flow, parts: [*mut [u8]; 2]) -> Result<()> {
        // SAFETY: the caller vouches for the parts.
        unsafe { frame.advance(flow, &self.sockets, parts) }.map_err(|cause| self.broken(cause))?;
        if !frame.is_done() && frame.count_wait().is_multiple_of(POLLS_PER_CHECK) {
            self.check_path().map_err(|cause| self.broken(cause))?;
        }
        Ok(())
    }
}

pub struct Writer {
    streams: Arc<Streams>,
    /// Messages that the kernel has, and of which the poller has not heard.
    sent: usize,
    unsent: VecDeque<(Span, Frame)>,
}

impl Writer {
    pub fn new(streams: Arc<Streams>) -> Self {
        Self { streams, sent: 0, unsent: VecDeque::new() }
    }
}

impl Endpoint for Writer {
    unsafe fn register(&mut self, _: usize, _: usize, kind: Memory<'_>) -> Result<Region> {
        register(kind)
    }

    fn deregister(&mut self, _: Region) {}

    unsafe fn post(&mut self, span: Span) -> Result<bool> {
        // SAFETY: the whole message is in the span, for which the caller vouches.
        unsafe { self.post_from(span, span.bytes, span.start()) }
    }
}

impl SendComm for Writer {
    fn poll(&mut self) -> Result<bool> {
        while let Some((span, frame)) = self.unsent.front_mut() {
            // SAFETY: the span was posted, and holds all of its message that has not gone.
            unsafe { self.streams.carry(frame, Flow::Out, parts(*span, span.bytes))? };
            if !frame.is_done() {
                break;
            }
            self.unsent.pop_front();
            self.sent += 1;
        }
        let has_left = self.sent > 0;
        self.sent -= usize::from(has_left);
        Ok(has_left)
    }

    fn lingers(&self) -> bool {
        let has_unsent = self.streams.sockets.iter().any(|socket| {
            let mut unsent: libc::c_int = 0;
            // SAFETY: the request writes one `int`.
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut unsent) };
            // A connection that has ended keeps its count.
            unsent > 0 && socket.peer_addr().is_ok()
        });
        has_unsent && self.streams.check_path().is_ok()
    }

    /// Copies into the span only what the kernel does not take at once.
    unsafe fn post_from(&mut self, span: Span, head: usize, body: *const u8) -> Result<bool> {
        let mut frame = Frame::new(span.bytes, self.streams.sockets.len());
        if self.unsent.is_empty() {
            let body = slice_from_raw_parts_mut(body.cast_mut(), span.bytes - head);
            // SAFETY: the caller vouches for both parts, which are only read.
            unsafe { self.streams.carry(&mut frame, Flow::Out, [parts(span, head)[0], body])? };
        }
        if frame.is_done() {
            self.sent += 1;
            return Ok(true);
        }
        for rest in frame.rest().map(|rest| rest.start.max(head)..rest.end) {
            if !rest.is_empty() {
                // SAFETY: the range is within the span and, less the head, within the body.
                unsafe {
                    let from = body.add(rest.start - head);
                    span.start().add(rest.start).copy_from_nonoverlapping(from, rest.len());
                }
            }
        }
        self.unsent.push_back((span, frame));
        Ok(true)
    }
}

pub struct Reader {
    streams: Arc<Streams>,
    rooms: VecDeque<Span>,
    /// The frame of the message for the first room, once it has been polled.
    frame: Option<Frame>,
}

impl Reader {
    pub fn new(streams: Arc<Streams>) -> Self {
        Self { streams, rooms: VecDeque::new(), frame: None }
    }

    fn finish_if_done(&mut self) -> Option<usize> {
        let frame = self.frame.take_if(|frame| frame.is_done())?;
        self.rooms.pop_front();
        frame.length()
    }
}

impl Endpoint for Reader {
    unsafe fn register(&mut self, _: usize, _: usize, kind: Memory<'_>) -> Result<Region> {
        register(kind)
    }

    fn deregister(&mut self, _: Region) {}

    unsafe fn post(&mut self, span: Span) -> Result<bool> {
        self.rooms.push_back(span);
        Ok(true)
    }
}

impl RecvComm for Reader {
    fn poll(&mut self) -> Result<Option<usize>> {
        let Some(&room) = self.rooms.front() else { return Ok(None) };
        // The length comes alone, as if its message were empty.
        let frame = self.frame.get_or_insert_with(|| Frame::new(0, 1));
        let bytes = match frame.length() {
            Some(bytes) => bytes,
            None => {
                // SAFETY: an empty message needs no memory.
                unsafe { self.streams.carry(frame, Flow::In, parts(room, 0))? };
                let Some(bytes) = frame.length() else { return Ok(None) };
                if bytes > room.bytes {
                    fail!(InvalidUsage, "a message of {bytes} bytes met room for {}", room.bytes);
                }
                *frame = Frame::after_length(bytes, self.streams.sockets.len());
                bytes
            }
        };
        // SAFETY: the room was posted, and the message fits it.
        unsafe { self.streams.carry(frame, Flow::In, parts(room, bytes))? };
        Ok(self.finish_if_done())
    }

    /// Reads length, head and body with one system call, straight to where they belong.
    unsafe fn poll_into(
        &mut self,
        oldest: Span,
        head: usize,
        body: *mut [u8],
    ) -> Result<Option<usize>> {
        let (expected, streams) = (head + body.len(), self.streams.sockets.len());
        let frame = self.frame.get_or_insert_with(|| Frame::new(expected, streams));
        // SAFETY: the caller vouches for both parts.
        unsafe { self.streams.carry(frame, Flow::In, [parts(oldest, head)[0], body])? };
        // The head says what was sent instead.
        let has_head = |bytes: usize| frame.rest().all(|rest| rest.start >= head.min(bytes));
        let unexpected = frame.length().filter(|&bytes| bytes != expected && has_head(bytes));
        Ok(unexpected.or_else(|| self.finish_if_done()))
    }

    fn holds_messages(&self) -> bool {
        true
    }
}
