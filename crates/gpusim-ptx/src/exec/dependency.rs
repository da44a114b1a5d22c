//! `griddepcontrol`: how a grid overlaps with the one before it in its stream, and the one after.
//!
//! Both forms park the warp until whoever runs the block opens the way and calls [`crate::Block::wake`].

use super::{Exec, Step, Stop};

/// A block's part in a programmatic dependent launch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overlap {
    /// The grid before has yet to complete.
    pub is_early: bool,
    /// A warp has let the next grid start.
    pub has_triggered: bool,
    /// Warps stop at the trigger, so that the next grid can get ahead of them.
    pub stops_at_trigger: bool,
}

impl Exec<'_, '_> {
    pub fn await_prerequisite(&mut self) -> Step {
        if self.port.overlap.is_early {
            return self.park();
        }
        if let Some(counter) = &self.port.counter {
            *self.crossings = counter.crossings_before.max(*self.crossings);
        }
        Ok(())
    }

    pub fn launch_dependents(&mut self) -> Step {
        self.port.overlap.has_triggered = true;
        if self.port.overlap.stops_at_trigger { self.park() } else { Ok(()) }
    }

    /// The instruction is counted when it runs again.
    fn park(&mut self) -> Step {
        // What an earlier wait has watched would wake the warp again at once.
        self.poll.reset();
        self.poll.instructions -= 1;
        Err(Stop::Park)
    }
}
