//! Memory for network links, carved from slabs. The first are taken at init.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::fifo::{Buffers, COUNT_BYTES, GpuSlots, Pinned};
use super::gpudirect::GpuDirect;
use crate::base::error::Result;
use crate::cuda::abi::Address;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::host_memory::{HostMemory, Pages};
use crate::cuda::driver::memory::{DeviceMemory, Sharing};
use crate::cuda::retire::Contents;

/// A slab holds a ring on every channel under every protocol, with the default buffers.
const SLAB_BYTES: usize = 16 << 20;
/// The counts of so many links are carved together. They share no page with what a net may write.
const COUNTS_PER_BLOCK: usize = 256;

struct Slab<Backing> {
    backing: Backing,
    /// Where the GPU finds the slab.
    address: Address,
    bytes: usize,
    used: usize,
}

impl<Backing: Clone> Slab<Backing> {
    /// Gives `bytes` on pages of their own: their backing, their offset in it, and their address. If
    /// the slab lacks them they come from a new one, and the one with more room left is kept.
    fn carve(
        &mut self,
        bytes: usize,
        make: impl FnOnce(usize) -> Result<Self>,
    ) -> Result<(Backing, usize, Address)> {
        let bytes = bytes.next_multiple_of(rustix::param::page_size());
        if bytes <= self.room() {
            return Ok(self.take(bytes));
        }
        let mut new = make(bytes.max(SLAB_BYTES))?;
        let taken = new.take(bytes);
        if new.room() > self.room() {
            *self = new;
        }
        Ok(taken)
    }

    fn room(&self) -> usize {
        self.bytes - self.used
    }

    fn take(&mut self, bytes: usize) -> (Backing, usize, Address) {
        let offset = self.used;
        self.used += bytes;
        (self.backing.clone(), offset, self.address + offset as u64)
    }
}

type HostSlab = Slab<Arc<Pages>>;
/// A slab on the GPU is backed by its dma-buf, if it has one.
type GpuSlab = Slab<Option<Arc<OwnedFd>>>;

pub struct Slabs {
    rank: u32,
    device: Device,
    numa_node: Option<u32>,
    gpudirect: GpuDirect,
    host: HostSlab,
    gpu: Option<GpuSlab>,
    unused_counts: Vec<Pinned>,
}

impl Slabs {
    pub fn new(
        rank: u32,
        device: Device,
        numa_node: Option<u32>,
        gpudirect: &GpuDirect,
        held: &mut Contents,
    ) -> Result<Self> {
        let host = host_slab(device, numa_node, SLAB_BYTES, held)?;
        let gpu = gpudirect.is_used().then(|| gpu_slab(device, gpudirect, SLAB_BYTES, held));
        let (gpudirect, gpu) = (*gpudirect, gpu.transpose()?);
        Ok(Self { rank, device, numa_node, gpudirect, host, gpu, unused_counts: Vec::new() })
    }

    fn pinned(&mut self, bytes: usize, held: &mut Contents) -> Result<Pinned> {
        let make = |bytes| host_slab(self.device, self.numa_node, bytes, held);
        let (pages, offset, address) = self.host.carve(bytes, make)?;
        Ok(Pinned { pages, offset, address })
    }

    /// Gives zeroed memory for the words of one FIFO.
    pub fn counts(&mut self, held: &mut Contents) -> Result<Pinned> {
        if self.unused_counts.is_empty() {
            let Pinned { pages, offset, address } =
                self.pinned(COUNTS_PER_BLOCK * COUNT_BYTES, held)?;
            let starts = (0..COUNTS_PER_BLOCK).map(|index| index * COUNT_BYTES);
            self.unused_counts.extend(starts.map(|start| Pinned {
                pages: pages.clone(),
                offset: offset + start,
                address: address + start as u64,
            }));
        }
        Ok(self.unused_counts.pop().expect("a block has just been added"))
    }

    /// Gives `count` slots, and `extra` ones that are only in host memory. All are there too, since a
    /// link may fall back to TCP.
    pub fn buffers(
        &mut self,
        [count, extra]: [u32; 2],
        stride: usize,
        uses_gpudirect: bool,
        held: &mut Contents,
    ) -> Result<Buffers> {
        let staging = self.pinned((count + extra) as usize * stride, held)?;
        let Self { rank, device, gpudirect, gpu, .. } = self;
        let on_gpu = gpu.as_mut().filter(|_| uses_gpudirect).map(|gpu| {
            let make = |bytes| gpu_slab(*device, gpudirect, bytes, held);
            let (file, offset, address) = gpu.carve(count as usize * stride, make)?;
            let dma_buf = file.map(|file| (file, offset as u64));
            let (rank, flushes) = (*rank, gpudirect.flushes);
            Result::<_>::Ok(GpuSlots { rank, address, dma_buf, is_imported: false, flushes })
        });
        Ok(Buffers { count, stride, staging, on_gpu: on_gpu.transpose()? })
    }
}

fn host_slab(
    device: Device,
    numa_node: Option<u32>,
    bytes: usize,
    held: &mut Contents,
) -> Result<HostSlab> {
    let (memory, _) = HostMemory::create(device, bytes, numa_node)?;
    let slab = Slab { backing: memory.pages.clone(), address: memory.address, bytes, used: 0 };
    held.pinned.push(memory);
    Ok(slab)
}

fn gpu_slab(
    device: Device,
    gpudirect: &GpuDirect,
    bytes: usize,
    held: &mut Contents,
) -> Result<GpuSlab> {
    let (memory, ..) = DeviceMemory::create(device, bytes, Sharing::default())?;
    held.owned.push(memory.clone());
    let file = gpudirect.dma_buf(&memory);
    Ok(Slab { backing: file.map(Arc::new), address: memory.address, bytes: memory.bytes, used: 0 })
}
