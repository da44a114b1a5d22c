//! How a search reports its progress and learns that it must stop.

use crate::Cost;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The solver starts on an instance, or on a phase of one, among plans that have so many
    /// symmetries: 1 for the full problem.
    Solving {
        cost: Cost,
        symmetries: usize,
    },
    /// The best plan so far, before the solver has run.
    Greedy(Cost),
    Found(Cost),
    Refuted(Cost),
}

pub trait Watcher {
    /// Called many times a second. Once true, it stays true.
    fn should_stop(&self) -> bool;

    fn notice(&self, _event: Event) {}
}
