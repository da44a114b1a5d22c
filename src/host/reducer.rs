//! The arithmetic of one step on one slice: many sources into many destinations.

use std::mem::MaybeUninit;

use arrayvec::ArrayVec;
use oxccl_plan::MAX_OPERANDS;
use oxccl_plan::lower::Weight;

use super::copy::{LINE_BYTES, STREAM_FROM_BYTES, Store, copy, finish, stream};
use super::reduce::{self, Addition, Combine, Rescale, Running, Total};
use crate::base::arithmetic::{Arithmetic, DataType, Operator, Partials, Scale, read_element};

/// Partial results are kept in pieces of this size, which stay in the first-level cache.
const PIECE_BYTES: usize = 4096;
/// A piece is so short that the loads of one piece overlap the streaming stores of the last.
const STREAMED_PIECE_BYTES: usize = 256;

#[repr(align(64))]
struct Piece(MaybeUninit<[u8; PIECE_BYTES]>);

#[derive(Clone, Copy)]
pub struct Source {
    pub start: *const u8,
    /// Whether it is the caller's input, which a scale applies to.
    pub is_input: bool,
    /// Whether it is a whole slice of scratch, which may hold partial results in `f32`.
    pub is_scratch: bool,
}

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub start: *mut u8,
    pub store: Store<'a>,
    /// This means what it does for a source.
    pub is_scratch: bool,
}

#[derive(Clone, Copy)]
pub struct Reducer {
    combine: Combine,
    scale: Option<(Rescale, u64)>,
    data_type: DataType,
    operator: Operator,
    partials: Partials,
    accumulates_from: u8,
    /// Scratch chunks are so far apart.
    slice_bytes: usize,
}

/// Partial results in `f32`. They fill as much of each of some scratch chunks as the pass covers, so
/// that a step which copies those chunks moves them all.
#[derive(Clone, Copy)]
struct WidePartials {
    start: *mut u8,
    pass_bytes: usize,
    slice_bytes: usize,
}

impl WidePartials {
    /// Gives each stretch of `count` results from `first` on: its offset among them, its address and
    /// its bytes.
    fn stretches(
        self,
        first: usize,
        count: usize,
    ) -> impl Iterator<Item = (usize, *mut u8, usize)> {
        let [start, end] = [first, first + count].map(|index| index * size_of::<f32>());
        (start / self.pass_bytes..end.div_ceil(self.pass_bytes)).map(move |chunk| {
            let base = chunk * self.pass_bytes;
            let (from, to) = (start.max(base), end.min(base + self.pass_bytes));
            let address = self.start.wrapping_add(chunk * self.slice_bytes + from - base);
            (from - start, address, to - from)
        })
    }

    /// # Safety
    /// Scratch has those results, and `to` has room for them.
    unsafe fn load(self, first: usize, count: usize, to: *mut u8) {
        for (offset, address, bytes) in self.stretches(first, count) {
            // SAFETY: a stretch lies within both.
            unsafe { to.add(offset).copy_from(address, bytes) };
        }
    }

    /// # Safety
    /// `from` has those results, and scratch has room for them.
    unsafe fn store(self, first: usize, count: usize, from: *const u8) {
        for (offset, address, bytes) in self.stretches(first, count) {
            // SAFETY: a stretch lies within both.
            unsafe { address.copy_from(from.add(offset), bytes) };
        }
    }
}

impl Reducer {
    #[inline]
    pub fn new(arithmetic: Arithmetic, slice_bytes: usize) -> Self {
        let Arithmetic { data_type, operator, scale, partials } = arithmetic;
        let scale = match scale {
            Scale::None => None,
            Scale::Multiply(factor) => Some((reduce::multiply(data_type), factor)),
            Scale::MultiplyAt(at) => {
                // SAFETY: the buffer holds an element.
                Some((reduce::multiply(data_type), unsafe {
                    read_element(data_type, at.address())
                }))
            }
            Scale::Divide(by) => reduce::divide(data_type).map(|divide| (divide, by.into())),
        };
        let (combine, accumulates_from) =
            (reduce::combine(data_type, operator), arithmetic.accumulates_from());
        Self { combine, scale, data_type, operator, partials, accumulates_from, slice_bytes }
    }

    /// Whether reading the caller's input changes it.
    pub fn scales(&self) -> bool {
        self.scale.is_some()
    }

    /// # Safety
    /// There is a source, and every operand is valid for `bytes`, a whole number of elements.
    /// Each destination is exactly a source or apart from it. Under [`Partials::WideInScratch`],
    /// scratch is valid for as many chunks as an `f32` has elements.
    #[inline(always)]
    pub unsafe fn reduce(&self, sources: &[Source], destinations: &[Destination], bytes: usize) {
        // SAFETY: the caller's promises are those that each of these needs.
        unsafe {
            match (self.scale, sources, destinations) {
                (None, [from], _) => {
                    destinations.iter().for_each(|to| copy(to.store, to.start, from.start, bytes));
                }
                (None, [a, b], [Destination { start, store: Store::Cached, .. }])
                    if self.accumulates_from > 2 =>
                {
                    (self.combine)(*start, a.start, b.start, bytes);
                }
                _ => self.fold_in_pieces(sources, destinations, bytes),
            }
        }
        finish_all(destinations, bytes);
    }

    #[inline(never)]
    unsafe fn fold_in_pieces(
        &self,
        sources: &[Source],
        destinations: &[Destination],
        bytes: usize,
    ) {
        if sources.len() >= self.accumulates_from.into() {
            // SAFETY: the contract is the caller's.
            return unsafe { self.fold_wide(sources, destinations, bytes) };
        }
        let mut pieces = [const { Piece(MaybeUninit::uninit()) }; 2];
        let [partial, scaled] = pieces.each_mut().map(|piece| piece.0.as_mut_ptr().cast::<u8>());
        // The last operation writes straight to a destination if it can. Earlier ones may not,
        // because that destination may be a source that is still to be read.
        let direct = destinations.iter().find(|to| matches!(to.store, Store::Cached));
        let streamed = match *destinations {
            [Destination { start, store: Store::Streaming { ahead }, .. }]
                if bytes >= STREAM_FROM_BYTES =>
            {
                Some((start, ahead))
            }
            _ => None,
        };
        let mut at = 0;
        while at < bytes {
            // Streamed pieces end with a line of the destination.
            let piece = streamed.map_or(PIECE_BYTES, |(to, _)| {
                STREAMED_PIECE_BYTES - (to.addr() + at) % LINE_BYTES
            });
            let bytes = piece.min(bytes - at);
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
                match streamed {
                    Some((to, ahead)) => {
                        stream(to.add(at), value, bytes, ahead.map(|start| start + at))
                    }
                    None => destinations
                        .iter()
                        .for_each(|to| copy(to.store, to.start.add(at), value, bytes)),
                }
            }
            at += bytes;
        }
    }

    #[inline(never)]
    unsafe fn fold_wide(&self, sources: &[Source], destinations: &[Destination], bytes: usize) {
        const PIECE_ELEMENTS: usize = PIECE_BYTES / size_of::<f32>();
        let loops = reduce::wide(self.data_type).expect("only narrow floats are widened");
        let absorb = if self.operator == Operator::Prod { loops.multiply } else { loops.add };
        let (element, (resumed, paused)) =
            (self.data_type.bytes(), self.wide_ends(sources, destinations, bytes));
        if let (Operator::Sum, None, None, None) = (self.operator, self.scale, resumed, paused) {
            // SAFETY: the contract is the caller's.
            return unsafe { add_up(loops.total, sources, destinations, bytes) };
        }
        let elements = bytes / element;
        let mut pieces = [const { Piece(MaybeUninit::uninit()) }; 2];
        let [partials, spare] = pieces.each_mut().map(|piece| piece.0.as_mut_ptr().cast::<u8>());
        // SAFETY: the piece has room for so many, and is aligned. Zeros are numbers.
        let partials = unsafe {
            let count = elements.min(PIECE_ELEMENTS);
            partials.cast::<f32>().write_bytes(0, count);
            std::slice::from_raw_parts_mut(partials.cast::<f32>(), count)
        };
        for first in (0..elements).step_by(PIECE_ELEMENTS) {
            let count = PIECE_ELEMENTS.min(elements - first);
            let (partials, at, bytes) = (&mut partials[..count], first * element, count * element);
            // SAFETY: `count` elements from `first` on are within every operand, and fit a piece.
            unsafe {
                for (position, source) in sources.iter().enumerate() {
                    if let (0, Some(wide)) = (position, resumed) {
                        wide.load(first, count, partials.as_mut_ptr().cast());
                        continue;
                    }
                    let mut terms = source.start.add(at);
                    if let Some((rescale, operand)) = self.scale.filter(|_| source.is_input) {
                        rescale(spare, terms, operand, bytes);
                        terms = spare;
                    }
                    (if position == 0 { loops.start } else { absorb })(partials, terms);
                }
                if let Some(wide) = paused {
                    wide.store(first, count, partials.as_ptr().cast());
                } else {
                    (loops.finish)(spare, partials);
                    destinations
                        .iter()
                        .for_each(|to| copy(to.store, to.start.add(at), spare, bytes));
                }
            }
        }
    }

    /// Reduces one chunk of a step of a float average, which has a row of weights for it.
    ///
    /// # Safety
    /// As for [`Self::reduce`].
    #[inline(never)]
    pub unsafe fn average(
        &self,
        weights: &[Weight],
        sources: &[Source],
        destinations: &[Destination],
        bytes: usize,
    ) {
        let loops = reduce::means(self.data_type).expect("only floats have weights");
        let (element, (resumed, paused)) =
            (self.data_type.bytes(), self.wide_ends(sources, destinations, bytes));
        let (elements, most) = (bytes / element, PIECE_BYTES / element.max(size_of::<f32>()));
        let mut pieces = [const { Piece(MaybeUninit::uninit()) }; 3];
        let [partials, candidates, spare] =
            pieces.each_mut().map(|piece| piece.0.as_mut_ptr().cast::<u8>());
        let direct = destinations.iter().find(|to| matches!(to.store, Store::Cached));
        for first in (0..elements).step_by(most) {
            let (count, at) = (most.min(elements - first), first * element);
            let running = Running { partials, candidates, count };
            // SAFETY: `count` elements from `first` on are within every operand, and fit a piece.
            unsafe {
                match resumed {
                    Some(wide) => {
                        [partials, candidates]
                            .into_iter()
                            .for_each(|to| wide.load(first, count, to));
                    }
                    None => (loops.begin)(running, sources[0].start.add(at)),
                }
                let (mut held, mut is_rounded) = (weights[0], resumed.is_none());
                for (source, &weight) in sources.iter().zip(weights).skip(1) {
                    (loops.include)(
                        running,
                        source.start.add(at),
                        Addition::new(held, is_rounded, weight),
                    );
                    (held, is_rounded) = (Weight::of_sum(held.ranks + weight.ranks), false);
                }
                if let Some(wide) = paused {
                    wide.store(first, count, partials);
                    continue;
                }
                let fill = if weights[sources.len()].is_mean { reduce::fill(held) } else { 1.0 };
                let result = direct.map_or(spare, |to| to.start.add(at));
                (loops.conclude)(running, result, fill);
                destinations
                    .iter()
                    .for_each(|to| copy(to.store, to.start.add(at), result, count * element));
            }
        }
        finish_all(destinations, bytes);
    }

    /// The partial results in scratch that a step goes on from, and those that it leaves there.
    fn wide_ends(
        &self,
        sources: &[Source],
        destinations: &[Destination],
        pass_bytes: usize,
    ) -> (Option<WidePartials>, Option<WidePartials>) {
        let wide = |is_scratch, start| {
            (is_scratch && self.partials == Partials::WideInScratch).then_some(WidePartials {
                start,
                pass_bytes,
                slice_bytes: self.slice_bytes,
            })
        };
        (
            sources.first().and_then(|it| wide(it.is_scratch, it.start.cast_mut())),
            destinations.first().and_then(|it| wide(it.is_scratch, it.start)),
        )
    }
}

/// The contract is that of [`Reducer::reduce`].
unsafe fn add_up(total: Total, sources: &[Source], destinations: &[Destination], bytes: usize) {
    let sources: ArrayVec<_, MAX_OPERANDS> = sources.iter().map(|it| it.start).collect();
    let mut piece = Piece(MaybeUninit::uninit());
    let direct = destinations.iter().find(|to| matches!(to.store, Store::Cached));
    let most = if direct.is_some() { bytes.max(1) } else { PIECE_BYTES };
    for at in (0..bytes).step_by(most) {
        let end = bytes.min(at + most);
        let result = direct.map_or(piece.0.as_mut_ptr().cast(), |to| to.start);
        // SAFETY: the range is within every operand, and fits the piece if it goes there.
        unsafe {
            total(result, &sources, at..end);
            destinations.iter().for_each(|to| copy(to.store, to.start.add(at), result, end - at));
        }
    }
}

#[inline(always)]
fn finish_all(destinations: &[Destination], bytes: usize) {
    if let Some(to) = destinations.iter().find(|to| to.store.may_have_streamed()) {
        finish(to.store, bytes);
    }
}
