//! Passes the messages of one link from the hop that brings them to the hop that takes them on.

use std::sync::Arc;

use crate::base::error::{Code, Error, Result};
use crate::transport::{Endpoint, Memory, Pages, RecvComm, Ring, SendComm, Slots};

/// One message arrives while the one before it leaves.
const SLOTS: usize = 2;

/// Both hops use the same slots, so a message is not copied.
pub struct Forward {
    pages: Arc<Pages>,
    slot_bytes: usize,
    incoming: Option<Ring<dyn RecvComm, Arc<Pages>>>,
    outgoing: Option<Ring<dyn SendComm, Arc<Pages>>>,
}

impl Forward {
    pub fn new(slot_bytes: usize) -> Result<Self> {
        let pages = Arc::new(Pages::new(SLOTS * slot_bytes)?);
        Ok(Self { pages, slot_bytes, incoming: None, outgoing: None })
    }

    fn ring<End: Endpoint + ?Sized>(
        &self,
        end: Box<End>,
        name: String,
    ) -> Result<Ring<End, Arc<Pages>>> {
        let bytes = self.slot_bytes;
        // SAFETY: the slots lie in the pages, which are host memory and which the ring keeps.
        unsafe {
            Ring::new(end, self.pages.clone(), name, |end, pages| {
                let address = pages.address();
                let region = end.register(address, SLOTS * bytes, Memory::Host)?;
                Ok(Slots { region, address, stride: bytes, bytes, count: SLOTS as u64 })
            })
        }
    }

    pub fn receive_from(&mut self, end: Box<dyn RecvComm>, name: String) -> Result<()> {
        self.ring(end, name).map(|ring| self.incoming = Some(ring))
    }

    pub fn send_to(&mut self, end: Box<dyn SendComm>, name: String) -> Result<()> {
        self.ring(end, name).map(|ring| self.outgoing = Some(ring))
    }

    /// Whether a message has arrived that has not left this host.
    pub fn holds_message(&self) -> bool {
        self.outgoing.as_ref().is_some_and(|ring| !ring.is_idle() || ring.lingers())
    }

    /// Says whether a message has arrived or left.
    pub fn advance(&mut self) -> Result<bool> {
        let Some(outgoing) = &mut self.outgoing else { return Ok(false) };
        let before = (outgoing.sent(), outgoing.completed());
        if let Err(cause) = outgoing.drive() {
            self.outgoing = None;
            return unless_closed(cause);
        }
        if let Some(incoming) = &mut self.incoming
            && let Err(cause) = pass_on(incoming, outgoing)
        {
            // What has already arrived still leaves.
            self.incoming = None;
            return unless_closed(cause);
        }
        Ok(before != (outgoing.sent(), outgoing.completed()))
    }
}

fn pass_on(
    incoming: &mut Ring<dyn RecvComm, Arc<Pages>>,
    outgoing: &mut Ring<dyn SendComm, Arc<Pages>>,
) -> Result<()> {
    // SAFETY: both rings give a message the same slot, which is free once that message has left.
    unsafe { incoming.post_free_slots(outgoing.completed())? };
    while let Some(bytes) = incoming.poll()? {
        // SAFETY: the message has arrived in this slot, which is not posted again until it has left.
        unsafe { outgoing.send(outgoing.span(outgoing.sent(), bytes), None)? };
    }
    Ok(())
}

/// A rank is free to leave once it has done its part. If it had not, the control thread tells those who wait.
fn unless_closed(cause: Error) -> Result<bool> {
    if cause.code() == Code::Remote { Ok(false) } else { Err(cause) }
}
