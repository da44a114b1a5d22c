//! The memory that the ranks of one host share.
//!
//! It is one sparse, nameless file: a header, then for each channel a *plane* with a link for every
//! ordered pair of ranks. Places are fixed, so either end of a link can start using it without
//! asking the other, and only pages that carry data take memory.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use oxccl_plan::MAX_CHANNELS;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::io::retry_on_intr;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use rustix::process::{Resource, getrlimit};

use super::link::{Layout, Receiver, Sender};
use super::wait::Doorbell;
use crate::control::Peers;
use crate::error::{OrSystem, Result, fail};

/// The largest page size that Linux uses for base pages.
const MAP_ALIGNMENT: usize = 64 << 10;
/// The channel of sends and receives, after all that a plan may use.
pub const TRANSFER_CHANNEL: u32 = MAX_CHANNELS;

struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: a mapping belongs to the process, not to the thread that made it.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Grows the file to cover the range, if no other rank has.
    fn new(file: &OwnedFd, offset: usize, bytes: usize) -> Result<Self> {
        let end = (offset + bytes) as u64;
        // Growing past the limit would raise SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < end) {
            fail!(
                System,
                "shared memory needs a sparse file of {end} bytes, but `ulimit -f` allows {limit}"
            );
        }
        // Unlike truncating, this cannot undo what another rank grew meanwhile.
        retry_on_intr(|| fallocate(file, FallocateFlags::empty(), end - 1, 1))
            .or_cannot("grow shared memory")?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory.
        let start = unsafe {
            mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, file, offset as u64)
        };
        let start = start.or_cannot(format_args!("map {bytes} bytes of shared address space"))?;
        // SAFETY: the range was just mapped. A core dump would otherwise fill in the sparse file.
        let _ = unsafe { madvise(start, bytes, Advice::LinuxDontDump) };
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap succeeded"), bytes })
    }

    fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < self.bytes);
        // SAFETY: the offset is within the mapping.
        unsafe { self.start.add(offset) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the region's links, which point here, are dropped along with it.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

#[repr(C)]
struct Roll {
    /// One more than the first rank to fail, or zero.
    failed: AtomicU32,
    /// How many ranks have left.
    departed: AtomicU32,
}

pub struct Region {
    file: OwnedFd,
    /// The ranks that share it, in ascending order. A rank's place here is its *seat*.
    ranks: Vec<u32>,
    seat: usize,
    layout: Layout,
    /// A doorbell for each rank, then the [`Roll`].
    header: Mapping,
    plane_bytes: usize,
    planes: Vec<Option<Mapping>>,
}

impl Region {
    /// Collective: the lowest rank of each host makes a file and hands it round. Ranks that are
    /// kept `apart` have one each.
    pub fn share(peers: &mut Peers, layout: Layout, apart: bool) -> Result<Self> {
        let (rank, hosts) = (peers.rank(), peers.hosts());
        let ranks = if apart { vec![rank] } else { hosts.ranks_of(hosts.of(rank)).to_vec() };
        let (seat, seats) = (ranks.partition_point(|&other| other < rank), ranks.len());
        let header_bytes = ((seats + 1) * size_of::<Doorbell>()).next_multiple_of(MAP_ALIGNMENT);
        let plane_bytes = (seats * seats * layout.bytes()).next_multiple_of(MAP_ALIGNMENT);
        let create = || memfd_create("oxccl", MemfdFlags::CLOEXEC);
        let file = match (seat == 0).then(create).transpose().or_cannot("create shared memory")? {
            Some(own) if apart => own,
            created => peers.share_fd(created.as_ref().map(AsFd::as_fd))?,
        };
        let header = Mapping::new(&file, 0, header_bytes)?;
        let planes = (0..=TRANSFER_CHANNEL).map(|_| None).collect();
        Ok(Self { file, ranks, seat, layout, header, plane_bytes, planes })
    }

    pub fn seat_of(&self, rank: u32) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    pub fn doorbell(&self) -> &Doorbell {
        // SAFETY: the header starts with a doorbell for each rank, and zeroes are a valid one.
        unsafe { self.doorbell_of(self.seat).as_ref() }
    }

    /// Tells the ranks that wait for this one that it will never come.
    pub fn record_failure(&self) {
        // Relaxed: the word is the whole message.
        let (word, rank) = (&self.roll().failed, self.ranks[self.seat]);
        let _ = word.compare_exchange(0, rank + 1, Ordering::Relaxed, Ordering::Relaxed);
    }

    pub fn failed_rank(&self) -> Option<u32> {
        // Relaxed: as above.
        self.roll().failed.load(Ordering::Relaxed).checked_sub(1)
    }

    /// `peer` is a seat.
    ///
    /// # Safety
    /// Each end is opened at most once, and is not used after the region is dropped.
    pub unsafe fn open_sender(&mut self, peer: usize, channel: u32) -> Result<Sender> {
        let start = self.link(self.seat, peer, channel)?;
        // SAFETY: the memory is this link's alone, and the caller vouches for the rest.
        Ok(unsafe { Sender::new(start, self.layout, self.doorbell_of(peer)) })
    }

    /// # Safety
    /// As for [`Self::open_sender`].
    pub unsafe fn open_receiver(&mut self, peer: usize, channel: u32) -> Result<Receiver> {
        let start = self.link(peer, self.seat, channel)?;
        // SAFETY: the memory is this link's alone, and the caller vouches for the rest.
        Ok(unsafe { Receiver::new(start, self.layout, self.doorbell_of(peer), self.ranks[peer]) })
    }

    fn link(&mut self, from: usize, to: usize, channel: u32) -> Result<NonNull<u8>> {
        let seats = self.ranks.len();
        assert!(from < seats && to < seats);
        let plane = match &mut self.planes[channel as usize] {
            Some(plane) => plane,
            unmapped => {
                // Transfers come first, so that the file is only as long as plans make it.
                let plane = (channel + 1) % (TRANSFER_CHANNEL + 1);
                let offset = self.header.bytes + plane as usize * self.plane_bytes;
                unmapped.insert(Mapping::new(&self.file, offset, self.plane_bytes)?)
            }
        };
        Ok(plane.at((to * seats + from) * self.layout.bytes()))
    }

    fn doorbell_of(&self, seat: usize) -> NonNull<Doorbell> {
        self.header.at(seat * size_of::<Doorbell>()).cast()
    }

    fn roll(&self) -> &Roll {
        // SAFETY: the header has one more aligned place than it has doorbells.
        unsafe { self.doorbell_of(self.ranks.len()).cast().as_ref() }
    }
}

impl Drop for Region {
    /// The last rank to leave frees the pages, which forked children would otherwise keep alive.
    fn drop(&mut self) {
        // AcqRel: every rank's last use of its links precedes the freeing.
        if self.roll().departed.fetch_add(1, Ordering::AcqRel) as usize + 1 == self.ranks.len() {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, hole, 0, i64::MAX.cast_unsigned());
        }
    }
}
