//! A net with the graph of its ports, which says what NICs each link takes.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use oxccl_plan::topology::{PortGraph, PortPair};
use oxccl_plan::{Link, MAX_CHANNELS, Protocol};
use parking_lot::Mutex;

use super::net::{Net, Nic, NicPair};

/// The protocols of one channel have numbers that are this far apart, and take the same ports.
pub const CHANNEL_PERIOD: u32 = 1 << 16;
const _: () = assert!(MAX_CHANNELS < CHANNEL_PERIOD);

/// A sender, a receiver and a channel.
pub type LinkId = (u32, u32, u32);

pub struct Path {
    pub net: Arc<dyn Net>,
    pub graph: Arc<PortGraph>,
    rank: u32,
    /// The ports that a plan has chosen for links to this rank.
    pins: Mutex<HashMap<Link, PortPair>>,
}

impl Path {
    pub fn new(net: Arc<dyn Net>, graph: PortGraph, rank: u32) -> Self {
        Self { net, graph: graph.into(), rank, pins: Mutex::default() }
    }

    /// The numbers of this rank's own NICs.
    pub fn own(&self) -> impl Iterator<Item = usize> {
        self.graph.ports_of(self.rank).iter().filter_map(|&port| self.number(self.rank, port))
    }

    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.own().map(|number| &self.net.nics()[number])
    }

    /// The numbers of the other NICs that its links take.
    pub fn borrowed(&self) -> impl Iterator<Item = usize> {
        let ports = (!self.graph.is_complete()).then(|| self.graph.borrowed(self.rank));
        ports.into_iter().flatten().filter_map(|port| self.number(self.rank, port))
    }

    /// A NIC, and the rank whose own it is.
    pub fn nic(&self, number: usize) -> (Nic, Option<u32>) {
        let port = self.graph.nics_of(self.rank)[number];
        (self.net.nics()[number].clone(), self.graph.owner(self.rank, port))
    }

    /// The rank through whose NIC a link from this rank leaves.
    pub fn exit_of(&self, link: Link) -> Option<u32> {
        let ports = self.graph.pair(self.rank, link.peer, channel_of(link))?;
        self.graph.owner(self.rank, ports.from)
    }

    pub fn pin(&self, pins: impl IntoIterator<Item = (LinkId, PortPair)>) {
        let own = pins.into_iter().filter(|((_, receiver, _), _)| *receiver == self.rank);
        self.pins.lock().extend(own.map(|((peer, _, channel), it)| (Link { peer, channel }, it)));
    }

    /// The NICs of a link to this rank, unless no ports are known to reach each other.
    pub fn nics_from(&self, link: Link) -> Option<NicPair> {
        let channel = channel_of(link);
        let pinned = self.pins.lock().get(&Link { channel, ..link }).copied();
        let ports = pinned.or_else(|| self.graph.pair(link.peer, self.rank, channel))?;
        Some(NicPair {
            own: self.number(self.rank, ports.to)?,
            peer: self.number(link.peer, ports.from)?,
        })
    }

    fn number(&self, rank: u32, port: u32) -> Option<usize> {
        self.graph.nics_of(rank).iter().position(|&other| other == port)
    }
}

/// The channel of a link, whatever its protocol.
fn channel_of(link: Link) -> u32 {
    let is_lane = link.channel / CHANNEL_PERIOD <= Protocol::ALL.len() as u32;
    if is_lane { link.channel % CHANNEL_PERIOD } else { link.channel }
}

impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nics: Vec<_> = self.nics().map(|nic| nic.name.as_str()).collect();
        write!(formatter, "{} ({})", self.net.name(), nics.join(", "))
    }
}
