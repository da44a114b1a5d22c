//! How many links sends and receives have to each peer, and how a transfer is cut for them.

use crate::cuda::abi::{COPY_TILE_BYTES, MAX_THREADS, SLOTS};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const MAX_LOCAL_STRIPES: u32 = 32;
/// The stripes from all peers on a host share this, unless that leaves a pair too little in flight.
const LOCAL_BUDGET: usize = 22 * MIB;
/// The number of LL stripes aims not to pass this many into a rank. Each takes 64 KiB.
const LL_LINKS: u32 = 56;
const MAX_LL_STRIPES: u32 = 16;
const LL_MESSAGE: usize = 16 * KIB;
/// A block copies about 20 GB/s, so the fewest fill a NIC of 400 Gbit/s and the most fill eight.
const REMOTE_STRIPES: [u32; 2] = [4, 16];
/// Each network stripe is a connection. Their number aims not to pass this many into a rank.
const REMOTE_LINKS: u32 = 32;
const LEAST_IN_FLIGHT: usize = MIB;
const LONGEST_MESSAGE: usize = 256 * KIB;

/// The stripes from a rank to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Stripes {
    pub count: u32,
    /// A slot holds this much.
    pub message_bytes: usize,
    /// A shorter message is not worth a block, or a connection, of its own.
    worthwhile_bytes: usize,
}

impl Stripes {
    fn new(count: u32, wanted: usize, worthwhile_bytes: usize, limit: Option<usize>) -> Self {
        let least = LEAST_IN_FLIGHT.div_ceil(count as usize * SLOTS * COPY_TILE_BYTES);
        let tiles = (wanted.min(LONGEST_MESSAGE) / COPY_TILE_BYTES).max(least);
        let message_bytes = (tiles * COPY_TILE_BYTES).min(limit.unwrap_or(usize::MAX));
        Self { count, message_bytes, worthwhile_bytes }
    }

    /// The length of the messages into which both ends cut a transfer.
    #[inline]
    pub fn cut(&self, bytes: usize) -> usize {
        let even = bytes.div_ceil(self.count as usize).next_multiple_of(COPY_TILE_BYTES);
        even.max(self.worthwhile_bytes).min(self.message_bytes)
    }

    /// How many of them a transfer reaches. Every transfer starts on the first.
    #[inline]
    pub fn reached_by(&self, bytes: usize) -> u32 {
        bytes.div_ceil(self.cut(bytes)).min(self.count as usize) as u32
    }
}

/// It is the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct Striping {
    /// These two lead to a peer whose memory is mapped.
    pub ll: Stripes,
    pub local: Stripes,
    pub remote: Stripes,
    /// So many blocks give a thread to both directions of every link.
    pub blocks: u32,
}

impl Striping {
    /// `local_ranks` is the most that any host has. A setting may `limit` the length of a message.
    pub fn choose(
        ranks: u32,
        local_ranks: u32,
        resident_blocks: u32,
        limit: Option<usize>,
    ) -> Self {
        let (near, far) = (local_ranks - 1, ranks - local_ranks);
        // The links to so many peers that some of the resident blocks can watch.
        let watchable = |peers: u32, divisor: u32| {
            (resident_blocks / divisor).max(1) * MAX_THREADS / (2 * peers.max(1))
        };
        let within_gpu = |count: u32| count.min(resident_blocks.saturating_sub(1)).max(1);

        let room = watchable(near, 8);
        let count = within_gpu((LL_LINKS / near.max(1)).min(MAX_LL_STRIPES).min(room / 2));
        let message_bytes = LL_MESSAGE.min(limit.unwrap_or(usize::MAX));
        let ll = Stripes { count, message_bytes, worthwhile_bytes: 8 * KIB };
        let count = within_gpu(MAX_LOCAL_STRIPES.min(room.saturating_sub(ll.count)));
        let share = LOCAL_BUDGET / (near.max(1) * count) as usize / SLOTS;
        let local = Stripes::new(count, share, 32 * KIB, limit);

        // The ranks of one host may have to use the network too.
        let peers = if far > 0 { far } else { near.max(1) };
        let count = (REMOTE_LINKS / peers).clamp(REMOTE_STRIPES[0], REMOTE_STRIPES[1]);
        let count = within_gpu(count.min(watchable(peers, 4)));
        let remote = Stripes::new(count, LONGEST_MESSAGE, 128 * KIB, limit);

        let links = near * remote.count.max(ll.count + local.count) + far * remote.count;
        Self { ll, local, remote, blocks: (2 * links).div_ceil(MAX_THREADS).max(1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_flight(stripes: Stripes) -> usize {
        stripes.count as usize * SLOTS * stripes.message_bytes
    }

    #[test]
    fn a_pair_has_a_mib_in_flight_at_any_rank_count_and_no_more_once_the_budget_is_spent() {
        for ranks in (2..=256).chain([1024, 4096, 16_384]) {
            for (local_ranks, resident) in [(1, 132), (8, 132), (72, 132), (256, 132), (16, 8)] {
                let local_ranks = ranks.min(local_ranks);
                let Striping { local, remote, .. } =
                    Striping::choose(ranks, local_ranks, resident, None);
                assert!(in_flight(local) >= MIB && in_flight(remote) >= MIB, "{ranks} ranks");
                let share = LOCAL_BUDGET / (local_ranks as usize - 1).max(1);
                assert!(in_flight(local) <= share.max(MIB + MIB / 4), "{local:?} of {ranks} ranks");
                assert!(local.count == 32 || local_ranks > 72 || resident < 132, "{ranks} ranks");
            }
        }
    }

    #[test]
    fn hosts_of_eight_have_the_blocks_for_a_nic_each_and_a_lone_rank_for_eight() {
        for ranks in [16, 64, 512, 2048] {
            let striping = Striping::choose(ranks, 8, 132, None);
            assert!(striping.remote.count == 4 && striping.blocks <= 132 / 4, "{striping:?}");
        }
        assert_eq!(Striping::choose(2, 1, 132, None).remote.count, 16);
    }
}
