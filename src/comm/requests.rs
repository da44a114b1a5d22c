//! Checks the sends and receives that are posted. They take no part in groups, and not the lock of calls.

use std::sync::Arc;
use std::time::Duration;

use super::Communicator;
use crate::base::call::buffer_bytes;
use crate::base::error::{Code, Error, Result, fail};
use crate::base::request::{Completion, Post, RequestId};
use crate::base::transfer::Direction;
use crate::host::Requests;

impl Communicator {
    pub fn post(&self, post: Post) -> Result<RequestId> {
        let (requests, bytes) = (self.requests()?, post.bytes);
        buffer_bytes(bytes, oxccl_plan::DataType::U8, 1)?;
        if post.buffer.is_null() && bytes > 0 {
            fail!(InvalidArgument, "the buffer is a null pointer, but is to have {bytes} bytes");
        }
        requests.post(post)
    }

    /// The `peer`'s other half then fails with `reason`, unless this rank soon repeats the post.
    #[cold]
    pub fn report_refused_post(&self, direction: Direction, peer: u32, tag: i64, reason: &Error) {
        if let Some(requests) =
            self.own_requests().filter(|_| peer < self.ranks() && peer != self.rank())
        {
            requests.report_refusal(direction, peer, tag, reason);
        }
    }

    /// See [`Requests::wait`].
    pub fn wait_for_request(
        &self,
        id: RequestId,
        limit: Option<Duration>,
    ) -> Result<Option<Result<Completion>>> {
        self.requests()?.wait(id, limit)
    }

    /// Has a request go on with nobody to collect it. Its `memory` is dropped once it is over.
    pub fn detach_request(&self, id: RequestId, memory: Box<dyn Send>) {
        self.own_requests().inspect(|requests| requests.detach(id, memory));
    }

    /// Lets the posted sends leave, and then ends the receives.
    pub(super) fn close_requests(&self, how: &str) -> Result<()> {
        let Some(requests) = self.own_requests() else { return Ok(()) };
        let drained = requests.drain();
        requests.end(Error::new(Code::InvalidUsage, format!("the communicator was {how}")));
        drained
    }

    pub(super) fn own_requests(&self) -> Option<&Arc<Requests>> {
        self.requests.get().filter(|_| !self.is_forked_copy())
    }

    fn requests(&self) -> Result<&Arc<Requests>> {
        self.check_not_inherited()?;
        self.lineage()?;
        match self.requests.get() {
            Some(requests) => Ok(requests),
            None => fail!(InvalidUsage, "only a communicator on host memory takes requests"),
        }
    }
}
