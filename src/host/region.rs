//! The memory that the ranks of one host share.
//!
//! It is one sparse, nameless file: a header, then for each channel a *plane* with a link for every
//! ordered pair of ranks. Places are fixed, so either end of a link can start using it without
//! asking the other, and only pages that carry data take memory. A rank maps only the
//! [pools](super::plane) that its own links are in. A process with a large share of the ranks would run
//! out of mappings that way, so it maps whole planes, once for all of them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use oxccl_plan::MAX_CHANNELS;
use rustix::mm::ProtFlags;

use super::alarm::Alarm;
use super::link::{Layout, LinkAddress, Pool, Receiver, Sender};
use super::mappings::SharedMappings;
use super::plane::{Plane, Site};
use super::wait::Doorbell;
use crate::base::error::Result;
use crate::base::mapping::{MAP_ALIGNMENT, Mapping};
use crate::base::shared_file::{back, create_file, may_stay_sparse, punch};
use crate::control::Peers;
use crate::topology::Survey;

/// The channel of sends and receives, after all that a plan may use.
pub const TRANSFER_CHANNEL: u32 = MAX_CHANNELS;
pub const REQUEST_CHANNEL: u32 = TRANSFER_CHANNEL + 1;
/// A rank has one view of the region for its blocking calls, and one for its requests.
const VIEWS: usize = 2;
/// A process maps whole planes if it has so many ranks, and one in so many of the host's. The address
/// space for each of them is then still in proportion to a rank's links.
const CROWD: usize = 8;

/// A communicator's hash, and the lowest rank of one of its regions.
type Name = (u64, u32);

/// The key has a plane's offset.
static PLANES: SharedMappings<(Name, usize)> = SharedMappings::new();

fn map(file: &OwnedFd, offset: usize, bytes: usize) -> Result<Mapping> {
    Ok(Mapping::new(file, offset, bytes, ProtFlags::READ | ProtFlags::WRITE)?.left_out_of_dumps())
}

fn alarm_offset(local_ranks: usize, local_rank: usize) -> usize {
    (VIEWS * local_ranks + 1) * size_of::<Doorbell>() + local_rank * size_of::<Alarm>()
}

/// A rank's own doorbell, which it can sleep on without holding its region.
pub struct KeptDoorbell {
    header: Arc<Mapping>,
    offset: usize,
}

impl Deref for KeptDoorbell {
    type Target = Doorbell;

    fn deref(&self) -> &Doorbell {
        // SAFETY: the header has a doorbell there, and zeroes are a valid one.
        unsafe { self.header.at(self.offset).cast().as_ref() }
    }
}

pub struct Region {
    file: Arc<OwnedFd>,
    /// The ranks that share it, in ascending order. A rank's place here is its *local rank*.
    ranks: Vec<u32>,
    /// The NUMA node of each local rank.
    nodes: Vec<Option<u32>>,
    local_rank: usize,
    layout: Layout,
    /// A doorbell for each view, the count of the views that have ended, and an alarm for each rank.
    header: Arc<Mapping>,
    /// The doorbells of this kind of view start at this one.
    first_doorbell: usize,
    plane: Plane,
    /// It is there if whole planes are mapped, and not pools.
    shared_as: Option<Name>,
    /// By their offsets.
    mappings: HashMap<usize, Arc<Mapping>>,
    /// Unless the file is sparse, a link gets all of its memory when it is opened.
    is_sparse: bool,
}

impl Region {
    /// Collective: the lowest rank of each host makes a file and hands it round. Ranks that are
    /// kept `apart` have one each.
    pub fn share(peers: &mut Peers, survey: &Survey, layout: Layout, apart: bool) -> Result<Self> {
        let rank = peers.rank();
        let ranks = if apart { vec![rank] } else { peers.local_ranks().to_vec() };
        let (local_rank, local_ranks) = (ranks.partition_point(|&other| other < rank), ranks.len());
        let header_bytes = alarm_offset(local_ranks, local_ranks).next_multiple_of(MAP_ALIGNMENT);
        let file = match (local_rank == 0).then(|| create_file("oxccl")).transpose()? {
            Some(own) if apart => own,
            created => peers.share_fd(created.as_ref().map(AsFd::as_fd))?,
        };
        back(&file, 0, header_bytes)?;
        let header = map(&file, 0, header_bytes)?;
        let is_here = |other: &&u32| peers.address(**other).process == peers.address(rank).process;
        let is_crowded = ranks.iter().filter(is_here).count() >= CROWD.max(local_ranks / CROWD);
        Ok(Self {
            file: file.into(),
            shared_as: is_crowded.then(|| (peers.membership().hash(), ranks[0])),
            nodes: ranks.iter().map(|&rank| survey.node_of(rank)).collect(),
            ranks,
            local_rank,
            layout,
            header: header.into(),
            first_doorbell: 0,
            plane: Plane::new(local_ranks, layout.bytes()),
            mappings: HashMap::new(),
            is_sparse: may_stay_sparse(),
        })
    }

    /// Makes the rank's second view, which opens the links of [`REQUEST_CHANNEL`] and no others.
    pub fn for_requests(&self) -> Self {
        Self {
            file: self.file.clone(),
            ranks: self.ranks.clone(),
            nodes: self.nodes.clone(),
            header: self.header.clone(),
            first_doorbell: self.ranks.len(),
            mappings: HashMap::new(),
            ..*self
        }
    }

    pub fn keep_doorbell(&self) -> KeptDoorbell {
        KeptDoorbell { header: self.header.clone(), offset: self.doorbell_offset(self.local_rank) }
    }

    pub fn local_rank_of(&self, rank: u32) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    pub fn doorbell(&self) -> &Doorbell {
        // SAFETY: the header starts with a doorbell for each rank, and zeroes are a valid one.
        unsafe { self.doorbell_of(self.local_rank).as_ref() }
    }

    /// Ranks that only wait for this one hear of its failure from the control thread.
    pub fn recall_loans(&self) {
        self.alarm(self.local_rank).raise();
    }

    /// While this is false, all that was read so far of that rank's loans was intact.
    pub fn has_recalled_loans(&self, rank: u32) -> bool {
        self.alarm(self.local_rank_of(rank).expect("a lender is in the region")).is_raised()
    }

    /// `peer` is a local rank.
    ///
    /// # Safety
    /// Each end is opened at most once, and is not used after the region is dropped.
    pub unsafe fn open_sender(&mut self, peer: usize, channel: u32) -> Result<Sender> {
        let address = self.address(self.local_rank, peer, channel)?;
        // SAFETY: the memory is this link's alone, and the caller vouches for the rest.
        Ok(unsafe { Sender::new(address) })
    }

    /// # Safety
    /// As for [`Self::open_sender`].
    pub unsafe fn open_receiver(&mut self, peer: usize, channel: u32) -> Result<Receiver> {
        let address = self.address(peer, self.local_rank, channel)?;
        // SAFETY: the memory is this link's alone, and the caller vouches for the rest.
        Ok(unsafe { Receiver::new(address, self.ranks[peer]) })
    }

    pub fn local_ranks(&self) -> usize {
        self.ranks.len()
    }

    /// Names the pool in which this rank's links with `peer`, a local rank, exchange their buffers.
    /// Links between NUMA nodes keep theirs, so that every buffer stays on its reader's node.
    pub fn exchanges_with(&self, peer: usize, channel: u32) -> Option<usize> {
        (self.nodes[peer] == self.nodes[self.local_rank]).then(|| self.pool_offset(peer, channel))
    }

    fn pool_offset(&self, peer: usize, channel: u32) -> usize {
        self.plane_offset(channel) + self.plane.site(self.local_rank, peer).pool_offset
    }

    fn plane_offset(&self, channel: u32) -> usize {
        // Transfers and requests come first, so that the file is only as long as plans make it.
        let plane = (channel + 2) % (REQUEST_CHANNEL + 1);
        self.header.bytes() + plane as usize * self.plane.bytes()
    }

    fn address(&mut self, from: usize, to: usize, channel: u32) -> Result<LinkAddress> {
        let Site { pool_bytes, links, link, .. } = self.plane.site(from, to);
        let peer = if from == self.local_rank { to } else { from };
        let (plane_offset, offset) = (self.plane_offset(channel), self.pool_offset(peer, channel));
        let (within, bytes) = (link as usize * self.layout.bytes(), self.layout.bytes());
        if let Some(node) = self.nodes[to] {
            // The file keeps the policy. Setting it through a lasting mapping would split that in three.
            map(&self.file, offset, pool_bytes)?.prefer_node(within..within + bytes, node as usize);
        }
        if !self.is_sparse {
            // Every buffer starts in some link, whose ends have both been here.
            back(&self.file, offset + within, bytes)?;
        }
        let start = if self.shared_as.is_some() { plane_offset } else { offset };
        let mapping = match self.mappings.entry(start) {
            Entry::Occupied(mapped) => mapped.into_mut(),
            Entry::Vacant(unmapped) => {
                // Growing the file takes a page, so it grows by whole planes.
                back(&self.file, plane_offset + self.plane.bytes() - 1, 1)?;
                let map = |bytes| map(&self.file, start, bytes);
                unmapped.insert(match self.shared_as {
                    Some(name) => PLANES.get((name, start), || map(self.plane.bytes()))?,
                    None => map(pool_bytes)?.into(),
                })
            }
        };
        // SAFETY: the mapping has so many links, and the ends are dropped with the region.
        let pool = unsafe { Pool::new(mapping.at(offset - start), links, self.layout) };
        Ok(LinkAddress { pool, link, other_end: self.doorbell_of(peer) })
    }

    fn doorbell_offset(&self, local_rank: usize) -> usize {
        (self.first_doorbell + local_rank) * size_of::<Doorbell>()
    }

    fn doorbell_of(&self, local_rank: usize) -> NonNull<Doorbell> {
        self.header.at(self.doorbell_offset(local_rank)).cast()
    }

    fn alarm(&self, local_rank: usize) -> &Alarm {
        // SAFETY: the header ends with an alarm for each rank, and zeroes are a valid one.
        unsafe { self.header.at(alarm_offset(self.local_ranks(), local_rank)).cast().as_ref() }
    }

    fn departed(&self) -> &AtomicU32 {
        // SAFETY: the header has one more aligned place than it has doorbells.
        unsafe { self.header.at(VIEWS * self.ranks.len() * size_of::<Doorbell>()).cast().as_ref() }
    }
}

impl Drop for Region {
    /// The last rank to leave frees the pages, which forked children would otherwise keep alive.
    fn drop(&mut self) {
        // AcqRel: every rank's last use of its links precedes the freeing.
        if self.departed().fetch_add(1, Ordering::AcqRel) as usize + 1 == VIEWS * self.ranks.len() {
            punch(&self.file, 0, isize::MAX.cast_unsigned());
        }
    }
}
