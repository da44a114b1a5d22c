//! Puts a message that has arrived into its window, and counts its signal.
//!
//! Only a kernel can do that on a GPU, so there it goes through the inbox. A wait's kernel empties
//! that, and otherwise one that the *lander* thread launches. The proxy cannot, as a launch may block.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::queue::{MESSAGE_BYTES, Message};
use super::{Gpu, Lease, Rank, nap};
use crate::base::error::{OrSystem, Result, catch, fail};
use crate::base::log;
use crate::base::process::system::fence_for_devices;
use crate::control;

/// An inbox that stays full for this long is not waited for. Its kernel may be queued behind one that
/// waits for the sender.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Landing {
    /// Messages that follow the inbox's, each with its sender.
    overflow: VecDeque<(u32, Message, Box<[u8]>)>,
    /// Since when the inbox has had no room.
    full_since: Option<Instant>,
    /// Each of the inbox's messages keeps its window mapped, as the program may free the memory meanwhile.
    leases: VecDeque<Option<Lease>>,
    lander: Option<Lander>,
}

impl Landing {
    pub fn is_behind(&self) -> bool {
        self.full_since.is_some() || !self.overflow.is_empty() || !self.leases.is_empty()
    }

    /// Whether all that has been taken has landed.
    pub fn is_empty(&self, rank: &Rank) -> bool {
        self.overflow.is_empty() && rank.board.used_inbox().is_none_or(|it| it.pending().is_empty())
    }

    /// Gives false if the message is to be offered again later.
    ///
    /// # Safety
    /// `data` is valid for the message's bytes, if a slot has room for those.
    pub unsafe fn take(
        &mut self,
        rank: &Rank,
        sender: u32,
        message: Message,
        data: *const u8,
    ) -> Result<bool> {
        if message.bytes > MESSAGE_BYTES as u64 {
            fail!(System, "a put from rank {sender} has arrived damaged");
        }
        // SAFETY: the caller vouches for the data.
        let data = unsafe { std::slice::from_raw_parts(data, message.bytes as usize) };
        if self.overflow.is_empty() && self.land(rank, sender, message, data)? {
            return Ok(true);
        }
        let is_stuck = self.full_since.is_some_and(|since| since.elapsed() >= PATIENCE);
        self.overflow.extend(is_stuck.then(|| (sender, message, data.into())));
        Ok(is_stuck)
    }

    /// Says whether anything moved.
    pub fn advance(&mut self, rank: &Rank) -> Result<bool> {
        // The kernels of a rank that has aborted land nothing more.
        let inbox = rank.board.used_inbox().filter(|_| !rank.is_aborted());
        let pending = inbox.map_or(0, |inbox| inbox.pending().count());
        self.leases.drain(..self.leases.len() - pending);

        let Some((sender, message, data)) = self.overflow.pop_front() else { return Ok(false) };
        let has_landed = self.land(rank, sender, message, &data)?;
        if !has_landed {
            self.overflow.push_front((sender, message, data));
        }
        Ok(has_landed)
    }

    /// Gives false if the inbox is full.
    fn land(&mut self, rank: &Rank, sender: u32, message: Message, data: &[u8]) -> Result<bool> {
        if rank.is_aborted() {
            self.full_since = None;
            return Ok(true);
        }
        let sections = rank.board.sections()?;
        let counters = sections.counters(rank.board.rank, sender);
        let counter = message.signal.checked_sub(1).map(|number| counters.get(number as usize));
        let window = if data.is_empty() { None } else { rank.windows.with_id(message.window) };
        let end = message.offset.saturating_add(message.bytes);
        if matches!(counter, Some(None)) || window.as_ref().is_some_and(|it| end > it.bytes as u64)
        {
            fail!(System, "a put from rank {sender} has arrived damaged");
        }
        // A GPU's own address for the window may by now belong to other memory.
        let lease = rank.gpu.get().zip(window.as_ref()).and_then(|(gpu, window)| gpu.lease(window));
        let start = window.and_then(|window| match rank.gpu.get() {
            Some(_) => window.address_of(rank.board.rank).filter(|_| lease.is_some()),
            None => Some(window.address),
        });
        let destination = start.map(|start| start + message.offset as usize);
        let (counter, inbox) = (counter.flatten(), rank.board.used_inbox());

        // A signal with nothing ahead of it needs no kernel.
        let needs_kernel =
            destination.is_some() || inbox.is_some_and(|it| !it.pending().is_empty());
        let Some(gpu) = rank.gpu.get().filter(|_| needs_kernel) else {
            if let Some(destination) = destination {
                // SAFETY: the range is in a window, which stays open while the proxy is locked.
                unsafe { (destination as *mut u8).copy_from(data.as_ptr(), data.len()) };
            }
            counter.inspect(|counter| counter.signal());
            self.full_since = None;
            return Ok(true);
        };
        let entry = Message {
            offset: destination.unwrap_or(0) as u64,
            bytes: destination.map_or(0, |_| message.bytes),
            signal: counter.map_or(0, |counter| sections.offset_of(&counter.arrived)),
            ..message
        };
        // SAFETY: only the proxy writes the inbox, and the data is no shorter than the entry.
        let has_room = unsafe { rank.board.inbox()?.push(entry, data.as_ptr()) };
        self.full_since = (!has_room).then(|| self.full_since.unwrap_or_else(Instant::now));
        if has_room {
            self.leases.push_back(lease);
            match &self.lander {
                Some(lander) => lander,
                None => self.lander.insert(Lander::start(rank, gpu)?),
            }
            .wake();
        }
        Ok(has_room)
    }

    /// Empties the inbox's messages for a window that has left the table. One that a kernel has begun to
    /// land must then be waited for.
    pub fn revoke(&mut self, rank: &Rank, window: u64) {
        let Some(inbox) = rank.board.used_inbox() else { return };
        let heads = inbox.pending().map(|message| inbox.head(message));
        // Relaxed: the fence orders it.
        heads.filter(|it| it.message().window == window).for_each(|it| it.bytes.store(0, Relaxed));
        // Either a kernel finds the message empty, or the caller finds the kernel's mark.
        fence_for_devices();
    }
}

/// Its thread ends when it is dropped.
struct Lander(Option<(mpsc::SyncSender<()>, JoinHandle<()>)>);

impl Lander {
    fn start(rank: &Rank, gpu: &Arc<dyn Gpu>) -> Result<Self> {
        let (board, gpu, mailbox) = (rank.board.clone(), gpu.clone(), rank.mailbox.clone());
        let (aborted, (waker, news)) = (rank.aborted.clone(), mpsc::sync_channel(1));
        // Relaxed: the flag is the whole message.
        let is_aborted = move || aborted.load(Relaxed);
        let thread = control::spawn("oxccl-land", move || {
            let serve = || {
                while news.recv().is_ok() {
                    let mut since = Instant::now();
                    while !board.inbox()?.pending().is_empty() && !is_aborted() {
                        match news.try_recv() {
                            Ok(()) => since = Instant::now(),
                            Err(TryRecvError::Empty) => {}
                            Err(TryRecvError::Disconnected) => return Ok(()),
                        }
                        gpu.land()?;
                        std::thread::sleep(nap(since.elapsed()));
                    }
                }
                Ok(())
            };
            if let Err(error) = log::scoped(|| catch(serve))
                && !is_aborted()
            {
                mailbox.fail(error);
            }
        });
        Ok(Self(Some((waker, thread.or_cannot("start the thread that lands puts")?))))
    }

    fn wake(&self) {
        // A full channel will wake the thread already.
        let _ = self.0.as_ref().map(|(waker, _)| waker.try_send(()));
    }
}

impl Drop for Lander {
    fn drop(&mut self) {
        if let Some((waker, thread)) = self.0.take() {
            drop(waker);
            let _ = thread.join();
        }
    }
}
