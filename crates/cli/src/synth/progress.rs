//! Shows what the search is doing, and stops it at its deadline or on Ctrl-C.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use oxccl_synth::{Event, Watcher};
use signal_hook::consts::{SIGINT, SIGTERM};

const TICK: Duration = Duration::from_millis(100);
/// How often a log, which cannot have a spinner, is told that the search goes on.
const HEARTBEAT: Duration = Duration::from_secs(10);

pub struct Progress {
    start: Instant,
    timeout: Option<Duration>,
    interrupted: Arc<AtomicBool>,
    quiet: bool,
    spinner: ProgressBar,
    activity: RefCell<String>,
    next_heartbeat: Cell<Duration>,
}

impl Progress {
    pub fn start(activity: &str, timeout: Option<Duration>, quiet: bool) -> io::Result<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        // A second Ctrl-C ends the process. Not so SIGTERM, which timeout(1) sends twice.
        signal_hook::flag::register_conditional_default(SIGINT, interrupted.clone())?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        let spinner = if quiet { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
        spinner.set_style(
            ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}").expect("valid"),
        );
        spinner.enable_steady_tick(TICK);
        let progress = Self {
            start: Instant::now(),
            timeout,
            interrupted,
            quiet,
            spinner,
            activity: RefCell::default(),
            next_heartbeat: Cell::new(HEARTBEAT),
        };
        progress.turn_to(activity.into());
        Ok(progress)
    }

    /// Ends the display, and says what has stopped the search if anything has.
    pub fn finish(self) -> &'static str {
        if self.was_interrupted() { "interrupted" } else { "time ran out" }
    }

    fn was_interrupted(&self) -> bool {
        // Relaxed: the flag orders nothing else.
        self.interrupted.load(Ordering::Relaxed)
    }

    fn turn_to(&self, activity: String) {
        self.spinner.set_message(activity.clone());
        self.activity.replace(activity);
    }

    fn log(&self, text: &str) {
        if !self.quiet {
            let seconds = self.start.elapsed().as_secs_f64();
            // Losing the log is no reason to lose the plan.
            let _ = self.spinner.suspend(|| writeln!(io::stderr(), "{seconds:7.2} s  {text}"));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}

impl Watcher for Progress {
    fn should_stop(&self) -> bool {
        let elapsed = self.start.elapsed();
        if elapsed >= self.next_heartbeat.get() && self.spinner.is_hidden() {
            self.next_heartbeat.set(elapsed + HEARTBEAT);
            self.log(&self.activity.borrow());
        }
        self.was_interrupted() || self.timeout.is_some_and(|timeout| elapsed >= timeout)
    }

    fn notice(&self, event: Event) {
        match event {
            Event::Solving { cost, symmetries: 1 } => {
                self.turn_to(format!("solving {cost}, in full"))
            }
            Event::Solving { cost, symmetries } => {
                self.turn_to(format!("solving {cost}, with {symmetries} symmetries"))
            }
            Event::Greedy(cost) => self.log(&format!("greedy   {cost}")),
            Event::Found(cost) => self.log(&format!("found    {cost}")),
            Event::Refuted(cost) => self.log(&format!("refuted  {cost}")),
        }
    }
}
