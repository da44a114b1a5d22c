//! The control thread's loop: it turns sockets, commands and time into events for actors, and
//! carries out their actions.

mod accepting;
mod connections;
mod status_requests;
mod timers;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use oxccl_socket::AcceptQueue;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::fork::Private;
use super::socket::{Listener, Route};
use super::{ActorSpec, Command};
use crate::base::error::{Error, OrSystem, Result, catch};
use crate::base::log;
use crate::control::logic::{Action, ConnectionId, Event, Manner, Notice, Request, World};
use connections::End;
use status_requests::StatusRequest;
use timers::Timers;

/// Connections have the other numbers.
const WAKEUP: u64 = u64::MAX;
const LISTENERS: u64 = u64::MAX - 1;
/// How long a connection that has named an actor may keep a newcomer out.
const ACCEPT_GRACE: Duration = Duration::from_millis(500);

struct Hosted {
    spec: ActorSpec,
    route: Route,
    /// That of its communicator, once it is a member of one.
    communicator: Option<u64>,
    /// Threads that wait for its end.
    exit_waiters: Vec<Sender<()>>,
}

pub struct Reactor {
    process: u64,
    epoll: Private,
    wakeup: Arc<Private>,
    /// Each listener is paired with the actor that it ends with, if any.
    listeners: Vec<(Listener, Option<u64>)>,
    /// When to try the listeners next, if connections may be waiting there.
    accept_at: Option<Instant>,
    /// An accepted connection is in the queue until its first message. Naming an actor identifies it.
    accept_queue: AcceptQueue<ConnectionId>,
    actors: HashMap<u64, Hosted>,
    timers: Timers,
    connections: HashMap<ConnectionId, End>,
    /// The connections that have an owner, after its tag.
    owned: BTreeSet<(u64, ConnectionId)>,
    redials: Vec<(Instant, ConnectionId)>,
    /// The connections whose paths the kernel does not watch, and when to check them next.
    unwatched: (BTreeSet<ConnectionId>, Instant),
    status_requests: Vec<StatusRequest>,
    /// Each event is paired with the tag of its actor.
    events: VecDeque<(u64, Event)>,
    world: World,
    /// This is declared last, so that those who wait for the last actor find all descriptors closed.
    exit_waiters: Vec<Sender<()>>,
}

impl Reactor {
    pub fn new(process: u64, wakeup: Arc<Private>) -> Result<Self> {
        let epoll = Private::open(|| {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(
                &epoll,
                &*wakeup,
                EventData::new_u64(WAKEUP),
                EventFlags::IN | EventFlags::ET,
            )?;
            Ok(epoll)
        });
        let epoll = epoll.or_cannot("create an epoll instance")?;
        let mut reactor = Self {
            process,
            epoll,
            wakeup,
            listeners: Vec::new(),
            accept_at: None,
            accept_queue: AcceptQueue::new(ACCEPT_GRACE),
            actors: HashMap::new(),
            timers: Timers::new(Instant::now()),
            connections: HashMap::new(),
            owned: BTreeSet::new(),
            redials: Vec::new(),
            unwatched: (BTreeSet::new(), Instant::now()),
            status_requests: Vec::new(),
            events: VecDeque::new(),
            world: World::new(Instant::now()),
            exit_waiters: Vec::new(),
        };
        let listening = Listener::unix(process).and_then(|listener| reactor.listen(listener, None));
        listening.or_cannot("listen on an abstract Unix socket")?;
        Ok(reactor)
    }

    pub fn run(mut self) {
        if let Err(error) = catch(|| self.serve()) {
            super::retire(&mut super::global());
            for Hosted { spec, .. } in self.actors.values_mut() {
                (spec.sink)(Notice::Gathered(Err(error.clone())));
                (spec.sink)(Notice::Failed(error.clone()));
            }
        }
    }

    fn serve(&mut self) -> Result<()> {
        while let Some(commands) = super::take_commands(self.actors.is_empty()) {
            self.exit_waiters.clear();
            let was_busy = !commands.is_empty();
            commands.into_iter().for_each(|command| self.execute(command));
            self.dispatch();
            // The thread does not wait if that may have been the last actor.
            let at_once = was_busy && self.actors.is_empty();
            self.poll(if at_once { Some(self.world.now) } else { self.wake_at() })?;
            // Timers run after the sockets, since what has arrived is never late.
            self.run_timers();
        }
        Ok(())
    }

    fn wake_at(&self) -> Option<Instant> {
        let overdue = self.accept_queue.next_expiry();
        let awaited = (!self.exit_waiters.is_empty()).then_some(self.world.now);
        let redials = self.redials.iter().map(|(at, _)| *at);
        let paths = (!self.unwatched.0.is_empty()).then_some(self.unwatched.1);
        let others = [self.timers.next(), overdue, self.accept_at, awaited, paths];
        redials.chain(others.into_iter().flatten()).min()
    }

    fn poll(&mut self, until: Option<Instant>) -> Result<()> {
        const LONGEST: Timespec = Timespec { tv_sec: 3600, tv_nsec: 0 };
        let left = until.map(|at| at.saturating_duration_since(Instant::now()));
        let timeout =
            left.and_then(|left| Timespec::try_from(left).ok()).map(|left| left.min(LONGEST));
        let mut space = [MaybeUninit::uninit(); 256];
        let ready = match epoll::wait(&self.epoll, &mut space, timeout.as_ref()) {
            // A stop and its end interrupt the wait, and much may have arrived meanwhile.
            Err(Errno::INTR) => return self.poll(until),
            waited => waited.or_cannot("wait for control messages")?.0,
        };
        for event in ready {
            self.world.now = Instant::now();
            match { event.data }.u64() {
                WAKEUP => drop(rustix::io::read(&*self.wakeup, &mut [0; 8])),
                LISTENERS => self.accept_at = Some(self.world.now),
                id => self.advance(ConnectionId(id)),
            }
            self.dispatch();
        }
        Ok(())
    }

    fn run_timers(&mut self) {
        let now = Instant::now();
        self.world.now = now;
        self.accept();
        let redials: Vec<_> = self.redials.extract_if(.., |(at, _)| *at <= now).collect();
        redials.into_iter().for_each(|(_, id)| self.connect(id));
        self.check_paths(now);
        self.dispatch();
        let due = std::iter::from_fn(|| self.timers.pop_due(now));
        self.events.extend(due.map(|tag| (tag, Event::Tick)));
        self.dispatch();
    }

    fn execute(&mut self, command: Command) {
        self.world.now = Instant::now();
        let leave = |tag, manner| (tag, Event::Asked(Request::Leave(manner)));
        match command {
            Command::Start(spec, ..) if self.actors.contains_key(&spec.tag) => {}
            Command::Start(spec, route, listener, _started) => {
                let tag = spec.tag;
                let hosted = Hosted { spec, route, communicator: None, exit_waiters: Vec::new() };
                self.actors.insert(tag, hosted);
                self.events.push_back((tag, Event::Tick));
                listener
                    .into_iter()
                    .for_each(|listener| self.listen_or_starve(listener, Some(tag)));
            }
            Command::Listen(listener) => self.listen_or_starve(listener, None),
            Command::Ask(tag, request) => {
                if let (Request::Introduce(identity), Some(hosted)) =
                    (&request, self.actors.get_mut(&tag))
                {
                    hosted.communicator = Some(identity.id);
                }
                self.events.push_back((tag, Event::Asked(request)));
            }
            Command::Leave(tag, waiter) => {
                let hosted = self.actors.get_mut(&tag);
                hosted
                    .map_or(&mut self.exit_waiters, |hosted| &mut hosted.exit_waiters)
                    .push(waiter);
                self.events.push_back(leave(tag, Manner::Closed));
            }
            Command::Exit => {
                self.events.extend(self.actors.keys().map(|&tag| leave(tag, Manner::Exited)));
            }
        }
    }

    fn dispatch(&mut self) {
        while let Some((tag, event)) = self.events.pop_front() {
            // An actor hears nothing more of a connection that it has closed.
            let is_wanted = match &event {
                Event::Received(id, _) => self.connections.contains_key(id),
                Event::Closed(id, _) => self.remove_connection(*id).is_some(),
                _ => true,
            };
            let Some(hosted) = self.actors.get_mut(&tag).filter(|_| is_wanted) else {
                continue;
            };
            hosted.spec.actor.handle(event, &mut self.world);
            let is_done = hosted.spec.actor.is_done();
            self.timers.set(tag, hosted.spec.actor.wake_at().filter(|_| !is_done), self.world.now);
            for action in std::mem::take(&mut self.world.actions) {
                match action {
                    Action::Dial(id, contact) => self.dial(tag, id, contact),
                    Action::Send(id, message) => self.send(id, message),
                    Action::Close(id) => self.close(id),
                    Action::Notify(notice) => self.notify(tag, notice),
                    Action::Ask(tag, request) => {
                        self.events.push_back((tag, Event::Asked(request)))
                    }
                }
            }
            if is_done {
                self.remove_actor(tag);
            }
        }
    }

    fn notify(&mut self, tag: u64, notice: Notice) {
        let Some(hosted) = self.actors.get_mut(&tag) else { return };
        match notice {
            Notice::Warning(warning) => log::scoped(|| tracing::warn!("{warning}")),
            Notice::Statuses(statuses) => self.take_statuses(tag, &statuses),
            notice => (hosted.spec.sink)(notice),
        }
    }

    fn remove_actor(&mut self, tag: u64) {
        let owned = self.owned.range((tag, ConnectionId(0))..=(tag, ConnectionId(u64::MAX)));
        owned.map(|&(_, id)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.close(id));
        self.listeners.retain(|(_, owner)| *owner != Some(tag));
        self.take_statuses(tag, &[]);
        self.exit_waiters
            .extend(self.actors.remove(&tag).into_iter().flat_map(|gone| gone.exit_waiters));
    }

    fn fail(&mut self, tag: u64, error: Error) {
        self.events.push_back((tag, Event::Asked(Request::Fail(error))));
    }
}
