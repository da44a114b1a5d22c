//! The schedules that a communicator has lowered, each once.

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_plan::builtin::Builtin;
use oxccl_plan::lower::{Usage, revisit_results};
use oxccl_plan::select::{Origin, Part};
use oxccl_plan::{Protocol, Schedule};

use crate::launch::Routine;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// By digest.
    Plan([u8; 32], Protocol, Usage),
    Builtin(Builtin, Protocol, Usage),
    /// By the number of the routine whose results it goes over.
    Revisit(usize),
}

#[derive(Default)]
pub struct Routines(HashMap<Key, Arc<Routine>>);

impl Routines {
    pub fn lowered(&mut self, part: &Part, rank: u32, usage: Usage) -> Arc<Routine> {
        let key = match &part.origin {
            Origin::Plan(entry) => Key::Plan(entry.verified.digest, part.protocol, usage),
            Origin::Builtin(builtin) => Key::Builtin(builtin.clone(), part.protocol, usage),
        };
        self.find_or_make(key, || Schedule {
            program: match &part.origin {
                Origin::Plan(entry) => entry.verified.lower(rank, usage),
                Origin::Builtin(builtin) => builtin.lower(rank, usage),
            },
            chunks_per_segment: part.shape().chunks_per_segment,
            protocol: part.protocol,
        })
    }

    /// The routine that scales what `routine` wrote to the output.
    pub fn revisiting(&mut self, routine: &Routine) -> Arc<Routine> {
        let schedule = &routine.schedule;
        let make = || Schedule { program: revisit_results(&schedule.program), ..*schedule };
        self.find_or_make(Key::Revisit(routine.id), make)
    }

    fn find_or_make(&mut self, key: Key, make: impl FnOnce() -> Schedule) -> Arc<Routine> {
        let id = self.0.len();
        self.0.entry(key).or_insert_with(|| Arc::new(Routine { id, schedule: make() })).clone()
    }
}
