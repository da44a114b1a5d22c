//! The arithmetic of one step on one slice: many sources into many destinations.

use std::mem::MaybeUninit;

use super::copy::{Store, copy, finish};
use super::reduce::{self, Combine, Rescale};
use crate::arithmetic::{Arithmetic, Scale};

/// Partial results are kept in pieces of this size, which stay in the first-level cache.
const PIECE_BYTES: usize = 4096;

#[repr(align(64))]
struct Piece(MaybeUninit<[u8; PIECE_BYTES]>);

#[derive(Clone, Copy)]
pub struct Source {
    pub start: *const u8,
    /// Whether it is the caller's input, which a scale applies to.
    pub is_input: bool,
}

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub start: *mut u8,
    pub store: Store<'a>,
}

#[derive(Clone, Copy)]
pub struct Folder {
    combine: Combine,
    scale: Option<(Rescale, u64)>,
}

impl Folder {
    /// # Safety
    /// The address in a [`Scale::MultiplyAt`] holds an element.
    #[inline]
    pub unsafe fn new(Arithmetic { data_type, operator, scale }: Arithmetic) -> Self {
        let scale = match scale {
            Scale::None => None,
            Scale::Multiply(factor) => Some((reduce::multiply(data_type), factor)),
            Scale::MultiplyAt(at) => {
                // SAFETY: the caller vouches for the address.
                Some((reduce::multiply(data_type), unsafe { data_type.read(at) }))
            }
            Scale::Divide(by) => reduce::divide(data_type).map(|divide| (divide, by.into())),
        };
        Self { combine: reduce::combine(data_type, operator), scale }
    }

    /// Whether reading the caller's input changes it.
    pub fn scales(&self) -> bool {
        self.scale.is_some()
    }

    /// # Safety
    /// There is a source, and every operand is valid for `bytes`, a whole number of elements.
    /// Each destination is exactly a source or apart from it.
    #[inline(always)]
    pub unsafe fn fold(&self, sources: &[Source], destinations: &[Destination], bytes: usize) {
        // SAFETY: the caller's promises are those that each of these needs.
        unsafe {
            match (self.scale, sources, destinations) {
                (None, [from], _) => {
                    destinations.iter().for_each(|to| copy(to.store, to.start, from.start, bytes));
                }
                (None, [a, b], [Destination { start, store: Store::Cached }]) => {
                    (self.combine)(*start, a.start, b.start, bytes);
                }
                _ => self.fold_in_pieces(sources, destinations, bytes),
            }
        }
        finish(bytes);
    }

    #[inline(never)]
    unsafe fn fold_in_pieces(
        &self,
        sources: &[Source],
        destinations: &[Destination],
        bytes: usize,
    ) {
        let mut pieces = [const { Piece(MaybeUninit::uninit()) }; 2];
        let [partial, scaled] = pieces.each_mut().map(|piece| piece.0.as_mut_ptr().cast::<u8>());
        // The last operation writes straight to a destination if it can. Earlier ones may not,
        // because that destination may be a source that is still to be read.
        let direct = destinations.iter().find(|to| matches!(to.store, Store::Cached));
        for at in (0..bytes).step_by(PIECE_BYTES) {
            let bytes = PIECE_BYTES.min(bytes - at);
            // SAFETY: `at + bytes` is within every operand, and `bytes` within a piece.
            unsafe {
                let read = |source: &Source, spare: *mut u8| match self.scale {
                    Some((rescale, operand)) if source.is_input => {
                        rescale(spare, source.start.add(at), operand, bytes);
                        spare.cast_const()
                    }
                    _ => source.start.add(at),
                };
                let mut value = read(&sources[0], partial);
                for (source, position) in sources.iter().zip(1..).skip(1) {
                    let last = direct.filter(|_| position == sources.len());
                    let result = last.map_or(partial, |to| to.start.add(at));
                    (self.combine)(result, value, read(source, scaled), bytes);
                    value = result;
                }
                destinations.iter().for_each(|to| copy(to.store, to.start.add(at), value, bytes));
            }
        }
    }
}
