//! The limits of a simulated GPU.

use crate::Machine;
use crate::error::{Code, Result};
use crate::machine::Gpu;

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const MAX_PARAM_BYTES: usize = 32764;
/// What a block may use without opting in to more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
/// PTX does not say how many registers a kernel gets, so each is taken to have this many.
pub const REGISTERS_PER_THREAD: u32 = 64;
const REGISTERS_PER_SM: u32 = 65536;

pub struct Multiprocessor {
    threads: u32,
    blocks: u32,
    shared_bytes: usize,
    /// The shared memory that the system takes for each block.
    reserved_shared_bytes: usize,
}

impl Multiprocessor {
    pub fn of(machine: &Machine) -> Self {
        let (threads, blocks, shared_kib) = match machine.compute_capability {
            ..80 => (1024, 16, 64),
            80 => (2048, 32, 164),
            81..89 => (1536, 16, 100),
            89 | 110.. => (1536, 24, 100),
            90..110 => (2048, 32, 228),
        };
        let reserved_shared_bytes = if machine.compute_capability < 80 { 0 } else { 1024 };
        Self { threads, blocks, shared_bytes: shared_kib << 10, reserved_shared_bytes }
    }

    pub fn max_shared_bytes_per_block(&self) -> usize {
        self.shared_bytes - self.reserved_shared_bytes
    }

    /// How many such blocks fit at once.
    pub fn occupancy(&self, threads: u32, shared_bytes: usize) -> u32 {
        let by_threads = self.threads.min(REGISTERS_PER_SM / REGISTERS_PER_THREAD)
            / threads.next_multiple_of(32);
        let by_shared =
            self.shared_bytes / shared_bytes.saturating_add(self.reserved_shared_bytes).max(1);
        self.blocks.min(by_threads).min(by_shared as u32)
    }
}

/// The value of a `CUdevice_attribute`. The runtime's attributes have the same numbers.
pub fn attribute(machine: &Machine, gpu: Gpu, attribute: i32) -> Result<u32> {
    let sm = Multiprocessor::of(machine);
    Ok(match attribute {
        1 => MAX_THREADS,
        2..=4 => MAX_BLOCK[attribute as usize - 2],
        5..=7 => MAX_GRID[attribute as usize - 5],
        8 => DEFAULT_SHARED_BYTES as u32,
        9 => 64 << 10, // constant memory
        10 => 32,      // warp size
        12 | 82 => REGISTERS_PER_SM,
        13 | 36 => 1_000_000, // clock rates in kHz: `%clock64` counts nanoseconds
        16 => machine.sms,
        33 => gpu.pci_bus(),
        34 | 50 | 134 => 0, // PCI device and domain, and the nearest NUMA node
        37 => 5120,         // memory bus width
        38 => 50 << 20,     // L2 cache
        39 => sm.threads,
        40 => 2, // copy engines
        75 => machine.compute_capability / 10,
        76 => machine.compute_capability % 10,
        81 => sm.shared_bytes as u32,
        97 => sm.max_shared_bytes_per_block() as u32,
        106 => sm.blocks,
        111 => sm.reserved_shared_bytes as u32,
        132 => machine.has_multicast().into(),
        // Present: overlapping copies, mapped host memory, concurrent kernels, unified addressing, stream
        // priorities, host registration with the same pointer, virtual memory and its export as a descriptor,
        // GPUDirect RDMA, also with cuMem, and dma-buf.
        15 | 19 | 31 | 41 | 78 | 91 | 99 | 102 | 103 | 110 | 116 | 124 => 1,
        // Absent: a time limit, integration, an exclusive mode, ECC, TCC, managed and pageable memory, host
        // atomics, cooperative and cluster launches, pools, fabrics and MPS.
        17 | 18 | 20 | 32 | 35 | 83 | 84 | 86 | 88 | 89 | 95 | 100 | 115 | 120 | 128 | 133 => 0,
        _ => {
            return Err(Code::InvalidValue
                .because(format!("device attribute {attribute} is not simulated")));
        }
    })
}
