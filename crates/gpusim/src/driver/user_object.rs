//! User objects: a program's resource, whose destructor runs once nothing refers to it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::engine::call_back;
use super::{DRIVER, Handle};
use crate::error::{Result, require};

pub struct UserObject {
    handle: Handle,
    destructor: extern "C" fn(usize),
    argument: usize,
    counts: Mutex<Counts>,
}

struct Counts {
    program: u64,
    graphs: u64,
}

/// One graph's references to an object.
pub struct References {
    pub object: Arc<UserObject>,
    count: u64,
}

impl UserObject {
    pub fn new(
        handle: Handle,
        destructor: extern "C" fn(usize),
        argument: usize,
        count: u64,
    ) -> Self {
        Self {
            handle,
            destructor,
            argument,
            counts: Mutex::new(Counts { program: count, graphs: 0 }),
        }
    }

    pub fn retain(&self, count: u64) {
        self.counts.lock().program += count;
    }

    pub fn release(&self, count: u64) -> Result<()> {
        let mut counts = self.counts.lock();
        require(counts.program >= count, "the program does not hold that many references")?;
        counts.program -= count;
        self.destroy_if_unused(&counts);
        Ok(())
    }

    fn destroy_if_unused(&self, counts: &Counts) {
        if counts.program + counts.graphs == 0
            && DRIVER.wait().user_objects.remove(self.handle).is_ok()
        {
            let (destructor, argument) = (self.destructor, self.argument);
            call_back(move || destructor(argument));
        }
    }
}

impl References {
    pub fn new(object: Arc<UserObject>, count: u64) -> Self {
        object.counts.lock().graphs += count;
        Self { object, count }
    }

    pub fn count(&self) -> u64 {
        self.count
    }
}

impl Clone for References {
    fn clone(&self) -> Self {
        Self::new(self.object.clone(), self.count)
    }
}

impl Drop for References {
    fn drop(&mut self) {
        let mut counts = self.object.counts.lock();
        counts.graphs -= self.count;
        self.object.destroy_if_unused(&counts);
    }
}
