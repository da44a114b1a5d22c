//! The operations beyond NCCL, as collectives and exchanges of a communicator. The C and Rust
//! interfaces both come here. `include/oxccl.h` describes them.

mod agreement;
pub mod by_dimension;
pub mod chunked;
pub mod halo;
pub mod neighbours;
mod tensor;

use std::fmt::Display;
use std::sync::Arc;

use oxccl_plan::builtin::MAX_ARITY;
use oxccl_plan::{Collective, DataType, PlanChoice, ReduceOp, Signature};

pub use self::tensor::Tensor;
use crate::base::call::Call;
use crate::base::error::{Result, fail};
use crate::base::transfer::{Direction, Transfer};
use crate::comm::Communicator;

/// A barrier is an all-reduce of the workspace's first word.
pub fn barrier(communicator: &Arc<Communicator>, stream: usize) -> Result<()> {
    let (op, plan, word) = (ReduceOp::Max, PlanChoice::Barrier, communicator.workspace(|_| ())?);
    let signature =
        Signature { op, plan, ..Signature::new(Collective::AllReduce, 1, DataType::U64) };
    communicator.call(&Call::new(signature, word, word), stream)
}

/// Gives a send or a receive as it runs. An empty one has to meet another, as in NCCL, so that no
/// receive takes a later message in its place.
#[inline]
pub fn message(communicator: &Communicator, transfer: Transfer) -> Result<Transfer> {
    if transfer.view.bytes > 0 || transfer.peer == communicator.rank() {
        return Ok(transfer);
    }
    // These two words of the workspace have no other use.
    let word = if transfer.direction == Direction::Send { 1 } else { 2 };
    Ok(transfer.carried_by(communicator.workspace(|_| ())?.part_at(word * size_of::<u64>())))
}

pub fn tree(arity: impl TryInto<u32> + Display + Copy) -> Result<PlanChoice> {
    match arity.try_into() {
        Ok(arity @ 1..=MAX_ARITY) => Ok(PlanChoice::Tree(arity)),
        _ => fail!(InvalidArgument, "the arity is {arity}; it must be 1 to {MAX_ARITY}"),
    }
}
