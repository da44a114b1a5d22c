//! Memory that the library maps for itself.

use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};

use rustix::mm::{Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::mm::{madvise, mmap, mmap_anonymous, mprotect, mremap_fixed, munmap};
use rustix::param::page_size;

use crate::base::error::{OrSystem, Result};

/// The largest page size that Linux uses for base pages.
pub const MAP_ALIGNMENT: usize = 64 << 10;
pub const HUGE_PAGE_BYTES: usize = 2 << 20;
const MAX_NUMA_NODES: usize = 1024;

/// Its owner sees to it that no pointer into it outlives it.
pub struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: a mapping belongs to the process, not to the thread that made it.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only addresses.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `offset` and `bytes` are multiples of [`MAP_ALIGNMENT`]. A mapping that can hold a huge page
    /// is aligned for them. Shorter ones lie close together, and so share page tables.
    pub fn new(file: impl AsFd, offset: usize, bytes: usize, access: ProtFlags) -> Result<Self> {
        let (room, anywhere) = (bytes + HUGE_PAGE_BYTES, null_mut());
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory, and
        // all else happens within it.
        let start = unsafe {
            let map = |at, flags| mmap(at, bytes, access, flags, file, offset as u64);
            if bytes < HUGE_PAGE_BYTES {
                map(anywhere, MapFlags::SHARED)
            } else {
                let base = mmap_anonymous(anywhere, room, ProtFlags::empty(), MapFlags::PRIVATE);
                base.and_then(|base| {
                    let before = base.addr().wrapping_neg() % HUGE_PAGE_BYTES;
                    let start = base.byte_add(before);
                    let mapped = map(start, MapFlags::SHARED | MapFlags::FIXED);
                    let kept = if mapped.is_ok() { bytes } else { 0 };
                    let _ = munmap(base, before);
                    let _ = munmap(start.byte_add(kept), room - before - kept);
                    mapped
                })
            }
        };
        let start = start.or_cannot(format_args!("map {bytes} bytes of shared address space"))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap succeeded"), bytes })
    }

    /// Makes zeroed private pages, which take memory when they are written.
    pub fn private(bytes: usize) -> rustix::io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory.
        let start = unsafe { mmap_anonymous(null_mut(), bytes, access, MapFlags::PRIVATE) }?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap succeeded"), bytes })
    }

    /// Makes zeroed private pages that a fork leaves out, since copy-on-write would part them from
    /// what a NIC has pinned.
    pub fn anonymous(bytes: usize) -> rustix::io::Result<Self> {
        let mapping = Self::private(bytes)?;
        // SAFETY: the advice changes no content.
        let _ = unsafe { madvise(mapping.start.as_ptr().cast(), bytes, Advice::LinuxDontFork) };
        Ok(mapping)
    }

    /// Has the pages that the file gets from now on at these `offsets` come from a NUMA node, whoever
    /// touches them. A page that an end of the range cuts goes with what follows it. A kernel may
    /// refuse, as in containers without `CAP_SYS_NICE`, and they then lie anywhere.
    pub fn prefer_node(&self, offsets: Range<usize>, node: usize) {
        let [first, end] = [offsets.start, offsets.end].map(|at| at - at % page_size());
        let (start, bytes) = (self.at(first), end - first);
        let mut mask = [0u64; MAX_NUMA_NODES / 64];
        let Some(word) = mask.get_mut(node / 64) else { return };
        *word = 1 << (node % 64);
        let (mode, bits) = (libc::MPOL_PREFERRED as usize, MAX_NUMA_NODES + 1);
        // SAFETY: the policy changes no content, and the kernel reads one bit fewer than it is told.
        unsafe { libc::syscall(libc::SYS_mbind, start, bytes, mode, &mask, bits, 0) };
    }

    /// Keeps the mapping out of core dumps, which would fill in a sparse file.
    pub fn left_out_of_dumps(self) -> Self {
        // SAFETY: the advice changes no content.
        let _ = unsafe { madvise(self.start.as_ptr().cast(), self.bytes, Advice::LinuxDontDump) };
        self
    }

    /// Moves the memory to huge pages, where the kernel can. Each must have a page of its own already.
    pub fn collapse(&self) {
        const MADV_COLLAPSE: libc::c_int = 25;
        // SAFETY: the advice changes no content.
        unsafe { libc::madvise(self.start.as_ptr().cast(), self.bytes, MADV_COLLAPSE) };
    }

    /// Has private pages that are written from now on be huge ones, where the kernel can.
    pub fn prefer_huge_pages(&self) {
        // SAFETY: the advice changes no content.
        let _ = unsafe { madvise(self.start.as_ptr().cast(), self.bytes, Advice::LinuxHugepage) };
    }

    /// Moves the pages of `other`, which is as long, to these addresses.
    pub fn replace_with(&mut self, other: Self) -> rustix::io::Result<()> {
        assert_eq!(other.bytes, self.bytes);
        let (from, to) = (other.start.as_ptr().cast(), self.start.as_ptr().cast());
        // SAFETY: both ranges are ours, and this one stays mapped.
        unsafe { mremap_fixed(from, self.bytes, self.bytes, MremapFlags::MAYMOVE, to) }?;
        std::mem::forget(other);
        Ok(())
    }

    /// From now on, any access faults.
    pub fn forbid_access(&mut self) -> rustix::io::Result<()> {
        // SAFETY: the range is ours, and stays reserved.
        unsafe { mprotect(self.start.as_ptr().cast(), self.bytes, MprotectFlags::empty()) }
    }

    pub fn addresses(&self) -> Range<usize> {
        self.address()..self.address() + self.bytes
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.start.as_ptr() as usize
    }

    #[inline]
    pub fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < self.bytes);
        // SAFETY: the offset is within the mapping.
        unsafe { self.start.add(offset) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing points here any more.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}
