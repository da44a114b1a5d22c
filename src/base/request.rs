//! Sends and receives that are posted, and then tested or waited for.

use super::buffer::Buffer;
use super::label::Label;
use super::transfer::Direction;

/// What a program asks for.
#[derive(Clone, Copy, Debug)]
pub struct Post {
    pub direction: Direction,
    /// Only a receive may have none, and then takes a message from any rank.
    pub peer: Option<u32>,
    pub tag: i64,
    pub label: Label,
    pub buffer: Buffer,
    /// A receive has room for so many.
    pub bytes: usize,
}

/// Names a request within its communicator. None is zero, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub u64);

/// What a request has moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The other end of the message.
    pub peer: u32,
    /// The length of the message.
    pub bytes: usize,
}
