//! One rank's connections, which are made on first use and then handed to its executor.
//!
//! A thread makes them, so that a link does not wait for its receiver to make the matching call.
//! It lasts as long as the rank, and has the rank's CUDA context current: a vendor's plugin may keep
//! an endpoint for each thread that connects, and allocate GPU memory for it.

use std::any::Any;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxccl_plan::Link;
use oxccl_plan::topology::{PortGraph, PortPair, Relays};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::choice::{self, Nearest};
use super::demand::{self, Demand};
use super::link::{Abandoned, LinkConfig, Listener, Sender, SetupMessage};
use super::net::{Nic, NicPair, Pending, RecvComm, SendComm};
use super::path::LinkId;
use super::relay::{Chain, Relaying, Traffic};
use crate::base::error::{OrSystem, Result, catch};
use crate::base::log;
use crate::base::settings::Settings;
use crate::control::{self, Mailbox, Peers, Topic};

/// How long a link has to connect and carry its proof, unless `OXCCL_TIMEOUT` is less.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Nets give nothing to sleep on, so the thread polls: often at first, and then less.
const PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_micros(50)..=Duration::from_millis(10);
/// A plugin may take a port for each link that it is accepting.
pub const MAX_LISTENERS: usize = 4;

/// Makes a rank's CUDA context current on the calling thread, until the result is dropped.
pub type EnterContext = Box<dyn FnOnce() -> Result<Box<dyn Any>> + Send>;

/// What the network needs of a rank on a GPU.
pub struct Gpu<'a> {
    pub enter: EnterContext,
    pub nearest: Nearest<'a>,
}

pub enum End {
    Send(Box<dyn SendComm>),
    Recv(Box<dyn RecvComm>),
}

/// One end of a link that has carried its proof.
pub struct Connected {
    pub link: Link,
    pub end: End,
    /// This end's. After a fallback it is not one of [`Network::nics`], and takes only host memory.
    pub nic: Nic,
    /// The rank whose own NIC that is. Any other GPU may be too far from it for GPUDirect.
    pub owner: Option<u32>,
    /// "the link from rank 0 to rank 1 over IB (mlx5_0)", for errors.
    pub name: String,
    pub(super) is_vendors: bool,
}

#[derive(Serialize, Deserialize)]
struct LinkMail {
    channel: u32,
    message: SetupMessage,
}

impl Topic for LinkMail {
    const NAME: &'static str = "network link";
}

fn post(mailbox: &Mailbox, link: Link, message: SetupMessage) {
    mailbox.post(link.peer, &LinkMail { channel: link.channel, message });
}

type Deliver = Box<dyn Fn(Connected) -> Result<()> + Send>;

enum Event {
    Mail(Link, SetupMessage),
    Divert(u32, Deliver),
    Relay(Chain),
    Close,
}

/// The ends that it has delivered are dropped before it is.
pub struct Network {
    config: Arc<LinkConfig>,
    mailbox: Mailbox,
    asked_for: Mutex<HashSet<Link>>,
    relays: Option<Relays>,
    /// It is there for as long as the rank may have to relay for others.
    relayed: Mutex<Option<Arc<Traffic>>>,
    events: mpsc::Sender<Event>,
    thread: Option<JoinHandle<()>>,
}

impl Network {
    /// Collective: agrees on the nets to use, and on the graph of each one's ports.
    ///
    /// `deliver` gets the ends that this rank asks for and those that peers open towards it,
    /// on a thread of the network's; its error fails the communicator.
    pub fn open(
        peers: &mut Peers,
        settings: &Settings,
        gpu: Option<Gpu>,
        deliver: impl Fn(Connected) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let timeout = settings.timeout.map_or(TIMEOUT, |timeout| timeout.min(TIMEOUT));
        let (context, nearest) = gpu.map(|gpu| (gpu.enter, gpu.nearest)).unzip();
        let (paths, _) = choice::agree(peers, settings, nearest, timeout)?;
        let config =
            Arc::new(LinkConfig { rank: peers.rank(), key: peers.link_key(), paths, timeout });
        tracing::info!("rank {} reaches other hosts through {}", config.rank, config.paths[0]);
        let (mailbox, (events, inbox)) = (peers.mailbox(), mpsc::channel());
        let relays = Relays::new(&config.paths[0].graph);
        let may_relay = relays.as_ref().is_some_and(|relays| relays.may_relay(config.rank));
        let traffic = Traffic::new(may_relay, settings.timeout);
        let relaying = Relaying::new(config.rank, mailbox.clone(), traffic.clone());
        let connecting =
            Connecting::new(config.clone(), mailbox.clone(), relaying, Box::new(deliver));
        let (report, started) = mpsc::sync_channel(1);
        let run = move || connecting.run(context, &report, &inbox);
        let thread = control::spawn("oxccl-connect", run);
        let thread = Some(thread.or_cannot("start a thread to connect network links")?);
        let (asked_for, relayed) = (Mutex::default(), may_relay.then_some(traffic).into());
        let network = Self { config, mailbox, asked_for, relays, relayed, events, thread };
        started.recv().expect("the thread reports before it can end")?;

        let (mailbox, events) = (network.mailbox.clone(), network.events.clone());
        network.mailbox.subscribe(move |peer, LinkMail { channel, message }| {
            let link = Link { peer, channel };
            match message {
                // The control thread answers, so that a net that never returns does not pass for a stop.
                SetupMessage::Probe => post(&mailbox, link, SetupMessage::Running),
                // The thread ends only when it is closed.
                message => drop(events.send(Event::Mail(link, message))),
            }
        });
        Ok(network)
    }

    /// The net that links try first. The same on all ranks.
    pub fn name(&self) -> &str {
        self.config.paths[0].net.name()
    }

    /// The ports of that net.
    pub fn graph(&self) -> &Arc<PortGraph> {
        &self.config.paths[0].graph
    }

    /// Has links take these ports of [`Self::graph`]. It comes before any rank asks for one of them.
    pub fn pin(&self, pins: impl IntoIterator<Item = (LinkId, PortPair)>) {
        self.config.paths[0].pin(pins);
    }

    /// This rank's own NICs of that net.
    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.config.paths[0].nics()
    }

    /// The rank through whose NIC of that net a link from this rank leaves.
    pub fn exit_of(&self, link: Link) -> Option<u32> {
        self.config.paths[0].exit_of(link)
    }

    /// Gives the ends of one `channel` to another `deliver`. It comes before any rank asks for one.
    pub fn divert(&self, channel: u32, deliver: impl Fn(Connected) -> Result<()> + Send + 'static) {
        // The thread ends only when it is closed.
        let _ = self.events.send(Event::Divert(channel, Box::new(deliver)));
    }

    /// Starts to connect a link from this rank, unless that has been done. It does not block.
    /// None of its messages is longer than `message_bytes`.
    pub fn connect(&self, link: Link, message_bytes: usize) {
        if !self.asked_for.lock().insert(link) {
            return;
        }
        let (Link { peer, channel }, rank) = (link, self.config.rank);
        let relays =
            Vec::from_iter(self.relays.iter().flat_map(|it| it.between(rank, peer, channel)));
        if relays.is_empty() {
            return post(&self.mailbox, link, SetupMessage::Want(None));
        }
        tracing::debug!("ranks {relays:?} relay channel {channel} from rank {rank} to rank {peer}");
        let ranks = [rank].into_iter().chain(relays).chain([peer]).collect();
        // The thread ends only when it is closed.
        let _ = self.events.send(Event::Relay(Chain { ranks, channel, message_bytes }));
    }

    /// What this rank passes on, if other ranks may need it to.
    pub fn relayed(&self) -> Option<Arc<Traffic>> {
        self.relayed.lock().clone()
    }

    /// Says that no rank needs that any more.
    pub fn stop_relaying(&self) {
        *self.relayed.lock() = None;
    }
}

impl Drop for Network {
    /// Nothing is delivered afterwards.
    fn drop(&mut self) {
        self.relayed.get_mut().take().inspect(|traffic| traffic.await_quiet());
        let _ = self.events.send(Event::Close);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// What the network's thread works on.
struct Connecting {
    config: Arc<LinkConfig>,
    mailbox: Mailbox,
    deliver: Deliver,
    diverted: HashMap<u32, Deliver>,
    /// The links that wait for a place among the listeners.
    wanted: VecDeque<Link>,
    listeners: HashMap<Link, Listener>,
    senders: HashMap<Link, Sender>,
    demands: HashMap<Link, Demand>,
    /// The counts of messages that senders have announced, until their rooms are posted.
    announced: HashMap<Link, u64>,
    abandoned: Abandoned,
    relaying: Relaying,
}

impl Connecting {
    fn new(
        config: Arc<LinkConfig>,
        mailbox: Mailbox,
        relaying: Relaying,
        deliver: Deliver,
    ) -> Self {
        let (diverted, wanted, listeners, senders, demands, announced, abandoned) =
            Default::default();
        Self {
            config,
            mailbox,
            deliver,
            diverted,
            wanted,
            listeners,
            senders,
            demands,
            announced,
            abandoned,
            relaying,
        }
    }

    fn run(
        mut self,
        context: Option<EnterContext>,
        report: &mpsc::SyncSender<Result<()>>,
        inbox: &mpsc::Receiver<Event>,
    ) {
        let entered = context.map(|enter| enter()).transpose();
        let _endpoints =
            matches!(entered, Ok(Some(_))).then(|| log::scoped(|| self.open_endpoints()));
        let _ = report.send(entered.as_ref().map(drop).map_err(Clone::clone));
        if let Err(error) = log::scoped(|| catch(|| self.serve(inbox))) {
            self.mailbox.fail(error);
            (self.listeners, self.senders) = Default::default();
            while let Ok(Event::Mail(..) | Event::Divert(..) | Event::Relay(_)) = inbox.recv() {}
        }
        // The links that are half made close while the context is current.
        drop(self);
    }

    /// Has a vendor's plugin make this thread's endpoints now, by listeners that nobody is told of.
    /// Later, its calls of the driver could block behind a `cudaFree` that waits for a kernel that
    /// waits for the link. A failure shows when a link is made.
    fn open_endpoints(&self) -> Vec<Pending<dyn RecvComm>> {
        let (path, link) = (&self.config.paths[0], Link { peer: self.config.rank, channel: 0 });
        let listen = |own| Some(path.net.listen(NicPair { own, peer: own }, link).ok()?.1);
        let nics = path.net.is_vendors().then(|| path.own().chain(path.borrowed()));
        nics.into_iter().flatten().filter_map(listen).collect()
    }

    fn serve(&mut self, inbox: &mpsc::Receiver<Event>) -> Result<()> {
        let mut last_activity = Instant::now();
        loop {
            let pause = (last_activity.elapsed() / 8).clamp(*PAUSES.start(), *PAUSES.end());
            let first = match inbox.recv_timeout(if self.is_done() { Duration::MAX } else { pause })
            {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                first => first.ok(),
            };
            for event in first.into_iter().chain(inbox.try_iter()) {
                match event {
                    Event::Mail(link, message) => self.read(link, message)?,
                    Event::Divert(channel, deliver) => drop(self.diverted.insert(channel, deliver)),
                    Event::Relay(chain) => self.relay(chain, None),
                    Event::Close => return Ok(()),
                }
                last_activity = Instant::now();
            }
            let wanted = self.wanted.len();
            self.advance()?;
            if self.relaying.advance()? || self.wanted.len() < wanted {
                last_activity = Instant::now();
            }
        }
    }

    fn is_done(&self) -> bool {
        self.wanted.is_empty()
            && self.listeners.is_empty()
            && self.senders.is_empty()
            && self.announced.is_empty()
            && self.relaying.is_idle()
    }

    /// Asks for this rank's hop of a chain. `hop` brings the messages, unless they start here.
    fn relay(&mut self, chain: Chain, hop: Option<Link>) {
        if let Some(next) = self.relaying.join(&chain, hop) {
            post(&self.mailbox, next, SetupMessage::Want(Some(chain)));
        }
    }

    fn read(&mut self, link: Link, message: SetupMessage) -> Result<()> {
        match message {
            SetupMessage::Want(chain) => {
                self.wanted.push_back(link);
                chain.into_iter().for_each(|chain| self.relay(chain, Some(link)));
            }
            SetupMessage::Offer(offer) => {
                if let Some(earlier) = self.senders.insert(link, Sender::new(link, offer)) {
                    earlier.give_up(&self.config, &mut self.abandoned);
                }
            }
            SetupMessage::Failed { path, cause } => {
                if let Some(listener) = self.listeners.get_mut(&link) {
                    listener.give_up(&self.config, path, &cause, &mut self.abandoned)?;
                }
            }
            SetupMessage::Probe => {}
            SetupMessage::Running => {
                self.listeners.get_mut(&link).into_iter().for_each(Listener::note_running);
            }
            SetupMessage::Proved => {
                if let Some(sender) = self.senders.get_mut(&link) {
                    sender.confirm();
                }
            }
            SetupMessage::Announce(messages) => drop(self.announced.insert(link, messages)),
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        let Self {
            config, mailbox, wanted, listeners, senders, demands, announced, abandoned, ..
        } = self;
        announced.retain(|link, count| demands.get(link).is_some_and(|it| !it.meet(*count)));
        let places = wanted.len().min(MAX_LISTENERS - listeners.len());
        listeners.extend(wanted.drain(..places).map(|link| (link, Listener::new(link, config))));
        let mut ready =
            advance_each(listeners, mailbox, |it, post| it.advance(config, post, abandoned))?;
        ready.extend(advance_each(senders, mailbox, |it, post| it.advance(config, post))?);
        ready.into_iter().try_for_each(|connected| self.hand_over(connected))
    }

    fn hand_over(&mut self, mut connected: Connected) -> Result<()> {
        let link = connected.link;
        connected.end = match connected.end {
            end if !connected.is_vendors => end,
            End::Send(comm) => {
                let mailbox = self.mailbox.clone();
                let tell = move |messages| post(&mailbox, link, SetupMessage::Announce(messages));
                End::Send(Box::new(demand::Sender::new(comm, tell)))
            }
            End::Recv(comm) => {
                let (receiver, demand) = demand::Receiver::new(comm);
                self.demands.insert(link, demand);
                End::Recv(Box::new(receiver))
            }
        };
        let Some(connected) = self.relaying.take(connected)? else { return Ok(()) };
        self.diverted.get(&connected.link.channel).unwrap_or(&self.deliver)(connected)
    }
}

/// Gives and forgets the ends that are ready.
fn advance_each<Side>(
    sides: &mut HashMap<Link, Side>,
    mailbox: &Mailbox,
    mut advance: impl FnMut(&mut Side, &dyn Fn(SetupMessage)) -> Result<Option<Connected>>,
) -> Result<Vec<Connected>> {
    let mut ready = Vec::new();
    for (&link, side) in sides.iter_mut() {
        ready.extend(advance(side, &|message| post(mailbox, link, message))?);
    }
    for connected in &ready {
        sides.remove(&connected.link);
    }
    Ok(ready)
}
