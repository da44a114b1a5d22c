//! The links to ranks that share no memory with this one. The calling thread drives them.

mod ends;

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_plan::Link;
use parking_lot::Mutex;

use self::ends::KnownTo;
pub use self::ends::{Receiver, Sender};
use super::Progress;
use super::links::Numbered;
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::control::Peers;
use crate::transport::{Connected, End, Network};

/// The ends of one direction.
struct Ends<T> {
    /// An end is absent until it is connected and first used.
    opened: Numbered<(Link, Option<T>)>,
    /// The network's thread puts ends here as they connect.
    connected: Arc<Mutex<HashMap<Link, T>>>,
}

impl<T> Ends<T> {
    fn new() -> Self {
        Self { opened: Numbered::default(), connected: Arc::default() }
    }

    fn open(&mut self, link: Link) -> Result<u32> {
        self.opened.find_or_open(link, || Ok((link, None)))
    }

    #[inline]
    fn get(&mut self, number: u32) -> Option<&mut T> {
        let (link, end) = &mut self.opened[number];
        if end.is_none() {
            *end = self.connected.lock().remove(link);
        }
        end.as_mut()
    }

    fn ready(&self, number: u32) -> &T {
        self.opened[number].1.as_ref().expect("the end was found ready")
    }
}

/// Gives what the network's thread does with an end that has connected.
fn delivery(
    senders: &Ends<Sender>,
    receivers: &Ends<Receiver>,
    message_bytes: usize,
    known_to: KnownTo,
) -> impl Fn(Connected) -> Result<()> + Send + 'static {
    let (senders, receivers) = (senders.connected.clone(), receivers.connected.clone());
    move |Connected { link, end, name, .. }| {
        match end {
            End::Send(comm) => {
                let sender = Sender::new(comm, name, message_bytes, known_to)?;
                senders.lock().insert(link, sender);
            }
            End::Recv(comm) => {
                let receiver = Receiver::new(comm, name, link.peer, message_bytes, known_to)?;
                receivers.lock().insert(link, receiver);
            }
        }
        Ok(())
    }
}

pub struct Remote {
    senders: Ends<Sender>,
    receivers: Ends<Receiver>,
    /// The senders whose messages have not all left.
    busy: Vec<u32>,
    message_bytes: usize,
    /// It is declared last, so that its thread outlasts the ends.
    pub network: Arc<Network>,
}

impl Remote {
    /// Collective.
    pub fn open(peers: &mut Peers, settings: &Settings, message_bytes: usize) -> Result<Self> {
        let (senders, receivers) = (Ends::new(), Ends::new());
        let deliver = delivery(&senders, &receivers, message_bytes, KnownTo::Both);
        let network = Network::open(peers, settings, None, deliver)?.into();
        Ok(Self { network, senders, receivers, busy: Vec::new(), message_bytes })
    }

    /// Hands the links of one `channel` to the requests. It comes before the end of init.
    pub fn split_off(&self, channel: u32) -> Self {
        let (senders, receivers, message_bytes) = (Ends::new(), Ends::new(), self.message_bytes);
        let deliver = delivery(&senders, &receivers, message_bytes, KnownTo::Sender);
        self.network.divert(channel, deliver);
        Self { network: self.network.clone(), senders, receivers, busy: Vec::new(), message_bytes }
    }

    pub fn open_sender(&mut self, link: Link) -> Result<u32> {
        self.network.connect(link, ends::HEAD_BYTES + self.message_bytes);
        self.senders.open(link)
    }

    pub fn open_receiver(&mut self, link: Link) -> Result<u32> {
        self.receivers.open(link)
    }

    pub fn has_room(&mut self, sender: u32) -> bool {
        self.senders.get(sender).is_some_and(|sender| sender.ring.has_room())
    }

    /// Where to write a message, once there is room.
    pub fn slot(&self, sender: u32) -> *mut u8 {
        self.senders.ready(sender).slot()
    }

    /// # Safety
    /// As for [`Sender::send`].
    pub unsafe fn send(&mut self, number: u32, fingerprint: u32, body: *const [u8]) -> Result<()> {
        let sender = self.senders.get(number).expect("it has room");
        let was_idle = sender.ring.is_idle();
        // SAFETY: the caller vouches for it.
        unsafe { sender.send(fingerprint, body)? };
        if was_idle && !sender.ring.is_idle() {
            self.busy.push(number);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Receiver::poll`].
    pub unsafe fn has_message(
        &mut self,
        receiver: u32,
        fingerprint: u32,
        bytes: usize,
        landing: Option<*mut u8>,
    ) -> Result<bool> {
        let Some(receiver) = self.receivers.get(receiver) else { return Ok(false) };
        // SAFETY: the caller vouches for it.
        unsafe { receiver.poll(fingerprint, bytes, landing) }
    }

    /// Where the message that has arrived lies.
    pub fn message(&self, receiver: u32) -> *const u8 {
        self.receivers.ready(receiver).message()
    }

    pub fn release(&mut self, receiver: u32) -> Result<()> {
        self.receivers.get(receiver).expect("it has a message").release()
    }

    /// The peers of the senders that [linger](crate::transport::SendComm::lingers).
    pub fn lingering_peers(&self) -> impl Iterator<Item = u32> {
        let senders = self.senders.opened.iter();
        senders.filter_map(|(link, end)| end.as_ref()?.ring.lingers().then_some(link.peer))
    }

    /// Pushes on the messages that have not left. Nobody does so between calls, so a call is not
    /// over until this has finished.
    pub fn drive(&mut self) -> Result<Progress> {
        let mut moved = false;
        for place in (0..self.busy.len()).rev() {
            moved |= self.drive_at(place)?.moved;
        }
        Ok(Progress { moved, finished: self.busy.is_empty() })
    }

    /// The same for one sender.
    pub fn drive_one(&mut self, sender: u32) -> Result<Progress> {
        let place = self.busy.iter().position(|&busy| busy == sender);
        place.map_or(Ok(Progress::FINISHED), |place| self.drive_at(place))
    }

    #[inline]
    fn drive_at(&mut self, place: usize) -> Result<Progress> {
        let sender = self.senders.get(self.busy[place]).expect("it has sent");
        let progress = Progress { moved: sender.drive()?, finished: sender.ring.is_idle() };
        if progress.finished {
            self.busy.swap_remove(place);
        }
        Ok(progress)
    }
}
