//! Sends and receives that go on while the program does something else.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Communicator, Element};
use crate::base::buffer::Buffer;
use crate::base::error::Result;
use crate::base::label::Label;
use crate::base::request::{Completion, Post, RequestId};
use crate::base::transfer::Direction;
use crate::comm;

/// A send or a receive that has been posted. It owns its buffer, and goes on if it is dropped.
///
/// One that needs a rank which has left or died fails alone. Dropping the communicator waits for
/// the sends and ends the receives.
#[must_use = "only waiting tells how the request went"]
pub struct Request<T: Element> {
    communicator: Arc<comm::Communicator>,
    id: RequestId,
    buffer: Vec<T>,
    outcome: Option<Result<Completion>>,
}

impl Communicator {
    /// Starts to send `data` to rank `to`, and returns at once. Only [`Self::post_recv`] receives it.
    ///
    /// ```
    /// # oxccl::Communicator::in_threads([oxccl::Host; 2], |comm| {
    /// let other = 1 - comm.rank();
    /// let send = comm.post_send(vec![comm.rank() as u32; 3], other, 7)?;
    /// let receive = comm.post_recv(vec![0_u32; 10], None, 7)?;
    /// comm.barrier()?;
    /// assert_eq!(receive.wait()?, (vec![other as u32; 3], other));
    /// send.wait()?;
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn post_send<T: Element>(&self, data: Vec<T>, to: usize, tag: i64) -> Result<Request<T>> {
        self.post(Direction::Send, data, Some(to), tag)
    }

    /// Starts to receive the first message with this `tag`, from any rank if `from` is `None`.
    /// The message must have the type of `room`, and may be shorter.
    pub fn post_recv<T: Element>(
        &self,
        room: Vec<T>,
        from: Option<usize>,
        tag: i64,
    ) -> Result<Request<T>> {
        self.post(Direction::Receive, room, from, tag)
    }

    fn post<T: Element>(
        &self,
        direction: Direction,
        mut owned: Vec<T>,
        peer: Option<usize>,
        tag: i64,
    ) -> Result<Request<T>> {
        let peer = peer.map(|peer| self.checked_rank("peer", peer)).transpose()?;
        let (label, bytes) = (Label::TYPED.and(T::DATA_TYPE), size_of_val(&owned[..]));
        // SAFETY: the request keeps the elements untouched until it is over, also if it is dropped.
        let buffer = unsafe { Buffer::new(owned.as_mut_ptr() as usize) };
        let id = self.inner.post(Post { direction, peer, tag, label, buffer, bytes })?;
        Ok(Request { communicator: self.inner.clone(), id, buffer: owned, outcome: None })
    }
}

impl<T: Element> Request<T> {
    /// Says whether the request is over, after waiting for up to `limit`. Zero only tests it.
    pub fn wait_for(&mut self, limit: Duration) -> Result<bool> {
        self.collect(Some(limit)).map(|()| self.outcome.is_some())
    }

    /// Gives back the buffer, cut to the length of the message, and the other rank.
    pub fn wait(mut self) -> Result<(Vec<T>, usize)> {
        self.collect(None)?;
        let Completion { peer, bytes } = self.outcome.clone().expect("the wait has no limit")?;
        self.buffer.truncate(bytes / size_of::<T>());
        Ok((std::mem::take(&mut self.buffer), peer as usize))
    }

    fn collect(&mut self, limit: Option<Duration>) -> Result<()> {
        if self.outcome.is_none() {
            self.outcome = self.communicator.wait_for_request(self.id, limit)?;
        }
        Ok(())
    }
}

impl<T: Element> Drop for Request<T> {
    fn drop(&mut self) {
        if self.outcome.is_none() {
            self.communicator.detach_request(self.id, Box::new(std::mem::take(&mut self.buffer)));
        }
    }
}

impl<T: Element> fmt::Debug for Request<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Request({} of rank {})", self.id.0, self.communicator.rank())
    }
}
