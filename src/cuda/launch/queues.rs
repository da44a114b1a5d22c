//! Describes a rank's sends and receives to the kernel, and deals blocks out to its peers.

use bytemuck::Zeroable;
use oxccl_plan::Protocol;
use smallvec::SmallVec;

use super::views::push_transfers;
use crate::base::error::Result;
use crate::base::transfer::{Direction, Transfer};
use crate::cuda::abi::{COPY_TILE_BYTES, MAX_THREADS, Queue, QueueList, Track, TrackKind};
use crate::cuda::abi::{TAKES_LL, WARP, Words};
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
/// So many warps have 1.5 MiB of loads in flight, which is more than NVLink needs.
const MAX_WARPS: u32 = 384;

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
    /// One message has work for at most so many.
    warps: u32,
    blocks: u32,
}

impl<'a> Run<'a> {
    fn new(executor: &Executor, transfers: &'a [Transfer]) -> Self {
        let route = executor.ports.routes[transfers[0].peer as usize];
        let (mut reached, mut warps) = ([0, u32::from(route != Route::Network)], 0);
        for transfer in transfers {
            let ((stripes, takes_ll), bytes) =
                (stripes_for(executor, transfer), transfer.view.bytes);
            let most = &mut reached[usize::from(takes_ll)];
            *most = stripes.reached_by(bytes).max(*most);
            let tile = if takes_ll { tile_bytes(Protocol::LL) } else { COPY_TILE_BYTES };
            warps = warps.max(stripes.cut(bytes).min(bytes).div_ceil(tile) as u32);
        }
        Self { transfers, route, reached, warps, blocks: 1 }
    }

    /// So many are busy at once.
    fn stripes(&self) -> u32 {
        self.reached[0].max(self.reached[1])
    }

    /// Its claim to blocks beyond its first.
    fn weight(&self) -> u32 {
        self.stripes() * if self.transfers[0].direction == Direction::Send { 2 } else { 1 }
    }

    /// Takes up to `blocks`, but none that would leave the busiest with as many stripes.
    fn take_blocks(&mut self, blocks: u32) {
        let most =
            if matches!(self.route, Route::Pcie | Route::Host) { MAX_PCIE_BLOCKS } else { blocks };
        self.blocks = self.stripes().div_ceil(self.stripes().div_ceil(blocks.min(most)));
    }

    fn threads(&self) -> u32 {
        (self.warps * self.stripes().div_ceil(self.blocks) * WARP).min(MAX_THREADS)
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
    let (mut list, mut threads) = (QueueList { queues, ..QueueList::zeroed() }, 0);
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
        threads = threads.max(run.threads());
    }
    words.set(track.offset, 0, list);
    track.numbered = transfers.len() as u32;
    Ok(threads.min(MAX_WARPS / u32::from(list.own_blocks).max(1) * WARP))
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
