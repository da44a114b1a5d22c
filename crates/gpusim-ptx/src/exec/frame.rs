//! The storage of one call of a function by one warp.

use crate::GARBAGE;
use crate::code::{Function, Operand};
use crate::lanes::{LANES, Row};

const GARBAGE_WORD: u32 = u32::from_ne_bytes([GARBAGE; 4]);

/// Bytes that are aligned for any access, and never zeroed.
#[derive(Default)]
pub(super) struct Buffer(Vec<Row>);

impl Buffer {
    pub fn grow(&mut self, bytes: usize) {
        let rows = bytes.div_ceil(size_of::<Row>());
        if self.0.len() < rows {
            self.0.resize(rows, Row([GARBAGE_WORD; LANES]));
        }
    }

    #[inline(always)]
    pub fn rows(&mut self) -> &mut [Row] {
        &mut self.0
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

#[derive(Default)]
pub(super) struct RegisterFile {
    pub rows: Buffer,
    pub predicates: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Frame {
    pub function: usize,
    /// The calling frame, and the position of the call in it.
    pub caller: Option<(usize, usize)>,
    pub depth: u32,
    /// The lanes in this call or a deeper one. With none, the frame is free.
    pub lanes: u32,
    /// Each lane's local memory in turn.
    pub local: Buffer,
    pub local_bytes: usize,
}

impl Frame {
    pub fn local_of(&mut self, lane: usize) -> &mut [u8] {
        &mut self.local.bytes()[lane * self.local_bytes..][..self.local_bytes]
    }
}

/// Storage that finished calls left behind. Fresh pages would cost more than most kernels' work.
#[derive(Default)]
pub struct Pool(Vec<(RegisterFile, Buffer)>);

impl Pool {
    pub(super) fn take(&mut self, function: &Function) -> (RegisterFile, Buffer) {
        let (mut registers, mut local) = self.0.pop().unwrap_or_default();
        registers.rows.grow(function.rows * size_of::<Row>());
        registers.predicates.resize(function.predicates, GARBAGE_WORD);
        registers.predicates[Operand::TRUE.index()] = !0;
        registers.predicates[Operand::FALSE.index()] = 0;
        local.grow(function.local_bytes * LANES);
        (registers, local)
    }

    pub(super) fn give(&mut self, registers: &mut RegisterFile, frame: &mut Frame) {
        self.0.push((std::mem::take(registers), std::mem::take(&mut frame.local)));
    }
}
