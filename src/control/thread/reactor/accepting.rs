//! Takes connections from the listeners, as far as there is room for them.

use std::io::{self, ErrorKind};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};

use super::lines::{Carrier, classify};
use super::{LISTENERS, Reactor};
use crate::control::logic::{ClosureKind, Event, Line};
use crate::control::thread::arrivals::{Admission, MAX_ARRIVALS};
use crate::control::thread::socket::Listener;

const STARVED_PAUSE: Duration = Duration::from_millis(50);

impl Reactor {
    pub(super) fn listen(&mut self, listener: Listener, owner: Option<u64>) -> io::Result<()> {
        let arrivals = EventFlags::IN | EventFlags::ET;
        epoll::add(&self.epoll, &listener, EventData::new_u64(LISTENERS), arrivals)?;
        self.listeners.push((listener, owner));
        Ok(())
    }

    pub(super) fn listen_or_starve(&mut self, listener: Listener, owner: Option<u64>) {
        self.listen(listener, owner).unwrap_or_else(|cause| self.starve(&cause));
    }

    /// A few at a time, so that a flood of them cannot keep the thread from its lines.
    pub(super) fn admit_newcomers(&mut self) {
        let now = self.world.now;
        while let Some((_, line)) = self.arrivals.next_overdue().filter(|(at, _)| *at <= now) {
            self.turn_away(line);
        }
        if self.accept_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        for _ in 0..MAX_ARRIVALS / 2 {
            let mut any_came = false;
            for listener in 0..self.listeners.len() {
                any_came |= self.admit(listener);
            }
            if !any_came {
                return;
            }
        }
        self.accept_at.get_or_insert(now);
    }

    /// Whether the listener may have more right away.
    fn admit(&mut self, listener: usize) -> bool {
        let admission = self.arrivals.admission(self.world.now, |line| self.is_stranger(line));
        if let Admission::NotBefore(time) = admission {
            self.accept_at = Some(time);
            return false;
        }
        let taken = self.listeners[listener].0.accept().and_then(|stream| {
            if let Admission::InsteadOf(line) = admission {
                self.turn_away(line);
            }
            self.take_call(stream)
        });
        match taken {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => false,
            Err(cause) if classify(&cause) == ClosureKind::Starved => {
                let stranger = self.arrivals.first(|line| self.is_stranger(line));
                match stranger {
                    Some(stranger) => self.close(stranger),
                    None => self.starve(&cause),
                }
                stranger.is_some()
            }
            // Any other fault is that connection's own.
            _ => true,
        }
    }

    fn is_stranger(&self, line: Line) -> bool {
        self.lines.get(&line).is_none_or(|end| end.owner.is_none())
    }

    /// One that has passed the challenge would take that for a death, so it only stops counting.
    fn turn_away(&mut self, line: Line) {
        match self.lines.get(&line).map(|end| &end.carrier) {
            Some(Carrier::Socket(connection)) if connection.is_proved() => self.has_arrived(line),
            _ => self.close(line),
        }
    }

    /// The line no longer takes room among the arrivals.
    pub(super) fn has_arrived(&mut self, line: Line) {
        if self.arrivals.remove(line) {
            self.accept_at = self.accept_at.map(|_| self.world.now);
        }
    }

    fn starve(&mut self, cause: &io::Error) {
        self.accept_at = Some(self.world.now + STARVED_PAUSE);
        let message = format!("cannot accept a connection: {cause}");
        self.events
            .extend(self.residents.keys().map(|&tag| (tag, Event::Starved(message.clone()))));
    }
}
