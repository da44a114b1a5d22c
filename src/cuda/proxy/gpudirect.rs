//! Whether the NIC reaches GPU memory itself ("GPUDirect"), or messages are staged in host memory.

use std::ffi::c_int;
use std::fmt;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as GENERATION,
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED as DMA_BUF,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED as GPU_DIRECT,
};
use cudarc::driver::sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
use oxccl_plan::Protocol;
use oxccl_plan::topology::Distance;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::base::error::{OrSystem, Result};
use crate::base::settings::Settings;
use crate::base::transfer::Direction;
use crate::cuda::driver::api;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::DeviceMemory;
use crate::transport::Nic;

/// Past a PCIe switch, most processors forward a NIC's accesses to a GPU slowly or not at all.
const DEFAULT_LEVEL: Distance = Distance::Switches;
const AMPERE: i32 = 8;
const HOPPER: i32 = 9;

#[derive(Clone, Copy)]
pub struct GpuDirect {
    /// Why it is not used at all.
    obstacle: Option<&'static str>,
    sends: bool,
    pub by_dma_buf: bool,
    /// Whether a message that has arrived may still be on its way to the GPU's memory.
    pub flushes: bool,
}

impl GpuDirect {
    /// The GPU `has_c2c` if NVLink-C2C joins it to its processor, which then forwards a NIC's accesses well.
    pub fn choose(
        device: Device,
        has_c2c: bool,
        nic: &Nic,
        distance: Distance,
        settings: &Settings,
    ) -> Self {
        let crosses_c2c = has_c2c && distance > Distance::Switches;
        let is_near = distance <= settings.gpu_direct_level.unwrap_or(DEFAULT_LEVEL)
            || (crosses_c2c && distance == Distance::HostBridge && !settings.c2c_direct_disabled);
        let attribute = |which| device.gpu.attribute(which).unwrap_or(0);
        let by_dma_buf = nic.takes_dma_buf && !settings.dma_buf_disabled && attribute(DMA_BUF) != 0;
        let obstacle = if !nic.takes_cuda && !by_dma_buf {
            Some("the NIC takes no GPU memory")
        } else if attribute(GPU_DIRECT) == 0 {
            Some("the GPU lacks GPUDirect")
        } else if !is_near {
            Some("the NIC is further from the GPU than NCCL_NET_GDR_LEVEL")
        } else {
            None
        };
        // From Hopper on, a GPU orders a NIC's writes before its own later reads of the proxy's words,
        // if both take the same path. An Arm host may have C2C that NVML does not show.
        let has_one_path = crosses_c2c || (!has_c2c && cfg!(target_arch = "x86_64"));
        let orders_writes = attribute(GENERATION) >= HOPPER && has_one_path;
        Self {
            obstacle,
            // Older GPUs are slow to be read while they also talk to each other.
            sends: settings.gpu_direct_reads.unwrap_or(attribute(GENERATION) >= AMPERE),
            by_dma_buf,
            flushes: settings.forces_flush || nic.forces_flush || !orders_writes,
        }
    }

    pub fn is_used(&self) -> bool {
        self.obstacle.is_none()
    }

    /// LL's slots stay where the proxy can read their flags, and no flush delays them.
    pub fn serves(&self, direction: Direction, protocol: Protocol) -> bool {
        self.is_used()
            && protocol != Protocol::LL
            && (self.sends || direction == Direction::Receive)
    }

    /// The file by which a NIC takes `memory`, if it takes one.
    pub fn dma_buf(&self, memory: &DeviceMemory) -> Option<OwnedFd> {
        let file = self.by_dma_buf.then(|| export(memory))?;
        file.inspect_err(|error| tracing::info!("{error}; peer memory may do instead")).ok()
    }
}

fn export(memory: &DeviceMemory) -> Result<OwnedFd> {
    let (_entered, mut descriptor) = (memory.device.enter()?, -1 as c_int);
    let (place, kind) = ((&raw mut descriptor).cast(), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    // SAFETY: for this handle type the driver writes a descriptor, which is then ours.
    let file = unsafe {
        (api().cuMemGetHandleForAddressRange)(place, memory.address, memory.bytes, kind, 0)
            .or_cannot("make a dma-buf of GPU memory")?;
        OwnedFd::from_raw_fd(descriptor)
    };
    fcntl_setfd(&file, FdFlags::CLOEXEC).or_cannot("keep GPU memory from child programs")?;
    Ok(file)
}

impl fmt::Display for GpuDirect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(obstacle) = self.obstacle {
            return write!(formatter, "stages network messages in pinned memory: {obstacle}");
        }
        let what = if self.sends { "sends and receives" } else { "receives" };
        let means = if self.by_dma_buf { "dma-buf" } else { "peer memory" };
        let flush = if self.flushes { "with" } else { "without" };
        write!(formatter, "{what} by GPUDirect through {means}, {flush} a flush")
    }
}
