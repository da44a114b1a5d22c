//! The FIFO between a kernel and the proxy, for one end of a link. `kernels/port.cuh` is the
//! kernel's half.
//!
//! In host memory are a line that the proxy writes, and a line that the kernel writes. The proxy *grants*
//! each message a slot, once that is free for a sender to fill or holds what a receiver is to read.
//!
//! | | The proxy's two words | The kernel's first two words | Its third |
//! |---|---|---|---|
//! | Sending | The latest grants | The latest messages, with their packs | The last message asked for |
//! | Receiving | The same | Messages used | The same |

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_plan::Protocol;

use crate::cuda::abi::{
    Address, HEAD_BYTES, LL_FIRST_WRAP, PACK_BYTES, Port, SLOTS, STAGED, WARP, WORD_BYTES,
};
use crate::cuda::driver::host_memory::Pages;
use crate::cuda::setup::layout::{BAND_BYTES, LINE_BYTES, tile_bytes};

pub const COUNT_BYTES: usize = 2 * LINE_BYTES;
const ROW_BYTES: usize = BAND_BYTES / 2;

#[derive(Clone)]
pub struct GpuSlots {
    /// The rank on whose GPU they are.
    pub rank: u32,
    pub address: Address,
    /// The file that holds the slots, and their offset in it.
    pub dma_buf: Option<(Arc<OwnedFd>, u64)>,
    /// Whether another process has allocated them, so that a NIC takes them only by that file.
    pub is_imported: bool,
    pub flushes: bool,
}

impl GpuSlots {
    /// Those that start `bytes` further on.
    pub fn after(&self, bytes: usize) -> Self {
        let dma_buf = self.dma_buf.clone().map(|(file, offset)| (file, offset + bytes as u64));
        Self { address: self.address + bytes as u64, dma_buf, ..*self }
    }
}

/// A place in pinned host memory.
#[derive(Clone)]
pub struct Pinned {
    pub pages: Arc<Pages>,
    pub offset: usize,
    /// Where the GPU finds that offset.
    pub address: Address,
}

impl Pinned {
    fn word(&self, offset: usize) -> &AtomicU64 {
        self.pages.word(self.offset + offset)
    }
}

/// The slots of one link, or of a pool.
#[derive(Clone)]
pub struct Buffers {
    pub count: u32,
    /// A slot with its head has this many bytes.
    pub stride: usize,
    pub staging: Pinned,
    /// These slots replace those in host memory, if the net takes them.
    pub on_gpu: Option<GpuSlots>,
}

#[derive(Clone)]
pub struct ProxyFifo {
    pub protocol: Protocol,
    pub counts: Pinned,
    pub buffers: Buffers,
    /// If the buffers are a pool, the link's place in the order in which links get slots.
    pub turn: Option<(u32, u32)>,
    /// Which pool that is. The rank's own is 0, and those on other GPUs follow.
    pub pool: usize,
}

impl ProxyFifo {
    /// Fills in the port's addresses.
    pub fn complete(&self, port: Port) -> Port {
        let (staging, watched) = (self.buffers.staging.address, self.counts.address);
        let slots = self.buffers.on_gpu.as_ref().map_or(staging, |slots| slots.address);
        Port { slots, staging, watched, told: watched + LINE_BYTES as u64, proxied: true, ..port }
    }

    /// Where the processor finds a slot in host memory, from its head on.
    pub fn host_address(&self, slot: u32) -> usize {
        let Buffers { staging, stride, .. } = &self.buffers;
        staging.pages.address() + staging.offset + slot as usize * stride
    }

    /// Gives the kernel a slot for `message`. Messages are numbered from 1.
    pub fn grant(&self, message: u64, slot: u32) {
        let is_on_gpu = self.buffers.on_gpu.is_some() && slot < self.buffers.count;
        let grant = message << 32 | u64::from(slot | if is_on_gpu { 0 } else { STAGED });
        // Release: the net and the proxy are done with the slot before the kernel touches it.
        self.counts.word(parity(message) * WORD_BYTES).store(grant, Ordering::Release);
    }

    /// Messages that the kernel has finished reading.
    pub fn used(&self) -> u64 {
        self.told(0)
    }

    /// The last message that a running kernel is sure to take. Of senders, only pooled ones say so.
    pub fn wanted(&self) -> u64 {
        self.told(SLOTS)
    }

    /// The packs of `message`, once the kernel has handed it over.
    pub fn packs_of(&self, message: u64) -> Option<usize> {
        let word = self.told(parity(message));
        names(word, message).then_some(word as u32 as usize)
    }

    /// Whether all of a message that has been handed over has landed. Only LL hands over without a
    /// fence.
    pub fn is_whole(&self, message: u64, packs: usize) -> bool {
        // LL's links have two slots of their own, which messages take in turn.
        let start = parity(message) * self.buffers.stride;
        // Acquire: the net reads each word after we have.
        let word = |offset| self.buffers.staging.word(start + offset).load(Ordering::Acquire);
        let flag = u64::from((message as u32).wrapping_sub(LL_FIRST_WRAP));
        let has_landed = |pack| {
            let line = HEAD_BYTES + ll_line(pack);
            let words = [0, WORD_BYTES, ROW_BYTES, ROW_BYTES + WORD_BYTES];
            words.into_iter().all(|offset| names(word(line + offset), flag))
        };
        self.protocol != Protocol::LL
            || (names(word(0), message) && (0..packs).rev().all(has_landed))
    }

    /// How much of a slot, with its head, a message covers.
    pub fn message_bytes(&self, packs: usize) -> usize {
        let ll128_band_packs = tile_bytes(Protocol::LL128) / 2 / PACK_BYTES;
        let covered = match self.protocol {
            Protocol::Simple => packs * PACK_BYTES,
            Protocol::LL => ll_line(packs.saturating_sub(1)) + ROW_BYTES + PACK_BYTES,
            Protocol::LL128 => packs.div_ceil(ll128_band_packs) * BAND_BYTES,
        };
        assert!(HEAD_BYTES + covered <= self.buffers.stride, "{packs} packs overrun a slot");
        HEAD_BYTES + covered
    }

    fn told(&self, index: usize) -> u64 {
        // Acquire: pairs with the kernel's fence, or for a slot that it has read, its barrier.
        self.counts.word(LINE_BYTES + index * WORD_BYTES).load(Ordering::Acquire)
    }
}

fn parity(message: u64) -> usize {
    ((message - 1) % SLOTS as u64) as usize
}

/// Whether the upper half of `word` is the lower half of `number`.
fn names(word: u64, number: u64) -> bool {
    (word >> 32) as u32 == number as u32
}

/// Gives the offset of the first of a pack's two lines, as `LL::line_of` does.
fn ll_line(pack: usize) -> usize {
    pack / WARP as usize * BAND_BYTES + pack % WARP as usize * PACK_BYTES
}
