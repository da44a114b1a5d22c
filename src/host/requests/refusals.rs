//! Tells a peer of a post that was refused, so that its own half does not wait for ever.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::matching::Request;
use crate::base::error::{Code, Error};
use crate::base::request::Post;
use crate::base::transfer::Direction;
use crate::control::{Mailbox, Topic};

/// A program has so long to repeat a refused post, once its peer waits for that.
const REPEAT_WITHIN: Duration = Duration::from_secs(3);

/// What a refused post was to be.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Half {
    is_send: bool,
    tag: i64,
}

#[derive(Serialize, Deserialize)]
struct Notice {
    half: Half,
    /// There is none once the post has been repeated.
    reason: Option<String>,
}

impl Topic for Notice {
    const NAME: &'static str = "refused request";
}

/// Each reason is kept with when it came.
type Heard = HashMap<(u32, Half), (String, Instant)>;

pub struct Refusals {
    mailbox: Mailbox,
    /// This rank's own that it has yet to repeat, with their peers.
    told: HashSet<(u32, Half)>,
    heard: Arc<Mutex<Heard>>,
}

impl Refusals {
    pub fn subscribe(mailbox: Mailbox) -> Self {
        let heard = Arc::<Mutex<Heard>>::default();
        let inbox = heard.clone();
        mailbox.subscribe(move |peer, Notice { half, reason }| match reason {
            Some(reason) => drop(inbox.lock().insert((peer, half), (reason, Instant::now()))),
            None => drop(inbox.lock().remove(&(peer, half))),
        });
        Self { mailbox, told: HashSet::new(), heard }
    }

    pub fn tell(&mut self, direction: Direction, peer: u32, tag: i64, reason: &Error) {
        let half = Half { is_send: direction == Direction::Send, tag };
        self.told.insert((peer, half));
        self.mailbox.post(peer, &Notice { half, reason: Some(reason.to_string()) });
    }

    /// Withdraws those that `post` repeats.
    pub fn note_post(&mut self, post: &Post) {
        let half = Half { is_send: post.direction == Direction::Send, tag: post.tag };
        let is_repeated =
            |told: &(u32, Half)| told.1 == half && post.peer.is_none_or(|peer| peer == told.0);
        for (peer, half) in self.told.extract_if(is_repeated) {
            self.mailbox.post(peer, &Notice { half, reason: None });
        }
    }

    pub fn has_heard_any(&self) -> bool {
        !self.heard.lock().is_empty()
    }

    /// Gives the error of a request whose other half `peer` has been refused, and has not repeated in time.
    pub fn verdict(
        &self,
        request: &Request,
        peer: u32,
        last_move: Option<Instant>,
    ) -> Option<Error> {
        let (half, heard) = (other_half(request), self.heard.lock());
        let (reason, came_at) = heard.get(&(peer, half))?;
        let since = request.posted_at.max(*came_at).max(last_move.unwrap_or(*came_at));
        let what = if half.is_send { "send" } else { "receive" };
        (since.elapsed() >= REPEAT_WITHIN).then(|| {
            let sentence = format!("rank {peer} did not repeat a refused {what}: {reason}");
            Error::new(Code::Remote, sentence)
        })
    }

    /// A refusal fails one request.
    pub fn forget_those_of(&self, request: &Request) {
        let is_its_own = |peer, half| half == other_half(request) && request.is_open_to(peer);
        self.heard.lock().retain(|&(peer, half), _| !is_its_own(peer, half));
    }
}

fn other_half(request: &Request) -> Half {
    Half { is_send: request.post.direction == Direction::Receive, tag: request.post.tag }
}
