//! The thread that finds a CUDA context that has failed, and warns of a stream that is about to. It
//! also copies a halt to the GPU.
//!
//! A kernel that faults tells nobody, so the driver has to be asked. That can block, so the control
//! thread must not do it.

use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::abi::HOLD_SECONDS;
use super::driver::{self, stream::Event};
use super::history::KernelHistory;
use super::neighbours::QueueWatch;
use super::signals::Signals;
use crate::base::error::{OrSystem, Result};
use crate::base::log;
use crate::control::history::{Journal, Progress};
use crate::control::spawn;

const LOOK_EVERY: Duration = Duration::from_secs(1);

static RUNNING: Mutex<Weak<Monitor>> = Mutex::new(Weak::new());

/// The ranks of a process share one. Its thread ends when the last lets go.
pub struct Monitor(Option<(mpsc::Sender<Watched>, JoinHandle<()>)>);

impl Monitor {
    /// Watches a rank for as long as its `signals` exist.
    pub fn watch(rank: u32, signals: &Arc<Signals>, last_launch: &Arc<Event>) -> Result<Arc<Self>> {
        let mut running = RUNNING.lock();
        let monitor = running.upgrade().map_or_else(Self::start, Ok)?;
        *running = Arc::downgrade(&monitor);
        if let Some((ranks, thread)) = &monitor.0 {
            signals.halt_copy.sender.get_or_init(|| thread.thread().clone());
            let (signals, last_launch) = (Arc::downgrade(signals), Arc::downgrade(last_launch));
            // The thread ends only when the sender is dropped.
            let _ = ranks.send(Watched { rank, signals, last_launch, seen: None });
        }
        Ok(monitor)
    }

    fn start() -> Result<Arc<Self>> {
        let (sender, newcomers) = mpsc::channel();
        let thread = spawn("oxccl-monitor", move || serve(&newcomers))
            .or_cannot("start the thread that monitors GPUs")?;
        Ok(Arc::new(Self(Some((sender, thread)))))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some((ranks, thread)) = self.0.take() {
            drop(ranks);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

fn serve(newcomers: &mpsc::Receiver<Watched>) {
    let (mut ranks, mut looked_at) = (Vec::new(), Instant::now());
    let mut queues = QueueWatch::default();
    loop {
        thread::park_timeout(LOOK_EVERY.saturating_sub(looked_at.elapsed()));
        loop {
            match newcomers.try_recv() {
                Ok(rank) => ranks.push(rank),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        ranks.iter().for_each(Watched::copy_halt);
        if looked_at.elapsed() >= LOOK_EVERY {
            ranks.retain_mut(Watched::look);
            queues.look();
            looked_at = Instant::now();
        }
    }
}

struct Watched {
    rank: u32,
    signals: Weak<Signals>,
    last_launch: Weak<Event>,
    seen: Option<[Progress; 2]>,
}

impl Watched {
    fn copy_halt(&self) {
        if let Some((signals, last_launch)) = self.signals.upgrade().zip(self.last_launch.upgrade())
            && signals.is_halted()
        {
            // Kernels find the halt without the copy too, though later.
            let _ = signals.halt_copy.send(signals.halt_word(), &last_launch);
        }
    }

    /// Gives whether to look again.
    fn look(&mut self) -> bool {
        let Some((signals, last_launch)) = self.signals.upgrade().zip(self.last_launch.upgrade())
        else {
            return false;
        };
        if let Some(cause) = signals.check().err().filter(|_| signals.holds_a_stream()) {
            log::scoped(|| {
                tracing::warn!(
                    "rank {} holds its stream in a failed call, and fails its CUDA context after \
                     {HOLD_SECONDS} s unless the program takes the error or aborts: {cause}",
                    self.rank
                );
            });
            return false;
        }
        // Kernels that move on have a working context, so a busy program sees no driver call of ours.
        let progress = Some(KernelHistory::new(&signals).progress());
        if std::mem::replace(&mut self.seen, progress) == progress
            && !signals.is_halted()
            && let Err(fault) = last_launch.is_done()
            && !driver::has_shut_down()
        {
            signals.fail(fault);
        }
        true
    }
}
