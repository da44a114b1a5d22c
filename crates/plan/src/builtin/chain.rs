//! Reductions in rank order whose partial results pass from host to host.
//!
//! The ranks are cut into *spans* of consecutive numbers, each of which is added on one host. A chunk
//! has an *agent* on every host. That takes the partial result of the span before, adds the inputs of
//! its span and sends the result on. Chunks go through in *waves*, in each of which a rank is the agent
//! of at most one.
//!
//! The results come back in a block of their own, so that the next pass need not wait for them.

use std::ops::Range;

use super::descriptor::*;
use super::load::Model;
use super::ordered::sum_of;
use super::{RankView, after, input, output, peer, scratch};
use crate::Collective::{self, *};
use crate::cost::{Load, Traffic};
use crate::topology::{Cluster, Host};
use crate::{Block, Buffer, MAX_OPERANDS, Operand, Program, Step};

/// Where hosts have consecutive ranks, a partial result enters and leaves each host once.
pub static CHAIN: Descriptor = Descriptor {
    name: "chain",
    serves: &[
        (AllReduce, ANY_RANKS, blocks),
        (ReduceScatter, ANY_RANKS, blocks),
        (Reduce, ANY_RANKS, blocks),
    ],
    in_rank_order: &[AllReduce, ReduceScatter, Reduce],
    family: Family::Other,
    chosen: Chosen::ForItsOrder,
    peers: Peers::Tree,
    layout: |it| {
        let chunks = if it.collective == ReduceScatter { 1 } else { it.cluster.smallest_host() };
        Layout { chunks, blocks: 2, channels: 2, scratch: Scratch::TravellingPartial }
    },
    max_instances: None,
    merges: None,
    load,
};

struct Span {
    ranks: Range<u32>,
    host: u32,
}

/// Cuts the ranks so that the fewest bytes cross the network. An input that is added on another host
/// counts as one chunk, and a partial result as `width`. At a tie the partial result moves, which spreads
/// the traffic over more hosts.
fn spans(cluster: &Cluster, width: u32) -> Vec<Span> {
    // Every span that has been tried: its first rank, its host, and the span before it.
    let mut tried = Vec::from_iter((0..cluster.host_count()).map(|host| (0, host, None)));
    // For each host, the most chunks that a cut which ends there keeps off the network, and its last span.
    let mut best = Vec::from_iter((0..tried.len()).map(|span| (0, span)));
    let mut leader = best[0];
    for rank in 0..cluster.ranks() {
        let (host, (lead, last)) = (cluster.host_of(rank), leader);
        let own = &mut best[host as usize];
        // One input alone is no partial result.
        if rank >= 2 && lead >= own.0 + width {
            *own = (lead - width, tried.len());
            tried.push((rank, host, Some(last)));
        }
        own.0 += 1;
        leader = if own.0 >= lead { *own } else { leader };
    }
    let (mut spans, mut end, mut next) = (Vec::new(), cluster.ranks(), Some(leader.1));
    while let Some((start, host, before)) = next.map(|span| tried[span]) {
        spans.push(Span { ranks: start..end, host });
        (end, next) = (start, before);
    }
    spans.reverse();
    spans
}

fn chunk_count(collective: Collective, cluster: &Cluster) -> u32 {
    if collective == ReduceScatter { cluster.ranks() } else { cluster.smallest_host() }
}

/// The link on which results travel.
fn back(rank: u32) -> Operand {
    Operand::link(rank, 1)
}

struct Chain<'a> {
    view: RankView<'a>,
    spans: Vec<Span>,
    /// A wave has so many chunks.
    wave: u32,
}

impl Chain<'_> {
    /// Instances go on round a larger host, and so use all its NICs.
    fn agent(&self, host: u32, chunk: u32) -> u32 {
        self.view.cluster.host(host).rank_at(self.view.instance * self.wave + chunk % self.wave)
    }

    fn last_host(&self) -> u32 {
        self.spans[self.spans.len() - 1].host
    }

    /// Where the last agent puts the result of `chunk`.
    fn result(&self, chunk: u32) -> Operand {
        let RankView { collective, cluster, rank, root, .. } = self.view;
        match collective {
            ReduceScatter if chunk == rank => output(0),
            ReduceScatter => back(chunk),
            Reduce if cluster.host_of(root) != self.last_host() => {
                back(self.agent(cluster.host_of(root), chunk))
            }
            Reduce if root != rank => back(root),
            _ => output(chunk),
        }
    }

    /// All ranks take the waves, and the spans within each, in the same order. So a link never has to
    /// hold more than a partial result and an input.
    fn forward(&self) -> Block {
        let (RankView { collective, cluster, rank, .. }, mut steps) = (self.view, Vec::new());
        let chunks = chunk_count(collective, cluster);
        for first in (0..chunks).step_by(self.wave as usize) {
            // Ranks start at different chunks, so that no agent is everybody's first.
            let wave = (1..=self.wave).map(|turn| first + (rank + turn) % self.wave);
            let wave = wave.filter(|&chunk| chunk < chunks);
            for (index, span) in self.spans.iter().enumerate() {
                let agents = wave.clone().map(|chunk| (self.agent(span.host, chunk), chunk));
                if span.ranks.contains(&rank) {
                    let others = agents.clone().filter(|&(agent, _)| agent != rank);
                    steps.extend(others.map(|(to, chunk)| Step::new([input(chunk)], [peer(to)])));
                }
                if span.host == cluster.host_of(rank) {
                    let own = agents.filter(|&(agent, _)| agent == rank);
                    steps.extend(own.flat_map(|(_, chunk)| self.add(index, chunk)));
                }
            }
        }
        Block { steps }
    }

    /// The work of the agent of `chunk` for a span. Executors hold a wide partial result only in scratch.
    fn add(&self, index: usize, chunk: u32) -> Vec<Step> {
        let (ranks, is_wide) = (&self.spans[index].ranks, self.view.algorithm.partial_width() > 1);
        let agent_of = |index: usize| Some(self.agent(self.spans.get(index)?.host, chunk));
        let (before, next) = (index.checked_sub(1).and_then(agent_of), agent_of(index + 1));
        // A step takes only one message from a link.
        let parked = before.filter(|before| is_wide || ranks.contains(before));
        let held = before.map(|before| parked.map_or(peer(before), |_| scratch(0)));
        let term = |rank| (if rank == self.view.rank { input(chunk) } else { peer(rank) }, 1);
        let terms = held.map(|held| (held, ranks.start)).into_iter().chain(ranks.clone().map(term));
        let result = match next {
            Some(_) if is_wide => scratch(0),
            Some(next) => peer(next),
            None => self.result(chunk),
        };
        let receive = parked.map(|before| Step::new([peer(before)], [scratch(0)]));
        let send = next.filter(|_| is_wide).map(|next| Step::new([scratch(0)], [peer(next)]));
        receive.into_iter().chain(sum_of(terms, [result])).chain(send).collect()
    }

    /// The results of an all-reduce pass from the last host through all others, counting down.
    fn distribute(&self) -> Vec<Step> {
        let RankView { cluster, rank, .. } = self.view;
        let (host, hosts, last) = (cluster.host_of(rank), cluster.host_count(), self.last_host());
        let chunks = (0..self.wave).map(|turn| (rank + turn) % self.wave);
        let (own, others): (Vec<_>, Vec<_>) = chunks.partition(|&it| self.agent(host, it) == rank);
        let mut steps = Vec::new();
        for chunk in own {
            let next = Some((host + hosts - 1) % hosts).filter(|&next| next != last);
            let onward = next.map(|next| self.agent(next, chunk)).into_iter();
            let mut onward = Vec::from_iter(onward.chain(self.view.local_peers()).map(back));
            if host != last {
                let first = onward.drain(..onward.len().min(MAX_OPERANDS - 1));
                let from = back(self.agent(host + 1, chunk));
                steps.push(Step::new([from], first.chain([output(chunk)])));
            }
            let send = |to: &[Operand]| Step::new([output(chunk)], to.to_vec());
            steps.extend(onward.chunks(MAX_OPERANDS).map(send));
        }
        let receive = |chunk| Step::new([back(self.agent(host, chunk))], [output(chunk)]);
        steps.into_iter().chain(others.into_iter().map(receive)).collect()
    }

    /// The result of a reduce enters the root's host by its agent there, so that all its NICs share the work.
    fn deliver(&self, chunk: u32) -> Option<Step> {
        let RankView { cluster, rank, root, .. } = self.view;
        let [last, near] =
            [self.last_host(), cluster.host_of(root)].map(|host| self.agent(host, chunk));
        let from = if rank == near { last } else { near };
        let to = if rank == root { output(chunk) } else { back(root) };
        (from != rank && (rank == root || rank == near)).then(|| Step::new([back(from)], [to]))
    }

    fn backward(&self) -> Vec<Step> {
        let RankView { collective, rank, .. } = self.view;
        match collective {
            ReduceScatter => {
                let agent = Some(self.agent(self.last_host(), rank)).filter(|&it| it != rank);
                Vec::from_iter(agent.map(|agent| Step::new([back(agent)], [output(0)])))
            }
            Reduce => (0..self.wave).filter_map(|chunk| self.deliver(chunk)).collect(),
            _ => self.distribute(),
        }
    }
}

fn blocks(view: RankView) -> Vec<Block> {
    let spans = spans(view.cluster, view.algorithm.partial_width());
    let chain = Chain { view, spans, wave: view.cluster.smallest_host() };
    let mut blocks = vec![chain.forward()];
    blocks.push(after(&blocks, chain.backward()));
    blocks.retain(|block| !block.steps.is_empty());
    blocks
}

/// Has the steps that pass a partial result on take all `width` chunks of it. Until then its first
/// chunk stands for it, so that the verifier and lowering see one value.
pub fn widen(program: &mut Program, width: u32) {
    let is_scratch = |it: &Operand| it.as_local().is_some_and(|it| it.buffer == Buffer::Scratch);
    for step in program.blocks.iter_mut().flat_map(|block| &mut block.steps) {
        if step.sources.len() == 1 && step.sources.iter().chain(&step.destinations).any(is_scratch)
        {
            step.count = width;
        }
    }
}

/// What the ranks of one host send in a pass, and what they receive.
#[derive(Clone, Default)]
struct HostTraffic {
    local: f64,
    messages: [f64; 2],
    chunks: [f64; 2],
}

fn load(model: &Model) -> Load {
    let (builtin, width) = (model.builtin, model.builtin.algorithm.partial_width());
    let (cluster, collective) = (&builtin.cluster, builtin.collective);
    let (spans, wave) = (spans(cluster, width), cluster.smallest_host());
    let chunks = chunk_count(collective, cluster);
    let (each, last) = (f64::from(chunks), spans[spans.len() - 1].host);
    let mut hosts = vec![HostTraffic::default(); cluster.hosts().len()];
    let mut send = |from: u32, to: u32, messages: f64, length: u32| {
        if from == to {
            return hosts[from as usize].local += messages;
        }
        for (side, host) in [from, to].into_iter().enumerate() {
            hosts[host as usize].messages[side] += messages;
            hosts[host as usize].chunks[side] += messages * f64::from(length);
        }
    };
    // Whether some rank alone sends or receives all chunks over the network.
    let mut has_lone_rank = false;
    for span in &spans {
        let kept = each / f64::from(cluster.host(span.host).size());
        for host in span.ranks.clone().map(|rank| cluster.host_of(rank)) {
            send(host, span.host, each - if host == span.host { kept } else { 0.0 }, 1);
            has_lone_rank |= host != span.host;
        }
    }
    spans.windows(2).for_each(|pair| send(pair[0].host, pair[1].host, each, width));
    if collective == AllReduce {
        for (host, size) in (0..).zip(cluster.hosts().iter().map(Host::size)) {
            send(host, host, each * f64::from(size - 1), 1);
            if host != last {
                send((host + 1) % cluster.host_count(), host, each, 1);
            }
        }
    } else if collective == Reduce {
        let home = cluster.host_of(builtin.root);
        if home != last {
            send(last, home, each, 1);
        }
        let leaves = |&chunk: &u32| cluster.host(home).rank_at(chunk) != builtin.root;
        (0..chunks).filter(leaves).for_each(|_| send(home, home, 1.0, 1));
    } else {
        let leaves = |&chunk: &u32| cluster.host(last).rank_at(chunk % wave) != chunk;
        (0..chunks).filter(leaves).for_each(|it| send(last, cluster.host_of(it), 1.0, 1));
    }

    let most = |of: fn(&HostTraffic) -> f64| hosts.iter().map(of).fold(0.0, f64::max);
    let total = |of: fn(&HostTraffic) -> f64| hosts.iter().map(of).sum::<f64>();
    let traffic = |hops: u32, busiest: f64, messages: f64, chunks: f64| Traffic {
        hops: if messages > 0.0 { hops.into() } else { 0.0 },
        busiest,
        mean: messages / model.ranks as f64,
        length: if messages > 0.0 { chunks / messages } else { 1.0 },
    };
    let (near, agents) = (total(|it| it.local), f64::from(wave));
    // A root also collects the results.
    let busiest = most(|it| it.local) / agents * if collective == Reduce { 1.5 } else { 1.0 };
    let local = traffic(chunks.div_ceil(wave) + model.phases as u32 - 1, busiest, near, near);
    let hops = spans.len() as u32 - 1 + if model.phases > 1 { cluster.host_count() - 1 } else { 1 };
    let busiest = most(|it| it.messages[0].max(it.messages[1])) / agents;
    let mut network = traffic(hops, busiest, total(|it| it.messages[0]), total(|it| it.chunks[0]));
    if has_lone_rank {
        network.busiest = busiest.max(each / network.length);
    }
    // A host that adds twice waits within each pass for the hosts in between.
    let overlaps = spans.is_sorted_by(|a, b| a.host < b.host);
    let crossing = most(|it| it.chunks[0].max(it.chunks[1])) as u64;
    model.load(local, network, (crossing, wave.into()), overlaps)
}
