//! Makes proved TCP connections for an owner that polls: a [`Dialer`] at one end, and an
//! [`Acceptor`] at the other. Nothing blocks.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::{ACCEPT_BATCH, AcceptQueue, Admission, Handshake, Key, Side};
use crate::{FlowControl, above_stdio, connect_from, is_hang_up};

/// Anyone can send the magic, so it only buys a connection the time that a polling peer needs to
/// answer. With none at all, a crowd of peers could evict each other for ever.
pub(crate) const GRACE: Duration = Duration::from_millis(25);

/// Connects, and passes the challenge. Its owner bounds how long that may take.
pub struct Dialer {
    source: Option<IpAddr>,
    flow_control: FlowControl,
    address: SocketAddr,
    key: Key,
    handshake: Handshake,
    dialled_at: Instant,
    pub stream: TcpStream,
    /// How often the listener has hung up, as it does on a connection that it evicts.
    pub redials: u32,
}

impl Dialer {
    pub fn new(address: SocketAddr, key: Key) -> io::Result<Self> {
        Self::from_source(None, FlowControl::default(), address, key)
    }

    /// With no `source`, the kernel's routes choose one.
    pub fn from_source(
        source: Option<IpAddr>,
        flow_control: FlowControl,
        address: SocketAddr,
        key: Key,
    ) -> io::Result<Self> {
        let (stream, handshake) =
            (connect_from(source, flow_control, address)?, Handshake::new(key, Side::Caller));
        Ok(Self {
            source,
            flow_control,
            address,
            key,
            handshake,
            dialled_at: Instant::now(),
            stream,
            redials: 0,
        })
    }

    /// For how long the other host has left the connection unanswered. Its kernel answers even for a
    /// process that is stopped.
    pub fn unanswered_for(&self) -> Duration {
        if self.stream.peer_addr().is_ok() { Duration::ZERO } else { self.dialled_at.elapsed() }
    }

    /// Says whether both ends are proved.
    pub fn advance(&mut self) -> io::Result<bool> {
        match self.handshake.advance(&mut self.stream) {
            Err(cause) if is_hang_up(&cause) => {
                let again =
                    Self::from_source(self.source, self.flow_control, self.address, self.key)?;
                *self = Self { redials: self.redials + 1, ..again };
                Ok(false)
            }
            outcome => outcome,
        }
    }
}

struct Unproved {
    stream: TcpStream,
    handshake: Handshake,
    outcome: io::Result<bool>,
}

impl Unproved {
    /// Says whether the other end has opened as a [`Dialer`] does.
    fn advance(&mut self) -> bool {
        if matches!(self.outcome, Ok(false)) {
            self.outcome = self.handshake.advance(&mut self.stream);
        }
        self.handshake.has_heard_magic()
    }
}

/// Accepts connections under the [accept policy](AcceptQueue), and challenges them.
pub struct Acceptor {
    listeners: Vec<TcpListener>,
    key: Key,
    queue: AcceptQueue<Unproved>,
}

impl Acceptor {
    pub fn new(listeners: Vec<TcpListener>, key: Key) -> Self {
        Self { listeners, key, queue: AcceptQueue::new(GRACE) }
    }

    /// Gives each connection that has now passed the challenge, and the cause for each that has
    /// failed it. It fails only if the process lacks descriptors and no stranger can be the reason.
    pub fn poll(&mut self) -> io::Result<Vec<io::Result<TcpStream>>> {
        let (now, mut ended) = (Instant::now(), Vec::new());
        // Reading comes first, since what has arrived is never late.
        self.queue.identify(Unproved::advance);
        while let Some(over) = self.queue.remove(|it| !matches!(it.outcome, Ok(false))) {
            ended.push(over.outcome.map(|_| over.stream));
        }
        while self.queue.pop_expired(now).is_some() {
            ended.push(Err(io::ErrorKind::TimedOut.into()));
        }
        for listener in &self.listeners {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let accept = || Ok(TcpStream::from(above_stdio(accept_with(listener, flags)?)?));
            for _ in 0..ACCEPT_BATCH {
                match self.queue.admit(now, accept) {
                    Admission::Progress { accepted: Some(stream), .. } => {
                        let handshake = Handshake::new(self.key, Side::Answerer);
                        let mut unproved = Unproved { stream, handshake, outcome: Ok(false) };
                        let is_identified = unproved.advance();
                        match unproved.outcome {
                            Ok(false) => self.queue.push(unproved, is_identified, now),
                            // A quick peer is proved already, and would not dial again if evicted.
                            outcome => ended.push(outcome.map(|_| unproved.stream)),
                        }
                    }
                    Admission::Progress { accepted: None, .. } => {}
                    Admission::Starved(cause)
                        if ended.is_empty()
                            && self.queue.next_expiry().is_none()
                            && matches!(
                                Errno::from_io_error(&cause),
                                Some(Errno::MFILE | Errno::NFILE)
                            ) =>
                    {
                        return Err(cause);
                    }
                    _ => break,
                }
            }
        }
        Ok(ended)
    }

    /// Closes the unproved connections, for an owner that is about to stop polling.
    pub fn clear(&mut self) {
        self.queue = AcceptQueue::new(GRACE);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::Ipv4Addr;

    use super::*;
    use crate::{connect, listen_at};

    fn acceptor() -> (Acceptor, SocketAddr, Key) {
        let listener = listen_at((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let (address, key) = (listener.local_addr().unwrap(), Key::random().unwrap());
        (Acceptor::new(vec![listener], key), address, key)
    }

    fn until(mut is_done: impl FnMut() -> bool) {
        let started = Instant::now();
        while !is_done() {
            assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
            std::thread::yield_now();
        }
    }

    fn prove(acceptor: &mut Acceptor, dialer: &mut Dialer) {
        let mut proved = Vec::new();
        until(|| {
            proved.extend(acceptor.poll().unwrap().into_iter().flatten());
            dialer.advance().unwrap()
        });
        let [stream] = &proved[..] else { panic!("{} connections passed", proved.len()) };
        assert_eq!(stream.peer_addr().unwrap(), dialer.stream.local_addr().unwrap());
    }

    #[test]
    fn a_challenge_that_ends_at_once_never_waits_in_the_queue() {
        let (mut acceptor, address, _) = acceptor();
        let mut stranger = TcpStream::connect(address).unwrap();
        stranger.write_all(b"GET").unwrap();
        let ended = acceptor.poll().unwrap();
        assert!(matches!(&ended[..], [Err(cause)] if cause.kind() == io::ErrorKind::InvalidData));
        assert_eq!(acceptor.queue.next_expiry(), None);
    }

    #[test]
    fn a_silent_crowd_evicts_only_a_peer_that_has_not_spoken_and_that_one_dials_again() {
        for has_spoken in [true, false] {
            let (mut acceptor, address, key) = acceptor();
            let mut dialer = Dialer::new(address, key).unwrap();
            let crowd = [(); 100].map(|()| connect(address).unwrap());
            assert!(!has_spoken || !dialer.advance().unwrap());
            until(|| {
                assert!(acceptor.poll().unwrap().is_empty());
                matches!((&crowd[0]).read(&mut [0; 64]), Ok(0))
            });
            prove(&mut acceptor, &mut dialer);
            assert_eq!(dialer.redials == 0, has_spoken);
        }
    }
}
