//! What `get_properties` says of a device. A field is described where it first appears.

use core::ffi::{c_char, c_int};

/// The physical devices that make up a virtual one.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Members<const MAX: usize> {
    pub count: c_int,
    pub devices: [c_int; MAX],
}

impl<const MAX: usize> Default for Members<MAX> {
    fn default() -> Self {
        Self { count: 0, devices: [0; MAX] }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PropertiesV6 {
    pub name: *const c_char,
    /// The device's folder in sysfs, or null.
    pub pci_path: *const c_char,
    /// Equal for the ports and functions of one card.
    pub guid: u64,
    /// Bits of `PTR_*`.
    pub ptr_support: c_int,
    /// In Mbit/s.
    pub speed: c_int,
    pub port: c_int,
    /// In microseconds; 0 if unknown.
    pub latency: f32,
    pub max_comms: c_int,
    /// Buffers in one grouped receive.
    pub max_recvs: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PropertiesV7 {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub device_type: c_int,
    pub device_version: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PropertiesV8 {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    /// Whether a registration serves every comm of the device.
    pub reg_is_global: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub device_type: c_int,
    pub device_version: c_int,
}

/// Also version 10's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PropertiesV9 {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    /// Whether receives into GPU memory need `iflush` on every GPU.
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub device_type: c_int,
    pub device_version: c_int,
    pub members: Members<4>,
    /// The largest message.
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PropertiesV11 {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub device_type: c_int,
    pub device_version: c_int,
    pub members: Members<4>,
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub max_multi_request_size: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PropertiesV12 {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub device_type: c_int,
    pub device_version: c_int,
    pub members: Members<8>,
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub max_multi_request_size: c_int,
    /// -1 if unknown, like `plane`.
    pub rail: i16,
    pub plane: i16,
}

#[cfg(target_pointer_width = "64")]
const _: () = {
    use core::mem::offset_of;
    assert!(size_of::<PropertiesV6>() == 48 && offset_of!(PropertiesV6, max_recvs) == 44);
    assert!(size_of::<PropertiesV7>() == 56 && offset_of!(PropertiesV7, max_recvs) == 44);
    assert!(size_of::<PropertiesV8>() == 64 && offset_of!(PropertiesV8, max_recvs) == 48);
    assert!(size_of::<PropertiesV9>() == 104 && offset_of!(PropertiesV9, max_p2p_bytes) == 88);
    assert!(size_of::<PropertiesV11>() == 112 && offset_of!(PropertiesV11, max_p2p_bytes) == 88);
    assert!(size_of::<PropertiesV12>() == 128 && offset_of!(PropertiesV12, max_p2p_bytes) == 104);
};
