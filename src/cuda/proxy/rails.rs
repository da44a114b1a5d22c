//! Sends to another rail, through the GPU on that rail.
//!
//! Where rails do not meet, a link leaves through the NIC of another GPU, its *lender*. Only that GPU
//! is near enough for GPUDirect, so the link's slots lie in its memory. The sender's kernel stores there
//! over NVLink, and the sender's proxy has the NIC read them. After init the lender's rank does nothing,
//! and may end first.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as RDMA;
use oxccl_plan::Protocol;
use oxccl_plan::topology::PortGraph;
use serde::{Deserialize, Serialize};

use super::fifo::{Buffers, GpuSlots};
use super::gpudirect::GpuDirect;
use crate::base::error::{Code, Error, Result};
use crate::base::transfer::Direction;
use crate::control::Peers;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::{DeviceMemory, Sharing, Ticket};
use crate::cuda::retire::Contents;
use crate::topology::{Route, Topology};

/// What a GPU sets aside for each rank that borrows its NIC.
const SHARE_BYTES: usize = 8 << 20;
/// So much of a share holds the pool for sends. The links of collectives take the rest as they come.
pub const POOL_BYTES: usize = 5 << 20;

/// This rank's share of a lender's memory.
pub struct Rail {
    pub start: GpuSlots,
    used: usize,
    /// The slots that sends share, once there has been one.
    pub pool: Option<Buffers>,
}

impl Rail {
    /// Gives room for the slots of a collective's link, while there is any.
    pub fn carve(&mut self, bytes: usize) -> Option<GpuSlots> {
        let end = self.used + bytes.next_multiple_of(rustix::param::page_size());
        (end <= SHARE_BYTES).then(|| self.start.after(std::mem::replace(&mut self.used, end)))
    }
}

/// What a lender tells the others. Its borrowers have their shares in this order.
#[derive(Serialize, Deserialize)]
struct Offer {
    ticket: Ticket,
    borrowers: Vec<u32>,
}

/// A lender's offer, with the files through which GPUs and NICs reach its memory.
#[derive(Default)]
struct Loan {
    offer: Option<Offer>,
    files: [Option<OwnedFd>; 2],
}

/// Collective, unless all ranks reach each other directly. Gives the shares that this rank has been lent.
pub fn open(
    device: Device,
    topology: &Topology,
    graph: &PortGraph,
    gpudirect: &GpuDirect,
    peers: &mut Peers,
    held: &mut Contents,
) -> Result<Vec<Rail>> {
    if graph.is_complete() {
        return Ok(Vec::new());
    }
    let rank = topology.rank;
    let lenders = graph.borrowed(rank).into_iter().filter_map(|port| graph.owner(rank, port));
    let wanted: Vec<_> = lenders.filter(|&it| topology.route(it) == Route::NvLink).collect();
    let wanted = peers.all_gather(&wanted)?;
    let asking = topology.local.iter().copied().filter(|&it| wanted[it as usize].contains(&rank));
    let Loan { offer, files: [memory, dma_buf] } =
        lend(device, topology, gpudirect, asking.collect(), held)?;
    let offers = peers.all_gather(&offer)?;
    let memories = peers.all_gather_fds(memory.as_ref().map(OwnedFd::as_fd))?;
    let dma_bufs = peers.all_gather_fds(dma_buf.as_ref().map(OwnedFd::as_fd))?;

    let mut rails = Vec::new();
    for (lender, ((offer, file), dma_buf)) in (0..).zip(offers.iter().zip(memories).zip(dma_bufs)) {
        let Some(Offer { ticket, borrowers }) = offer else { continue };
        let Some(place) = borrowers.iter().position(|&it| it == rank) else { continue };
        let is_imported = !topology.in_this_process[lender as usize];
        let mapped = match dma_buf {
            None if is_imported => Err(Error::new(Code::Cuda, "that GPU gave no dma-buf")),
            _ => DeviceMemory::map(device, ticket, file, !is_imported),
        };
        let memory = match mapped {
            Ok(memory) => memory,
            Err(cause) => {
                tracing::warn!(
                    "rank {rank} stages its sends to the rail of rank {lender}: {cause}"
                );
                continue;
            }
        };
        tracing::info!("rank {rank} sends to another rail through the GPU of rank {lender}");
        let (address, dma_buf) = (memory.address, dma_buf.map(|file| (Arc::new(file), 0)));
        let whole = GpuSlots { rank: lender, address, dma_buf, is_imported, flushes: false };
        rails.push(Rail { start: whole.after(place * SHARE_BYTES), used: POOL_BYTES, pool: None });
        held.mapped.push(memory);
    }
    // No rank may start a kernel that waits while another still maps memory.
    peers.all_gather(&())?;
    Ok(rails)
}

fn lend(
    device: Device,
    topology: &Topology,
    gpudirect: &GpuDirect,
    mut borrowers: Vec<u32>,
    held: &mut Contents,
) -> Result<Loan> {
    // Only cuMem's memory outlasts its process, and only a dma-buf takes it to another process's NIC.
    let is_virtual = topology.has_virtual_memory && device.gpu.attribute(RDMA)? != 0;
    let is_near = |&rank: &u32| topology.in_this_process[rank as usize];
    borrowers.retain(|rank| is_near(rank) || (is_virtual && gpudirect.by_dma_buf));
    if borrowers.is_empty() || !gpudirect.serves(Direction::Send, Protocol::Simple) {
        return Ok(Loan::default());
    }
    let is_exported = !borrowers.iter().all(is_near);
    let sharing = Sharing { is_virtual, is_exported, allows_rdma: true };
    let (memory, ticket, file) =
        DeviceMemory::create(device, borrowers.len() * SHARE_BYTES, sharing)?;
    let files = [file, gpudirect.dma_buf(&memory)];
    held.owned.push(memory);
    Ok(Loan { offer: Some(Offer { ticket, borrowers }), files })
}
