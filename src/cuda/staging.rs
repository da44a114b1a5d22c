//! GPU memory that stands in for buffers which a group would overwrite before reading them.

use std::sync::Arc;

use super::driver::device::Device;
use super::driver::memory::{DeviceMemory, Sharing};
use super::retire::Holdings;
use crate::base::buffer::Buffer;
use crate::base::error::{Error, Result};

/// The driver hands out no less.
const GRANULE: usize = 2 << 20;

/// A rank has none until a call needs it. Its launches run in turn, so they share it.
#[derive(Default)]
pub struct Staging {
    memory: Option<Arc<DeviceMemory>>,
}

impl Staging {
    /// Gives at least so many `bytes`, which join the rank's `holdings`.
    pub fn reserve(
        &mut self,
        device: Device,
        bytes: usize,
        holdings: &mut Holdings,
    ) -> Result<Buffer> {
        let memory = match &self.memory {
            Some(memory) if memory.bytes >= bytes => memory,
            _ => self.grow(device, bytes, holdings)?,
        };
        // SAFETY: the memory is retired only after the launch at hand, and then outlives it.
        Ok(unsafe { Buffer::new(memory.address as usize) })
    }

    #[cold]
    fn grow(
        &mut self,
        device: Device,
        bytes: usize,
        holdings: &mut Holdings,
    ) -> Result<&Arc<DeviceMemory>> {
        let outgrown = self.memory.take();
        // Doubling bounds all that is outgrown and cannot be freed yet.
        let least = outgrown.as_ref().map_or(0, |memory| 2 * memory.bytes);
        // A graph may have its address, and then it stays for as long as the rank's other memory.
        if let Some(outgrown) = outgrown.filter(|_| !holdings.0.graphs.exist()) {
            holdings.0.owned.retain(|memory| !Arc::ptr_eq(memory, &outgrown));
            let mut retired = Holdings::default();
            retired.0.owned.push(outgrown);
        }
        let bytes = bytes.max(least).next_multiple_of(GRANULE);
        let (memory, ..) =
            DeviceMemory::create(device, bytes, Sharing::default()).map_err(|error| {
                Error::new(error.code(), format!("cannot stage buffers that overlap: {error}"))
            })?;
        holdings.0.owned.push(memory.clone());
        Ok(self.memory.insert(memory))
    }
}
