//! Keeps a rank's launches in order, whichever streams and graphs they are in.
//!
//! They share links and scratch, so no two may overlap. Each waits for one event, unless its stream
//! had the last launch, and then records it. A graph does the same through event nodes, which act
//! whenever it is replayed. Without *graph mixing* it has none, and the program must order its
//! replays itself.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::base::error::Result;
use crate::cuda::driver::api;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::stream::{Branch, Capture, Event, Node, PrivateStream, Stream};
use crate::cuda::signals::Signals;

pub struct Sequence {
    device: Device,
    mixes_graphs: bool,
    /// Where the event nodes go.
    pub branch: Branch,
    /// It follows all direct launches so far, and with graph mixing all replays.
    pub last_launch: Arc<Event>,
    /// Where the launch at hand goes, if not straight to the GPU.
    pub capture: Option<Capture>,
    /// The ids of the stream that `precede` was last given, and of the one that `last_launch` is on.
    stream_at_hand: Option<u64>,
    last_stream: Option<u64>,
    /// Whether a graph may record `last_launch` without our knowing.
    has_event_nodes: bool,
    graphs: Vec<Graph>,
    aside: PrivateStream,
}

/// A graph that has captured launches of this rank.
struct Graph {
    capture: Capture,
    /// It is recorded within the capture, for later launches on its other streams.
    last_launch: Event,
    /// Each record node follows the one before, so that the last is the one that counts.
    last_record: Cell<Option<Node>>,
    hold: Weak<GraphHold>,
}

impl Sequence {
    pub fn new(device: Device, mixes_graphs: bool) -> Result<Self> {
        let (last_launch, aside) = (Arc::new(Event::new(device)?), PrivateStream::new(device)?);
        Ok(Self {
            device,
            mixes_graphs,
            branch: Branch::Side,
            last_launch,
            capture: None,
            stream_at_hand: None,
            last_stream: None,
            has_event_nodes: false,
            graphs: Vec::new(),
            aside,
        })
    }

    /// Puts `stream` behind all of this rank's launches so far.
    #[inline]
    pub fn precede(&mut self, stream: Stream) -> Result<()> {
        match (self.capture, self.graph()) {
            (None, _) if self.has_event_nodes => stream.wait_for(&self.last_launch),
            (None, _) => {
                // A wait would also keep a kernel from overlapping with the one before.
                self.stream_at_hand = Some(stream.id()?);
                match self.stream_at_hand == self.last_stream {
                    true => Ok(()),
                    false => stream.wait_for(&self.last_launch),
                }
            }
            (_, Some(graph)) => stream.wait_for(&graph.last_launch),
            (Some(capture), None) => self.join(capture, stream),
        }
    }

    /// Counts a track of the launch at hand that uses the network, before it is put on `stream`, and
    /// has the proxy awake for it.
    pub fn announce(&self, signals: &Arc<Signals>, stream: Stream) -> Result<()> {
        let Some(graph) = self.graph() else {
            signals.announce(1);
            signals.wake_proxy();
            return Ok(());
        };
        graph.hold.upgrade().map_or(Ok(()), |hold| hold.announce_in_replays(signals, stream))
    }

    /// Makes what is on `stream`, which [`Self::precede`] was last given, this rank's latest launch.
    #[inline]
    pub fn advance(&mut self, stream: Stream) -> Result<()> {
        let Some(graph) = self.graph() else {
            self.last_stream = self.stream_at_hand;
            return stream.record(&self.last_launch);
        };
        if self.mixes_graphs {
            // Any launch may turn out to be the graph's last.
            let node = stream.record_in_replays(
                &self.last_launch,
                self.branch,
                graph.last_record.get(),
            )?;
            graph.last_record.set(node);
        }
        stream.record(&graph.last_launch)
    }

    /// Has `enqueue` add work that runs once, before the launch at hand on `stream` and all later
    /// ones. It stays out of a graph, which might be replayed late or never.
    pub fn run_once(
        &self,
        stream: Stream,
        enqueue: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        if self.capture.is_none() {
            return enqueue(stream);
        }
        let aside = self.aside.stream;
        let enqueued = enqueue(aside);
        if !self.mixes_graphs {
            // No replay will wait for the event, so the work must be done before there can be one.
            let _entered = self.device.enter()?;
            return aside.synchronize().and(enqueued);
        }
        aside.wait_for(&self.last_launch)?;
        aside.record(&self.last_launch)?;
        enqueued
    }

    /// Gives the id of the last launch's stream, unless a graph is involved.
    pub fn last_stream(&self) -> Option<u64> {
        self.last_stream.filter(|_| self.capture.is_none() && !self.has_event_nodes)
    }

    /// Whether there may be replays that `last_launch` does not follow.
    pub fn may_miss_replays(&self) -> bool {
        !self.mixes_graphs && self.graphs.iter().any(|graph| graph.hold.strong_count() > 0)
    }

    #[inline]
    fn graph(&self) -> Option<&Graph> {
        let capture = self.capture?;
        self.graphs.iter().rfind(|graph| graph.capture == capture)
    }

    #[cold]
    fn join(&mut self, capture: Capture, stream: Stream) -> Result<()> {
        self.graphs.retain(|graph| graph.hold.strong_count() > 0);
        let (last_launch, hold) = (Event::new(self.device)?, GraphHold::attach(capture)?);
        if self.mixes_graphs {
            self.has_event_nodes = true;
            stream.wait_in_replays(&self.last_launch, self.branch)?;
        }
        stream.record(&last_launch)?;
        self.graphs.push(Graph { capture, last_launch, last_record: Cell::new(None), hold });
        Ok(())
    }
}

/// What one rank has in one graph, for as long as that exists.
#[derive(Default)]
struct GraphHold {
    /// The rank's signals, and how many of its launches in the graph use the network.
    networked: Mutex<(Weak<Signals>, u64)>,
}

impl GraphHold {
    /// Gives a hold to the graph.
    fn attach(capture: Capture) -> Result<Weak<Self>> {
        let hold = Arc::new(Self::default());
        capture.keep(hold.clone()).map(|()| Arc::downgrade(&hold))
    }

    /// Adds a launch to those that each replay announces. One host node, ahead of the first, does
    /// so for all.
    fn announce_in_replays(&self, signals: &Arc<Signals>, stream: Stream) -> Result<()> {
        /// Runs on a thread of the driver's, where it may not call the driver.
        unsafe extern "C" fn announce(hold: *mut c_void) {
            // SAFETY: a graph keeps its hold until its last replay has ended.
            let (signals, launches) = &*unsafe { &*hold.cast::<GraphHold>() }.networked.lock();
            if let Some(signals) = signals.upgrade() {
                signals.announce(*launches);
                signals.wake_proxy();
            }
        }

        let mut networked = self.networked.lock();
        *networked = (Arc::downgrade(signals), networked.1 + 1);
        if networked.1 > 1 {
            return Ok(());
        }
        let hold = std::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: the stream is being captured into the graph that has this hold.
        unsafe { (api().cuLaunchHostFunc)(stream.handle(), announce, hold) }
            .or_cannot("make the graph wake the proxy thread")
    }
}
