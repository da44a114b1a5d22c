//! The few queues through which a context's streams reach the GPU.
//!
//! Work leaves a queue in order. So work that waits for something holds up all that was submitted after
//! it to any stream of that queue, while kernels that have left still overlap.
//!
//! Streams are dealt onto the queues in the order of their first use. A graph without branches runs on
//! its launch stream. In any other, each captured stream and each added node takes a stream of its own.

use std::collections::HashMap;
use std::sync::Arc;

use super::Handle;
use super::engine::Work;
use super::stream::Completion;

#[derive(Default)]
struct Context {
    /// By stream. They are dealt out in the order of first use.
    queues: HashMap<Handle, usize>,
    /// By queue: its last work's leaving it.
    last_starts: HashMap<usize, Arc<Completion>>,
}

pub(super) struct HardwareQueues {
    count: usize,
    contexts: HashMap<Handle, Context>,
}

impl HardwareQueues {
    pub fn new(count: u32) -> Self {
        Self { count: count as usize, contexts: HashMap::new() }
    }

    /// Puts `work` at the end of its stream's queue.
    pub fn admit(&mut self, work: &mut Work) {
        let context = self.contexts.entry(work.stream.context.handle).or_default();
        let next = context.queues.len() % self.count;
        let queue = *context.queues.entry(work.stream.handle).or_insert(next);
        let started = work.started.insert(Arc::default()).clone();
        work.dependencies.extend(context.last_starts.insert(queue, started));
    }
}
