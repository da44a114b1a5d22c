//! And, or and xor, for which an integer of any type is only its bytes.

use super::Combine;
use super::kernels::zip;

macro_rules! bytewise {
    ($($name:ident: $operator:tt),+) => {$(
        pub const $name: Combine = |dst, a, b, bytes| {
            // SAFETY: the contract is the caller's.
            unsafe { zip(dst, a, b, bytes, |a: u8, b| a $operator b) };
        };
    )+};
}

bytewise!(AND: &, OR: |, XOR: ^);
