//! Connects links between given ports as a communicator does, but outlives those that fail.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::mpsc;
use std::time::Duration;

use oxccl_plan::Link;
use oxccl_plan::topology::PortPair;
use serde::{Deserialize, Serialize};

use crate::base::error::Result;
use crate::control::{Peers, Topic};
use crate::transport::link::{Abandoned, LinkConfig, Listener, Sender, SetupMessage};
use crate::transport::network::{End, MAX_LISTENERS};
use crate::transport::path::{CHANNEL_PERIOD, Path};

/// Each link has a channel of its own, from above those that share their ports.
const FIRST_CHANNEL: u32 = 16 * CHANNEL_PERIOD;
const PAUSE: Duration = Duration::from_micros(500);

#[derive(Serialize, Deserialize)]
struct CheckMail {
    channel: u32,
    /// With none, the receiver has given up.
    message: Option<SetupMessage>,
}

impl Topic for CheckMail {
    const NAME: &'static str = "checked link";
}

/// The links of one round.
#[derive(Default)]
pub struct Connected {
    /// This rank's ends of the links that work.
    pub ends: Vec<(PortPair, End)>,
    /// The links of all ranks that do not, with the reasons.
    pub broken: BTreeMap<PortPair, String>,
    own: Vec<Link>,
}

pub struct Connector<'a> {
    pub peers: &'a mut Peers,
    config: LinkConfig,
    /// The rank that drives each port. A host's ranks take turns.
    drivers: Vec<u32>,
    /// It also carries the failure of the job.
    inbox: mpsc::Receiver<Result<(Link, Option<SetupMessage>)>>,
    next_channel: u32,
    abandoned: Abandoned,
    /// Closing an end that has failed could shut a plugin's other links.
    failed: Vec<End>,
}

impl<'a> Connector<'a> {
    pub fn new(peers: &'a mut Peers, path: Path, timeout: Duration) -> Self {
        let graph = &path.graph;
        let drivers = (0..).zip(graph.ports()).map(|(index, port)| {
            let ranks = graph.cluster().host(port.host).ranks().iter().copied();
            let able: Vec<_> = ranks.filter(|&rank| graph.nics_of(rank).contains(&index)).collect();
            able[index as usize % able.len()]
        });
        let (drivers, (mail, inbox)) = (drivers.collect(), mpsc::channel());
        let failures = mail.clone();
        peers.mailbox().on_failure(move |error| drop(failures.send(Err(error))));
        peers.mailbox().subscribe(move |peer, CheckMail { channel, message }| {
            drop(mail.send(Ok((Link { peer, channel }, message))));
        });
        let config =
            LinkConfig { rank: peers.rank(), key: peers.link_key(), paths: vec![path], timeout };
        let (abandoned, failed) = Default::default();
        Self { peers, config, drivers, inbox, next_channel: FIRST_CHANNEL, abandoned, failed }
    }

    pub fn timeout(&self) -> Duration {
        self.config.timeout
    }

    /// Collective.
    pub fn connect(&mut self, links: &[PortPair]) -> Result<Connected> {
        let (mut connected, mut open, mut wanted) =
            (Connected::default(), HashMap::new(), VecDeque::new());
        for (channel, &ports) in (self.next_channel..).zip(links) {
            let [from, to] = [ports.from, ports.to].map(|port| self.drivers[port as usize]);
            if to == self.config.rank {
                self.config.paths[0].pin([((from, to, channel), ports)]);
                wanted.push_back(Link { peer: from, channel });
                open.insert(Link { peer: from, channel }, ports);
            } else if from == self.config.rank {
                open.insert(Link { peer: to, channel }, ports);
            }
        }
        self.next_channel += links.len() as u32;
        connected.own = open.keys().copied().collect();
        let mut broken = Vec::new();
        for (ports, outcome) in self.settle(open, wanted)? {
            match outcome {
                Ok(end) => connected.ends.push((ports, end)),
                Err(cause) => broken.push((ports, cause)),
            }
        }
        connected.broken = self.peers.all_gather(&broken)?.into_iter().flatten().collect();
        let is_broken = |(ports, _): &mut (_, _)| connected.broken.contains_key(ports);
        self.failed.extend(connected.ends.extract_if(.., is_broken).map(|(_, end)| end));
        Ok(connected)
    }

    /// All ranks are done with these links.
    pub fn close(&mut self, Connected { ends, broken, own }: Connected) {
        let failed = ends.into_iter().filter(|(ports, _)| broken.contains_key(ports));
        self.failed.extend(failed.map(|(_, end)| end));
        own.into_iter().for_each(|link| self.config.paths[0].net.forget(link));
    }

    /// Gives this rank's end of each `open` link, or why it failed unless the peer says so. This rank
    /// receives on those that are `wanted`.
    fn settle(
        &mut self,
        mut open: HashMap<Link, PortPair>,
        mut wanted: VecDeque<Link>,
    ) -> Result<Vec<(PortPair, Result<End, String>)>> {
        let Self { peers, config, inbox, abandoned, .. } = self;
        let mailbox = peers.mailbox();
        let post = |link: Link, message| {
            mailbox.post(link.peer, &CheckMail { channel: link.channel, message })
        };
        let is_tcp = config.paths[0].net.name() == crate::transport::tcp::NAME;
        let (mut listeners, mut senders) = (HashMap::new(), HashMap::<_, Sender>::new());
        let mut settled = Vec::new();
        while !open.is_empty() {
            let places = if is_tcp {
                wanted.len()
            } else {
                wanted.len().min(MAX_LISTENERS - listeners.len())
            };
            listeners.extend(wanted.drain(..places).map(|it| (it, Listener::new(it, config))));
            let mut ended = Vec::new();
            for mail in inbox.recv_timeout(PAUSE).into_iter().chain(inbox.try_iter()) {
                let (link, message) = mail?;
                match (message, listeners.get_mut(&link)) {
                    (None, _) => {
                        senders
                            .remove(&link)
                            .into_iter()
                            .for_each(|it| it.give_up(config, abandoned));
                        open.remove(&link);
                    }
                    (Some(SetupMessage::Offer(offer)), _) => {
                        drop(senders.insert(link, Sender::new(link, offer)))
                    }
                    (Some(SetupMessage::Proved), _) => {
                        senders.get_mut(&link).into_iter().for_each(Sender::confirm)
                    }
                    (Some(SetupMessage::Probe), _) => post(link, Some(SetupMessage::Running)),
                    (Some(SetupMessage::Running), Some(listener)) => listener.note_running(),
                    (Some(SetupMessage::Failed { cause, .. }), Some(_)) => {
                        ended.push((link, Err(cause)))
                    }
                    _ => {}
                }
            }
            for (&link, listener) in &mut listeners {
                let outcome = listener.try_path(config, &|message| post(link, Some(message)));
                ended.extend(outcome.map_err(|it| it.to_string()).transpose().map(|it| (link, it)));
            }
            for (&link, sender) in &mut senders {
                let outcome = sender.advance(config, &|message| post(link, Some(message)));
                ended.extend(outcome.map_err(|it| it.to_string()).transpose().map(|it| (link, it)));
            }
            for (link, outcome) in ended {
                senders.remove(&link);
                if let Some(mut listener) = listeners.remove(&link).filter(|_| outcome.is_err()) {
                    listener.abandon(config, abandoned);
                    post(link, None);
                }
                settled.extend(open.remove(&link).map(|ports| (ports, outcome.map(|it| it.end))));
            }
        }
        Ok(settled)
    }
}
