//! Exports for sends and receives that are posted, and then tested or waited for.

use std::ffi::{c_char, c_int, c_longlong, c_uint, c_void};
use std::time::Duration;

use super::abi::{self, ncclComm_t, oxcclCallKind_t, oxcclRequest_t};
use super::arguments::{self, communicator, non_null, optional_text, ready_communicator};
use super::boundary::extensions;
use crate::base::buffer::Buffer;
use crate::base::error::{Code, Error, Result, fail};
use crate::base::label::Label;
use crate::base::request::{Completion, Post, RequestId};
use crate::base::transfer::Direction;

/// The buffer is valid until the request is over, and `request` is null or valid.
unsafe fn post(
    direction: Direction,
    (buffer, bytes, label): (*const c_void, usize, c_uint),
    (peer, tag): (c_int, c_longlong),
    comm: ncclComm_t,
    request: *mut oxcclRequest_t,
) -> Result<()> {
    let own = ready_communicator(comm)?;
    let posted = non_null("request", request).and_then(|()| {
        let is_any = direction == Direction::Receive && peer == abi::OXCCL_ANY_RANK;
        let peer = (!is_any).then(|| arguments::rank("peer", peer, own.ranks())).transpose()?;
        // SAFETY: the caller vouches for the buffer.
        let buffer = unsafe { Buffer::new(buffer as usize) };
        own.post(Post { direction, peer, tag, label: Label(label), buffer, bytes })
    });
    let refuse = |reason: &_| own.report_refused_post(direction, peer.cast_unsigned(), tag, reason);
    // SAFETY: the pointer is not null, and so is valid.
    posted.inspect_err(refuse).map(|id| unsafe { request.write(id.0) })
}

extensions! {
    fn oxcclPostSend(
        buffer: *const c_void, bytes: usize, label: c_uint, peer: c_int, tag: c_longlong,
        comm: ncclComm_t, request: *mut oxcclRequest_t,
    ) {
        // SAFETY: the contract is the export's.
        unsafe { post(Direction::Send, (buffer, bytes, label), (peer, tag), comm, request) }
    }

    fn oxcclPostRecv(
        buffer: *mut c_void, bytes: usize, label: c_uint, peer: c_int, tag: c_longlong,
        comm: ncclComm_t, request: *mut oxcclRequest_t,
    ) {
        // SAFETY: the contract is the export's.
        unsafe { post(Direction::Receive, (buffer, bytes, label), (peer, tag), comm, request) }
    }

    fn oxcclRequestWait(
        comm: ncclComm_t, request: *mut oxcclRequest_t, seconds: f64, peer: *mut c_int,
        bytes: *mut usize,
    ) {
        non_null("request", request)?;
        if seconds.is_nan() {
            fail!(InvalidArgument, "the time to wait is not a number");
        }
        // SAFETY: each pointer is null or valid.
        let (request, peer, bytes) = unsafe { (&mut *request, peer.as_mut(), bytes.as_mut()) };
        let own = communicator(comm)?;
        let limit = Duration::try_from_secs_f64(seconds).ok();
        let Some(outcome) = own.wait_for_request(RequestId(*request), limit)? else {
            fail!(InProgress, "the request is under way");
        };
        *request = abi::OXCCL_REQUEST_NULL.into();
        let Completion { peer: other, bytes: moved } = outcome?;
        peer.into_iter().for_each(|peer| *peer = other.cast_signed());
        bytes.into_iter().for_each(|bytes| *bytes = moved);
        Ok(())
    }

    fn oxcclReportRefusedPost(
        comm: ncclComm_t, kind: oxcclCallKind_t, peer: c_int, tag: c_longlong, reason: *const c_char,
    ) {
        let direction = match kind {
            abi::oxcclCallSend => Direction::Send,
            abi::oxcclCallRecv => Direction::Receive,
            other => fail!(InvalidArgument, "{other} is the kind of neither a send nor a receive"),
        };
        // SAFETY: the reason is null or a C string.
        let reason = Error::new(Code::InvalidArgument, unsafe { optional_text(reason) }.unwrap_or_default());
        ready_communicator(comm)?.report_refused_post(direction, peer.cast_unsigned(), tag, &reason);
        Ok(())
    }
}
