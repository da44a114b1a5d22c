//! Graphs, and replaying them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::stream::{Completion, Event, Kind, Recorded, Stream};
use super::user_object::References;
use super::{Driver, Handle, Task};
use crate::error::{Code, Result};

type Recipe = dyn Fn(&Driver) -> Result<Task> + Send + Sync;

#[derive(Clone)]
pub enum Operation {
    /// Makes the task afresh for each launch, so that what has been freed since the capture is noticed.
    Task(Arc<Recipe>),
    Record(Weak<Event>),
    Wait(Weak<Event>),
}

impl Operation {
    pub fn task(recipe: impl Fn(&Driver) -> Result<Task> + Send + Sync + 'static) -> Self {
        Self::Task(Arc::new(recipe))
    }
}

/// A `CUgraphNode`: the graph's handle, and below it the node's index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct NodeId(usize);

impl NodeId {
    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

#[derive(Clone)]
struct Node {
    stream: Stream,
    operation: Operation,
    /// All are earlier nodes.
    dependencies: Vec<NodeId>,
}

pub struct Graph {
    pub handle: Handle,
    nodes: Mutex<Vec<Node>>,
    pub objects: Mutex<Vec<References>>,
}

pub struct Executable {
    nodes: Vec<Node>,
    _objects: Vec<References>,
    last_launch: Mutex<Option<Arc<Completion>>>,
}

impl Graph {
    pub(super) fn new(handle: Handle) -> Self {
        Self { handle, nodes: Mutex::default(), objects: Mutex::default() }
    }

    fn id(&self, index: usize) -> NodeId {
        NodeId(self.handle.0 << 32 | index)
    }

    pub fn nodes(&self) -> Vec<NodeId> {
        (0..self.nodes.lock().len()).map(|index| self.id(index)).collect()
    }

    pub(super) fn add(&self, stream: &Stream, operation: Operation, after: &[NodeId]) -> NodeId {
        let mut nodes = self.nodes.lock();
        nodes.push(Node { stream: stream.clone(), operation, dependencies: after.to_vec() });
        self.id(nodes.len() - 1)
    }

    /// Whether every node is one of `ends`, or has another that depends on it.
    pub(super) fn all_lead_to(&self, ends: &[NodeId]) -> bool {
        let nodes = self.nodes.lock();
        let mut leads_on = vec![false; nodes.len()];
        for id in nodes.iter().flat_map(|node| &node.dependencies).chain(ends) {
            leads_on[id.index()] = true;
        }
        !leads_on.contains(&false)
    }

    /// The nodes of each captured stream form a chain, which gets a stream of its own to run on.
    pub fn instantiate(&self) -> Executable {
        let (mut nodes, mut chains) = (self.nodes.lock().clone(), HashMap::new());
        for Node { stream, .. } in &mut nodes {
            stream.handle = *chains.entry(stream.identity()).or_insert_with(Handle::unique);
            stream.kind = Kind::NonBlocking;
        }
        Executable { nodes, _objects: self.objects.lock().clone(), last_launch: Mutex::default() }
    }
}

impl Node {
    fn task(&self, driver: &Driver) -> Result<Task> {
        self.stream.context.check()?;
        match &self.operation {
            Operation::Task(recipe) => recipe(driver),
            Operation::Record(event) | Operation::Wait(event) if event.strong_count() == 0 => {
                Err(Code::InvalidHandle.because("an event that the graph uses was destroyed"))
            }
            Operation::Record(_) | Operation::Wait(_) => Ok(Task::Marker),
        }
    }
}

impl Driver {
    pub fn launch_graph(&self, graph: &Arc<Executable>, stream: &Stream) -> Result<()> {
        self.check_not_capturing(stream)?;
        let tasks = graph.nodes.iter().map(|node| node.task(self)).collect::<Result<Vec<_>>>()?;
        let mut last_launch = graph.last_launch.lock();
        let start = self.submit(stream, Task::Marker, last_launch.take());
        let mut ends: Vec<Arc<Completion>> = Vec::with_capacity(tasks.len());
        for (node, task) in graph.nodes.iter().zip(tasks) {
            let mut after = vec![start.clone()];
            after.extend(node.dependencies.iter().map(|id| ends[id.index()].clone()));
            if let Operation::Wait(event) = &node.operation {
                after
                    .extend(event.upgrade().and_then(|event| event.recorded.lock().clone().work()));
            }
            let done = self.submit(&node.stream, task, after);
            if let Operation::Record(event) = &node.operation
                && let Some(event) = event.upgrade()
            {
                *event.recorded.lock() = Recorded::Work(done.clone());
            }
            ends.push(done);
        }
        *last_launch = Some(self.submit(stream, Task::EndOfGraph { _alive: graph.clone() }, ends));
        Ok(())
    }
}
