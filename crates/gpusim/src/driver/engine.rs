//! The one thread that does all the GPU work of a process, a slice of each stream's in turn.

use std::collections::VecDeque;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use gpusim_ptx::Home;
use parking_lot::Mutex;

use super::graph::Executable;
use super::grid::{Grid, Pass, Resources};
use super::hardware_queues::HardwareQueues;
use super::memory::Transfer;
use super::stream::{Completion, Stream};
use super::{DRIVER, Driver, IN_HOST_FUNCTION};
use crate::error::report;

/// A copy or fill that nothing waits for is put off this long, to expose code that assumes it is done.
const TRANSFER_DELAY: Duration = Duration::from_millis(5);
/// The host writes mapped memory without ringing the doorbell, so a waiting engine never sleeps longer.
const LONGEST_NAP: Duration = Duration::from_millis(5);

pub enum Task {
    /// Only orders other work: an event's record, or a wait for one.
    Marker,
    /// A marker that keeps a launched graph's user objects alive.
    EndOfGraph {
        _alive: Arc<Executable>,
    },
    Kernel(Grid),
    Transfer(Transfer),
    /// Holds its stream until the condition is true.
    Wait(Box<dyn Fn() -> bool + Send>),
    HostFunction(Box<dyn FnOnce() + Send>),
    /// Another thread will finish it.
    Delegated,
}

pub(super) struct Work {
    pub stream: Stream,
    pub dependencies: Vec<Arc<Completion>>,
    pub task: Task,
    /// For the work behind it in a hardware queue.
    pub started: Option<Arc<Completion>>,
    pub done: Arc<Completion>,
    pub submitted: Instant,
}

#[derive(Default)]
pub(super) struct Inbox(Mutex<Vec<Work>>);

/// The doorbell topic for this process's own events. Those below it are the kinds of memory.
fn process_topic() -> u32 {
    static TOPIC: std::sync::LazyLock<u32> =
        std::sync::LazyLock::new(|| Home::HOST_BIT << (1 + std::process::id() % 15));
    *TOPIC
}

impl Driver {
    pub(super) fn enqueue(&self, work: Work) {
        static START: Once = Once::new();
        START.call_once(|| spawn("gpusim", || Engine::new(DRIVER.wait()).run()));
        self.inbox.0.lock().push(work);
        self.wake_engine();
    }

    pub(super) fn wake_engine(&self) {
        self.session.doorbell().ring(process_topic());
    }
}

/// A thread that died would leave the program waiting for ever, so a panic ends the process.
fn spawn(name: &str, body: impl FnOnce() + Send + 'static) {
    let guarded = || {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(body))
            .unwrap_or_else(|_| std::process::abort())
    };
    std::thread::Builder::new().name(name.into()).spawn(guarded).expect("a thread can be started");
}

/// Runs a program's function on a thread of its own, which may not call CUDA.
pub(super) fn call_back(function: impl FnOnce() + Send + 'static) {
    spawn("gpusim-host", || {
        IN_HOST_FUNCTION.set(true);
        function();
    });
}

struct Engine {
    driver: &'static Driver,
    /// The work of each busy stream. None is empty.
    queues: Vec<VecDeque<Work>>,
    hardware_queues: Option<HardwareQueues>,
    resources: Resources,
    last_progress: Instant,
    next_nudge: Instant,
    has_reported_stall: bool,
}

impl Engine {
    fn new(driver: &'static Driver) -> Self {
        let now = Instant::now();
        Self {
            driver,
            queues: Vec::new(),
            hardware_queues: driver.machine().queues.map(HardwareQueues::new),
            resources: Resources::new(driver.machine()),
            last_progress: now,
            next_nudge: now,
            has_reported_stall: false,
        }
    }

    fn run(mut self) {
        let doorbell = self.driver.session.doorbell();
        loop {
            let rings = doorbell.rings();
            self.collect();
            let mut pass = Pass::default();
            for queue in &mut self.queues {
                while queue
                    .front_mut()
                    .is_some_and(|work| work.advance(self.driver, &mut self.resources, &mut pass))
                {
                    queue.pop_front();
                    pass.progressed = true;
                }
                if let Some(grid) = early_grid(queue) {
                    grid.advance(self.driver, &mut self.resources, &mut pass, true);
                }
            }
            self.queues.retain(|queue| !queue.is_empty());
            // Nudges go by the clock, which must not disturb a seeded order while there is work.
            if Instant::now() >= self.next_nudge && !(pass.progressed && self.resources.is_seeded())
            {
                self.nudge(&mut pass);
            }
            if self.driver.machine().weak_memory {
                self.move_stores(&mut pass);
            }
            if pass.written != 0 {
                doorbell.ring(pass.written);
            }
            let now = Instant::now();
            if pass.progressed {
                (self.last_progress, self.has_reported_stall) = (now, false);
                continue;
            }
            let stalled = now - self.last_progress;
            if stalled.as_secs() >= self.driver.machine().stall_report {
                self.report_stall(stalled);
            }
            let nap = (stalled / 4)
                .min(self.next_nudge - now)
                .clamp(Duration::from_micros(200), LONGEST_NAP);
            doorbell.sleep(
                pass.watched | process_topic(),
                &rings,
                (!self.queues.is_empty()).then_some(nap),
            );
        }
    }

    fn move_stores(&self, pass: &mut Pass) {
        for weak in self.driver.memory.read().weak.lock().values_mut() {
            pass.progressed |= weak.tick();
            pass.written |= weak.take_written();
        }
    }

    fn collect(&mut self) {
        let identity = |work: &Work| work.stream.identity();
        for mut work in std::mem::take(&mut *self.driver.inbox.0.lock()) {
            self.hardware_queues.iter_mut().for_each(|queues| queues.admit(&mut work));
            match self.queues.iter_mut().find(|queue| identity(&queue[0]) == identity(&work)) {
                Some(queue) => queue.push_back(work),
                None => self.queues.push([work].into()),
            }
        }
    }

    /// Spends a small share of the time on letting parked warps spin, since a wait that looks at its abort
    /// flag only every so many turns would otherwise never see it. The share grows when nothing else moves.
    fn nudge(&mut self, pass: &mut Pass) {
        let start = Instant::now();
        let deadline = start + Duration::from_micros(300);
        let mut grids = self.queues.iter_mut().filter_map(|queue| match &mut queue[0].task {
            Task::Kernel(grid) => Some(grid),
            _ => None,
        });
        if grids.all(|grid| grid.nudge(self.driver, &mut self.resources, pass, deadline)) {
            self.resources.nudge_round += 1;
        }
        let rest = if start - self.last_progress > Duration::from_millis(200) { 4 } else { 50 };
        self.next_nudge = start
            + (start.elapsed() * rest).clamp(Duration::from_millis(1), Duration::from_millis(50));
    }

    fn report_stall(&mut self, stalled: Duration) {
        if std::mem::replace(&mut self.has_reported_stall, true) {
            return;
        }
        for queue in &self.queues {
            if let Task::Kernel(grid) = &queue[0].task
                && queue[0].dependencies.is_empty()
            {
                report(&format!(
                    "process {}: no progress for {} s in {}",
                    std::process::id(),
                    stalled.as_secs(),
                    grid.describe()
                ));
            }
        }
    }
}

/// The stream's next kernel, if that is a programmatic dependent launch which the running one has let
/// start. Events between the two do not prevent that, unless they wait for other work.
fn early_grid(queue: &mut VecDeque<Work>) -> Option<&mut Grid> {
    if !matches!(&queue.front()?.task, Task::Kernel(grid) if grid.has_triggered()) {
        return None;
    }
    let next = 1 + queue.iter().skip(1).position(|work| !matches!(work.task, Task::Marker))?;
    let is_met = |dependency: &Arc<Completion>| {
        let mut passed =
            queue.range(..next).flat_map(|work| work.started.iter().chain([&work.done]));
        dependency.is_done() || passed.any(|it| Arc::ptr_eq(it, dependency))
    };
    let may_start = queue.range(..=next).all(|work| work.dependencies.iter().all(is_met));
    match &mut queue[next].task {
        Task::Kernel(grid) if may_start && grid.may_start_early => Some(grid),
        _ => None,
    }
}

impl Work {
    /// Does what can be done now, and returns whether the work is finished.
    fn advance(
        &mut self,
        driver: &'static Driver,
        resources: &mut Resources,
        pass: &mut Pass,
    ) -> bool {
        while self.dependencies.pop_if(|dependency| dependency.is_done()).is_some() {}
        let is_cancelled = self.stream.context.has_failed();
        if let Some(started) =
            self.started.take_if(|_| is_cancelled || self.dependencies.is_empty())
        {
            started.finish();
            pass.progressed = true;
        }
        let is_finished = match &mut self.task {
            Task::Delegated => return self.done.is_done(),
            Task::Kernel(grid) if is_cancelled => {
                grid.cancel(driver, resources);
                true
            }
            _ if is_cancelled => true,
            _ if !self.dependencies.is_empty() => false,
            Task::Marker | Task::EndOfGraph { .. } => true,
            Task::Kernel(grid) => grid.advance(driver, resources, pass, false),
            Task::Transfer(_)
                if !self.done.is_wanted() && self.submitted.elapsed() < TRANSFER_DELAY =>
            {
                false
            }
            Task::Transfer(transfer) => {
                transfer.run();
                true
            }
            Task::Wait(holds) => holds(),
            Task::HostFunction(function) => {
                let (function, done) =
                    (std::mem::replace(function, Box::new(|| ())), self.done.clone());
                self.task = Task::Delegated;
                call_back(move || {
                    function();
                    done.finish();
                    driver.wake_engine();
                });
                false
            }
        };
        if is_finished {
            // Whoever waits may free the memory that the task holds, and expect to have it back.
            if matches!(self.task, Task::Transfer(_) | Task::Kernel(_) | Task::Wait(_)) {
                self.task = Task::Marker;
            }
            self.done.finish();
        }
        is_finished
    }
}
