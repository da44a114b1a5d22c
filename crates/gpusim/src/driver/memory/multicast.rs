//! Multicast objects: a team of GPUs, and the memory that each has bound.
//!
//! An object is a file in the session's folder, with a lock that lasts while any process refers to it. The
//! files are numbered, and stand for the groups of the switch.
//!
//! Binding and mapping block until every device has been added. A binding lasts until it is undone, or
//! until the handle that made it is released and unmapped.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use gpusim_ptx::{Home, Span, Team};
use memmap2::MmapRaw;
use parking_lot::Mutex;

use super::{AddressSpace, DeviceMemory, GRANULARITY};
use crate::error::{Code, Result, require};
use crate::machine::{Gpu, Switch};
use crate::{Machine, Session};

const MAGIC: u64 = u64::from_le_bytes(*b"gpusimmc");
const MOST_BINDINGS: usize = 1 << 16;

/// Every access is sequentially consistent, so a binding's fields are set before it is live.
#[repr(C)]
struct Table {
    magic: AtomicU64,
    group: AtomicU64,
    devices: AtomicU64,
    len: AtomicU64,
    is_shareable: AtomicU64,
    /// A bit for each GPU that was added.
    team: AtomicU64,
    /// Entries are never used twice.
    used: AtomicU64,
    bindings: [Binding; MOST_BINDINGS],
}

#[repr(C)]
struct Binding {
    is_live: AtomicU64,
    gpu: AtomicU64,
    offset: AtomicU64,
    len: AtomicU64,
    memory_offset: AtomicU64,
    /// Who holds the memory's file, and as which descriptor.
    process: AtomicU64,
    descriptor: AtomicU64,
}

impl Binding {
    fn range(&self) -> std::ops::Range<u64> {
        self.offset.load(SeqCst)..self.offset.load(SeqCst) + self.len.load(SeqCst)
    }
}

/// Memory comes with its file, if it is shareable.
type BoundMemory = (Arc<DeviceMemory>, Option<OwnedFd>);

/// One process's reference to an object. What was bound through it is unbound when it goes.
pub struct Multicast {
    file: File,
    table: MmapRaw,
    /// By entry: what was bound through this reference.
    bound: Mutex<HashMap<usize, BoundMemory>>,
    /// By entry: the memory as kernels reach it. A second mapping makes weak memory treat it as an alias.
    aliases: Mutex<HashMap<usize, Arc<DeviceMemory>>>,
}

impl Multicast {
    pub fn create(session: &Session, devices: u32, len: u64, is_shareable: bool) -> Result<Self> {
        require(
            len > 0 && len.is_multiple_of(GRANULARITY),
            "the size is not a multiple of the granularity",
        )?;
        let (group, file) = session.free_multicast_group()?;
        file.set_len(0)?;
        file.set_len(size_of::<Table>() as u64)?;
        let header = [MAGIC, group, devices.into(), len, is_shareable.into()];
        file.write_all_at(header.map(u64::to_ne_bytes).as_flattened(), 0)?;
        Self::open(file)
    }

    pub fn is_in(file: &File) -> bool {
        let mut magic = [0; 8];
        file.read_exact_at(&mut magic, 0).is_ok() && u64::from_ne_bytes(magic) == MAGIC
    }

    pub fn open(file: File) -> Result<Self> {
        let table = MmapRaw::map_raw(&file)?;
        require(table.len() == size_of::<Table>(), "not a multicast object")?;
        Ok(Self { file, table, bound: Mutex::default(), aliases: Mutex::default() })
    }

    fn table(&self) -> &Table {
        // SAFETY: the mapping is page-aligned and of this size, and the table is all atomic integers.
        unsafe { &*self.table.as_ptr().cast() }
    }

    pub(super) fn len(&self) -> u64 {
        self.table().len.load(SeqCst)
    }

    pub(super) fn has(&self, gpu: Gpu) -> bool {
        self.table().team.load(SeqCst) >> gpu.0 & 1 != 0
    }

    pub fn export_descriptor(&self) -> Result<OwnedFd> {
        let is_shareable = self.table().is_shareable.load(SeqCst) != 0;
        require(is_shareable, "the object was not created with this handle type")?;
        Ok(self.file.try_clone()?.into())
    }

    fn is_full(&self, team: u64) -> bool {
        u64::from(team.count_ones()) == self.table().devices.load(SeqCst)
    }

    pub fn add(&self, gpu: Gpu) -> Result<()> {
        let with = |team: u64| (!self.is_full(team) && !self.has(gpu)).then_some(team | 1 << gpu.0);
        let added = self.table().team.fetch_update(SeqCst, SeqCst, with);
        require(added.is_ok(), "the team is full, or already has this device")
    }

    /// Like the driver, this waits for ever if a device is never added.
    pub fn wait_for_team(&self) {
        while !self.is_full(self.table().team.load(SeqCst)) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn live(&self, gpu: Gpu) -> impl Iterator<Item = (usize, &Binding)> {
        let bindings = self.table().bindings.iter().take(self.table().used.load(SeqCst) as usize);
        bindings.enumerate().filter(move |(_, binding)| {
            binding.is_live.load(SeqCst) != 0 && binding.gpu.load(SeqCst) == gpu.0.into()
        })
    }

    pub fn bind(
        &self,
        machine: &Machine,
        offset: u64,
        memory: Arc<DeviceMemory>,
        memory_offset: u64,
        len: u64,
    ) -> Result<()> {
        let table = self.table();
        require(
            len > 0 && (offset | memory_offset | len).is_multiple_of(GRANULARITY),
            "the size or an offset is not a multiple of the granularity",
        )?;
        require(
            offset.saturating_add(len) <= self.len()
                && memory_offset.saturating_add(len) <= memory.len,
            "the range passes the end of the object or of the memory",
        )?;
        self.wait_for_team();
        require(self.has(memory.gpu), "the memory's device is not in the team")?;
        let file = memory.export_descriptor().ok();
        require(
            file.is_some() || table.is_shareable.load(SeqCst) == 0,
            "a shareable object needs shareable memory that this process has created",
        )?;
        let overlaps = |(_, binding): (_, &Binding)| {
            binding.range().start < offset + len && offset < binding.range().end
        };
        require(!self.live(memory.gpu).any(overlaps), "the device has already bound memory there")?;
        if machine.multicast == Some(Switch::Unbindable) && memory.gpu.0 + 1 == machine.gpus {
            return Err(Code::IllegalState.into());
        }
        let entry = table.used.fetch_add(1, SeqCst) as usize;
        if table.group.load(SeqCst) >= machine.multicast_groups.into() || entry >= MOST_BINDINGS {
            return Err(Code::OutOfMemory.into());
        }
        let binding = &table.bindings[entry];
        binding.gpu.store(memory.gpu.0.into(), SeqCst);
        binding.offset.store(offset, SeqCst);
        binding.len.store(len, SeqCst);
        binding.memory_offset.store(memory_offset, SeqCst);
        binding.process.store(std::process::id().into(), SeqCst);
        binding.descriptor.store(file.as_ref().map_or(0, |file| file.as_raw_fd() as u64), SeqCst);
        if file.is_none() {
            self.aliases.lock().insert(entry, memory.clone());
        }
        self.bound.lock().insert(entry, (memory, file));
        binding.is_live.store(1, SeqCst);
        Ok(())
    }

    /// The range must consist of whole bindings.
    pub fn unbind(&self, space: &mut AddressSpace, gpu: Gpu, offset: u64, len: u64) -> Result<()> {
        let end = offset.saturating_add(len);
        let is_within = |(_, binding): &(_, &Binding)| {
            offset <= binding.range().start && binding.range().end <= end
        };
        let within: Vec<_> = self.live(gpu).filter(is_within).collect();
        let bound: u64 = within.iter().map(|(_, binding)| binding.len.load(SeqCst)).sum();
        require(len > 0 && bound == len, "not the offset and size that the device has bound")?;
        space.before_unmapping();
        for (entry, binding) in within {
            binding.is_live.store(0, SeqCst);
            self.aliases.lock().remove(&entry);
            self.bound.lock().remove(&entry);
        }
        Ok(())
    }

    fn alias(&self, entry: usize, binding: &Binding) -> Option<Arc<DeviceMemory>> {
        match self.aliases.lock().entry(entry) {
            Entry::Occupied(known) => Some(known.get().clone()),
            Entry::Vacant(place) => {
                let [process, descriptor] =
                    [&binding.process, &binding.descriptor].map(|word| word.load(SeqCst));
                let path = format!("/proc/{process}/fd/{descriptor}");
                let file = File::options().read(true).write(true).open(path).ok()?;
                Some(place.insert(DeviceMemory::import(&file).ok()?.into()).clone())
            }
        }
    }

    /// What `gpu` reaches at `address`, if the object is mapped at `start`. The team begins with that GPU,
    /// so that each sums in an order of its own.
    pub(super) fn team(
        &self,
        machine: &Machine,
        gpu: Gpu,
        [start, address]: [u64; 2],
        writable: bool,
    ) -> std::result::Result<Team, String> {
        let mut gpus: Vec<_> = machine.all_gpus().filter(|&member| self.has(member)).collect();
        let own = gpus.iter().position(|&member| member == gpu).unwrap_or(0);
        gpus.rotate_left(own);
        let (mut shared, mut found) = (0..u64::MAX, Vec::new());
        for member in gpus {
            let unbound =
                || format!("GPU {} has no memory bound at this multicast address", member.0);
            let mut bindings = self.live(member);
            let (entry, binding) = bindings
                .find(|(_, binding)| binding.range().contains(&(address - start)))
                .ok_or_else(unbound)?;
            shared = shared.start.max(binding.range().start)..shared.end.min(binding.range().end);
            found.push((binding, self.alias(entry, binding).ok_or_else(unbound)?));
        }
        let is_last = |gpu: Gpu| gpu.0 + 1 == machine.gpus;
        let span = |(binding, memory): &(&Binding, Arc<DeviceMemory>)| {
            let at = binding.memory_offset.load(SeqCst) + shared.start - binding.range().start;
            Span {
                start: start + shared.start,
                len: shared.end - shared.start,
                bytes: memory.bytes().wrapping_add(at as usize),
                home: Home::Device {
                    gpu: memory.gpu.0,
                    position: memory.position.wrapping_add(at),
                },
                writable,
                atomics: true,
                whole_lines: true,
                loses_stores: machine.multicast == Some(Switch::Lossy) && is_last(memory.gpu),
            }
        };
        let omits = machine.multicast == Some(Switch::WrongSums) && is_last(gpu);
        Ok(Team {
            reduced: found.len() - usize::from(omits),
            members: found.iter().map(span).collect(),
        })
    }
}

impl Drop for Multicast {
    fn drop(&mut self) {
        for &entry in self.bound.lock().keys() {
            self.table().bindings[entry].is_live.store(0, SeqCst);
        }
    }
}
