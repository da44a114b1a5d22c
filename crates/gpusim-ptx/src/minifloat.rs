//! Binary floating-point formats narrower than `f64`, and correct rounding into them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    exponent_bits: u8,
    fraction_bits: u8,
    /// E4M3 spends its top exponent on finite numbers and keeps one pattern for NaN.
    has_infinity: bool,
}

pub(crate) const F32: Format = Format { exponent_bits: 8, fraction_bits: 23, has_infinity: true };
pub(crate) const F16: Format = Format { exponent_bits: 5, fraction_bits: 10, has_infinity: true };
pub(crate) const BF16: Format = Format { exponent_bits: 8, fraction_bits: 7, has_infinity: true };
pub(crate) const E5M2: Format = Format { exponent_bits: 5, fraction_bits: 2, has_infinity: true };
pub(crate) const E4M3: Format = Format { exponent_bits: 4, fraction_bits: 3, has_infinity: false };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    NearestEven,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

impl Format {
    pub fn bits(self) -> u32 {
        u32::from(1 + self.exponent_bits + self.fraction_bits)
    }

    pub fn sign_bit(self) -> u64 {
        1 << (self.bits() - 1)
    }

    /// The NaN that a GPU's arithmetic returns.
    pub fn nan(self) -> u64 {
        self.sign_bit() - 1
    }

    fn bias(self) -> i64 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    fn largest_finite(self) -> u64 {
        if self.has_infinity { self.nan() - (1 << self.fraction_bits) } else { self.nan() - 1 }
    }

    /// Replaces a subnormal number by a zero of its sign.
    pub fn flush(self, raw: u64) -> u64 {
        if (raw & self.nan()) >> self.fraction_bits == 0 { raw & self.sign_bit() } else { raw }
    }

    /// Replaces an infinity by the largest finite number of its sign.
    pub fn clamp_finite(self, raw: u64) -> u64 {
        let infinite = self.has_infinity && raw & self.nan() == self.largest_finite() + 1;
        raw - u64::from(infinite)
    }

    /// The value of the low bits of `raw`. Always exact.
    #[inline]
    pub fn decode(self, raw: u64) -> f64 {
        let magnitude = raw & self.nan();
        let value = if magnitude <= self.largest_finite() {
            let exponent = (magnitude >> self.fraction_bits).max(1) as i64;
            let significand = magnitude as i64 - ((exponent - 1) << self.fraction_bits);
            let scale = exponent - self.bias() - i64::from(self.fraction_bits);
            significand as f64 * f64::from_bits(((scale + 1023) as u64) << 52)
        } else if self.has_infinity && magnitude == self.largest_finite() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        f64::from_bits(value.to_bits() | u64::from(raw & self.sign_bit() != 0) << 63)
    }

    /// Rounds `value` to this format. A format without infinities saturates.
    #[inline]
    pub fn encode(self, value: f64, rounding: Rounding) -> u64 {
        if value.is_nan() {
            return self.nan();
        }
        let negative = value.is_sign_negative();
        let away = rounding == if negative { Rounding::Down } else { Rounding::Up };
        let nearest = rounding == Rounding::NearestEven;

        let raw = value.abs().to_bits();
        let source_exponent = (raw >> 52).max(1) as i64;
        let significand = raw - ((source_exponent as u64 - 1) << 52);
        let exponent = source_exponent - 1023 + self.bias();
        let dropped = (52 - i64::from(self.fraction_bits) + (1 - exponent).max(0)).min(62);
        let carry = match (nearest, away) {
            (true, _) => (1 << (dropped - 1)) - 1 + (significand >> dropped & 1),
            (_, true) => (1 << dropped) - 1,
            _ => 0,
        };
        // The significand's leading one adds the last step of the exponent, as does a carry out.
        let magnitude = (((exponent.max(1) - 1) as u64) << self.fraction_bits)
            + ((significand + carry) >> dropped);
        let may_overflow = self.has_infinity && (nearest || away || value.is_infinite());
        let limit = self.largest_finite() + u64::from(may_overflow);
        magnitude.min(limit) | if negative { self.sign_bit() } else { 0 }
    }
}

/// `a + b`, with the last bit set if inexact, so that rounding it again equals rounding once.
#[inline]
pub(crate) fn sticky_sum(a: f64, b: f64, rounding: Rounding) -> f64 {
    let sum = a + b;
    if sum == 0.0 && rounding == Rounding::Down {
        return -(-a - b);
    }
    let b_part = sum - a;
    let error = (a - (sum - b_part)) + (b - b_part);
    if !sum.is_finite() || error == 0.0 {
        return sum;
    }
    let towards_zero = sum.to_bits() - u64::from((error < 0.0) != (sum < 0.0));
    f64::from_bits(towards_zero | 1)
}

/// An integer of up to 64 bits as an `f64`, with the last bit sticky as in [`sticky_sum`].
pub(crate) fn sticky_integer(value: i128) -> f64 {
    let (high, low) = ((value >> 32) as i64, value as u32);
    sticky_sum(high as f64 * 4_294_967_296.0, low.into(), Rounding::NearestEven)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_narrow_pattern_survives_a_round_trip() {
        for format in [F16, BF16, E4M3, E5M2] {
            for raw in 0..1 << format.bits() {
                let value = format.decode(raw);
                let expected = if value.is_nan() { format.nan() } else { raw };
                for rounding in
                    [Rounding::NearestEven, Rounding::Zero, Rounding::Down, Rounding::Up]
                {
                    assert_eq!(format.encode(value, rounding), expected, "{format:?} {raw:#x}");
                }
            }
        }
    }

    #[test]
    fn rounding_to_single_precision_matches_the_cpu() {
        let mut state = 1_u64;
        for _ in 0..200_000 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let exponent = 1023 - 160 + (state >> 40) % 300;
            let value = f64::from_bits(state & (1 << 63 | ((1 << 52) - 1)) | exponent << 52);
            let nearest = value as f32;
            let down = if f64::from(nearest) > value { nearest.next_down() } else { nearest };
            assert_eq!(F32.encode(value, Rounding::NearestEven), nearest.to_bits().into());
            assert_eq!(F32.encode(value, Rounding::Down), down.to_bits().into());
        }
    }

    #[test]
    fn a_tiny_addend_breaks_a_tie() {
        let tie = 1.0 + 2_f64.powi(-8);
        let round = |addend| {
            BF16.encode(sticky_sum(tie, addend, Rounding::NearestEven), Rounding::NearestEven)
        };
        assert_eq!([round(-1e-30), round(0.0), round(1e-30)], [0x3f80, 0x3f80, 0x3f81]);
    }
}
