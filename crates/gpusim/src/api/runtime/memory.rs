//! Allocation, copies and fills.

use super::bind;
use crate::api::memory::*;
use crate::api::pointer::Attributes;
use crate::api::pool::*;
use crate::api::transfer::{ANY, Direction, ON_DEVICE, TO_DEVICE, TO_HOST, copy, fill};
use crate::api::virtual_memory::Properties;
use crate::api::{Array, Out};
use crate::driver::memory::IpcHandle;
use crate::driver::stream::Kind;
use crate::driver::{Handle, initialise};
use crate::error::{Code, Result, require};

/// `cudaPointerAttributes`.
#[repr(C)]
struct PointerAttributes {
    memory_type: u32,
    ordinal: i32,
    device_pointer: u64,
    host_pointer: u64,
    reserved: [u64; 8],
}

/// Binds a context, and reads a `cudaMemcpyKind`.
pub(super) fn direction(kind: usize) -> Result<Direction> {
    bind()?;
    let directions = [[Some(false); 2], TO_DEVICE, TO_HOST, ON_DEVICE, ANY];
    directions.get(kind).copied().ok_or_else(|| Code::InvalidValue.because("not a kind of copy"))
}

runtime! {
    fn cudaMalloc(address: Out<u64>, len: u64) {
        bind()?;
        if len == 0 { address.set(0) } else { cuMemAlloc_v2(address, len).check() }
    }

    fn cudaHostAlloc(address: Out<u64>, len: usize, flags: u32) {
        bind()?;
        if len == 0 { address.set(0) } else { cuMemHostAlloc(address, len, flags).check() }
    }

    fn cudaMallocHost(address: Out<u64>, len: usize) {
        cudaHostAlloc(address, len, 0).check()
    }

    fn cudaMemcpy(target: u64, source: u64, len: usize, kind: u32) {
        copy(target, source, len, direction(kind as usize)?, None)
    }

    fn cudaMemcpyAsync(target: u64, source: u64, len: usize, kind: u32, stream: Handle) {
        copy(target, source, len, direction(kind as usize)?, Some(stream))
    }

    // The copies of a batch have no order, so they are made from the last. Their attributes are only hints here.
    fn cudaMemcpyBatchAsync(
        targets: Array<u64>, sources: Array<u64>, lens: Array<usize>, count: usize,
        _attributes: usize, _firsts: usize, attribute_count: usize, stream: Handle,
    ) {
        let driver = bind()?;
        let queue = driver.stream(stream)?;
        require(queue.kind != Kind::Legacy, "a batch cannot use the legacy stream")?;
        require((1..=count).contains(&attribute_count), "a batch needs attributes, and at most one set for each copy")?;
        driver.check_not_capturing(&queue)?;
        let copies = targets.get(count)?.iter().zip(sources.get(count)?).zip(lens.get(count)?);
        copies.rev().try_for_each(|((&target, &source), &len)| copy(target, source, len, ANY, Some(stream)))
    }

    fn cudaMemcpyPeer(target: u64, _: i32, source: u64, _: i32, len: usize) {
        bind()?;
        copy(target, source, len, ON_DEVICE, None)
    }

    fn cudaMemcpyPeerAsync(target: u64, _: i32, source: u64, _: i32, len: usize, stream: Handle) {
        bind()?;
        copy(target, source, len, ON_DEVICE, Some(stream))
    }

    fn cudaMemset(target: u64, value: i32, len: usize) {
        bind()?;
        fill(target, &[value as u8], len, None)
    }

    fn cudaMemsetAsync(target: u64, value: i32, len: usize, stream: Handle) {
        bind()?;
        fill(target, &[value as u8], len, Some(stream))
    }

    fn cudaPointerGetAttributes(place: Out<PointerAttributes>, address: u64) {
        let unknown = Attributes { host_pointer: address, ..Attributes::UNKNOWN };
        let Attributes { memory_type, ordinal, device_pointer, host_pointer, .. } = Attributes::of(initialise()?, address).unwrap_or(unknown);
        place.set(PointerAttributes { memory_type, ordinal, device_pointer, host_pointer, reserved: [0; 8] })
    }
}

forward! {
    after bind;
    cudaFree(address: u64) => cuMemFree_v2(address);
    cudaMemPoolCreate(pool: Out<Handle>, properties: Option<&Properties>) => cuMemPoolCreate(pool, properties);
    cudaMemPoolSetAttribute(pool: Handle, attribute: i32, value: Array<u64>) => cuMemPoolSetAttribute(pool, attribute, value);
    cudaMemPoolDestroy(pool: Handle) => cuMemPoolDestroy(pool);
    cudaMallocFromPoolAsync(address: Out<u64>, len: u64, pool: Handle, stream: Handle) => cuMemAllocFromPoolAsync(address, len, pool, stream);
    cudaFreeAsync(address: u64, stream: Handle) => cuMemFreeAsync(address, stream);
    cudaFreeHost(address: u64) => cuMemFreeHost(address);
    cudaMemGetInfo(free: Out<u64>, total: Out<u64>) => cuMemGetInfo_v2(free, total);
    cudaHostRegister(address: u64, len: u64, flags: u32) => cuMemHostRegister_v2(address, len, flags);
    cudaHostUnregister(address: u64) => cuMemHostUnregister(address);
    cudaHostGetDevicePointer(place: Out<u64>, address: u64, flags: u32) => cuMemHostGetDevicePointer_v2(place, address, flags);
    cudaIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) => cuIpcGetMemHandle(handle, address);
    cudaIpcOpenMemHandle(address: Out<u64>, handle: IpcHandle, flags: u32) => cuIpcOpenMemHandle_v2(address, handle, flags);
    cudaIpcCloseMemHandle(address: u64) => cuIpcCloseMemHandle(address);
}
