//! The windows that a rank has mapped, until it deregisters them or frees their memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::allocation::Allocation;
use super::layout::Entry;
use super::table::Table;
use crate::base::error::Result;
use crate::cuda::abi::Address;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::DeviceMemory;
use crate::cuda::driver::stream::Capture;
use crate::cuda::nvls::windows::{Bound, Location};
use crate::cuda::retire::{Holdings, Reference};

/// Those of all ranks in the process.
static ALL: Mutex<Vec<Weak<Placed>>> = Mutex::new(Vec::new());

struct Window {
    /// It is kept until the window is deregistered, so that no other window gets its handle.
    descriptor: Arc<DeviceMemory>,
    /// The program's memory, until that is found to be freed.
    allocation: Option<Allocation>,
    /// The bytes of the memory, if that is the library's.
    own_bytes: usize,
    bound: Option<Bound>,
    holdings: Holdings,
}

/// Dropping it retires all the windows.
pub struct Placed {
    device: Device,
    pub table: Mutex<Table>,
    /// The key is a handle. The lock is never held for long, as captures take it.
    windows: Mutex<BTreeMap<Address, Window>>,
}

impl Placed {
    pub fn new(device: Device) -> Arc<Self> {
        let (table, windows) = (Mutex::new(Table::new(device)), Mutex::default());
        let (new, mut all) = (Arc::new(Self { device, table, windows }), ALL.lock());
        all.retain(|earlier| earlier.strong_count() > 0);
        all.push(Arc::downgrade(&new));
        new
    }

    /// The `allocation` is the program's, unless it `is_own`.
    pub fn insert(
        &self,
        entry: Entry,
        allocation: Allocation,
        is_own: bool,
        descriptor: DeviceMemory,
        team_memory: DeviceMemory,
        bound: Option<Bound>,
    ) -> Result<()> {
        // Kernels must not find a window whose freed memory had these addresses.
        self.release_freed(entry.address..entry.address + entry.bytes);
        let (own_bytes, allocation) =
            if is_own { (allocation.bytes(), None) } else { (0, Some(allocation)) };
        let (descriptor, mut holdings) = (Arc::new(descriptor), Holdings::default());
        // Freeing the descriptor waits for the program's kernels, as unmapping may not, so it goes first.
        holdings.0.mapped.extend([descriptor.clone(), Arc::new(team_memory)]);
        holdings.0.bound.extend(bound.iter().map(|it| it.binding.clone()));
        self.windows
            .lock()
            .insert(entry.handle, Window { descriptor, allocation, own_bytes, bound, holdings });
        let listed = self.table.lock().insert(entry);
        listed.inspect_err(|_| self.remove(entry.handle))
    }

    /// The GPU memory that the library has allocated for all these windows.
    pub fn own_bytes(&self) -> usize {
        let table = self.table.lock().bytes_on_gpu();
        let windows = self.windows.lock();
        table + windows.values().map(|it| it.descriptor.bytes + it.own_bytes).sum::<usize>()
    }

    /// Keeps a window mapped for the graph that is being captured.
    pub fn keep(&self, handle: Address, capture: Capture) -> Result<()> {
        let windows = self.windows.lock();
        windows.get(&handle).map_or(Ok(()), |window| window.holdings.0.graphs.add(capture))
    }

    /// Finds a buffer in a window that is bound for multicast, and keeps that for any `capture`.
    pub fn locate(
        &self,
        buffer: std::ops::Range<Address>,
        capture: Option<Capture>,
    ) -> Option<Location> {
        let holds = |(&handle, window): (&Address, &Window)| {
            Some((handle, window.bound.as_ref()?.locate(&buffer)?, window.allocation.clone()?))
        };
        let (handle, location, allocation) = self.windows.lock().iter().find_map(holds)?;
        // The switch would still read the old memory, if the program has put new at these addresses.
        let is_freed = allocation.is_freed_at(buffer.start, (buffer.end - buffer.start) as usize);
        let is_kept = || capture.is_none_or(|capture| self.keep(handle, capture).is_ok());
        (matches!(is_freed, Ok(false)) && is_kept()).then_some(location)
    }

    /// Keeps a window mapped, if it has memory of the program's which is not known to be freed.
    pub fn reference(&self, handle: Address) -> Option<Reference> {
        let windows = self.windows.lock();
        let window = windows.get(&handle).filter(|window| window.allocation.is_some())?;
        Some(window.holdings.0.graphs.reference())
    }

    /// The memory is unmapped once the library's calls in flight have ended.
    pub fn remove(&self, handle: Address) {
        self.unlist(handle);
        let window = self.windows.lock().remove(&handle);
        drop(window);
    }

    /// Ends the process's windows in the allocation at `start`, which is about to be freed.
    pub fn release_all_at(start: Address) {
        let all = ALL.lock().clone();
        for own in all.iter().filter_map(Weak::upgrade) {
            own.release(|allocation| allocation.start() == start);
        }
    }

    /// Ends the windows that have an address in `range`, if their memory has been freed.
    pub fn release_freed(&self, range: std::ops::Range<Address>) {
        self.release(|allocation| {
            allocation.start() < range.end
                && range.start < allocation.end()
                && self.device.enter().and_then(|_entered| allocation.is_freed()).unwrap_or(false)
        });
    }

    /// Lets go of the team's memory in each window whose own `is_freed`. Its handle stays.
    fn release(&self, is_freed: impl Fn(&Allocation) -> bool) {
        let with_memory =
            |(&handle, it): (&Address, &Window)| Some((handle, it.allocation.clone()?));
        let candidates: Vec<_> = self.windows.lock().iter().filter_map(with_memory).collect();
        for (handle, allocation) in candidates.into_iter().filter(|(_, it)| is_freed(it)) {
            let mut windows = self.windows.lock();
            let is_same = |window: &&mut Window| window.allocation.as_ref() == Some(&allocation);
            let Some(window) = windows.get_mut(&handle).filter(is_same) else { continue };
            (window.allocation, window.bound) = (None, None);
            let released = std::mem::take(&mut window.holdings);
            window.holdings.0.mapped.push(window.descriptor.clone());
            drop(windows);
            self.unlist(handle);
            drop(released);
        }
    }

    fn unlist(&self, handle: Address) {
        // This fails only if the context has, and then no kernel reads the table any more.
        let _ = self.table.lock().remove(handle);
    }
}
