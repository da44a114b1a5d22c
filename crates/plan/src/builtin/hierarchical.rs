//! Algorithms in which a chunk crosses the network once for each host, not once for each rank.
//!
//! Chunk `c` belongs to rank `c`. On every other host one rank is its *agent*: the one at the same
//! position, counting round if the host is smaller. A host works through the chunks in *waves*, in
//! each of which a rank is the agent of at most one.
//!
//! Work within the host and across the network is in different blocks, so that one pass crosses
//! while the next is prepared.

use super::ring::Ring;
use super::{Seat, after, input, output, scratch};
use crate::topology::Host;
use crate::{Block, MAX_OPERANDS, Operand, Step};

/// The owners of a wave's chunks, by the position of their agents.
type Wave<'a> = &'a [u32];

/// One rank's part in the work of its host, on one channel.
struct Member<'a> {
    seat: Seat<'a>,
    channel: u32,
    /// Where ranks cannot all talk to one another at once.
    ring: Option<Ring>,
}

impl<'a> Member<'a> {
    fn new(seat: Seat<'a>, channel: u32) -> Self {
        let host = seat.host();
        let ring = (host.is_sparse() || host.ranks().len() > MAX_OPERANDS)
            .then(|| Ring::new(host.ring(seat.instance, seat.position()), channel));
        Self { seat, channel, ring }
    }

    fn link(&self, rank: u32) -> Operand {
        Operand::link(rank, self.channel)
    }

    /// The waves of all other hosts' chunks, from the next host on.
    fn foreign_waves(&self) -> impl DoubleEndedIterator<Item = Wave<'a>> + use<'a> {
        let size = self.seat.host().ranks().len();
        self.seat.other_hosts().flat_map(move |host| host.ranks().chunks(size))
    }

    /// The chunk of which `rank` is the agent.
    fn chunk_of(&self, wave: Wave, rank: u32) -> Option<u32> {
        wave.get(self.seat.cluster.position_of(rank) as usize).copied()
    }

    /// The other ranks of the host that are agents in `wave`, each with its chunk.
    fn other_agents(&self, wave: Wave) -> impl DoubleEndedIterator<Item = (u32, u32)> {
        self.seat.neighbours().filter_map(move |rank| Some((rank, self.chunk_of(wave, rank)?)))
    }

    /// The agents of this rank's chunk on the other hosts.
    fn own_agents(&self) -> Vec<Operand> {
        self.seat.other_hosts().map(|host| self.link(host.rank_at(self.seat.position()))).collect()
    }

    /// Sums each chunk over the host at its agent, which puts it in what `result` gives for it.
    fn reduce(&self, wave: Wave, result: impl Fn(u32) -> Operand) -> Vec<Step> {
        let own = self.chunk_of(wave, self.seat.rank);
        if let Some(ring) = &self.ring {
            return ring.reduce(|rank| self.chunk_of(wave, rank), own.map(result).as_slice());
        }
        let deal = self.other_agents(wave);
        let deal = deal.map(|(agent, chunk)| Step::new([input(chunk)], [self.link(agent)]));
        let sum = own.map(|chunk| {
            let others = self.seat.neighbours().map(|rank| self.link(rank));
            Step::new([input(chunk)].into_iter().chain(others), [result(chunk)])
        });
        deal.chain(sum).collect()
    }

    /// Brings each chunk to the whole host from its agent, which finds it in what `source` gives.
    fn spread(&self, wave: Wave, source: impl Fn(u32) -> Operand) -> Vec<Step> {
        let (onward, rest): (Vec<_>, _) = match &self.ring {
            Some(ring) => (vec![ring.next()], ring.gather(|rank| self.chunk_of(wave, rank))),
            None => {
                let collect = |(agent, chunk)| Step::new([self.link(agent)], [output(chunk)]);
                let others = self.seat.neighbours().map(|rank| self.link(rank));
                (others.collect(), self.other_agents(wave).rev().map(collect).collect())
            }
        };
        let share = self.chunk_of(wave, self.seat.rank).and_then(|chunk| {
            let kept = Some(output(chunk)).filter(|&place| place != source(chunk));
            let step = Step::new([source(chunk)], onward.into_iter().chain(kept));
            (!step.destinations.is_empty()).then_some(step)
        });
        share.into_iter().chain(rest).collect()
    }

    /// Sends each owner this host's sum of its chunk, and leaves that of the rank's own in `result`.
    fn reduce_all(&self, result: Operand) -> Block {
        let foreign = self.foreign_waves().flat_map(|wave| self.reduce(wave, |to| self.link(to)));
        foreign.chain(self.reduce(self.seat.host().ranks(), |_| result)).collect()
    }

    /// Fills the output of every rank of the host, this rank's chunk being in `own`.
    fn spread_all(&self, own: Operand) -> Vec<Step> {
        let foreign = self.foreign_waves().rev();
        let foreign = foreign.flat_map(|wave| self.spread(wave, |from| self.link(from)));
        self.spread(self.seat.host().ranks(), |_| own).into_iter().chain(foreign).collect()
    }
}

/// Adds `terms` to `sum` and sends the result to `onward`, in as few steps as hold the operands.
fn add_and_send(sum: Operand, terms: &[Operand], onward: &[Operand]) -> Vec<Step> {
    let add = |terms: &[Operand]| Step::new([sum].iter().chain(terms).copied(), [sum]);
    let mut steps: Vec<_> = terms.chunks(MAX_OPERANDS - 1).map(add).collect();
    match steps.last_mut() {
        Some(last) if onward.len() < MAX_OPERANDS => last.destinations.extend_from_slice(onward),
        _ => steps.extend(onward.chunks(MAX_OPERANDS).map(|to| Step::new([sum], to.to_vec()))),
    }
    steps
}

pub fn reduce_scatter(seat: Seat) -> Vec<Block> {
    let member = Member::new(seat, 0);
    let mut blocks = vec![member.reduce_all(output(0))];
    blocks.push(after(&blocks, add_and_send(output(0), &member.own_agents(), &[])));
    blocks
}

pub fn all_gather(seat: Seat) -> Vec<Block> {
    let member = Member::new(seat, 0);
    let send = add_and_send(input(0), &[], &member.own_agents());
    vec![Block { steps: send }, Block { steps: member.spread_all(input(0)) }]
}

pub fn all_reduce(seat: Seat) -> Vec<Block> {
    let (inward, outward, own) = (Member::new(seat, 0), Member::new(seat, 1), output(seat.rank));
    let mut blocks = vec![inward.reduce_all(own)];
    blocks.push(after(&blocks, add_and_send(own, &inward.own_agents(), &outward.own_agents())));
    blocks.push(after(&blocks, outward.spread_all(own)));
    blocks
}

/// Each agent gathers what its host has for an owner, and sends it as one message.
pub fn two_step_all_to_all(seat: Seat) -> Vec<Block> {
    let (member, size) = (Member::new(seat, 0), seat.host().size());
    let exchange = |wave: Wave, place: &dyn Fn(u32) -> Operand| {
        let deal = member.other_agents(wave);
        let mut steps: Vec<_> =
            deal.map(|(agent, chunk)| Step::new([input(chunk)], [member.link(agent)])).collect();
        if let Some(chunk) = member.chunk_of(wave, seat.rank) {
            steps.push(Step::new([input(chunk)], [place(seat.rank)]));
            let others = seat.neighbours().rev();
            steps.extend(others.map(|rank| Step::new([member.link(rank)], [place(rank)])));
        }
        steps
    };
    let mut sending = Block::default();
    for wave in member.foreign_waves() {
        sending.steps.extend(exchange(wave, &|rank| scratch(seat.cluster.position_of(rank))));
        let send = |owner| Step { count: size, ..Step::new([scratch(0)], [member.link(owner)]) };
        sending.steps.extend(member.chunk_of(wave, seat.rank).map(send));
    }
    sending.steps.extend(exchange(seat.host().ranks(), &output));

    let arrivals =
        |host: &Host| store_from_host(seat, host, member.link(host.rank_at(seat.position())));
    let mut blocks = vec![sending];
    blocks.push(after(&blocks, seat.other_hosts().rev().flat_map(arrivals).collect()));
    blocks
}

/// Receives one message with a chunk from each rank of `host`, and puts those in the output.
pub fn store_from_host(seat: Seat, host: &Host, link: Operand) -> Vec<Step> {
    let receive = |place| Step { count: host.size(), ..Step::new([link], [place]) };
    let first = host.rank_at(0);
    if seat.instances == 1 && host.rank_at(host.size() - 1) - first < host.size() {
        return vec![receive(output(first))];
    }
    // Past the scratch that is being sent.
    let sources = (seat.host().size()..).map(scratch).zip(host.ranks());
    let copies = sources.map(|(from, &rank)| Step::new([from], [output(rank)]));
    [receive(scratch(seat.host().size()))].into_iter().chain(copies).collect()
}
