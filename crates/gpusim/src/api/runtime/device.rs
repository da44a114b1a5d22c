//! Choosing and describing devices.

use super::{bind, primary};
use crate::api::context::*;
use crate::api::device::*;
use crate::api::lookup::*;
use crate::api::{Out, Text, TextBuffer};
use crate::driver::{Driver, context, device, initialise};
use crate::error::Result;
use crate::{Machine, Release};

/// CUDA 13's `cudaDeviceProp`.
type Properties = [u8; 1008];

/// The offset and size of each field of [`Properties`] that is filled in, and the attribute it holds.
#[rustfmt::skip]
const PROPERTY_FIELDS: [(usize, usize, i32); 28] = [
    (296, 8, 8), (304, 4, 12), (308, 4, 10), (320, 4, 1), (324, 4, 2), (328, 4, 3), (332, 4, 4),
    (336, 4, 5), (340, 4, 6), (344, 4, 7), (352, 8, 9), (360, 4, 75), (364, 4, 76), (384, 4, 16),
    (392, 4, 19), (560, 4, 31), (568, 4, 33), (572, 4, 34), (576, 4, 50), (584, 4, 40), (588, 4, 41),
    (596, 4, 38), (604, 4, 39), (624, 8, 81), (632, 4, 82), (672, 8, 97), (688, 4, 106), (696, 8, 111),
];

fn properties(driver: &Driver, ordinal: i32) -> Result<Properties> {
    let (machine, gpu) = (driver.machine(), driver.gpu(ordinal)?);
    let mut properties = [0; _];
    let name = &machine.name.as_bytes()[..machine.name.len().min(255)];
    properties[..name.len()].copy_from_slice(name);
    properties[256..272].copy_from_slice(&gpu.uuid());
    properties[288..296].copy_from_slice(&Machine::MEMORY_BYTES.to_le_bytes());
    for (offset, size, attribute) in PROPERTY_FIELDS {
        let value = u64::from(device::attribute(machine, gpu, attribute)?);
        properties[offset..offset + size].copy_from_slice(&value.to_le_bytes()[..size]);
    }
    Ok(properties)
}

fn current_ordinal(driver: &Driver) -> Result<i32> {
    context::top().map_or(Ok(0), |handle| Ok(driver.context(handle)?.ordinal))
}

runtime! {
    fn cudaDriverGetVersion(version: Out<u32>) {
        cuDriverGetVersion(version).check()
    }

    fn cudaRuntimeGetVersion(version: Out<u32>) {
        version.set(Release::NEWEST.number())
    }

    fn cudaGetDriverEntryPointByVersion(name: Text, address: Out<usize>, version: u32, flags: u64, status: Out<Status>) {
        cuGetProcAddress_v2(name, address, version, flags, status).check()
    }

    fn cudaGetDeviceCount(count: Out<i32>) {
        let driver = initialise();
        count.set(driver.as_ref().map_or(0, |driver| driver.device_count()))?;
        driver.map(drop)
    }

    fn cudaGetDevice(ordinal: Out<i32>) {
        ordinal.set(current_ordinal(initialise()?)?)
    }

    fn cudaSetDevice(ordinal: i32) {
        cuCtxSetCurrent(primary(initialise()?, ordinal)?).check()
    }

    fn cudaGetDeviceProperties(place: Out<Properties>, ordinal: i32) {
        place.set(properties(initialise()?, ordinal)?)
    }

    fn cudaDeviceReset() {
        cuDevicePrimaryCtxReset_v2(current_ordinal(initialise()?)?).check()
    }

    fn cudaDeviceEnablePeerAccess(peer: i32, flags: u32) {
        cuCtxEnablePeerAccess(primary(bind()?, peer)?, flags).check()
    }

    fn cudaDeviceDisablePeerAccess(peer: i32) {
        cuCtxDisablePeerAccess(primary(bind()?, peer)?).check()
    }
}

forward! {
    after initialise;
    cudaDeviceGetAttribute(value: Out<u32>, attribute: i32, ordinal: i32) => cuDeviceGetAttribute(value, attribute, ordinal);
    cudaDeviceGetPCIBusId(id: TextBuffer, size: i32, ordinal: i32) => cuDeviceGetPCIBusId(id, size, ordinal);
    cudaDeviceGetByPCIBusId(ordinal: Out<i32>, id: Text) => cuDeviceGetByPCIBusId(ordinal, id);
    cudaDeviceCanAccessPeer(can: Out<i32>, ordinal: i32, peer: i32) => cuDeviceCanAccessPeer(can, ordinal, peer);
    cudaDeviceGetP2PAttribute(value: Out<i32>, attribute: i32, from: i32, to: i32) => cuDeviceGetP2PAttribute(value, attribute, from, to);
}

forward! {
    after bind;
    cudaDeviceSetLimit(limit: u32, bytes: usize) => cuCtxSetLimit(limit, bytes);
    cudaDeviceSynchronize() => cuCtxSynchronize();
    cudaDeviceGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) => cuCtxGetStreamPriorityRange(least, greatest);
}
