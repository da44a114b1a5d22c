//! Multicast objects: addresses at which the NVLink switch reaches memory on every GPU of a team.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::MulticastApi;
use super::device::{Device, Gpu};
use super::memory::DeviceMemory;
use super::virtual_memory::{FILE_HANDLE, Physical};
use crate::base::error::{Result, fail};
use crate::cuda::abi::Address;

/// A `CUmulticastObjectProp`, which cudarc lacks for CUDA 12.0.
#[repr(C)]
pub struct Properties {
    devices: u32,
    bytes: usize,
    handle_types: u64,
    flags: u64,
}

impl Properties {
    fn new(devices: u32, bytes: usize) -> Self {
        Self { devices, bytes, handle_types: FILE_HANDLE.0.into(), flags: 0 }
    }
}

pub fn is_supported(gpu: Gpu) -> bool {
    const MULTICAST_SUPPORTED: u32 = 132;
    let mut value = 0;
    // SAFETY: the driver writes one integer, or nothing if it fails.
    let _ = api()
        .map(|api| unsafe { (api.cuDeviceGetAttribute)(&mut value, MULTICAST_SUPPORTED, gpu.0) });
    value != 0
}

/// The size of an object for so many `devices`, and all that is bound to it, are multiples of this.
pub fn granule(devices: u32) -> Result<usize> {
    const MINIMUM: u32 = 0;
    let mut granule = 0;
    // SAFETY: the driver writes one size.
    unsafe {
        (api()?.cuMulticastGetGranularity)(&mut granule, &Properties::new(devices, 0), MINIMUM)
    }
    .or_cannot("find the granularity of multicast")?;
    Ok(granule)
}

/// Makes an object to which each of so many `devices` can bind so many `bytes`.
pub fn create(devices: u32, bytes: usize) -> Result<Physical> {
    let mut handle = 0;
    // SAFETY: the driver writes one handle, which is then ours.
    unsafe {
        (api()?.cuMulticastCreate)(&mut handle, &Properties::new(devices, bytes))
            .or_cannot("create a multicast object")?;
        Physical::adopt(handle)
    }
}

pub fn join(object: &Physical, device: Device) -> Result<()> {
    // SAFETY: the driver checks both arguments.
    unsafe { (api()?.cuMulticastAddDevice)(object.handle(), device.gpu.0) }
        .or_cannot("add the GPU to a multicast object")
}

/// An object as one GPU of its team has mapped it.
pub struct Multicast {
    pub mapping: DeviceMemory,
    object: Physical,
    /// The length of what this GPU has bound, by offset.
    bound: Mutex<BTreeMap<usize, usize>>,
}

impl Multicast {
    /// Every device must have joined, or this blocks beyond the reach of an abort.
    pub fn map(device: Device, object: Physical, bytes: usize) -> Result<Arc<Self>> {
        let mapping = DeviceMemory::reserve(device, bytes)?;
        mapping.attach(0, bytes, &object)?;
        Ok(Arc::new(Self { mapping, object, bound: Mutex::default() }))
    }

    /// This GPU has nothing bound from here on.
    pub fn end_of_bound(&self) -> usize {
        self.bound.lock().last_key_value().map_or(0, |(offset, bytes)| offset + bytes)
    }
}

/// Memory of one GPU in a range of an object, until this is dropped.
pub struct Binding {
    pub multicast: Arc<Multicast>,
    offsets: Range<usize>,
}

impl Binding {
    /// Nothing is bound yet.
    pub fn new(multicast: Arc<Multicast>, offsets: Range<usize>) -> Self {
        Self { multicast, offsets }
    }

    /// Binds `pieces` of cuMem memory one after another. Each lies in one mapping.
    pub fn bind(&self, pieces: impl IntoIterator<Item = Range<Address>>) -> Result<()> {
        let (Multicast { object, bound, .. }, mut offset) = (&*self.multicast, self.offsets.start);
        for piece in pieces {
            let bytes = (piece.end - piece.start) as usize;
            // SAFETY: the driver checks the ranges.
            unsafe { (api()?.cuMulticastBindAddr)(object.handle(), offset, piece.start, bytes, 0) }
                .or_cannot("bind memory to a multicast object")?;
            bound.lock().insert(offset, bytes);
            offset += bytes;
        }
        Ok(())
    }

    /// No kernel of any GPU may be using the range.
    pub fn unbind(&self) -> Result<()> {
        let Multicast { mapping: DeviceMemory { device, .. }, object, bound } = &*self.multicast;
        let (_entered, api, mut bound) = (device.enter()?, api()?, bound.lock());
        let unbind = |(offset, bytes)| {
            // SAFETY: this GPU has bound just this range.
            unsafe { (api.cuMulticastUnbind)(object.handle(), device.gpu.0, offset, bytes) }
                .or_cannot("unbind memory from a multicast object")
        };
        let own: Vec<_> =
            bound.range(self.offsets.clone()).map(|(&at, &bytes)| (at, bytes)).collect();
        bound.retain(|offset, _| !self.offsets.contains(offset));
        // The driver unbinds memory that the program has freed too, but reports an error.
        own.into_iter().map(unbind).fold(Ok(()), Result::and)
    }

    pub fn offset(&self) -> usize {
        self.offsets.start
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let _ = self.unbind();
    }
}

fn api() -> Result<&'static MulticastApi> {
    match &super::driver().multicast {
        Some(api) => Ok(api),
        None => fail!(Cuda, "this CUDA driver lacks multicast"),
    }
}
