//! Links between hosts that have no direct path.
//!
//! Such a link is a chain of ordinary ones, its *hops*. The network's thread of each rank in between
//! passes the messages on, whether or not that rank makes a call. The executors at the two ends see one link.

mod ends;
mod forward;
mod traffic;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use oxccl_plan::Link;
use serde::{Deserialize, Serialize};

use self::forward::Forward;
pub use self::traffic::Traffic;
use super::network::{Connected, End};
use crate::base::error::{Code, Error, Result};
use crate::control::Mailbox;

/// Hops have channels from here up, which no executor uses.
const FIRST_HOP_CHANNEL: u32 = 1 << 30;

/// A link that is relayed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chain {
    /// Its sender, its relays and its receiver.
    pub ranks: Vec<u32>,
    pub channel: u32,
    /// The length of its longest message.
    pub message_bytes: usize,
}

impl Chain {
    fn sender(&self) -> u32 {
        self.ranks[0]
    }

    fn receiver(&self) -> u32 {
        self.ranks[self.ranks.len() - 1]
    }

    /// Fails if a relay has gone.
    fn check(&self, mailbox: &Mailbox) -> Result<()> {
        let relays = &self.ranks[1..self.ranks.len() - 1];
        let Some(relay) = relays.iter().find(|&&relay| mailbox.has_gone(relay)) else {
            return Ok(());
        };
        let (from, to) = (self.sender(), self.receiver());
        let what = format!("rank {relay} has left, and it relays from rank {from} to rank {to}");
        Err(Error::new(Code::Remote, what))
    }
}

/// One rank's share of the relayed links.
pub struct Relaying {
    rank: u32,
    mailbox: Mailbox,
    /// The hops to this rank, and those from it, until they are connected.
    incoming: HashMap<Link, Chain>,
    outgoing: HashMap<Link, Chain>,
    hops: u32,
    forwards: HashMap<Chain, Forward>,
    traffic: Arc<Traffic>,
}

impl Relaying {
    pub fn new(rank: u32, mailbox: Mailbox, traffic: Arc<Traffic>) -> Self {
        let (incoming, outgoing, forwards) = Default::default();
        Self { rank, mailbox, incoming, outgoing, hops: 0, forwards, traffic }
    }

    /// Notes the `hop` that brings a chain's messages, unless this rank sends them. Gives the hop that
    /// takes them on, unless this rank receives them.
    pub fn join(&mut self, chain: &Chain, hop: Option<Link>) -> Option<Link> {
        self.incoming.extend(hop.map(|hop| (hop, chain.clone())));
        let &peer = chain.ranks.iter().skip_while(|&&rank| rank != self.rank).nth(1)?;
        let next = Link { peer, channel: FIRST_HOP_CHANNEL + self.hops };
        self.hops += 1;
        self.outgoing.insert(next, chain.clone());
        Some(next)
    }

    /// Keeps the end of a hop that this rank relays. Gives any other, as an end of its whole link.
    pub fn take(&mut self, connected: Connected) -> Result<Option<Connected>> {
        let chain = match connected.end {
            End::Send(_) => self.outgoing.remove(&connected.link),
            End::Recv(_) => self.incoming.remove(&connected.link),
        };
        let Some(chain) = chain else { return Ok(Some(connected)) };
        let (from, to, channel) = (chain.sender(), chain.receiver(), chain.channel);
        let name = format!("{}, which relays from rank {from} to rank {to},", connected.name);
        let (peer, end) = match connected.end {
            End::Send(comm) if self.rank == from => (to, End::Send(ends::sender(comm))),
            End::Recv(comm) if self.rank == to => {
                (from, End::Recv(ends::receiver(comm, chain, self.mailbox.clone())))
            }
            End::Send(comm) => {
                return self.forward(chain)?.send_to(ends::sender(comm), name).map(|()| None);
            }
            End::Recv(comm) => return self.forward(chain)?.receive_from(comm, name).map(|()| None),
        };
        Ok(Some(Connected { link: Link { peer, channel }, end, name, ..connected }))
    }

    fn forward(&mut self, chain: Chain) -> Result<&mut Forward> {
        self.traffic.note_move();
        let bytes = chain.message_bytes;
        Ok(match self.forwards.entry(chain) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Forward::new(bytes)?),
        })
    }

    /// The chains whose next relay this rank has yet to reach.
    fn awaited(&self) -> impl Iterator<Item = &Chain> {
        self.outgoing.iter().filter(|(hop, chain)| hop.peer != chain.receiver()).map(|it| it.1)
    }

    pub fn is_idle(&self) -> bool {
        self.awaited().next().is_none() && self.forwards.is_empty()
    }

    /// Says whether any message has moved.
    pub fn advance(&mut self) -> Result<bool> {
        self.awaited().try_for_each(|chain| chain.check(&self.mailbox))?;
        let mut moved = false;
        for forward in self.forwards.values_mut() {
            moved |= forward.advance()?;
        }
        if moved {
            self.traffic.note_move();
        } else if self.traffic.is_watched() && self.forwards.values().any(Forward::holds_message) {
            self.traffic.note_held();
        }
        Ok(moved)
    }
}
