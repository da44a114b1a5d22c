//! What an address is.

use super::{Array, unsupported};
use crate::driver::memory::Backing;
use crate::driver::{Driver, Handle, driver};
use crate::error::{Code, Result, require};

const HOST_MEMORY: u32 = 1;
const DEVICE_MEMORY: u32 = 2;
const BLOCK_ID: i32 = 20;

/// The attributes of a pointer.
pub(super) struct Attributes {
    pub context: Handle,
    pub memory_type: u32,
    pub device_pointer: u64,
    pub host_pointer: u64,
    pub ordinal: i32,
    pub id: Handle,
    /// Of the physical memory, which several mappings may share.
    pub block_id: u64,
    pub allows_legacy_ipc: bool,
    pub start: u64,
    pub len: u64,
}

impl Attributes {
    pub const UNKNOWN: Self = Self {
        context: Handle::NULL,
        memory_type: 0,
        device_pointer: 0,
        host_pointer: 0,
        ordinal: -2,
        id: Handle::NULL,
        block_id: 0,
        allows_legacy_ipc: false,
        start: 0,
        len: 0,
    };

    pub fn of(driver: &Driver, address: u64) -> Option<Self> {
        let space = driver.memory.read();
        let mapping = space.find(address)?;
        let home = mapping.device_memory().map(|memory| memory.gpu);
        let owner = || Some(driver.contexts.get(mapping.context).ok()?.ordinal);
        let (start, len) = space.reservation_at(address).unwrap_or((mapping.start, mapping.len));
        Some(Self {
            context: mapping.context,
            memory_type: if home.is_some() { DEVICE_MEMORY } else { HOST_MEMORY },
            device_pointer: address,
            host_pointer: if home.is_some() { 0 } else { address },
            ordinal: driver
                .ordinal(|gpu| Some(gpu) == home)
                .or_else(owner)
                .unwrap_or(Self::UNKNOWN.ordinal),
            id: mapping.id,
            block_id: mapping.device_memory().map_or(0, |memory| memory.position),
            allows_legacy_ipc: matches!(mapping.backing, Backing::Allocated(_))
                && !mapping.is_pooled,
            start,
            len,
        })
    }

    /// Writes the value of a `CUpointer_attribute` where the caller asked for it.
    fn write(&self, attribute: i32, place: *mut u8) -> Result<()> {
        let (value, size) = match attribute {
            1 => (self.context.0 as u64, 8),
            2 => (self.memory_type.into(), 4),
            3 => (self.device_pointer, 8),
            4 => (self.host_pointer, 8),
            7 => (self.id.0 as u64, 8),
            8 | 15 => (0, 4), // managed, capable of GPUDirect RDMA
            9 => (self.ordinal as u64, 4),
            10 => (self.allows_legacy_ipc.into(), 4),
            11 => (self.start, 8),
            12 => (self.len, 8),
            13 => ((self.len != 0).into(), 4), // mapped
            BLOCK_ID => (self.block_id, 8),
            _ => return unsupported(&format!("pointer attribute {attribute}")),
        };
        require(!place.is_null(), "a pointer for a result is null")?;
        // SAFETY: by CUDA's contract there is room for the attribute's type.
        unsafe { place.copy_from_nonoverlapping(value.to_le_bytes().as_ptr(), size) };
        Ok(())
    }
}

exports! {
    fn cuPointerGetAttribute(place: *mut u8, attribute: i32, address: u64) {
        Attributes::of(driver()?, address).ok_or(Code::InvalidValue)?.write(attribute, place)
    }

    fn cuPointerGetAttributes(count: u32, attributes: Array<i32>, places: Array<*mut u8>, address: u64) {
        let known = Attributes::of(driver()?, address).unwrap_or(Attributes::UNKNOWN);
        let attributes = attributes.get(count as usize)?;
        require(!attributes.contains(&BLOCK_ID), "MEMORY_BLOCK_ID is not documented for this call")?;
        let mut requests = attributes.iter().zip(places.get(count as usize)?);
        requests.try_for_each(|(&attribute, &place)| known.write(attribute, place))
    }
}
