//! Describes a rank's sends and receives to the kernel, and deals blocks out to its peers.

use bytemuck::Zeroable;
use oxccl_plan::Protocol;
use smallvec::SmallVec;

use super::views::push_transfers;
use crate::base::error::Result;
use crate::base::transfer::{Direction, Transfer};
use crate::cuda::abi::{COPY_TILE_BYTES, MAX_THREADS, Queue, QueueList, Track, TrackKind};
use crate::cuda::abi::{PACK_BYTES, TAKES_LL, WARP, Words};
use crate::cuda::executor::Executor;
use crate::cuda::setup::layout::{Lane, tile_bytes};
use crate::cuda::setup::stripes::{Stripes, Striping};
use crate::topology::Route;

/// A track takes half of the rank's share of the GPU, within these bounds. The most are 32 for sends,
/// which pause for their fences, and 16 for receives.
const BLOCKS: [u32; 2] = [16, 48];
/// More blocks for one peer would add nothing to a PCIe link.
const MAX_PCIE_BLOCKS: u32 = 4;
/// LL sends twice the bytes, which costs more than a fence there past this length.
const MAX_PCIE_LL_BYTES: usize = 32 << 10;
/// Every warp pays for each turn of its block, so a track aims to have no more bytes of loads in flight
/// than this. That is what 370 GB/s moves in 1.7 µs.
const IN_FLIGHT_BYTES: usize = 640 << 10;
const MIN_WARPS: u32 = 4;
/// A send's first blocks each need so much to do, and those past [`FEW_BLOCKS`] four times as much.
/// A receive's need twice that.
const WORTHWHILE_BYTES: usize = 64 << 10;
const FEW_BLOCKS: usize = 16;

/// Gives the stripes that a transfer takes, and whether those are LL's. Both ends choose alike.
#[inline]
fn stripes_for(executor: &Executor, transfer: &Transfer) -> (Stripes, bool) {
    let Striping { ll, local, remote, .. } = executor.sizes.striping;
    let most = match executor.ports.routes[transfer.peer as usize] {
        Route::Network => return (remote, false),
        Route::Pcie | Route::Host => MAX_PCIE_LL_BYTES,
        Route::NvLink | Route::SameGpu => usize::MAX,
    };
    let takes_ll = transfer.view.bytes <= most.min(ll.count as usize * ll.message_bytes)
        && !transfer.is_part_of_tensor();
    (if takes_ll { ll } else { local }, takes_ll)
}

/// Sets up the network links that `transfer` is the first to use.
pub fn reach(executor: &mut Executor, transfer: &Transfer) -> Result<()> {
    let &Transfer { direction, peer, view, .. } = transfer;
    if executor.ports.routes[peer as usize] != Route::Network {
        return Ok(());
    }
    let mut stripes = 0..executor.sizes.striping.remote.reached_by(view.bytes);
    stripes.try_for_each(|stripe| executor.reach(direction, peer, Lane::RemoteStripe(stripe)))
}

/// The transfers of one peer and direction.
struct Run<'a> {
    transfers: &'a [Transfer],
    route: Route,
    /// They reach so many Simple stripes, and so many LL ones.
    reached: [u32; 2],
    longest_message: usize,
    /// A warp moves this much at a time, of the transfer that it is slowest at.
    tile_bytes: usize,
    blocks: u32,
}

impl<'a> Run<'a> {
    fn new(executor: &Executor, transfers: &'a [Transfer]) -> Self {
        let route = executor.ports.routes[transfers[0].peer as usize];
        let reached = [0, u32::from(route != Route::Network)];
        let mut run = Self {
            transfers,
            route,
            reached,
            longest_message: 0,
            tile_bytes: COPY_TILE_BYTES,
            blocks: 1,
        };
        for transfer @ Transfer { view, .. } in transfers {
            let (stripes, takes_ll) = stripes_for(executor, transfer);
            let most = &mut run.reached[usize::from(takes_ll)];
            *most = stripes.reached_by(view.bytes).max(*most);
            run.longest_message = stripes.cut(view.bytes).min(view.bytes).max(run.longest_message);
            if view.strides.is_some() {
                run.tile_bytes = WARP as usize * PACK_BYTES;
            } else if takes_ll || !view.start.address().is_multiple_of(PACK_BYTES) {
                run.tile_bytes = run.tile_bytes.min(tile_bytes(Protocol::LL));
            }
        }
        run
    }

    /// So many are busy at once.
    fn stripes(&self) -> u32 {
        self.reached[0].max(self.reached[1])
    }

    fn sends(&self) -> bool {
        self.transfers[0].direction == Direction::Send
    }

    /// Its claim to blocks beyond its first.
    fn weight(&self) -> u32 {
        self.stripes() << u32::from(self.sends())
    }

    /// Takes up to `blocks`, but none that would have little to do or leave the busiest with as many stripes.
    fn take_blocks(&mut self, blocks: u32) {
        let bytes: usize = self.transfers.iter().map(|it| it.view.bytes).sum();
        let shares = bytes.div_ceil(WORTHWHILE_BYTES) * (COPY_TILE_BYTES / self.tile_bytes);
        let worthwhile =
            shares.min(FEW_BLOCKS).max(shares / 4).div_ceil(2 - usize::from(self.sends()));
        let most = match self.route {
            Route::Pcie | Route::Host => MAX_PCIE_BLOCKS,
            // Slots in host memory take longer to reach.
            Route::Network => blocks,
            Route::NvLink | Route::SameGpu => {
                self.reached[1].max(worthwhile.min(blocks as usize) as u32)
            }
        };
        self.blocks = self.stripes().div_ceil(self.stripes().div_ceil(blocks.min(most)));
    }

    /// The threads that each of its blocks has work for, in a track of so many `blocks`.
    fn threads(&self, blocks: u32) -> u32 {
        let tiles = self.longest_message.div_ceil(self.tile_bytes) as u32;
        let enough = (IN_FLIGHT_BYTES / self.tile_bytes) as u32 / blocks.max(1);
        let warps = (tiles * self.stripes().div_ceil(self.blocks)).min(enough.max(MIN_WARPS));
        (warps * WARP).min(MAX_THREADS)
    }

    /// Adds its ports and transfers to `words`. The queue is yet to be placed.
    fn push(&self, executor: &Executor, words: &mut Words) -> Result<Queue> {
        let (Transfer { direction, peer, .. }, [simple, ll]) = (self.transfers[0], self.reached);
        let (port, lists_ports) = (|lane| executor.ports.find(direction, peer, lane), ll == 0);
        for stripe in (1..simple).rev().filter(|_| lists_ports) {
            words.push(port(Lane::RemoteStripe(stripe))?);
        }
        let cut = |transfer: &Transfer| {
            let (stripes, takes_ll) = stripes_for(executor, transfer);
            stripes.cut(transfer.view.bytes) as u32 | if takes_ll { TAKES_LL } else { 0 }
        };
        Ok(Queue {
            port: port(ll.checked_sub(1).map_or(Lane::RemoteStripe(0), Lane::LlStripe))?,
            offset: push_transfers(words, self.transfers, cut),
            transfers: self.transfers.len() as u32,
            links: (simple + ll) as u8,
            blocks: self.blocks as u8,
            lists_ports,
            ..Queue::zeroed()
        })
    }
}

/// The most blocks that a track takes of its own accord, beside `jobs` blocks of collectives.
fn most_blocks(executor: &Executor, jobs: u32) -> u32 {
    // Ranks that share the GPU from other launches count on their blocks as well.
    let share = executor.topology.blocks;
    let own = share.min(executor.most_blocks).saturating_sub(jobs);
    own.min((share / 2).clamp(BLOCKS[0], BLOCKS[1]))
}

/// Completes the track that follows `jobs`, except for its blocks. Gives the threads that its messages
/// have work for.
pub fn describe(
    executor: &Executor,
    transfers: &[Transfer],
    words: &mut Words,
    [jobs, track]: &mut [Track; 2],
) -> Result<u32> {
    track.kind = TrackKind::Queues;
    if transfers.is_empty() {
        return Ok(0);
    }
    // The sort is stable, so each run stays in the order of its calls.
    let key = |it: &Transfer| (it.peer, it.direction);
    let mut transfers = SmallVec::<[_; 2]>::from_slice(transfers);
    transfers.sort_by_key(key);
    let runs = transfers.chunk_by(|a, b| key(a) == key(b)).map(|it| Run::new(executor, it));
    let mut runs = SmallVec::<[_; 16]>::from_iter(runs);

    let queues = runs.len() as u32;
    let spare = most_blocks(executor, jobs.blocks).checked_sub(queues);
    let (mut left, mut weights) = (spare.unwrap_or(0), runs.iter().map(Run::weight).sum::<u32>());
    let mut list = QueueList { queues, ..QueueList::zeroed() };
    track.offset = words.reserve::<QueueList>(1);
    let first_queue = words.reserve::<Queue>(runs.len());
    for (index, run) in runs.iter_mut().enumerate() {
        run.take_blocks(1 + (left * run.weight()).div_ceil(weights.max(1)));
        (left, weights) = (left + 1 - run.blocks, weights - run.weight());
        let (first_link, first_block) = (track.items, list.own_blocks as u8);
        let queue = Queue { first_link, first_block, ..run.push(executor, words)? };
        words.set(first_queue, index, queue);
        list.own_blocks += spare.map_or(0, |_| run.blocks as u16);
        list.watchers = list.watchers.max(queue.links.div_ceil(queue.blocks).into());
        track.items += u32::from(queue.links);
        track.uses_network |= queue.lists_ports;
    }
    words.set(track.offset, 0, list);
    track.numbered = transfers.len() as u32;
    Ok(runs.iter().map(|run| run.threads(list.own_blocks.into())).fold(0, u32::max))
}

/// Settles the blocks of a track that has the fewest with which it can do, and may take `spare` more, of
/// at most `most_threads`. Its queues keep blocks of their own if those fit. Gives the threads that watch.
#[inline]
pub fn place(
    executor: &Executor,
    words: &mut Words,
    [jobs, track]: &mut [Track; 2],
    spare: u32,
    most_threads: u32,
) -> u32 {
    if track.items == 0 {
        return 0;
    }
    let mut list: QueueList = bytemuck::cast(words.0[track.offset as usize]);
    let (room, mut watchers) = (track.blocks + spare, u32::from(list.watchers));
    if (1..=room).contains(&list.own_blocks.into()) && watchers <= most_threads {
        track.blocks = list.own_blocks.into();
    } else {
        let wanted = room.min(most_blocks(executor, jobs.blocks)).min(track.items);
        (track.blocks, list.own_blocks) = (track.blocks.max(wanted), 0);
        watchers = track.items.div_ceil(track.blocks);
    }
    list.watchers = watchers.next_multiple_of(WARP) as u16;
    words.set(track.offset, 0, list);
    list.watchers.into()
}
