//! Ranks that end wait for their sends. This keeps them from waiting for each other.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::control::{Mailbox, Topic};

/// Its sender waits only for its sends, and will post no more receives.
#[derive(Serialize, Deserialize)]
struct Notice;

impl Topic for Notice {
    const NAME: &'static str = "ending requests";
}

pub struct Ending {
    mailbox: Mailbox,
    has_told: bool,
    heard: Arc<Mutex<HashSet<u32>>>,
}

impl Ending {
    pub fn subscribe(mailbox: Mailbox) -> Self {
        let heard = Arc::<Mutex<HashSet<u32>>>::default();
        let inbox = heard.clone();
        mailbox.subscribe(move |peer, Notice| _ = inbox.lock().insert(peer));
        Self { mailbox, has_told: false, heard }
    }

    pub fn tell(&mut self, peers: impl Iterator<Item = u32>) {
        self.has_told = true;
        peers.for_each(|peer| self.mailbox.post(peer, &Notice));
    }

    /// Whether both this rank and `peer` are ending.
    pub fn is_shared_with(&self, peer: u32) -> bool {
        self.has_told && self.heard.lock().contains(&peer)
    }
}
