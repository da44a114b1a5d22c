//! The part of NVML that tells whether GPUs are joined by NVLink. Like NVML, it ignores
//! `CUDA_VISIBLE_DEVICES`. With NVLink, every link of every GPU leads to a switch.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Out, Text, TextBuffer};
use crate::machine::Gpu;
use crate::{Links, Machine};

const LINKS_PER_GPU: u32 = 18;
const C2C_LINKS: u32 = 10;
const SWITCHES: u32 = 4;
const FIRST_SWITCH_BUS: u32 = 0xf0;
/// Device handles count up from here.
const FIRST_HANDLE: usize = 0x4e56_0000;

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Status {
    Success = 0,
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    DriverNotLoaded = 9,
}

impl From<crate::error::Error> for Status {
    fn from(_: crate::error::Error) -> Self {
        Self::InvalidArgument
    }
}

/// All that the first version of a call fills in.
#[repr(C)]
pub(crate) struct LegacyPciInfo {
    bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    device_id: u32,
    subsystem_id: u32,
}

#[repr(C)]
pub(crate) struct PciInfo {
    legacy: LegacyPciInfo,
    bus_id: [u8; 32],
}

impl PciInfo {
    fn of_bus(bus: u32) -> Self {
        fn padded<const N: usize>(text: String) -> [u8; N] {
            std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
        }
        let bus_id = padded(format!("0000:{bus:02X}:00.0"));
        let legacy =
            LegacyPciInfo { bus_id, domain: 0, bus, device: 0, device_id: 0x10de, subsystem_id: 0 };
        Self { legacy, bus_id: padded(format!("00000000:{bus:02X}:00.0")) }
    }

    fn of_far_end(link: u32) -> Self {
        Self::of_bus(FIRST_SWITCH_BUS + link % SWITCHES)
    }
}

#[repr(C)]
pub(crate) struct FieldValue {
    field: u32,
    scope: u32,
    timestamp: i64,
    latency: i64,
    value_type: u32,
    status: u32,
    value: [u32; 2],
}

impl FieldValue {
    fn fill_in(&mut self, machine: &Machine) {
        const NVLINK_STATE: u32 = 165;
        const C2C_LINK_COUNT: u32 = 170;
        const C2C_LINK_STATUS: u32 = 171;
        const UNSIGNED_INT: u32 = 1;
        let (status, value) = match self.field {
            NVLINK_STATE if machine.links == Links::Nvlink && self.scope < LINKS_PER_GPU => {
                (Status::Success, 1)
            }
            C2C_LINK_COUNT if machine.c2c => (Status::Success, C2C_LINKS),
            C2C_LINK_STATUS if machine.c2c && self.scope < C2C_LINKS => (Status::Success, 1),
            // The value is undefined.
            _ => (Status::NotSupported, 1),
        };
        (self.status, self.value_type, self.value) = (status as u32, UNSIGNED_INT, [value, !0]);
    }
}

/// Initialisations less shutdowns. It guards no data, so accesses are relaxed.
static USERS: AtomicU32 = AtomicU32::new(0);

fn machine() -> Result<&'static Machine, Status> {
    let session = crate::driver::session().ok().filter(|_| USERS.load(Ordering::Relaxed) > 0);
    session.map(|session| &session.machine).ok_or(Status::Uninitialized)
}

fn handle_where(matches: impl Fn(&Gpu) -> bool) -> Result<usize, Status> {
    machine()?
        .all_gpus()
        .find(matches)
        .map(|gpu| FIRST_HANDLE + gpu.0 as usize)
        .ok_or(Status::NotFound)
}

fn gpu(handle: usize) -> Result<Gpu, Status> {
    machine()?.all_gpus().nth(handle.wrapping_sub(FIRST_HANDLE)).ok_or(Status::InvalidArgument)
}

fn check_link(handle: usize, link: u32) -> Result<(), Status> {
    gpu(handle)?;
    match machine()?.links {
        _ if link >= LINKS_PER_GPU => Err(Status::InvalidArgument),
        Links::Nvlink => Ok(()),
        _ => Err(Status::NotSupported),
    }
}

macro_rules! nvml {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $ty),*) -> Status {
            let body = || -> Result<(), Status> { $body };
            body().err().unwrap_or(Status::Success)
        }
    )*};
}

nvml! {
    fn nvmlInit_v2() {
        crate::driver::session().map_err(|_| Status::DriverNotLoaded)?;
        USERS.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    fn nvmlShutdown() {
        let users = USERS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |users| users.checked_sub(1));
        users.map(drop).map_err(|_| Status::Uninitialized)
    }

    fn nvmlDeviceGetCount_v2(count: Out<u32>) {
        Ok(count.set(machine()?.gpus)?)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<usize>) {
        machine()?;
        Ok(handle.set(handle_where(|gpu| gpu.0 == index).map_err(|_| Status::InvalidArgument)?)?)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(id: Text, handle: Out<usize>) {
        let id = id.get()?;
        Ok(handle.set(handle_where(|gpu| gpu.has_pci_bus_id(id))?)?)
    }

    fn nvmlDeviceGetIndex(handle: usize, index: Out<u32>) {
        Ok(index.set(gpu(handle)?.0)?)
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: Out<u32>, minor: Out<u32>) {
        let capability = gpu(handle).and(machine())?.compute_capability;
        Ok(major.set(capability / 10).and(minor.set(capability % 10))?)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(version: Out<u32>) {
        machine()?;
        Ok(version.set(super::lookup::driver_release().number())?)
    }

    // PyTorch's expandable segments demand that these two exist.
    fn nvmlDeviceGetComputeRunningProcesses(handle: usize, _count: usize, _processes: usize) {
        gpu(handle).and(Err(Status::NotSupported))
    }

    fn nvmlDeviceGetGpuFabricInfoV(handle: usize, _info: usize) {
        gpu(handle).and(Err(Status::NotSupported))
    }

    fn nvmlDeviceGetName(handle: usize, name: TextBuffer, size: i32) {
        gpu(handle)?;
        Ok(name.set(size, &machine()?.name)?)
    }

    fn nvmlDeviceGetUUID(handle: usize, uuid: TextBuffer, size: i32) {
        Ok(uuid.set(size, &gpu(handle)?.uuid_text())?)
    }

    fn nvmlDeviceGetPciInfo_v3(handle: usize, info: Out<PciInfo>) {
        Ok(info.set(PciInfo::of_bus(gpu(handle)?.pci_bus()))?)
    }

    fn nvmlDeviceGetFieldValues(handle: usize, count: i32, values: *mut FieldValue) {
        gpu(handle)?;
        let count = usize::try_from(count).ok().filter(|_| !values.is_null());
        // SAFETY: the caller passes so many values.
        let values = unsafe { std::slice::from_raw_parts_mut(values, count.ok_or(Status::InvalidArgument)?) };
        let machine = machine()?;
        values.iter_mut().for_each(|value| value.fill_in(machine));
        Ok(())
    }

    fn nvmlDeviceGetP2PStatus(first: usize, second: usize, capability: u32, status: Out<u32>) {
        const NVLINK: u32 = 2;
        const ATOMICS: u32 = 3;
        const OK: u32 = 0;
        const NOT_SUPPORTED: u32 = 5;
        let (machine, same) = (machine()?, gpu(first)? == gpu(second)?);
        let supported = match capability {
            NVLINK | ATOMICS => machine.links == Links::Nvlink,
            ..=4 => machine.links != Links::None,
            _ => return Err(Status::InvalidArgument),
        };
        Ok(status.set(if supported || same { OK } else { NOT_SUPPORTED })?)
    }

    fn nvmlDeviceGetNvLinkState(handle: usize, link: u32, is_active: Out<u32>) {
        check_link(handle, link)?;
        Ok(is_active.set(1)?)
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(handle: usize, link: u32, info: Out<PciInfo>) {
        check_link(handle, link)?;
        Ok(info.set(PciInfo::of_far_end(link))?)
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo(handle: usize, link: u32, info: Out<LegacyPciInfo>) {
        check_link(handle, link)?;
        Ok(info.set(PciInfo::of_far_end(link).legacy)?)
    }

    fn nvmlDeviceGetNvLinkCapability(handle: usize, link: u32, capability: u32, has_it: Out<u32>) {
        check_link(handle, link)?;
        Ok(has_it.set(match capability {
            0 | 2 | 5 => 1, // peer access, peer atomics, a valid link
            1 | 3 | 4 => 0, // access to host memory, atomics there, an SLI bridge
            _ => return Err(Status::InvalidArgument),
        })?)
    }

    fn nvmlDeviceGetNvLinkRemoteDeviceType(handle: usize, link: u32, device_type: Out<u32>) {
        const SWITCH: u32 = 2;
        check_link(handle, link)?;
        Ok(device_type.set(SWITCH)?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex(index: u32, handle: Out<usize>) -> Status {
    nvmlDeviceGetHandleByIndex_v2(index, handle)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByPciBusId(id: Text, handle: Out<usize>) -> Status {
    nvmlDeviceGetHandleByPciBusId_v2(id, handle)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(status: u32) -> *const c_char {
    match status {
        0 => c"success",
        1 => c"NVML is not initialised",
        2 => c"invalid argument",
        3 => c"not supported",
        6 => c"not found",
        9 => c"not started by gpusim",
        _ => c"unknown error",
    }
    .as_ptr()
}
