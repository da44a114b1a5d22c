//! PTX's fundamental types and state spaces.

use crate::minifloat::{self, Format};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Pred,
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two floats side by side in one register.
    Pair(Format),
    F64,
}

impl Type {
    pub const B32: Self = Self::Bits(32);
    pub const B64: Self = Self::Bits(64);
    pub const F32: Self = Self::Float(minifloat::F32);

    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Pred,
            "f16" => Self::Float(minifloat::F16),
            "bf16" => Self::Float(minifloat::BF16),
            "f32" => Self::F32,
            "f64" => Self::F64,
            "f16x2" => Self::Pair(minifloat::F16),
            "bf16x2" => Self::Pair(minifloat::BF16),
            "e4m3x2" => Self::Pair(minifloat::E4M3),
            "e5m2x2" => Self::Pair(minifloat::E5M2),
            _ => {
                let (kind, bits) = name.split_at_checked(1)?;
                let bits = bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
                match kind {
                    "b" => Self::Bits(bits),
                    "u" => Self::Unsigned(bits),
                    "s" => Self::Signed(bits),
                    _ => return None,
                }
            }
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::Bits(bits) | Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bits(),
            Self::Pair(format) => 2 * format.bits(),
            Self::F64 => 64,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float(_) | Self::Pair(_) | Self::F64)
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    /// The integer that the low bits of a register stand for.
    pub fn integer(self, raw: u64) -> i128 {
        let unused = 64 - self.bits();
        if self.is_signed() {
            ((raw << unused) as i64 >> unused).into()
        } else {
            (raw << unused >> unused).into()
        }
    }

    /// The nearest integer to `value` that this type can hold.
    pub fn saturate(self, value: i128) -> i128 {
        let bits = self.bits();
        if self.is_signed() {
            value.clamp(-1 << (bits - 1), (1 << (bits - 1)) - 1)
        } else {
            value.clamp(0, (1 << bits) - 1)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Param,
}

impl Space {
    /// Functions have addresses in a window of their own, where nothing can be read or written.
    pub const FUNCTION_WINDOW: u64 = 0xf4 << 56;

    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "global" | "const" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Param,
            _ => return None,
        })
    }

    /// What turns an address in this space into a generic one. No window is a valid host address.
    pub const fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared => 0xf1 << 56,
            Self::Local => 0xf2 << 56,
            Self::Param => 0xf3 << 56,
        }
    }

    /// The space that a generic address lies in.
    pub fn of(address: u64) -> Self {
        match address >> 56 {
            0xf1 => Self::Shared,
            0xf2 => Self::Local,
            0xf3 => Self::Param,
            _ => Self::Global,
        }
    }
}
