//! Views as the kernels read them, and the launch of a rank's local copies.

use super::work::track_of;
use crate::base::buffer::Buffer;
use crate::base::error::Result;
use crate::base::transfer::Transfer;
use crate::base::view::{LocalCopy, Strides, View};
use crate::cuda::abi::{
    self, INLINE_WORDS, MAX_BLOCKS, MAX_THREADS, PACK_BYTES, STRIDED, Track, WARP, WORD_BYTES,
    Words,
};
use crate::cuda::driver::kernels::Grid;
use crate::cuda::driver::stream::Stream;
use crate::cuda::executor::Executor;

/// A launch's argument holds so many.
const COPIES_PER_LAUNCH: usize =
    (INLINE_WORDS * WORD_BYTES - size_of::<Track>()) / size_of::<abi::LocalCopy>();

fn describe(view: View) -> abi::View {
    let Strides { row_bytes, row_stride, rows, plane_stride } =
        view.strides.unwrap_or(Strides::FLAT);
    abi::View {
        first: view.start.address() as u64,
        row_bytes: row_bytes as u64,
        row_stride: row_stride as u64,
        rows: rows as u64,
        plane_stride: plane_stride as u64,
    }
}

/// Adds the transfers of a queue to `words`, then their views. Gives the offset of the first. `cut` gives
/// what a transfer has for the length of its messages.
pub fn push_transfers(
    words: &mut Words,
    transfers: &[Transfer],
    cut: impl Fn(&Transfer) -> u32,
) -> u32 {
    let offset = words.reserve::<abi::Transfer>(transfers.len());
    for (index, transfer) in transfers.iter().enumerate() {
        let (mut address, mut bytes) =
            (transfer.view.start.address() as u64, transfer.view.bytes as u64);
        if transfer.view.strides.is_some() {
            (address, bytes) = (words.end().into(), bytes | STRIDED);
            words.push(describe(transfer.view));
        }
        let (fingerprint, message_bytes) = (transfer.fingerprint, cut(transfer));
        words.set(offset, index, abi::Transfer { address, bytes, fingerprint, message_bytes });
    }
    offset
}

pub fn enqueue_copies(executor: &Executor, copies: &[LocalCopy], stream: Stream) -> Result<()> {
    for copies in copies.chunks(COPIES_PER_LAUNCH) {
        let mut words = Words::default();
        words.reserve::<Track>(1);
        let offset = words.end();
        for &LocalCopy { from, to } in copies {
            let zeros = abi::View { rows: 0, ..describe(View::flat(Buffer::NULL, to.bytes)) };
            let from = from.map_or(zeros, describe);
            words.push(abi::LocalCopy { from, to: describe(to), bytes: to.bytes as u64 });
        }
        let longest = copies.iter().map(|copy| copy.to.bytes).max().unwrap_or(0);
        let packs = longest.div_ceil(PACK_BYTES);
        let threads = packs.next_multiple_of(WARP as usize).min(MAX_THREADS as usize);
        let blocks = packs.div_ceil(threads).min(executor.topology.blocks.min(MAX_BLOCKS) as usize);
        let grid = Grid { blocks: blocks as u32, threads: threads as u32 };
        let items = copies.len() as u32;
        words.set(
            0,
            0,
            Track { blocks: grid.blocks, offset, items, numbered: 1, ..track_of(executor) },
        );
        // SAFETY: the words are a list of copies, whose views are of buffers.
        unsafe { executor.kernels.copy(stream, grid, &words.0) }?;
    }
    Ok(())
}
