//! Registers as rows of 32 lanes, and the macros that make a vectorised handler from an expression.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use bytemuck::{Pod, Zeroable};

use crate::code::{Class, Operand};

pub(crate) const LANES: usize = 32;

/// Whether this CPU has the vector instructions that the interpreter is compiled for.
pub fn host_is_supported() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

/// The set bits of a lane mask, lowest first.
#[derive(Clone, Copy)]
pub(crate) struct Lanes(pub u32);

impl Iterator for Lanes {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        (self.0 != 0).then(|| {
            let lane = first_lane(self.0);
            self.0 &= self.0 - 1;
            lane
        })
    }
}

#[inline(always)]
pub(crate) fn first_lane(mask: u32) -> usize {
    mask.trailing_zeros() as usize % LANES
}

/// One 32-bit register of a warp. A 64-bit register takes two rows.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Row(pub [u32; LANES]);

// SAFETY: a row is 128 bytes of integers, which is a multiple of its alignment, so it has no padding.
unsafe impl Zeroable for Row {}
// SAFETY: as above.
unsafe impl Pod for Row {}

/// What a register stores per lane: `u32` or `u64`.
pub(crate) trait Word:
    Pod + Not<Output = Self> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    const ROWS: usize = size_of::<Self>() / 4;

    /// All ones in the lanes of `mask`, and zero in the others.
    fn spread(mask: u32) -> [Self; LANES];

    /// `chosen` in the lanes of `mask`, and `others` elsewhere.
    #[inline(always)]
    fn blend(mask: u32, chosen: &[Self; LANES], others: &[Self; LANES]) -> [Self; LANES] {
        let mut words = Self::spread(mask);
        for lane in 0..LANES {
            words[lane] = (chosen[lane] & words[lane]) | (others[lane] & !words[lane]);
        }
        words
    }
}

/// Masks come from a table. Were they computed, the compiler would see through a blend and turn it into
/// masked stores, which are several times slower on some CPUs.
macro_rules! word {
    ($word:ty, $per_vector:literal) => {
        impl Word for $word {
            #[inline(always)]
            fn spread(mask: u32) -> [Self; LANES] {
                static VECTORS: [[$word; $per_vector]; 1 << $per_vector] = {
                    let mut vectors = [[0; _]; _];
                    let mut at = 0;
                    while at < $per_vector << $per_vector {
                        let (bits, lane) = (at / $per_vector, at % $per_vector);
                        vectors[bits][lane] = if bits >> lane & 1 != 0 { !0 } else { 0 };
                        at += 1;
                    }
                    vectors
                };
                let mut words = [0; LANES];
                for (index, vector) in words.as_chunks_mut().0.iter_mut().enumerate() {
                    *vector = VECTORS[(mask as usize >> (index * $per_vector)) % VECTORS.len()];
                }
                words
            }
        }
    };
}

word!(u32, 8);
word!(u64, 4);

/// The mask of the lanes whose flag is all ones, where the others are zero.
#[inline(always)]
pub(crate) fn gather(flags: [u8; LANES]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a vector is 16 plain bytes, and every x86-64 CPU has SSE2.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_movemask_epi8};
        let [low, high] = std::mem::transmute::<[u8; LANES], [__m128i; 2]>(flags);
        (_mm_movemask_epi8(low) | _mm_movemask_epi8(high) << 16) as u32
    }
    #[cfg(not(target_arch = "x86_64"))]
    flags.iter().rev().fold(0, |mask, &flag| mask << 1 | u32::from(flag & 1))
}

/// A value as an instruction sees it. Narrow integers are truncated when read, extended when written.
pub(crate) trait Lane: Pod {
    type Word: Word;
    fn from_word(word: Self::Word) -> Self;
    fn to_word(self) -> Self::Word;
}

macro_rules! lane {
    ($($ty:ty: $word:ty, $from:expr, $to:expr;)*) => {$(
        impl Lane for $ty {
            type Word = $word;

            #[inline(always)]
            fn from_word(word: $word) -> Self {
                $from(word)
            }

            #[inline(always)]
            fn to_word(self) -> $word {
                $to(self)
            }
        }
    )*};
    ($($ty:ty: $word:ty),*) => { lane!($($ty: $word, |word| word as $ty, |value| value as $word;)*); };
}

lane!(u8: u32, i8: u32, u16: u32, i16: u32, u32: u32, i32: u32, u64: u64, i64: u64);
lane! {
    // Single-precision arithmetic on a GPU returns one NaN, whatever its inputs were.
    f32: u32, f32::from_bits, |value: f32| if value.is_nan() { 0x7fff_ffff } else { value.to_bits() };
    f64: u64, f64::from_bits, f64::to_bits;
}

/// The registers of one call of a function, with that function's constants.
pub(crate) struct Registers<'a> {
    pub rows: &'a mut [Row],
    pub predicates: &'a mut [u32],
    pub constants: &'a [Row],
}

impl Registers<'_> {
    #[inline(always)]
    pub fn read<W: Word>(&self, operand: Operand) -> &[W; LANES] {
        let rows = if operand.is_constant() { self.constants } else { &*self.rows };
        let words = bytemuck::cast_slice(&rows[operand.index()..operand.index() + W::ROWS]);
        words.try_into().expect("rows hold one word per lane")
    }

    #[inline(always)]
    fn words_mut<W: Word>(&mut self, operand: Operand) -> &mut [W; LANES] {
        let rows = &mut self.rows[operand.index()..operand.index() + W::ROWS];
        bytemuck::cast_slice_mut(rows).try_into().expect("rows hold one word per lane")
    }

    #[inline(always)]
    pub fn write<W: Word>(&mut self, operand: Operand, values: &[W; LANES], mask: u32) {
        let words = self.words_mut(operand);
        if mask == !0 {
            *words = *values;
        } else {
            *words = W::blend(mask, values, words);
        }
    }

    #[inline(always)]
    pub fn predicate(&self, operand: Operand) -> u32 {
        self.predicates[operand.index()]
    }

    #[inline(always)]
    pub fn write_predicate(&mut self, operand: Operand, bits: u32, mask: u32) {
        let predicate = &mut self.predicates[operand.index()];
        *predicate ^= (*predicate ^ bits) & mask;
    }

    /// Every lane of a register of any class, zero-extended.
    #[inline(always)]
    pub fn widened(&self, operand: Operand) -> [u64; LANES] {
        let mut values = [0; LANES];
        match operand.class() {
            Class::Wide => values = *self.read(operand),
            Class::Narrow => {
                for (value, &word) in values.iter_mut().zip(self.read::<u32>(operand)) {
                    *value = word.into();
                }
            }
            Class::Predicate => values = u64::blend(self.predicate(operand), &[1; LANES], &values),
        }
        values
    }

    /// One lane of a register of any class, zero-extended.
    #[inline(always)]
    pub fn lane(&self, operand: Operand, lane: usize) -> u64 {
        match operand.class() {
            Class::Narrow => self.read::<u32>(operand)[lane].into(),
            Class::Wide => self.read::<u64>(operand)[lane],
            Class::Predicate => (self.predicate(operand) >> lane & 1).into(),
        }
    }

    #[inline(always)]
    pub fn set_lane(&mut self, operand: Operand, lane: usize, value: u64) {
        match operand.class() {
            Class::Narrow => self.words_mut(operand)[lane] = value as u32,
            Class::Wide => self.words_mut(operand)[lane] = value,
            Class::Predicate => {
                self.write_predicate(operand, (value as u32 & 1) << lane, 1 << lane)
            }
        }
    }
}

/// The lanes for which a condition holds, as a mask.
macro_rules! lanes_where {
    (|$lane:ident| $condition:expr) => {{
        let mut flags = [0; $crate::lanes::LANES];
        for ($lane, flag) in flags.iter_mut().enumerate() {
            *flag = u8::from($condition).wrapping_neg();
        }
        $crate::lanes::gather(flags)
    }};
}

/// A [`crate::code::Handler`], compiled with the features that [`host_is_supported`] checks.
macro_rules! handler {
    (|$exec:ident, $insn:ident, $mask:ident| $body:expr) => {{
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma,bmi1,bmi2"))]
        fn run(
            $exec: &mut $crate::exec::Exec,
            $insn: &$crate::code::Insn,
            $mask: u32,
        ) -> $crate::exec::Step {
            $body
        }
        run as $crate::code::Handler
    }};
}

/// A handler that sets its first operand to an expression of the others. Inactive lanes are computed
/// too, on stale values, so the expression must not panic.
macro_rules! lanewise {
    (|$($input:ident: $ty:ty),+| -> $output:ty $body:block) => {
        handler!(|exec, insn, mask| {
            use $crate::lanes::{LANES, Lane};
            let [output, $($input,)+ ..] = insn.operands;
            $(let $input = exec.registers.read::<<$ty as Lane>::Word>($input);)+
            let mut results = [0; LANES];
            for (lane, result) in results.iter_mut().enumerate() {
                $(let $input = <$ty>::from_word($input[lane]);)+
                *result = <$output>::to_word($body);
            }
            exec.registers.write(output, &results, mask);
            Ok(())
        })
    };
}

/// A handler that sets a predicate to a comparison of two registers.
macro_rules! comparison {
    (|$a:ident, $b:ident: $ty:ty| $condition:expr) => {
        handler!(|exec, insn, mask| {
            use $crate::lanes::Lane;
            let $a = exec.registers.read::<<$ty as Lane>::Word>(insn.operands[1]);
            let $b = exec.registers.read::<<$ty as Lane>::Word>(insn.operands[2]);
            let bits = lanes_where!(|lane| {
                let ($a, $b) = (<$ty>::from_word($a[lane]), <$ty>::from_word($b[lane]));
                $condition
            });
            exec.registers.write_predicate(insn.operands[0], bits, mask);
            Ok(())
        })
    };
}

/// Evaluates `$body` with `$alias` naming the Rust type of the first pattern that matches.
macro_rules! with_type {
    ($value:expr, $alias:ident { $($pattern:pat => $ty:ty),+ $(,)? } $body:expr) => {
        match $value {
            $($pattern => {
                type $alias = $ty;
                $body
            })+
        }
    };
}

/// [`with_type`] for operations whose low result bits do not depend on the sign or the high bits.
macro_rules! with_word {
    ($ty:expr, $alias:ident => $body:expr) => {
        with_type!($ty.bits(), $alias { 64 => u64, _ => u32 } $body)
    };
}

/// [`with_type`] for integers of 16 bits and more.
macro_rules! with_integer {
    ($ty:expr, $alias:ident => $body:expr) => {
        with_type!(($ty.is_signed(), $ty.bits()), $alias {
            (false, 16) => u16, (false, 32) => u32, (false, _) => u64,
            (true, 16) => i16, (true, 32) => i32, (true, _) => i64,
        } $body)
    };
}
