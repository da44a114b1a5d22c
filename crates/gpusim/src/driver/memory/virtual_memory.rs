//! Reserving addresses, mapping memory there, and granting access, as separate steps.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{AddressSpace, Backing, DeviceMemory, Multicast};
use crate::Machine;
use crate::driver::Handle;
use crate::error::{Code, Error, Result, require};
use crate::machine::{Gpu, MAX_GPUS};

pub const GRANULARITY: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protection {
    None,
    Read,
    ReadWrite,
}

/// The memory to which the program holds handles, each with how often it has yet to release that.
#[derive(Default)]
pub struct Retained(Mutex<HashMap<Handle, (Arc<DeviceMemory>, usize)>>);

impl Retained {
    pub fn retain(&self, memory: Arc<DeviceMemory>) -> Handle {
        let handle = memory.handle;
        self.0.lock().entry(handle).or_insert((memory, 0)).1 += 1;
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<DeviceMemory>> {
        self.0.lock().get(&handle).map(|(memory, _)| memory.clone()).ok_or_else(|| released(handle))
    }

    pub fn release(&self, handle: Handle) -> Result<()> {
        let mut all = self.0.lock();
        let (_, count) = all.get_mut(&handle).ok_or_else(|| released(handle))?;
        *count -= 1;
        if *count == 0 {
            all.remove(&handle);
        }
        Ok(())
    }
}

fn released(handle: Handle) -> Error {
    Code::InvalidHandle.because(format!("{:#x} is not a live memory allocation", handle.0))
}

impl AddressSpace {
    pub fn reserve(&mut self, len: u64, alignment: u64) -> Result<u64> {
        require(
            len > 0 && len.is_multiple_of(GRANULARITY),
            "the size is not a multiple of the granularity",
        )?;
        require(
            alignment == 0 || alignment.is_power_of_two(),
            "the alignment is not a power of two",
        )?;
        let start = self.addresses.issue(len, alignment.max(GRANULARITY))?;
        self.reservations.insert(start, len);
        Ok(start)
    }

    pub fn unreserve(&mut self, start: u64, len: u64) -> Result<()> {
        require(
            self.reservations.get(&start) == Some(&len),
            "not the address and size of a reservation",
        )?;
        require(!self.overlaps(start, len), "memory is still mapped in the range")?;
        self.reservations.remove(&start);
        self.addresses.give_back(start, len);
        Ok(())
    }

    /// The start and length of the reservation that `address` is in.
    pub fn reservation_at(&self, address: u64) -> Option<(u64, u64)> {
        let (&start, &len) = self.reservations.range(..=address).next_back()?;
        (address - start < len).then_some((start, len))
    }

    /// The memory that `cuMemMap` has put at `address`.
    pub fn memory_at(&self, address: u64) -> Option<Arc<DeviceMemory>> {
        match &self.find(address)?.backing {
            Backing::Virtual(memory, _) => Some(memory.clone()),
            _ => None,
        }
    }

    pub fn map(&mut self, start: u64, len: u64, memory: Arc<DeviceMemory>) -> Result<()> {
        self.map_whole(
            start,
            len,
            memory.len,
            Backing::Virtual(memory, [Protection::None; MAX_GPUS]),
        )
    }

    pub fn map_multicast(&mut self, start: u64, len: u64, object: Arc<Multicast>) -> Result<()> {
        self.map_whole(
            start,
            len,
            object.len(),
            Backing::Multicast(object, [Protection::None; MAX_GPUS]),
        )
    }

    fn map_whole(&mut self, start: u64, len: u64, whole: u64, backing: Backing) -> Result<()> {
        require(
            start.is_multiple_of(GRANULARITY),
            "the address is not a multiple of the granularity",
        )?;
        if len != whole {
            return Err(Code::NotSupported.because("the size must be that of the whole allocation"));
        }
        require(
            self.reservation_at(start)
                .is_some_and(|(base, size)| start.saturating_add(len) <= base + size),
            "the range is not reserved",
        )?;
        require(!self.overlaps(start, len), "memory is already mapped in the range")?;
        self.insert(start, len, Handle::NULL, backing);
        Ok(())
    }

    /// The starts of the mappings that exactly make up a range.
    fn whole_mappings(&self, start: u64, len: u64) -> Result<Vec<u64>> {
        let (mut starts, mut next) = (Vec::new(), start);
        while next - start < len
            && let Some(mapping) = self.mappings.get(&next)
            && matches!(mapping.backing, Backing::Virtual(..) | Backing::Multicast(..))
        {
            starts.push(next);
            next = mapping.end();
        }
        require(
            len > 0 && next - start == len,
            "the range does not consist of whole mappings made by cuMemMap",
        )?;
        Ok(starts)
    }

    pub fn unmap(&mut self, start: u64, len: u64) -> Result<()> {
        for start in self.whole_mappings(start, len)? {
            self.remove(start, |_| true);
        }
        Ok(())
    }

    pub fn protect(
        &mut self,
        machine: &Machine,
        start: u64,
        len: u64,
        gpu: Gpu,
        protection: Protection,
    ) -> Result<()> {
        for start in self.whole_mappings(start, len)? {
            let backing = self.mappings.get_mut(&start).map(|mapping| &mut mapping.backing);
            if let Some(Backing::Multicast(object, rights)) = backing {
                require(object.has(gpu), "the device is not in the multicast team")?;
                rights[gpu.0 as usize] = protection;
            } else if let Some(Backing::Virtual(memory, rights)) = backing {
                if memory.gpu != gpu && !machine.can_map(gpu, memory.gpu) {
                    return Err(Code::InvalidDevice
                        .because(format!("GPU {} has no link to GPU {}", gpu.0, memory.gpu.0)));
                }
                rights[gpu.0 as usize] = protection;
            }
        }
        Ok(())
    }
}
