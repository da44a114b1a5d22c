//! Floats narrower than `f32`, and conversions that vectorise (those of the `half` crate branch).

use super::element::Ordered;
use super::narrow::Narrow;

const SIGN: u32 = 1 << 31;
const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const BIAS: u32 = 127;
const INFINITY: u32 = f32::INFINITY.to_bits();

/// A sign, an exponent and a fraction, laid out as in IEEE 754. Constants are magnitudes.
pub trait Minifloat: Copy {
    const BITS: u32 = 8 * size_of::<Self>() as u32;
    const FRACTION_BITS: u32;
    const BIAS: u32 = (1 << (Self::BITS - Self::FRACTION_BITS - 2)) - 1;
    const NAN: u32 = (1 << (Self::BITS - 1)) - 1;
    const LARGEST_FINITE: u32;
    /// Infinity, where the type has one. Anything above is a NaN.
    const LARGEST_NUMBER: u32 = Self::LARGEST_FINITE + 1;
    /// What a result out of range becomes.
    const OVERFLOW: u32 = Self::LARGEST_NUMBER;

    fn from_bits(bits: u32) -> Self;
    fn to_bits(self) -> u32;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        if Self::BIAS == BIAS {
            return f32::from_bits(self.to_bits() << (32 - Self::BITS));
        }
        let magnitude = self.to_bits() & Self::NAN;
        let aligned = magnitude << (FRACTION_BITS - Self::FRACTION_BITS);
        let subnormal = magnitude as i32 as f32 * power_of_two(subnormal_exponent::<Self>());
        let bits = if magnitude > Self::LARGEST_FINITE {
            aligned | INFINITY
        } else if magnitude < 1 << Self::FRACTION_BITS {
            subnormal.to_bits()
        } else {
            aligned + ((BIAS - Self::BIAS) << FRACTION_BITS)
        };
        f32::from_bits(bits | (self.to_bits() << (32 - Self::BITS)) & SIGN)
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        let round = |bits: u32| {
            let dropped = FRACTION_BITS - Self::FRACTION_BITS;
            bits.wrapping_add((1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
        };
        let bits = if Self::BIAS == BIAS {
            round(value.to_bits())
        } else {
            let size = value.abs();
            // The last place of this number is worth one subnormal, so adding it does the rounding.
            let anchor = power_of_two(subnormal_exponent::<Self>() + FRACTION_BITS);
            let subnormal = (size + anchor).to_bits().wrapping_sub(anchor.to_bits());
            let normal = round(size.to_bits().wrapping_sub((BIAS - Self::BIAS) << FRACTION_BITS));
            let magnitude = if size < power_of_two(BIAS + 1 - Self::BIAS) {
                subnormal
            } else {
                Ord::min(normal, Self::OVERFLOW)
            };
            magnitude | (value.to_bits() & SIGN) >> (32 - Self::BITS)
        };
        Self::from_bits(if value.is_nan() { Self::NAN } else { bits })
    }
}

/// The exponent of the smallest subnormal, with the bias of `f32`.
#[inline(always)]
fn subnormal_exponent<T: Minifloat>() -> u32 {
    BIAS + 1 - T::BIAS - T::FRACTION_BITS
}

#[inline(always)]
fn power_of_two(biased_exponent: u32) -> f32 {
    f32::from_bits(biased_exponent << FRACTION_BITS)
}

impl<T: Minifloat> Narrow for T {
    type Wide = [f32; 1];

    #[inline(always)]
    fn largest() -> f32 {
        Self::from_bits(Self::LARGEST_FINITE).to_f32()
    }
    #[inline(always)]
    fn splat(bits: u64) -> Self {
        Self::from_bits(bits as u32)
    }
    #[inline(always)]
    fn widen(self) -> [f32; 1] {
        [self.to_f32()]
    }
    #[inline(always)]
    fn narrow([value]: [f32; 1]) -> Self {
        Self::from_f32(value)
    }
    #[inline(always)]
    fn narrow_keeping_infinity([value]: [f32; 1]) -> Self {
        let has_saturated = Self::OVERFLOW < Self::LARGEST_NUMBER && value.is_infinite();
        Self::from_bits(Self::from_f32(value).to_bits() + u32::from(has_saturated))
    }
}

/// Two in a word. Each becomes an `f32` where it lies, so that vectors need no shuffles.
#[derive(Clone, Copy)]
#[repr(C, packed(2))]
pub struct Bf16x2(u32);

impl Narrow for Bf16x2 {
    type Wide = [f32; 2];

    #[inline(always)]
    fn largest() -> f32 {
        Bf16::largest()
    }
    #[inline(always)]
    fn splat(bits: u64) -> Self {
        Self(u32::from(bits as u16) * 0x1_0001)
    }
    #[inline(always)]
    fn widen(self) -> [f32; 2] {
        [f32::from_bits(self.0 << 16), f32::from_bits(self.0 & 0xffff_0000)]
    }
    #[inline(always)]
    fn narrow([low, high]: [f32; 2]) -> Self {
        let round = |value: f32| {
            let bits = value.to_bits();
            if value.is_nan() { !SIGN } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) }
        };
        Self(round(low) >> 16 | round(high) & 0xffff_0000)
    }
}

/// Sixteen words, which widen to all their first halves and then all their second ones.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bf16x32([Bf16x2; 16]);

impl Narrow for Bf16x32 {
    type Wide = [f32; 32];

    #[inline(always)]
    fn largest() -> f32 {
        Bf16::largest()
    }
    #[inline(always)]
    fn splat(bits: u64) -> Self {
        Self([Bf16x2::splat(bits); _])
    }
    #[inline(always)]
    fn widen(self) -> [f32; 32] {
        let mut wide = [0.0; 32];
        for (at, word) in self.0.iter().enumerate() {
            [wide[at], wide[16 + at]] = word.widen();
        }
        wide
    }
    #[inline(always)]
    fn narrow(wide: [f32; 32]) -> Self {
        let mut words = Self::splat(0);
        for (at, word) in words.0.iter_mut().enumerate() {
            *word = Bf16x2::narrow([wide[at], wide[16 + at]]);
        }
        words
    }
}

macro_rules! minifloat {
    ($name:ident($bits:ty, $signed:ty), $($constant:ident = $value:expr),+) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name(pub $bits);

        impl Minifloat for $name {
            $(const $constant: u32 = $value;)+

            #[inline(always)]
            fn from_bits(bits: u32) -> Self {
                Self(bits as $bits)
            }
            #[inline(always)]
            fn to_bits(self) -> u32 {
                self.0.into()
            }
        }

        impl $name {
            /// Compares as integers of the type's own width, which needs no conversion.
            #[inline(always)]
            fn choose(self, other: Self, prefer: impl Fn($signed, $signed) -> bool) -> Self {
                let magnitude = |value: Self| value.0 as $signed & <$signed>::MAX;
                let is_nan = |value| magnitude(value) > Self::LARGEST_NUMBER as $signed;
                let rank = |value: Self| magnitude(value) ^ (value.0 as $signed >> (Self::BITS - 1));
                let keep = is_nan(other) | (!is_nan(self) & prefer(rank(self), rank(other)));
                let chosen = if keep { self } else { other };
                let saturates = Self::OVERFLOW < Self::LARGEST_NUMBER
                    && magnitude(chosen) == Self::LARGEST_NUMBER as $signed;
                Self(if is_nan(chosen) { Self::NAN as $bits } else { chosen.0 - <$bits>::from(saturates) })
            }
        }

        impl Ordered for $name {
            #[inline(always)]
            fn max(self, other: Self) -> Self {
                self.choose(other, |a, b| a > b)
            }
            #[inline(always)]
            fn min(self, other: Self) -> Self {
                self.choose(other, |a, b| a < b)
            }
        }
    };
}

minifloat!(F16(u16, i16), FRACTION_BITS = 10, LARGEST_FINITE = 0x7bff);
minifloat!(Bf16(u16, i16), FRACTION_BITS = 7, LARGEST_FINITE = 0x7f7f);
minifloat!(F8E5M2(u8, i8), FRACTION_BITS = 2, LARGEST_FINITE = 0x7b, OVERFLOW = 0x7b);
minifloat!(F8E4M3(u8, i8), FRACTION_BITS = 3, LARGEST_FINITE = 0x7e, LARGEST_NUMBER = 0x7e);

/// The neighbour of an inexact `value` whose last bit is set. Rounding that to a [`Minifloat`] gives
/// what rounding `value` would, as the first rounding cannot create a tie.
pub fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(truncated | 1)
}
