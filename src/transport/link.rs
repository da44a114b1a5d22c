//! How the two ends of one link connect and prove it.
//!
//! The sender wants a link, the receiver offers a handle and names both NICs, the sender connects and
//! sends the proof, and the receiver says that it came. Only the receiver decides that an attempt has
//! failed, so the ends cannot settle on different nets.

use std::time::{Duration, Instant};

use oxccl_plan::Link;
use serde::{Deserialize, Serialize};

use super::net::{Endpoint, Handle, Memory, NicPair, Pending, RecvComm, SendComm, Span};
use super::network::{Connected, End};
use super::pages::Pages;
use super::path::Path;
use super::relay::Chain;
use crate::base::error::{Error, OrSystem, Result, fail};
use crate::control::Key;

/// The proof fills several packets of the largest common size, so that a wrong MTU shows now.
const PROOF_BYTES: usize = 20 << 10;
/// An attempt's time is cut into this many rounds, each of which ends with a probe.
const ROUNDS: u32 = 4;

/// What is the same for all of a rank's links.
pub struct LinkConfig {
    pub rank: u32,
    pub key: Key,
    /// Links try these in order, and all ranks have the same order.
    pub paths: Vec<Path>,
    pub timeout: Duration,
}

impl LinkConfig {
    /// The first path from `first` on whose ports join a link to this rank, and its NICs. What is known
    /// of ports may be incomplete, so where none does, the last path's first NICs are tried.
    fn path_from(&self, link: Link, first: usize) -> Option<(usize, NicPair)> {
        let mut known = self.paths.iter().enumerate().skip(first);
        let known = known.find_map(|(number, path)| Some((number, path.nics_from(link)?)));
        known.or((first < self.paths.len()).then(|| (self.paths.len() - 1, NicPair::default())))
    }
}

/// What the two ends say through the mailbox.
#[derive(Serialize, Deserialize)]
pub enum SetupMessage {
    /// The link is a hop, if it comes with a chain.
    Want(Option<Chain>),
    Offer(Offer),
    Failed {
        path: usize,
        cause: String,
    },
    Proved,
    /// The receiver asks whether the sender's process runs.
    Probe,
    Running,
    /// The sender of a connected link has queued so many messages.
    Announce(u64),
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    path: usize,
    /// They are as the sender sees them.
    nics: NicPair,
    /// The handle is masked, as it may hold a secret of the net's.
    handle: Vec<u8>,
    nonce: Key,
}

/// Bytes that only a holder of the key can make, and that suit only one attempt and `purpose`.
fn fill(bytes: &mut [u8], key: Key, nonce: &Key, purpose: &[u8]) {
    let key = key.derive(purpose);
    blake3::Hasher::new_keyed(key.as_bytes()).update(nonce.as_bytes()).finalize_xof().fill(bytes);
}

fn fill_with_proof(bytes: &mut [u8], key: Key, nonce: &Key) {
    fill(bytes, key, nonce, b"link proof");
}

/// Masks a handle, or unmasks a masked one.
fn mask(handle: Handle, key: Key, nonce: &Key) -> Handle {
    let mut pad: Handle = [0; _];
    fill(&mut pad, key, nonce, b"link handle");
    std::array::from_fn(|at| handle[at] ^ pad[at])
}

/// Attempts that were given up with their proof posted, and stay open until the rank ends. A vendor's
/// plugin takes such a close for an abort, and may shut the endpoint that the rank's other links use.
#[derive(Default)]
pub struct Abandoned(Vec<Box<dyn Send>>);

/// One try at one end: connecting, and then posting the proof or room for it.
struct Attempt<E: ?Sized> {
    pending: Option<Pending<E>>,
    /// This is declared ahead of `proof`, so that it is dropped first.
    end: Option<(Box<E>, Span)>,
    is_posted: bool,
    proof: Pages,
}

impl<E: Endpoint + ?Sized> Attempt<E> {
    fn new(pending: Pending<E>) -> Result<Self> {
        let proof = Pages::new(PROOF_BYTES)?;
        Ok(Self { pending: Some(pending), end: None, is_posted: false, proof })
    }

    /// The end, once the proof's memory is posted on it.
    fn posted(&mut self) -> Result<Option<&mut E>> {
        if let Some(pending) = &mut self.pending
            && let Some(mut end) = pending()?
        {
            let (address, bytes) = (self.proof.address(), PROOF_BYTES);
            // SAFETY: the pages are host memory, and outlive the end or its registration.
            let region = unsafe { end.register(address, bytes, Memory::Host)? };
            (self.pending, self.end) = (None, Some((end, Span { region, address, bytes })));
        }
        let Some((end, span)) = &mut self.end else { return Ok(None) };
        // SAFETY: the span is the whole region, which is not touched until it has been polled.
        self.is_posted = self.is_posted || unsafe { end.post(*span)? };
        Ok(self.is_posted.then_some(end))
    }

    /// Closes it, unless that could harm other links.
    fn abandon(self, path: &Path, abandoned: &mut Abandoned)
    where
        E: 'static,
    {
        if self.is_posted && path.net.is_vendors() {
            abandoned.0.push(Box::new(self));
        }
    }

    /// The proof has been polled.
    fn finish(mut self) -> Box<E> {
        let (mut end, span) = self.end.take().expect("the proof went over this end");
        end.deregister(span.region);
        end
    }
}

fn name(from: u32, to: u32, path: &Path, nics: NicPair) -> String {
    let (net, nic) = (path.net.name(), &path.net.nics()[nics.own].name);
    format!("the link from rank {from} to rank {to} over {net} ({nic})")
}

/// The time that an attempt has left. A round ends only once both ranks have run, so a rank that is
/// stopped uses up one round however long it stays so.
struct Countdown {
    rounds: u32,
    /// When the round began, unless its probe is out.
    since: Option<Instant>,
}

impl Countdown {
    fn new() -> Self {
        Self { rounds: ROUNDS, since: Some(Instant::now()) }
    }

    fn is_over(&mut self, timeout: Duration, post: &dyn Fn(SetupMessage)) -> bool {
        if self.since.take_if(|since| since.elapsed() >= timeout / ROUNDS).is_some() {
            post(SetupMessage::Probe);
        }
        self.rounds == 0
    }

    fn end_round(&mut self) {
        if self.since.is_none() {
            *self = Self { rounds: self.rounds.saturating_sub(1), ..Self::new() };
        }
    }
}

/// The receiving end.
pub struct Listener {
    link: Link,
    path: usize,
    nics: NicPair,
    attempt: Option<(Attempt<dyn RecvComm>, Key, Countdown)>,
}

impl Listener {
    pub fn new(link: Link, config: &LinkConfig) -> Self {
        let (path, nics) = config.path_from(link, 0).expect("there is a path");
        Self { link, path, nics, attempt: None }
    }

    pub fn advance(
        &mut self,
        config: &LinkConfig,
        post: &dyn Fn(SetupMessage),
        abandoned: &mut Abandoned,
    ) -> Result<Option<Connected>> {
        self.try_path(config, post).or_else(|cause| {
            self.give_up(config, self.path, &cause.to_string(), abandoned).map(|()| None)
        })
    }

    /// As [`Self::advance`], but fails where the path at hand does.
    pub fn try_path(
        &mut self,
        config: &LinkConfig,
        post: &dyn Fn(SetupMessage),
    ) -> Result<Option<Connected>> {
        if !self.is_proved(config, post)? {
            return Ok(None);
        }
        post(SetupMessage::Proved);
        let (attempt, ..) = self.attempt.take().expect("an attempt was proved");
        let (link, end) = (self.link, End::Recv(attempt.finish()));
        let path = &config.paths[self.path];
        let ((nic, owner), is_vendors) = (path.nic(self.nics.own), path.net.is_vendors());
        Ok(Some(Connected { link, end, nic, owner, name: self.name(config), is_vendors }))
    }

    fn is_proved(&mut self, config: &LinkConfig, post: &dyn Fn(SetupMessage)) -> Result<bool> {
        let Some((attempt, nonce, countdown)) = &mut self.attempt else {
            let (path, nonce) =
                (&config.paths[self.path], Key::random().or_cannot("draw a nonce")?);
            let (handle, pending) = path.net.listen(self.nics, self.link)?;
            self.attempt = Some((Attempt::new(pending)?, nonce, Countdown::new()));
            let handle = mask(handle, config.key, &nonce).into();
            post(SetupMessage::Offer(Offer {
                path: self.path,
                nics: self.nics.reversed(),
                handle,
                nonce,
            }));
            return Ok(false);
        };
        let Some(bytes) = attempt.posted()?.map(RecvComm::poll).transpose()?.flatten() else {
            if countdown.is_over(config.timeout, post) {
                let missing = if attempt.end.is_some() { "data" } else { "connection" };
                fail!(System, "no {missing} came within {:?}", config.timeout);
            }
            return Ok(false);
        };
        let mut expected = vec![0; PROOF_BYTES];
        fill_with_proof(&mut expected, config.key, nonce);
        if bytes != PROOF_BYTES || *attempt.proof.bytes() != expected {
            fail!(System, "the first message arrived damaged, or came from a stranger");
        }
        Ok(true)
    }

    /// The sender has answered a probe.
    pub fn note_running(&mut self) {
        if let Some((.., countdown)) = &mut self.attempt {
            countdown.end_round();
        }
    }

    /// Moves on from `path` to the next, or fails if there is none.
    pub fn give_up(
        &mut self,
        config: &LinkConfig,
        path: usize,
        cause: &str,
        abandoned: &mut Abandoned,
    ) -> Result<()> {
        if path != self.path {
            return Ok(());
        }
        let failure = format!("cannot connect {}: {cause}", self.name(config));
        let Some((next, nics)) = config.path_from(self.link, path + 1) else {
            fail!(System, "{failure}; {}", config.paths[path].net.advice());
        };
        let net = &config.paths[next].net;
        tracing::warn!(
            "{failure}; it falls back to {} ({})",
            net.name(),
            net.nics()[nics.own].name
        );
        self.abandon(config, abandoned);
        (self.path, self.nics) = (next, nics);
        Ok(())
    }

    /// Ends the attempt at hand.
    pub fn abandon(&mut self, config: &LinkConfig, abandoned: &mut Abandoned) {
        if let Some((attempt, ..)) = self.attempt.take() {
            attempt.abandon(&config.paths[self.path], abandoned);
        }
    }

    fn name(&self, config: &LinkConfig) -> String {
        name(self.link.peer, config.rank, &config.paths[self.path], self.nics)
    }
}

/// The sending end, for one offer.
pub struct Sender {
    link: Link,
    offer: Offer,
    attempt: Option<Attempt<dyn SendComm>>,
    /// Whether the proof has left, or why it will not.
    outcome: Result<bool>,
    is_confirmed: bool,
}

impl Sender {
    pub fn new(link: Link, offer: Offer) -> Self {
        Self { link, offer, attempt: None, outcome: Ok(false), is_confirmed: false }
    }

    /// The receiver has made another offer.
    pub fn give_up(self, config: &LinkConfig, abandoned: &mut Abandoned) {
        if let Some(attempt) = self.attempt {
            attempt.abandon(&config.paths[self.offer.path], abandoned);
        }
    }

    /// The receiver has the proof.
    pub fn confirm(&mut self) {
        self.is_confirmed = true;
    }

    pub fn advance(
        &mut self,
        config: &LinkConfig,
        post: &dyn Fn(SetupMessage),
    ) -> Result<Option<Connected>> {
        let (link, path) = (self.link, &config.paths[self.offer.path]);
        if matches!(self.outcome, Ok(false)) {
            self.outcome = self.send_proof(path, config.key).inspect_err(|cause| {
                post(SetupMessage::Failed { path: self.offer.path, cause: cause.to_string() });
            });
        }
        if !self.is_confirmed {
            return Ok(None);
        }
        let name = name(config.rank, link.peer, path, self.offer.nics);
        let has_left = (self.outcome.clone())
            .map_err(|cause| Error::new(cause.code(), format!("{name} failed: {cause}")))?;
        Ok(self.attempt.take_if(|_| has_left).map(|attempt| {
            let (end, (nic, owner)) = (End::Send(attempt.finish()), path.nic(self.offer.nics.own));
            Connected { link, end, nic, owner, name, is_vendors: path.net.is_vendors() }
        }))
    }

    fn send_proof(&mut self, path: &Path, key: Key) -> Result<bool> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            none => {
                let Ok(handle) = Handle::try_from(&self.offer.handle[..]) else {
                    fail!(Internal, "the handle has {} bytes", self.offer.handle.len());
                };
                let handle = mask(handle, key, &self.offer.nonce);
                let pending = path.net.connect(self.offer.nics, self.link, &handle)?;
                let mut attempt = Attempt::new(pending)?;
                fill_with_proof(attempt.proof.bytes(), key, &self.offer.nonce);
                none.insert(attempt)
            }
        };
        attempt.posted()?.map_or(Ok(false), SendComm::poll)
    }
}
