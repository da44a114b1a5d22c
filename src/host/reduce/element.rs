//! The arithmetic of one element, free of branches so that it vectorises.

use super::minifloat::Minifloat;

/// A type that the processor computes in.
pub trait Number: Copy {
    fn sum(self, other: Self) -> Self;
    fn prod(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
}

/// A type as it lies in a buffer. Every bit pattern is a value.
pub trait Element: Copy {
    type Wide: Number;

    fn from_low_bits(bits: u64) -> Self;
    fn widen<const N: usize>(lanes: [Self; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(lanes: [Self::Wide; N]) -> [Self; N];
}

pub trait Integer: Element<Wide = Self> + Number {
    /// Rounds towards zero. `divisor` is not zero.
    fn divide(self, divisor: u32) -> Self;
}

macro_rules! native {
    ($type:ty, $from_low_bits:expr) => {
        impl Element for $type {
            type Wide = Self;

            #[inline(always)]
            fn from_low_bits(bits: u64) -> Self {
                $from_low_bits(bits as _)
            }
            #[inline(always)]
            fn widen<const N: usize>(lanes: [Self; N]) -> [Self; N] {
                lanes
            }
            #[inline(always)]
            fn narrow<const N: usize>(lanes: [Self; N]) -> [Self; N] {
                lanes
            }
        }
    };
}

macro_rules! integers {
    ($($type:ty: divides in $quotient:ty),+) => {$(
        native!($type, std::convert::identity::<$type>);

        impl Number for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn prod(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn max(self, other: Self) -> Self {
                Ord::max(self, other)
            }
            #[inline(always)]
            fn min(self, other: Self) -> Self {
                Ord::min(self, other)
            }
        }

        impl Integer for $type {
            #[inline(always)]
            fn divide(self, divisor: u32) -> Self {
                (self as $quotient / divisor as $quotient) as Self
            }
        }
    )+};
}

// There is no vector integer division. A float with more bits than the dividend has never rounds
// a quotient up to the next whole number, so it serves instead.
integers!(
    i8: divides in f32, u8: divides in f32, i32: divides in f64, u32: divides in f64,
    i64: divides in i64, u64: divides in u64
);

macro_rules! floats {
    ($($type:ty),+) => {$(
        native!($type, <$type>::from_bits);

        impl Number for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn prod(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn max(self, other: Self) -> Self {
                let larger = if (other > self) | self.is_nan() { other } else { self };
                // Equal numbers differ at most in the sign of zero.
                let unsigned = Self::from_bits(self.to_bits() & other.to_bits());
                if self == other { unsigned } else { larger }
            }
            #[inline(always)]
            fn min(self, other: Self) -> Self {
                let smaller = if (other < self) | self.is_nan() { other } else { self };
                let signed = Self::from_bits(self.to_bits() | other.to_bits());
                if self == other { signed } else { smaller }
            }
        }
    )+};
}

floats!(f32, f64);

/// An `f32` has over twice the bits of these, so rounding to it first never changes a result.
impl<T: Minifloat> Element for T {
    type Wide = f32;

    #[inline(always)]
    fn from_low_bits(bits: u64) -> Self {
        T::from_bits(bits as u32)
    }
    #[inline(always)]
    fn widen<const N: usize>(lanes: [Self; N]) -> [f32; N] {
        lanewise(|lane| lanes[lane].to_f32())
    }
    #[inline(always)]
    fn narrow<const N: usize>(lanes: [f32; N]) -> [Self; N] {
        lanewise(|lane| T::from_f32(lanes[lane]))
    }
}

/// [`std::array::from_fn`], but sure to be inlined, and so compiled with its caller's instructions.
#[inline(always)]
pub fn lanewise<T: Copy, const N: usize>(value_of: impl Fn(usize) -> T) -> [T; N] {
    let mut lanes = [value_of(0); N];
    for (lane, value) in lanes.iter_mut().enumerate() {
        *value = value_of(lane);
    }
    lanes
}
