//! Sends and receives.

use oxccl_plan::DataType;
pub use oxccl_plan::Direction;

use super::buffer::Buffer;
use super::fingerprint;
use super::label::Label;
use super::rma::RmaCall;
use super::view::{LocalCopy, View};

/// A send to, or a receive from, another rank, over links that no collective uses.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub direction: Direction,
    pub peer: u32,
    /// The other end's strides may differ.
    pub view: View,
    /// What the program named. The view of an empty message has a byte all the same.
    pub bytes: usize,
    /// Both ends must have the same.
    pub fingerprint: u32,
    /// A part of a tensor has none, as other parts lie between its rows. Nor has an empty message.
    has_own_buffer: bool,
}

impl Transfer {
    /// Both ends must have the same `label`, and with one the same type.
    #[inline]
    pub fn new(
        direction: Direction,
        peer: u32,
        view: View,
        data_type: DataType,
        label: Label,
    ) -> Self {
        let fingerprint = match label {
            Label::NONE => fingerprint::of_transfer(view.bytes),
            _ => fingerprint::of_typed_transfer((view.bytes, data_type, label)),
        };
        Self { direction, peer, view, bytes: view.bytes, fingerprint, has_own_buffer: true }
    }

    /// Has an empty message cross its link as the `byte` in this buffer, so that its ends are compared.
    pub fn carried_by(self, byte: Buffer) -> Self {
        Self { view: View::flat(byte, 1), has_own_buffer: false, ..self }
    }

    /// Whether either end's view may have strides.
    #[inline]
    pub fn is_part_of_tensor(&self) -> bool {
        !self.has_own_buffer && self.bytes > 0
    }

    /// Makes it a transfer of part of a tensor, whose `shape` the other end must name too.
    pub fn shaped(self, shape: &[usize]) -> Self {
        let fingerprint = fingerprint::of_typed_transfer((self.fingerprint, shape));
        Self { fingerprint, has_own_buffer: false, ..self }
    }
}

/// Sends, receives and local copies that start together.
///
/// By the time an executor has it, none of them reads or writes what another writes, except that
/// receives whose data is not wanted may share a buffer.
#[derive(Debug, Default)]
pub struct Exchange {
    /// None is empty. They keep their order for each peer and direction, and otherwise none may
    /// have to wait for another.
    pub transfers: Vec<Transfer>,
    pub copies: Vec<LocalCopy>,
    /// The tensors that the copies and the receives of parts fill.
    pub outputs: Vec<View>,
    /// A GPU makes these copies before anything else of the group.
    pub snapshots: Vec<LocalCopy>,
    /// A batch that has these has nothing else, and nor have the others of its group.
    pub rma: Vec<RmaCall>,
}

impl Exchange {
    pub const EMPTY: &Self = &Self {
        transfers: Vec::new(),
        copies: Vec::new(),
        outputs: Vec::new(),
        snapshots: Vec::new(),
        rma: Vec::new(),
    };

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty() && self.copies.is_empty() && self.rma.is_empty()
    }

    #[inline]
    pub fn is_one_transfer(&self) -> bool {
        self.transfers.len() == 1 && self.copies.is_empty()
    }

    /// All that is sent or copied.
    pub fn sources(&self) -> impl Iterator<Item = &View> {
        let sends = self.transfers.iter().filter(|it| it.direction == Direction::Send);
        sends.map(|send| &send.view).chain(self.copies.iter().flat_map(|copy| &copy.from))
    }

    pub fn sources_mut(&mut self) -> impl Iterator<Item = &mut View> {
        let sends = self.transfers.iter_mut().filter(|it| it.direction == Direction::Send);
        let copies = self.copies.iter_mut().flat_map(|copy| &mut copy.from);
        sends.map(|send| &mut send.view).chain(copies)
    }

    /// The receives that fill a buffer of their own, each with its place among the transfers.
    pub fn receives(&self) -> impl DoubleEndedIterator<Item = (usize, &Transfer)> {
        let all = self.transfers.iter().enumerate();
        all.filter(|(_, it)| it.direction == Direction::Receive && it.has_own_buffer)
    }
}
