//! Moves messages between a FIFO and its connection. A ring counts messages from 0, a FIFO from 1.
//!
//! In each round of the proxy, all ends first `advance`, which gives slots back, and then `take_slots`.

use std::os::fd::AsFd;
use std::ptr::copy_nonoverlapping;

use super::fifo::ProxyFifo;
use super::pool::{Place, Places, Pool};
use crate::base::error::{Error, Result};
use crate::cuda::abi::SLOTS;
use crate::transport::{Endpoint, Memory, Nic, RecvComm, Ring, SendComm, Slots, Span};

/// Registers a FIFO's slots with a connection: those on a GPU if the NIC is that GPU's own and takes them,
/// and else those in host memory.
///
/// # Safety
/// The ring is dropped before the FIFO's GPU memory is freed.
pub unsafe fn ring<End: Endpoint + ?Sized>(
    end: Box<End>,
    fifo: ProxyFifo,
    (nic, owner): (&Nic, Option<u32>),
    name: &str,
) -> Result<Ring<End, ProxyFifo>> {
    let register = |end: &mut End, fifo: &mut ProxyFifo| {
        let (count, stride) = (fifo.buffers.count, fifo.buffers.stride);
        let mut register = |address, kind| {
            // SAFETY: each address is of the kind that goes with it, and outlives the ring.
            let region = unsafe { end.register(address, count as usize * stride, kind)? };
            Ok(Slots { region, address, stride, bytes: stride, count: count.into() })
        };
        if let Some(slots) = fifo.buffers.on_gpu.as_ref().filter(|it| Some(it.rank) == owner) {
            let dma_buf = slots.dma_buf.as_ref().filter(|_| nic.takes_dma_buf);
            let dma_buf = dma_buf
                .map(|(file, offset)| Memory::DmaBuf { file: file.as_fd(), offset: *offset });
            let mut refusal: Option<Error> = None;
            let by_address = (nic.takes_cuda && !slots.is_imported).then_some(Memory::Cuda);
            for kind in dma_buf.into_iter().chain(by_address) {
                match register(slots.address as usize, kind) {
                    Ok(slots) => return Ok(slots),
                    Err(cause) => refusal = Some(cause),
                }
            }
            if let Some(cause) = refusal {
                tracing::warn!("{name} falls back to staging in pinned memory: {cause}");
            }
        }
        register(fifo.host_address(0), Memory::Host).inspect(|_| fifo.buffers.on_gpu = None)
    };
    // SAFETY: the FIFO holds its host memory, and the caller keeps its GPU memory alive.
    unsafe { Ring::new(end, fifo, name.into(), register) }
}

/// The slots that a link has to itself, unless it shares a pool.
fn own_slots(fifo: &ProxyFifo) -> Option<Pool> {
    fifo.turn.is_none().then(|| Pool::new(fifo.buffers.count))
}

/// How many messages should have had a place by now. Only a link's own slots are taken in advance.
fn due(places: &Places, fifo: &ProxyFifo, wanted: u64) -> u64 {
    let room = places.released + SLOTS as u64;
    if fifo.turn.is_some() { room.min(wanted) } else { room }
}

pub struct Sender {
    ring: Ring<dyn SendComm, ProxyFifo>,
    places: Places,
    own: Option<Pool>,
    /// The last message that the kernel had asked for, earlier in this round.
    wanted: u64,
}

impl Sender {
    pub fn new(ring: Ring<dyn SendComm, ProxyFifo>) -> Self {
        Self { own: own_slots(ring.memory()), ring, places: Places::default(), wanted: 0 }
    }

    pub fn turn(&self) -> Option<(u32, u32)> {
        self.ring.memory().turn
    }

    pub fn pool(&self) -> usize {
        self.ring.memory().pool
    }

    /// Says whether anything moved.
    pub fn advance(&mut self, shared: &mut Pool) -> Result<bool> {
        let Self { ring, places, own, wanted } = self;
        let (pool, before) = (own.as_mut().unwrap_or(shared), (ring.sent(), ring.posted()));
        while let Some(packs) = ring.memory().packs_of(ring.sent() + 1)
            && ring.memory().is_whole(ring.sent() + 1, packs)
        {
            let bytes = ring.memory().message_bytes(packs);
            let span = match places.of(ring.sent()) {
                Place::Slot(slot) => ring.slot((*slot).into(), bytes),
                Place::Spilled(spill, transit) => {
                    let slot = transit.take().expect("the kernel was granted a transit slot");
                    let from = ring.memory().host_address(slot) as *const u8;
                    // SAFETY: the kernel has handed the slot over, and the buffer has a slot's size.
                    unsafe { copy_nonoverlapping(from, spill.span.address as *mut u8, bytes) };
                    pool.transit.push(slot);
                    Span { bytes, ..spill.span }
                }
            };
            // SAFETY: the place is this message's alone until it is released.
            unsafe { ring.send(span, None)? };
        }
        let has_left = ring.drive()?;
        places.release(ring.completed(), pool);
        *wanted = ring.memory().wanted();
        if *wanted <= places.released {
            places.free_spares(ring);
        }
        Ok(has_left || before != (ring.sent(), ring.posted()))
    }

    /// Says whether it took any.
    pub fn take_slots(&mut self, shared: &mut Pool) -> Result<bool> {
        let Self { ring, places, own, wanted } = self;
        let (pool, before) = (own.as_mut().unwrap_or(shared), places.placed());
        while places.placed() < due(places, ring.memory(), *wanted)
            && let Some(place) = places.take(pool, ring)?
        {
            let slot = match place {
                Place::Slot(slot) => *slot,
                Place::Spilled(_, transit) => {
                    *transit.insert(pool.transit.pop().expect("a message spills only if it can"))
                }
            };
            ring.memory().grant(places.placed(), slot);
        }
        Ok(places.placed() > before)
    }

    /// Gives the link's name if a message that a kernel has handed over has yet to leave. If it
    /// `is_thorough`, system calls find those that the host's own buffers still hold.
    pub fn backlog(&self, is_thorough: bool) -> Option<&str> {
        let ring = &self.ring;
        let is_behind = !ring.is_idle() || ring.memory().packs_of(ring.sent() + 1).is_some();
        (is_behind || (is_thorough && ring.lingers())).then_some(ring.name())
    }
}

pub struct Receiver {
    /// A link that has failed is closed, and leaves its error.
    ring: Result<Ring<dyn RecvComm, ProxyFifo>>,
    places: Places,
    own: Option<Pool>,
    /// This outlives the ring, to show whether a kernel still waits for the link.
    fifo: ProxyFifo,
    /// The length of the last message to arrive, until it is flushed or has a transit slot.
    landing: Option<usize>,
    /// How many messages the kernel may read.
    visible: u64,
    /// The last message that the kernel had asked for, earlier in this round.
    wanted: u64,
}

impl Receiver {
    pub fn new(ring: Ring<dyn RecvComm, ProxyFifo>) -> Self {
        let (fifo, places) = (ring.memory().clone(), Places::default());
        let own = own_slots(&fifo);
        Self { ring: Ok(ring), places, own, fifo, landing: None, visible: 0, wanted: 0 }
    }

    pub fn turn(&self) -> Option<(u32, u32)> {
        self.fifo.turn
    }

    /// Says whether anything moved. Polling can take a system call, so unless it `is_thorough`, a
    /// link that no kernel is busy with is passed over.
    pub fn advance(&mut self, shared: &mut Pool, is_thorough: bool) -> Result<bool> {
        let before = (self.places.released, self.visible);
        self.places.release(self.fifo.used(), self.own.as_mut().unwrap_or(shared));
        self.wanted = self.fifo.wanted();
        // A link that is about to post is polled first, since posting may fail if the sender has left
        // since its last message.
        let posts = self.places.released > before.0;
        if (is_thorough || posts || self.wanted > self.visible)
            && let Err(cause) = self.receive(shared)
        {
            self.ring = Err(cause);
        }
        match &self.ring {
            // A peer that has sent all that it had to is free to leave.
            Err(failure) if self.wanted > self.visible => Err(failure.clone()),
            _ => Ok(before != (self.places.released, self.visible)),
        }
    }

    fn receive(&mut self, shared: &mut Pool) -> Result<()> {
        let Self { ring: Ok(ring), places, fifo, landing, visible, wanted, .. } = self else {
            return Ok(());
        };
        if *wanted <= places.released {
            places.free_spares(ring);
        }
        ring.expect(*wanted);
        let flushes = fifo.buffers.on_gpu.as_ref().is_some_and(|slots| slots.flushes);
        loop {
            if landing.is_none() {
                *landing = ring.poll()?;
            }
            let Some(bytes) = *landing else { return Ok(()) };
            let slot = match places.of(*visible) {
                &mut Place::Slot(slot) => {
                    if flushes && !ring.flush(ring.slot(slot.into(), bytes))? {
                        return Ok(());
                    }
                    slot
                }
                Place::Spilled(spill, transit) => {
                    let Some(slot) = shared.transit.pop() else { return Ok(()) };
                    let (from, to) = (spill.span.address, fifo.host_address(slot));
                    assert!(bytes <= spill.span.bytes, "a message overran its room");
                    // SAFETY: the message has arrived, and the slot is free and of the buffer's size.
                    unsafe { copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
                    *transit.insert(slot)
                }
            };
            (*landing, *visible) = (None, *visible + 1);
            fifo.grant(*visible, slot);
        }
    }

    /// Says whether it posted any. A failure counts once a kernel waits for the link.
    pub fn take_slots(&mut self, shared: &mut Pool) -> bool {
        self.post(shared).unwrap_or_else(|cause| {
            self.ring = Err(cause);
            true
        })
    }

    fn post(&mut self, shared: &mut Pool) -> Result<bool> {
        let Self { ring: Ok(ring), places, own, fifo, wanted, .. } = self else { return Ok(false) };
        let (pool, before) = (own.as_mut().unwrap_or(shared), ring.posted());
        while places.placed() < due(places, fifo, *wanted) && places.take(pool, ring)?.is_some() {}
        while ring.posted() < places.placed() {
            let room = match places.of(ring.posted()) {
                Place::Slot(slot) => ring.slot((*slot).into(), ring.slot_bytes()),
                Place::Spilled(spill, _) => spill.span,
            };
            // SAFETY: the place is this message's alone, and the kernel gets it only once it is polled.
            if !unsafe { ring.post_room(room)? } {
                break;
            }
        }
        Ok(ring.posted() > before)
    }
}
