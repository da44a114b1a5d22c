//! Fills links for a while, and finds the rate at which each port receives.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_plan::topology::PortPair;
use serde::{Deserialize, Serialize};

use crate::base::error::{Result, fail};
use crate::transport::{End, Endpoint, Memory, Pages, RecvComm, SendComm, Span};

const DURATION: Duration = Duration::from_millis(500);
/// Congestion windows open, and shapers spend their bursts.
const WARM_UP: Duration = Duration::from_millis(100);
const PERIOD: Duration = Duration::from_millis(50);
/// A window has both, so that a burst or one message adds little to it.
const WINDOW: Duration = Duration::from_millis(200);
const WINDOW_BYTES: u64 = 2 << 20;
/// Messages grow with what has been sent, so that on any link each takes a moment.
const MESSAGE_BYTES: std::ops::RangeInclusive<usize> = 32 << 10..=1 << 20;
const MESSAGES_PER_DOUBLING: usize = 512;
/// So many messages are in flight, and as many of one byte end the flow and use up its rooms.
const DEPTH: usize = 8;
/// The kernel's buffers keep a TCP link busy meanwhile.
const TCP_PAUSE: Duration = Duration::from_micros(500);

/// Both are in Mbit/s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    /// That of the best window, which a busy processor is least likely to have held up.
    pub best: u32,
    pub mean: u32,
}

type Broken = (PortPair, String);

/// Gives the rate into each of this rank's ports, and the links that failed.
pub fn carry(
    ends: &mut [(PortPair, End)],
    is_tcp: bool,
    timeout: Duration,
) -> (Vec<(u32, Rate)>, Vec<Broken>) {
    let watch = Watch { is_tcp, timeout, moved_at: Instant::now() };
    thread::scope(|scope| {
        let (mut senders, mut ports) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (link, end) in ends {
            let link = *link;
            match end {
                End::Send(end) => {
                    senders.push(scope.spawn(move || {
                        send(&mut **end, watch).map_err(|it| (link, it.to_string()))
                    }))
                }
                End::Recv(end) => ports.entry(link.to).or_default().push((link, &mut **end)),
            }
        }
        let spawn = |(port, ends)| (port, scope.spawn(move || receive(ends, watch)));
        let (mut rates, mut broken) = (Vec::new(), Vec::new());
        for (port, thread) in Vec::from_iter(ports.into_iter().map(spawn)) {
            match thread.join().expect("a flow does not panic") {
                Ok(rate) => rates.push((port, rate)),
                Err(failure) => broken.push(failure),
            }
        }
        broken.extend(
            senders.into_iter().filter_map(|it| it.join().expect("a flow does not panic").err()),
        );
        (rates, broken)
    })
}

#[derive(Clone, Copy)]
struct Watch {
    is_tcp: bool,
    timeout: Duration,
    moved_at: Instant,
}

impl Watch {
    /// Pauses unless a message has moved, and fails if none has for too long.
    fn after(&mut self, has_moved: bool) -> Result<()> {
        if has_moved {
            self.moved_at = Instant::now();
        } else if self.moved_at.elapsed() > self.timeout {
            fail!(System, "it stalled for {:?}", self.timeout);
        } else if self.is_tcp {
            thread::sleep(TCP_PAUSE);
        } else {
            thread::yield_now();
        }
        Ok(())
    }
}

/// One slot that all messages of an end share, since nobody reads them.
struct Slot {
    span: Span,
    /// It is leaked if the flow fails, as the net may still hold messages.
    pages: std::mem::ManuallyDrop<Pages>,
    posted: usize,
}

impl Slot {
    fn new(end: &mut dyn Endpoint) -> Result<Self> {
        let (pages, bytes) = (Pages::new(*MESSAGE_BYTES.end())?, *MESSAGE_BYTES.end());
        // SAFETY: the pages are host memory, and are freed only after they are deregistered.
        let region = unsafe { end.register(pages.address(), bytes, Memory::Host)? };
        let span = Span { region, address: pages.address(), bytes };
        Ok(Self { span, pages: std::mem::ManuallyDrop::new(pages), posted: 0 })
    }

    fn post(&mut self, end: &mut dyn Endpoint, bytes: usize) -> Result<bool> {
        // SAFETY: the span is within the region, which only the net touches.
        let is_posted = self.posted < DEPTH && unsafe { end.post(Span { bytes, ..self.span })? };
        self.posted += usize::from(is_posted);
        Ok(is_posted)
    }

    /// Nothing is posted.
    fn free(self, end: &mut dyn Endpoint) {
        end.deregister(self.span.region);
        drop(std::mem::ManuallyDrop::into_inner(self.pages));
    }
}

fn send(end: &mut dyn SendComm, mut watch: Watch) -> Result<()> {
    let (mut slot, started) = (Slot::new(end)?, Instant::now());
    let (mut sent, mut last_messages) = (0_usize, DEPTH);
    while last_messages > 0 || slot.posted > 0 {
        if started.elapsed() < DURATION || sent == 0 {
            let bytes =
                (sent / MESSAGES_PER_DOUBLING).clamp(*MESSAGE_BYTES.start(), *MESSAGE_BYTES.end());
            sent += if slot.post(end, bytes)? { bytes } else { 0 };
        } else if last_messages > 0 {
            last_messages -= usize::from(slot.post(end, 1)?);
        }
        let has_left = end.poll()?;
        slot.posted -= usize::from(has_left);
        watch.after(has_left)?;
    }
    slot.free(end);
    Ok(())
}

fn receive(
    ends: Vec<(PortPair, &mut (dyn RecvComm + 'static))>,
    mut watch: Watch,
) -> Result<Rate, Broken> {
    let blame = |link| move |cause: crate::base::error::Error| (link, cause.to_string());
    let mut flows = Vec::new();
    for (link, end) in ends {
        flows.push((link, Slot::new(end).map_err(blame(link))?, end, DEPTH));
    }
    let (mut arrivals, mut bytes, mut had_moved) = (Arrivals::default(), 0, false);
    while let Some(&(first, ..)) = flows.first() {
        let (now, before, mut has_moved) = (Instant::now(), bytes, false);
        for (link, slot, end, last_messages) in &mut flows {
            while slot.posted < *last_messages
                && slot.post(*end, slot.span.bytes).map_err(blame(*link))?
            {}
            if let Some(arrived) = end.poll().map_err(blame(*link))? {
                (slot.posted, bytes, has_moved) = (slot.posted - 1, bytes + arrived as u64, true);
                *last_messages -= usize::from(arrived == 1);
            }
        }
        if had_moved {
            arrivals.0.push(Arrival { at: now, bytes: before, is_caught_up: !has_moved });
        }
        flows.extract_if(.., |flow| flow.3 == 0).for_each(|(_, slot, end, _)| slot.free(end));
        had_moved = has_moved;
        watch.after(has_moved).map_err(blame(first))?;
    }
    Ok(arrivals.rate())
}

#[derive(Clone, Copy)]
struct Arrival {
    at: Instant,
    /// All that had been received by then.
    bytes: u64,
    /// Whether no more was waiting. Otherwise what follows comes faster than the link carries it.
    is_caught_up: bool,
}

impl Arrival {
    fn megabits_until(&self, end: &Self) -> u32 {
        let micros = (end.at - self.at).as_micros().max(1) as u64;
        (((end.bytes - self.bytes) * 8 + micros / 2) / micros).clamp(1, u32::MAX.into()) as u32
    }
}

#[derive(Default)]
struct Arrivals(Vec<Arrival>);

impl Arrivals {
    fn rate(&self) -> Rate {
        let (Some(first), Some(last)) = (self.0.first(), self.0.last()) else {
            return Rate { best: 1, mean: 1 };
        };
        // A lost packet holds back those behind it, so each period counts only where it is furthest ahead.
        let (micros, overall) =
            (|it: &Arrival| (it.at - first.at).as_micros(), first.megabits_until(last));
        let lead =
            |it: &&Arrival| i128::from(it.bytes) * 8 - (micros(it) * u128::from(overall)) as i128;
        let periods = self
            .0
            .chunk_by(|a, b| micros(a) / PERIOD.as_micros() == micros(b) / PERIOD.as_micros());
        let marks =
            periods.filter_map(|it| it.iter().filter(|it| it.is_caught_up).max_by_key(lead));
        let marks: Vec<_> = marks.filter(|it| it.at >= first.at + WARM_UP).collect();
        let window = |start: &&Arrival| {
            let is_long = |it: &&Arrival| {
                it.at >= start.at + WINDOW && it.bytes >= start.bytes + WINDOW_BYTES
            };
            Some(start.megabits_until(marks.iter().copied().chain([last]).find(is_long)?))
        };
        let start = marks.first().filter(|it| it.at + WINDOW <= last.at);
        let mean = start.map_or(overall, |start| start.megabits_until(last));
        Rate { best: marks.iter().filter_map(window).fold(mean, u32::max), mean }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A link of 400 Mbit/s whose reader sleeps for 150 ms, during which a buffer of 4 MB fills.
    #[test]
    fn neither_a_stall_nor_the_catching_up_after_it_changes_the_best_rate() {
        let start = Instant::now();
        let arrival = |millis: u64| {
            let (bytes, is_caught_up) = match millis {
                ..120 => (millis * 50_000, true),
                120..270 => return None,
                270..274 => (6_000_000 + (millis - 270) * 1_000_000, false),
                _ => (10_000_000 + (millis - 274) * 50_000, true),
            };
            Some(Arrival { at: start + Duration::from_millis(millis), bytes, is_caught_up })
        };
        assert_eq!(
            Arrivals((0..=500).filter_map(arrival).collect()).rate(),
            Rate { best: 400, mean: 322 }
        );
    }
}
