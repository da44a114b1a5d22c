//! Neighbour exchange: any sends and receives, started together.

use super::tensor::require_buffer;
use crate::arithmetic::DataType;
use crate::comm::{Communicator, Exchange, buffer_bytes};
use crate::error::Result;
use crate::launch::{Direction, Transfer};
use crate::view::View;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub direction: Direction,
    /// A rank of the communicator.
    pub peer: u32,
    pub address: usize,
    pub count: usize,
}

/// # Safety
/// The messages' buffers are valid until the exchange has run.
pub unsafe fn exchange(
    communicator: &'static Communicator,
    messages: &[Message],
    data_type: DataType,
    stream: usize,
) -> Result<()> {
    let mut exchange = Exchange::default();
    for &Message { direction, peer, address, count } in messages {
        let bytes = buffer_bytes(count, data_type, 1)?;
        let name = if direction == Direction::Send { "a send buffer" } else { "a receive buffer" };
        require_buffer(name, address, bytes)?;
        if bytes > 0 {
            exchange.transfers.push(Transfer::new(direction, peer, View::flat(address, bytes)));
        }
    }
    // SAFETY: the caller vouches for the buffers.
    unsafe { communicator.exchange(c"builtin:neighbors", exchange, stream) }
}
