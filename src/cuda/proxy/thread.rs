//! The thread that serves a rank's network links while it has kernels in flight, and else sleeps.
//!
//! It makes no call of the driver. One could block behind a `cudaFree` that waits for the very
//! kernel that waits for the proxy.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_plan::Link;

use super::backlog::Backlog;
use super::ends::{Receiver, Sender, ring};
use super::fifo::ProxyFifo;
use super::pool::Pool;
use crate::base::error::{OrSystem, Result, catch, fail};
use crate::base::log;
use crate::base::transfer::Direction;
use crate::control;
use crate::cuda::driver::device::Device;
use crate::cuda::signals::Signals;
use crate::topology::run_on_node;
use crate::transport::{Connected, End};

/// Neither a kernel nor a net can wake a thread. So with work in flight it polls for this long after
/// the last message, and then naps for a small part of the time that has passed.
const POLLING: Duration = Duration::from_millis(1);
const WAIT_PER_NAP: u32 = 32;
const LONGEST_NAP: Duration = Duration::from_millis(1);
const ROUNDS_PER_THOROUGH_ONE: u64 = 16;

enum Event {
    Fifo(Direction, Link, ProxyFifo),
    Connected(Connected),
    Close,
}

pub struct Proxy {
    signals: Arc<Signals>,
    events: mpsc::Sender<Event>,
    pub backlog: Arc<Backlog>,
    pool_slots: u32,
    /// The thread takes this when it starts.
    inbox: Option<mpsc::Receiver<Event>>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    pub fn new(signals: Arc<Signals>, pool_slots: u32) -> Self {
        let (events, inbox) = mpsc::channel();
        let backlog = Backlog::new(signals.clone());
        Self { signals, events, backlog, pool_slots, inbox: Some(inbox), thread: None }
    }

    /// Takes the connections that the network makes.
    pub fn delivery(&self) -> impl Fn(Connected) -> Result<()> + Send + Sync + use<> {
        let (events, signals) = (self.events.clone(), self.signals.clone());
        move |connected| {
            // The thread ends only when it is closed.
            let _ = events.send(Event::Connected(connected));
            signals.wake_proxy();
            Ok(())
        }
    }

    /// A vendor's plugin may expect the thread to have the `device` current, and to be free to use it.
    /// The thread keeps to the cores of the GPU's `numa_node`, where its buffers are.
    pub fn start(&mut self, device: Device, numa_node: Option<u32>) -> Result<()> {
        let inbox = self.inbox.take().expect("a proxy starts once");
        let (signals, backlog) = (self.signals.clone(), self.backlog.clone());
        let pool_slots = self.pool_slots;
        let (report, started) = mpsc::sync_channel(1);
        let thread = control::spawn("oxccl-proxy", move || {
            signals.set_proxy(thread::current());
            numa_node.into_iter().for_each(run_on_node);
            let entered = device.enter();
            let _ = report.send(entered.as_ref().map(drop).map_err(Clone::clone));
            // Both hold connections, which close while the context is still current.
            let (inbox, mut links) = (inbox, Links::new(pool_slots));
            let served = log::scoped(|| catch(|| links.serve(&inbox, &signals, &backlog)));
            let Err(error) = served else { return };
            // After an abort, links are expected to break.
            if !signals.is_halted() {
                signals.fail(error);
            }
            backlog.clear(u64::MAX);
            // Closing the other links now would give their peers a false cause.
            while let Ok(Event::Fifo(..) | Event::Connected(_)) = inbox.recv() {}
        });
        self.thread = Some(thread.or_cannot("start the proxy thread")?);
        started.recv().expect("the thread reports before it can end")
    }

    pub fn serve(&self, direction: Direction, link: Link, fifo: ProxyFifo) {
        // The thread ends only when it is closed. The launch that needs the FIFO wakes it.
        let _ = self.events.send(Event::Fifo(direction, link, fifo));
    }
}

impl Drop for Proxy {
    /// Closes the connections, and with that lets go of the links' memory.
    fn drop(&mut self) {
        let _ = self.events.send(Event::Close);
        self.signals.wake_proxy();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Links {
    /// The ends are in the order of their turns.
    senders: Vec<Sender>,
    receivers: Vec<Receiver>,
    send_pools: Vec<Pool>,
    receive_pool: Pool,
    /// Either half of an end may come first.
    fifos: HashMap<(Direction, Link), ProxyFifo>,
    connections: HashMap<(Direction, Link), Connected>,
}

impl Links {
    fn new(pool_slots: u32) -> Self {
        let (senders, receivers, fifos, connections) = Default::default();
        let (send_pools, receive_pool) = (vec![Pool::new(pool_slots)], Pool::new(pool_slots));
        Self { senders, receivers, send_pools, receive_pool, fifos, connections }
    }

    fn serve(
        &mut self,
        inbox: &mpsc::Receiver<Event>,
        signals: &Signals,
        backlog: &Backlog,
    ) -> Result<()> {
        let mut last_move = Instant::now();
        for round in 0.. {
            // This is read first, so that this round sees all that those launches have handed over.
            let finished = signals.finished();
            let mut moved = false;
            loop {
                match inbox.try_recv() {
                    Ok(Event::Fifo(direction, link, fifo)) => {
                        self.fifos.insert((direction, link), fifo);
                        self.join((direction, link))?;
                    }
                    Ok(Event::Connected(connected)) => {
                        let sends = matches!(connected.end, End::Send(_));
                        let key = (
                            if sends { Direction::Send } else { Direction::Receive },
                            connected.link,
                        );
                        self.connections.insert(key, connected);
                        self.join(key)?;
                    }
                    Err(TryRecvError::Empty) => break,
                    Ok(Event::Close) | Err(TryRecvError::Disconnected) => return Ok(()),
                }
                moved = true;
            }
            moved |= self.advance(round % ROUNDS_PER_THOROUGH_ONE == 0)?;

            let is_awaited = backlog.is_awaited();
            let behind = self.senders.iter().find_map(|sender| sender.backlog(is_awaited));
            if is_awaited && behind.is_none() {
                backlog.clear(finished);
            }
            let is_last = finished >= signals.announced();
            if moved {
                last_move = Instant::now();
            } else if is_last && behind.is_none() {
                signals.spread_fault();
                thread::park();
                last_move = Instant::now();
            } else {
                // While there are kernels, they time their own waits.
                pause(last_move.elapsed(), behind.filter(|_| is_last), signals)?;
            }
        }
        Ok(())
    }

    /// Says whether anything moved.
    fn advance(&mut self, is_thorough: bool) -> Result<bool> {
        let mut moved = false;
        // A kernel asks for all its links at about once. This order keeps a round that sees only some
        // of that from giving the slots to those whose turn is last.
        for sender in self.senders.iter_mut().rev() {
            moved |= sender.advance(&mut self.send_pools[sender.pool()])?;
        }
        for sender in &mut self.senders {
            moved |= sender.take_slots(&mut self.send_pools[sender.pool()])?;
        }
        for receiver in self.receivers.iter_mut().rev() {
            moved |= receiver.advance(&mut self.receive_pool, is_thorough)?;
        }
        for receiver in &mut self.receivers {
            moved |= receiver.take_slots(&mut self.receive_pool);
        }
        Ok(moved)
    }

    /// Starts to serve an end if both of its halves are there.
    fn join(&mut self, key: (Direction, Link)) -> Result<()> {
        let has_fifo = self.fifos.contains_key(&key);
        let Some(Connected { end, nic, owner, name, .. }) =
            has_fifo.then(|| self.connections.remove(&key)).flatten()
        else {
            return Ok(());
        };
        let fifo = self.fifos.remove(&key).expect("the FIFO was just seen");
        let (turn, nic) = (fifo.turn, (&nic, owner));
        // The pools on other GPUs are all of one size.
        let pools = self.send_pools.len().max(fifo.pool + 1);
        self.send_pools.resize_with(pools, || Pool::new(fifo.buffers.count));
        // SAFETY: the thread ends, and drops its rings, before the executor frees any memory.
        unsafe {
            match end {
                End::Send(end) => {
                    let place = self.senders.partition_point(|it| it.turn() <= turn);
                    self.senders.insert(place, Sender::new(ring(end, fifo, nic, &name)?));
                }
                End::Recv(end) => {
                    let place = self.receivers.partition_point(|it| it.turn() <= turn);
                    self.receivers.insert(place, Receiver::new(ring(end, fifo, nic, &name)?));
                }
            }
        }
        Ok(())
    }
}

/// Waits a little after a round in which nothing moved. `stuck` names a link with messages to send.
fn pause(waited: Duration, stuck: Option<&str>, signals: &Signals) -> Result<()> {
    if waited < POLLING {
        thread::yield_now();
        return Ok(());
    }
    if let Some((link, timeout)) = stuck.zip(signals.timeout.filter(|&timeout| waited >= timeout)) {
        fail!(Timeout, "{link} has taken no message for {timeout:?} (OXCCL_TIMEOUT)");
    }
    signals.spread_fault();
    thread::park_timeout((waited / WAIT_PER_NAP).min(LONGEST_NAP));
    Ok(())
}
