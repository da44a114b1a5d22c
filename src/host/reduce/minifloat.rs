//! Floats narrower than `f32`, and conversions that vectorise (those of the `half` crate branch).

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
    /// What a value out of range becomes.
    const OVERFLOW: u32;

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
                normal.min(Self::OVERFLOW)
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

macro_rules! minifloat {
    ($name:ident($bits:ty), fraction $fraction:expr, largest $largest:expr, overflow $overflow:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name(pub $bits);

        impl Minifloat for $name {
            const FRACTION_BITS: u32 = $fraction;
            const LARGEST_FINITE: u32 = $largest;
            const OVERFLOW: u32 = $overflow;

            #[inline(always)]
            fn from_bits(bits: u32) -> Self {
                Self(bits as $bits)
            }
            #[inline(always)]
            fn to_bits(self) -> u32 {
                self.0.into()
            }
        }
    };
}

minifloat!(F16(u16), fraction 10, largest 0x7bff, overflow 0x7c00);
minifloat!(Bf16(u16), fraction 7, largest 0x7f7f, overflow 0x7f80);
minifloat!(F8E4M3(u8), fraction 3, largest 0x7e, overflow 0x7e);
minifloat!(F8E5M2(u8), fraction 2, largest 0x7b, overflow 0x7b);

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
