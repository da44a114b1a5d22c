//! What the host writes and the kernels read. `kernels/abi.h` defines it, and explains the fields.

mod generated;

use std::mem::offset_of;

use bytemuck::NoUninit;
pub use generated::*;

use crate::base::arithmetic;

pub const WORD_BYTES: usize = size_of::<u64>();

/// The size of a `RecvMem` for shots of that many blocks.
pub const fn recv_mem_bytes(blocks: u32) -> usize {
    offset_of!(RecvMem, halves) + blocks as usize * size_of::<[RecvMem_Half; 2]>()
}

/// Converts enums by the names of their variants, so that the two sides need not agree on numbers.
macro_rules! convert_by_name {
    ($($from:ty => $to:ty: $($variant:ident)+;)+) => {$(
        impl From<$from> for $to {
            #[inline]
            fn from(value: $from) -> Self {
                match value {
                    $(<$from>::$variant => Self::$variant),+
                }
            }
        }
    )+};
}

convert_by_name! {
    oxccl_plan::Buffer => Place: Input Output Scratch;
    oxccl_plan::Protocol => Protocol: Simple LL LL128;
    arithmetic::DataType => DataType: I8 U8 I32 U32 I64 U64 F16 F32 F64 Bf16 F8E4M3 F8E5M2;
    arithmetic::Operator => Operator: Sum Prod Max Min And Or Xor Mean;
    arithmetic::Partials => Partials: Rounded WideInStep WideInScratch;
}

// SAFETY: it has only integers.
unsafe impl bytemuck::AnyBitPattern for QueueList {}

/// Records, one after another.
#[derive(Debug, Default)]
pub struct Words(pub Vec<u64>);

impl Words {
    /// Where the next record will start.
    pub fn end(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn push<T: NoUninit>(&mut self, record: T) {
        let offset = self.reserve::<T>(1);
        self.set(offset, 0, record);
    }

    /// Appends room for an array, and gives its offset.
    pub fn reserve<T: NoUninit>(&mut self, records: usize) -> u32 {
        let offset = self.end();
        self.0.resize(self.0.len() + records * size_of::<T>() / WORD_BYTES, 0);
        offset
    }

    pub fn set<T: NoUninit>(&mut self, offset: u32, index: usize, record: T) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.0[offset as usize..]);
        let size = size_of::<T>();
        bytes[index * size..][..size].copy_from_slice(bytemuck::bytes_of(&record));
    }
}
