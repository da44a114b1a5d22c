//! What a step computes with its elements. Both executors give the same bits.

pub use oxccl_plan::DataType;

use super::buffer::Buffer;

/// How a step combines two elements.
///
/// Integers wrap. Floats round to nearest even, where [`Partials`] says; fp8 saturates
/// at its largest finite value. `Min` and `Max` return the number when one operand is NaN, and
/// order -0 below +0. A NaN that an operation gives has every bit set but the sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Operator {
    Sum,
    Prod,
    Max,
    Min,
    /// These three are for integers.
    And,
    Or,
    Xor,
    /// For floats, whose operands each have a [`Weight`](oxccl_plan::lower::Weight).
    ///
    /// The *candidate* is the latest operand that is a mean. If both operands of an addition have the
    /// bits that copies of the candidate would have given them, the result is what copies of it give.
    /// Otherwise they are brought to one scale and added. A result that is to be a mean is divided
    /// last, with the same test. Finite operands give at most the largest finite value, and an
    /// infinity stays one, even in e5m2.
    Mean,
}

/// What happens to every element as it is read from the input buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    None,
    /// Multiplied, as by [`Operator::Prod`], by the element in the low bytes of this value.
    Multiply(u64),
    /// Multiplied by the element that lies in this buffer when the call runs.
    MultiplyAt(Buffer),
    /// Integers only: divided, rounding towards zero. Only in schedules that use no link.
    Divide(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    pub data_type: DataType,
    pub operator: Operator,
    pub scale: Scale,
    pub partials: Partials,
}

/// How long a partial result of floats narrower than `f32` stays in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partials {
    /// Every operation rounds to the element type. All other types have this.
    Rounded,
    /// A step rounds only its result.
    WideInStep,
    /// As well, scratch holds partial results in `f32`, in a layout of the executor's own, in the
    /// chunks from the one that a step names on. Only an algorithm that keeps rank order is fit for this.
    WideInScratch,
}

impl Arithmetic {
    /// Schedules that only move data have this.
    pub const COPY: Self = Self {
        data_type: DataType::U8,
        operator: Operator::Sum,
        scale: Scale::None,
        partials: Partials::Rounded,
    };

    /// A step with fewer sources than this gets its bits by combining them two at a time.
    #[inline]
    pub fn accumulates_from(&self) -> u8 {
        match (self.operator, self.partials) {
            (Operator::Mean, _) | (_, Partials::WideInScratch) => 2,
            // One operation in the element type rounds as it would by way of `f32`.
            (_, Partials::WideInStep) => 3,
            (_, Partials::Rounded) => u8::MAX,
        }
    }
}

/// Reads the element at `address` in host memory, into the low bytes.
///
/// # Safety
/// The address is valid for one element.
pub unsafe fn read_element(data_type: DataType, address: usize) -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: no element is longer than the array, and the address is valid for one.
    unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, data_type.bytes()) };
    u64::from_le_bytes(bytes)
}
