//! Graphs, and replaying them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::stream::{Completion, Event, Kind, Recorded, Stream};
use super::user_object::References;
use super::{Driver, Handle, Task};
use crate::error::{Code, Result, require};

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
    pub fn graph(self) -> Handle {
        Handle(self.0 >> 32)
    }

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
    /// False if the program added it to the graph itself.
    is_captured: bool,
}

pub struct Graph {
    pub handle: Handle,
    nodes: Mutex<Vec<Node>>,
    pub objects: Mutex<Vec<References>>,
}

pub struct Executable {
    nodes: Vec<Node>,
    /// Whether each node depends on the one before, in the same context.
    is_straight: bool,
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
        let (stream, dependencies) = (stream.clone(), after.to_vec());
        nodes.push(Node { stream, operation, dependencies, is_captured: true });
        self.id(nodes.len() - 1)
    }

    /// Adds a node outside any stream, which records `event` or waits for it.
    pub fn add_event_node(
        &self,
        operation: fn(Weak<Event>) -> Operation,
        event: &Arc<Event>,
        after: &[NodeId],
    ) -> Result<NodeId> {
        self.check_nodes(after)?;
        let (handle, context) = (Handle::unique(), event.context.clone());
        let stream = Stream { handle, context, green: None, kind: Kind::NonBlocking };
        let id = self.add(&stream, operation(Arc::downgrade(event)), after);
        self.nodes.lock()[id.index()].is_captured = false;
        Ok(id)
    }

    pub fn add_edge(&self, from: NodeId, to: NodeId) -> Result<()> {
        self.check_nodes(&[from, to])?;
        if from > to {
            return Err(Code::NotSupported.because("an edge to an earlier node is not simulated"));
        }
        let dependencies = &mut self.nodes.lock()[to.index()].dependencies;
        require(!dependencies.contains(&from), "the graph already has the edge")?;
        dependencies.push(from);
        Ok(())
    }

    pub(super) fn check_nodes(&self, ids: &[NodeId]) -> Result<()> {
        let count = self.nodes.lock().len();
        ids.iter().enumerate().try_for_each(|(at, &id)| {
            require(id.index() < count && id == self.id(id.index()), "a node is not in the graph")?;
            require(!ids[..at].contains(&id), "a node is named twice")
        })
    }

    /// A node's `CUgraphNodeType`.
    pub fn node_type(&self, driver: &Driver, id: NodeId) -> Result<u32> {
        self.check_nodes(&[id])?;
        let operation = self.nodes.lock()[id.index()].operation.clone();
        match operation {
            Operation::Wait(_) => Ok(6),
            Operation::Record(_) => Ok(7),
            Operation::Task(recipe) => match recipe(driver)? {
                Task::Kernel(_) => Ok(0),
                Task::HostFunction(_) => Ok(3),
                _ => {
                    Err(Code::NotSupported.because("the type of a copy or a fill is not simulated"))
                }
            },
        }
    }

    pub fn dependencies(&self, id: NodeId) -> Result<Vec<NodeId>> {
        self.check_nodes(&[id]).map(|()| self.nodes.lock()[id.index()].dependencies.clone())
    }

    /// Whether every captured node is one of `ends`, or leads to one.
    pub(super) fn all_lead_to(&self, ends: &[NodeId]) -> bool {
        let nodes = self.nodes.lock();
        let mut leads_on = vec![false; nodes.len()];
        ends.iter().for_each(|id| leads_on[id.index()] = true);
        for (index, node) in nodes.iter().enumerate().rev() {
            if leads_on[index] {
                node.dependencies.iter().for_each(|id| leads_on[id.index()] = true);
            } else if node.is_captured {
                return false;
            }
        }
        true
    }

    /// The nodes of each captured stream form a chain, which gets a stream of its own to run on.
    pub fn instantiate(&self) -> Executable {
        let (mut nodes, mut chains) = (self.nodes.lock().clone(), HashMap::new());
        for Node { stream, .. } in &mut nodes {
            stream.handle = *chains.entry(stream.identity()).or_insert_with(Handle::unique);
            stream.kind = Kind::NonBlocking;
        }
        let is_straight = nodes.windows(2).enumerate().all(|(index, pair)| {
            pair[1].dependencies.contains(&self.id(index))
                && pair[1].stream.context.handle == pair[0].stream.context.handle
        });
        let _objects = self.objects.lock().clone();
        Executable { nodes, is_straight, _objects, last_launch: Mutex::default() }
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
    /// A graph without branches needs no stream but the one that it is launched on.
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
            let stays = graph.is_straight && node.stream.context.handle == stream.context.handle;
            let done = self.submit(if stays { stream } else { &node.stream }, task, after);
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
