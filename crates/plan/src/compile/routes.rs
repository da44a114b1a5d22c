//! Puts each message on a link, and decides which links meet in one thread block.
//!
//! MSCCL gives a block one incoming and one outgoing link, on the same channel. So a receive can be
//! fused with the send that forwards its chunks only if their links are *paired* in a block.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::expand::{Expanded, Move};
use super::hazards::{Half, Hazards};
use super::{Error, Options};
use crate::MAX_CHANNELS;
use crate::xml::MAX_MSCCL_CHANNELS;

/// The most channels that one instance opens to keep crossing paths fused. Each costs blocks.
const MAX_CHOSEN_CHANNELS: u32 = 8;

/// A thread block that the program names, and the first operation to put a link's end there.
#[derive(Clone, Copy)]
pub struct Named {
    pub block: u32,
    operation: u32,
}

#[derive(Clone, Copy, Default)]
pub struct End {
    pub named: Option<Named>,
    /// The link that shares this end's block, so that steps can be fused.
    pub pair: Option<u32>,
}

pub struct Route {
    pub sender: u32,
    pub receiver: u32,
    pub instance: u32,
    /// Among those of its instance.
    pub channel: u32,
    pub sending: End,
    pub receiving: End,
    pub used: bool,
}

pub struct Routes {
    pub links: Vec<Route>,
    /// For each move, its link; none if it is local.
    pub link_of: Vec<Option<u32>>,
    /// For each move, one that forwards its chunks over the paired link.
    pub forward: Vec<Option<u32>>,
    pub channels_per_instance: u32,
    numbers: FxHashMap<(u32, u32, u32, u32), u32>,
}

impl Routes {
    pub fn assign(
        expanded: &Expanded,
        hazards: &Hazards,
        options: &Options,
    ) -> Result<Self, Error> {
        let moves = &expanded.moves;
        let channels = given_channels(moves);
        let mut routes = Self {
            links: Vec::new(),
            link_of: vec![None; moves.len()],
            forward: vec![None; moves.len()],
            channels_per_instance: 1,
            numbers: FxHashMap::default(),
        };
        routes.name_blocks(moves, &channels)?;
        if options.fuse {
            routes.forward = forwards(moves, &channels, hazards);
        }
        let choices = (MAX_MSCCL_CHANNELS / options.instances).clamp(1, MAX_CHOSEN_CHANNELS);
        let mut path = Vec::new();
        for (number, first) in (0..).zip(moves) {
            if first.is_local() || routes.link_of[number as usize].is_some() {
                continue;
            }
            path.clear();
            path.extend(std::iter::successors(Some(number), |&at| routes.forward[at as usize]));
            let channel = channels[number as usize].or_else(|| {
                (0..choices).find(|&channel| routes.try_pairing(moves, &path, channel))
            });
            routes.lay(moves, &path, channel.unwrap_or(0));
        }
        let needed = routes.channels_per_instance * options.instances;
        if needed > MAX_CHANNELS {
            return Err(Error::new(format!(
                "{} instances of {} channels each pass the limit of {MAX_CHANNELS} channels",
                options.instances, routes.channels_per_instance
            )));
        }
        Ok(routes)
    }

    fn link(&mut self, message: &Move, channel: u32) -> u32 {
        let (sender, receiver, instance) = (message.from.rank, message.to.rank, message.instance);
        *self.numbers.entry((sender, receiver, instance, channel)).or_insert_with(|| {
            let (sending, receiving, used) = Default::default();
            let route = Route { sender, receiver, instance, channel, sending, receiving, used };
            self.links.push(route);
            self.links.len() as u32 - 1
        })
    }

    /// Ties link ends to the blocks that the program names.
    fn name_blocks(&mut self, moves: &[Move], channels: &[Option<u32>]) -> Result<(), Error> {
        // For each block and direction, its link and the operation that gave it one.
        let mut owned: FxHashMap<_, (u32, u32)> = FxHashMap::default();
        for (message, channel) in moves.iter().zip(channels).filter(|(m, _)| !m.is_local()) {
            let &Move { operation, instance, .. } = message;
            for (sends, rank, block) in named_ends(message) {
                let channel = channel.expect("a named block has a channel");
                let link = self.link(message, channel);
                let (verb, peer) = match sends {
                    true => ("send to", message.to.rank),
                    false => ("receive from", message.from.rank),
                };
                let refuse = |other: u32, cause: String| Error {
                    message: format!(
                        "thread block {block} of rank {rank} cannot {verb} rank {peer} on channel \
                         {channel}: {cause}"
                    ),
                    operation: Some(operation as usize),
                    conflict: Some(other as usize),
                };
                if let Some(&(opposite, other)) = owned.get(&(rank, instance, block, !sends)) {
                    let taken = self.links[opposite as usize].channel;
                    if taken != channel {
                        return Err(refuse(other, format!("it is on channel {taken}")));
                    }
                }
                match owned.entry((rank, instance, block, sends)) {
                    Entry::Occupied(entry) if entry.get().0 != link => {
                        let route = &self.links[entry.get().0 as usize];
                        let peer = if sends { route.receiver } else { route.sender };
                        let cause = format!(
                            "it has to {verb} rank {peer} on channel {}, and a block has one such \
                             link",
                            route.channel
                        );
                        return Err(refuse(entry.get().1, cause));
                    }
                    entry => entry.or_insert((link, operation)),
                };
                let route = &mut self.links[link as usize];
                let end = if sends { &mut route.sending } else { &mut route.receiving };
                let owner = *end.named.get_or_insert(Named { block, operation });
                if owner.block != block {
                    let cause = format!("thread block {} does; use another channel", owner.block);
                    return Err(refuse(owner.operation, cause));
                }
            }
        }
        Ok(())
    }

    /// Pairs all links along `path` on `channel`, or none.
    fn try_pairing(&mut self, moves: &[Move], path: &[u32], channel: u32) -> bool {
        let mut made = Vec::new();
        let all = path.windows(2).all(|hop| {
            let [from, to] = [0, 1].map(|at| self.link(&moves[hop[at] as usize], channel));
            let is_new = self.links[from as usize].receiving.pair.is_none();
            let paired = self.pair(from, to);
            made.extend((paired && is_new).then_some((from, to)));
            paired
        });
        for (from, to) in made.into_iter().filter(|_| !all) {
            self.links[from as usize].receiving.pair = None;
            self.links[to as usize].sending.pair = None;
        }
        all
    }

    /// Puts `path` on `channel`. Where its links cannot be paired, it is not fused.
    fn lay(&mut self, moves: &[Move], path: &[u32], channel: u32) {
        self.channels_per_instance = self.channels_per_instance.max(channel + 1);
        let mut previous: Option<(u32, u32)> = None;
        for &number in path {
            let link = self.link(&moves[number as usize], channel);
            self.links[link as usize].used = true;
            self.link_of[number as usize] = Some(link);
            if let Some((earlier, from)) = previous.replace((number, link))
                && !self.pair(from, link)
            {
                self.forward[earlier as usize] = None;
            }
        }
    }

    fn pair(&mut self, from: u32, to: u32) -> bool {
        let (incoming, outgoing) =
            (self.links[from as usize].receiving, self.links[to as usize].sending);
        let block = |end: End| end.named.map(|named| named.block);
        if incoming.pair.or(outgoing.pair).is_none() && block(incoming) == block(outgoing) {
            self.links[from as usize].receiving.pair = Some(to);
            self.links[to as usize].sending.pair = Some(from);
        }
        self.links[from as usize].receiving.pair == Some(to)
    }
}

/// Whether it sends, its rank and its block, for each end of `message` that names a block.
fn named_ends(message: &Move) -> impl Iterator<Item = (bool, u32, u32)> {
    let sending = message.hints.send_block.map(|block| (true, message.from.rank, block));
    let receiving = message.hints.receive_block.map(|block| (false, message.to.rank, block));
    sending.into_iter().chain(receiving)
}

/// The channel of each move, where the program settles it. A move that names a block but no channel
/// takes the first channel given for that block, or else 0.
fn given_channels(moves: &[Move]) -> Vec<Option<u32>> {
    let mut of_blocks = FxHashMap::default();
    for message in moves.iter().filter(|message| !message.is_local()) {
        for ((_, rank, block), channel) in
            named_ends(message).zip(message.hints.channel.iter().cycle())
        {
            of_blocks.entry((rank, block)).or_insert(*channel);
        }
    }
    let given = |message: &Move| {
        let mut ends = named_ends(message).peekable();
        let fallback = ends.peek().map(|_| 0);
        let inherited = ends.find_map(|(_, rank, block)| of_blocks.get(&(rank, block)).copied());
        message.hints.channel.or(inherited).or(fallback)
    };
    moves.iter().map(given).collect()
}

/// For each message, the most urgent of those that send exactly what it delivers.
fn forwards(moves: &[Move], channels: &[Option<u32>], hazards: &Hazards) -> Vec<Option<u32>> {
    let mut forward: Vec<Option<u32>> = vec![None; moves.len()];
    for (number, next) in (0..).zip(moves).filter(|(_, next)| !next.is_local()) {
        let &[writer] = hazards.before(Half::reading(number)) else { continue };
        let (at, height) = (writer.number() as usize, |of: u32| hazards.heights[of as usize]);
        let first = &moves[at];
        let fits = !first.is_local()
            && (first.to.cell, first.count) == (next.from.cell, next.count)
            && (first.instance, channels[at]) == (next.instance, channels[number as usize])
            && first.hints.receive_block == next.hints.send_block;
        if fits && forward[at].is_none_or(|other| height(other) < height(number)) {
            forward[at] = Some(number);
        }
    }
    forward
}
