//! Stream capture: which streams record into which graph, and what is forbidden meanwhile.
//!
//! CUDA does not list the calls that the capture modes govern, so that list is gpusim's own choice:
//! allocating, freeing or registering memory, opening an IPC handle, a synchronous copy or fill, and
//! querying or synchronising any stream or event.

use std::cell::Cell;
use std::sync::Arc;

use super::context::Context;
use super::graph::{Graph, NodeId, Operation};
use super::stream::{Completion, Event, Kind, Recorded, Stream};
use super::{Driver, Handle, Task};
use crate::error::{Code, Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

thread_local! {
    pub static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
}

/// Unlike the standard library's id, this one is still there in a program's exit handlers.
fn this_thread() -> libc::pid_t {
    // SAFETY: the call has no requirements.
    unsafe { libc::gettid() }
}

struct Member {
    stream: Stream,
    /// What the stream's next node depends on.
    frontier: Vec<NodeId>,
    /// A `CUgraphEdgeData` for each of the frontier, for programs that ask. All edges are plain.
    edges: Vec<u64>,
}

pub(super) struct Capture {
    /// Its handle also identifies the capture.
    graph: Arc<Graph>,
    mode: Mode,
    thread: libc::pid_t,
    /// The first is the stream that began the capture.
    members: Vec<Member>,
    is_invalidated: bool,
}

pub enum Status {
    None,
    /// The arrays last until the next call on the stream.
    Active {
        graph: Handle,
        frontier: *const NodeId,
        edges: *const u64,
        len: usize,
    },
    Invalidated,
}

impl Member {
    fn new(stream: &Stream, frontier: Vec<NodeId>) -> Self {
        Self { stream: stream.clone(), frontier, edges: Vec::new() }
    }

    fn depend_on(&mut self, nodes: &[NodeId]) {
        self.frontier.extend(nodes);
        self.frontier.sort_unstable();
        self.frontier.dedup();
    }
}

impl Capture {
    fn position(&self, stream: &Stream) -> Option<usize> {
        self.members.iter().position(|member| member.stream.identity() == stream.identity())
    }

    fn check(&self) -> Result<()> {
        if self.is_invalidated { Err(Code::CaptureInvalidated.into()) } else { Ok(()) }
    }

    fn invalidate(&mut self, code: Code, cause: &str) -> Error {
        self.is_invalidated = true;
        code.because(format!("{cause}, so the capture is invalidated"))
    }

    fn add(&mut self, member: usize, operation: Operation) {
        let Member { stream, frontier, .. } = &mut self.members[member];
        *frontier = vec![self.graph.add(stream, operation, frontier)];
    }

    /// Whether work on `stream` would implicitly wait for one of the capturing streams.
    fn precedes(&self, stream: &Stream) -> bool {
        stream.kind == Kind::Legacy
            && self.members.iter().any(|Member { stream: member, .. }| {
                member.kind == Kind::Blocking && member.context.handle == stream.context.handle
            })
    }
}

/// Refuses a call if it conflicts with any captures, and invalidates those.
fn forbid(
    captures: &mut [Capture],
    conflicts: impl Fn(&Capture) -> bool,
    code: Code,
    cause: &str,
) -> Result<()> {
    let mut outcome = Ok(());
    for capture in captures.iter_mut().filter(|capture| conflicts(capture)) {
        outcome = Err(capture.invalidate(code, cause));
    }
    outcome
}

/// The capture that a stream is about to be used in, and its place among the members.
fn find<'c>(
    captures: &'c mut [Capture],
    stream: &Stream,
) -> Result<Option<(&'c mut Capture, usize)>> {
    let cause = "the legacy stream was used while a blocking stream is capturing";
    forbid(captures, |capture| capture.precedes(stream), Code::CaptureImplicit, cause)?;
    let found =
        captures.iter_mut().find_map(|capture| capture.position(stream).map(|at| (capture, at)));
    found.as_ref().map_or(Ok(()), |(capture, _)| capture.check())?;
    Ok(found)
}

fn external_outside_capture() -> Error {
    Code::IllegalState.because("the external flag is only valid on a capturing stream")
}

impl Driver {
    pub fn begin_capture(&self, stream: &Stream, mode: Mode) -> Result<()> {
        if stream.kind == Kind::Legacy {
            return Err(Code::CaptureUnsupported.because("the legacy stream cannot be captured"));
        }
        let mut captures = self.captures.lock();
        if captures.iter().any(|capture| capture.position(stream).is_some()) {
            return Err(Code::IllegalState.because("the stream is already capturing"));
        }
        captures.push(Capture {
            graph: self.graphs.add(Graph::new).1,
            mode,
            thread: this_thread(),
            members: vec![Member::new(stream, Vec::new())],
            is_invalidated: false,
        });
        Ok(())
    }

    pub fn end_capture(&self, stream: &Stream) -> Result<Handle> {
        let mut captures = self.captures.lock();
        let index = captures.iter().position(|capture| capture.position(stream).is_some());
        let index =
            index.ok_or_else(|| Code::IllegalState.because("the stream is not capturing"))?;
        let capture = &mut captures[index];
        if capture.position(stream) != Some(0) {
            return Err(
                capture.invalidate(Code::CaptureUnmatched, "another stream began the capture")
            );
        }
        if capture.mode != Mode::Relaxed && capture.thread != this_thread() {
            return Err(
                capture.invalidate(Code::CaptureWrongThread, "another thread began the capture")
            );
        }
        let capture = captures.swap_remove(index);
        let outcome = capture.check().and_then(|()| {
            match capture.graph.all_lead_to(&capture.members[0].frontier) {
                true => Ok(capture.graph.handle),
                false => Err(Code::CaptureUnjoined
                    .because("the work of a forked stream was not joined back")),
            }
        });
        outcome.inspect_err(|_| drop(self.graphs.remove(capture.graph.handle)))
    }

    /// Discards the captures that began on streams which are being destroyed.
    pub fn abandon_captures(&self, is_doomed: impl Fn(&Stream) -> bool) {
        let mut captures = self.captures.lock();
        for capture in captures.extract_if(.., |capture| is_doomed(&capture.members[0].stream)) {
            drop(self.graphs.remove(capture.graph.handle));
        }
    }

    pub fn is_being_captured(&self, graph: Handle) -> bool {
        self.captures.lock().iter().any(|capture| capture.graph.handle == graph)
    }

    pub fn capture_status(&self, stream: &Stream) -> Result<Status> {
        for capture in self.captures.lock().iter_mut() {
            if capture.precedes(stream) {
                return Err(Code::CaptureImplicit.into());
            }
            let Some(member) = capture.position(stream) else { continue };
            if capture.is_invalidated {
                return Ok(Status::Invalidated);
            }
            let Member { frontier, edges, .. } = &mut capture.members[member];
            edges.resize(frontier.len(), 0);
            return Ok(Status::Active {
                graph: capture.graph.handle,
                frontier: frontier.as_ptr(),
                edges: edges.as_ptr(),
                len: frontier.len(),
            });
        }
        Ok(Status::None)
    }

    /// Adds a node if the stream is capturing, and returns whether it is.
    pub fn capture(&self, stream: &Stream, operation: impl FnOnce() -> Operation) -> Result<bool> {
        let mut captures = self.captures.lock();
        let found = find(&mut captures, stream)?;
        Ok(found.map(|(capture, member)| capture.add(member, operation())).is_some())
    }

    /// Makes the stream's next node depend on `nodes` as well, or `instead`.
    pub fn update_capture_dependencies(
        &self,
        stream: &Stream,
        nodes: &[NodeId],
        instead: bool,
    ) -> Result<()> {
        let mut captures = self.captures.lock();
        let (capture, member) = find(&mut captures, stream)?
            .ok_or_else(|| Code::IllegalState.because("the stream is not capturing"))?;
        capture.graph.check_nodes(nodes)?;
        if instead {
            capture.members[member].frontier.clear();
        }
        capture.members[member].depend_on(nodes);
        Ok(())
    }

    pub fn record_event(
        &self,
        event: &Arc<Event>,
        stream: &Stream,
        is_external: bool,
    ) -> Result<()> {
        let recorded = match find(&mut self.captures.lock(), stream)? {
            None if is_external => return Err(external_outside_capture()),
            None => Recorded::Work(self.submit(stream, Task::Marker, None)),
            Some((capture, member)) if is_external => {
                capture.add(member, Operation::Record(Arc::downgrade(event)));
                return Ok(());
            }
            Some((capture, member)) => Recorded::Captured {
                graph: capture.graph.handle,
                frontier: capture.members[member].frontier.clone(),
            },
        };
        *event.recorded.lock() = recorded;
        Ok(())
    }

    pub fn wait_for_event(
        &self,
        event: &Arc<Event>,
        stream: &Stream,
        is_external: bool,
    ) -> Result<()> {
        let recorded = event.recorded.lock().clone();
        let mut captures = self.captures.lock();
        match (find(&mut captures, stream)?, recorded) {
            (None, _) if is_external => return Err(external_outside_capture()),
            (Some((capture, _)), Recorded::Captured { .. }) if is_external => {
                let cause = "an external wait is for an event that was last recorded in a capture";
                return Err(capture.invalidate(Code::CapturedEvent, cause));
            }
            (Some((capture, member)), _) if is_external => {
                capture.add(member, Operation::Wait(Arc::downgrade(event)));
            }
            (_, Recorded::Never) => {}
            (None, Recorded::Work(done)) => drop(self.submit(stream, Task::Marker, Some(done))),
            (Some((capture, _)), Recorded::Work(_)) => {
                let cause =
                    "a capturing stream waited for an event that was recorded outside the capture";
                return Err(capture.invalidate(Code::CaptureIsolation, cause));
            }
            (Some((capture, member)), Recorded::Captured { graph, frontier })
                if graph == capture.graph.handle =>
            {
                capture.members[member].depend_on(&frontier);
            }
            (_, Recorded::Captured { graph, frontier }) => {
                fork(&mut captures, stream, graph, frontier)?
            }
        }
        Ok(())
    }

    /// For a call that a capture would not see, such as an allocation. The modes decide whether it may be made.
    pub fn check_uncapturable_call(&self) -> Result<()> {
        let mode = THREAD_MODE.get();
        let forbids = |capture: &Capture| match (mode, capture.mode) {
            (Mode::Relaxed, _) | (_, Mode::Relaxed) => false,
            (Mode::Global, Mode::Global) => true,
            _ => capture.thread == this_thread(),
        };
        let cause = "this thread's capture mode does not permit the call during a capture";
        forbid(&mut self.captures.lock(), forbids, Code::CaptureUnsupported, cause)
    }

    /// For a call that needs the stream's work to be real, whatever the modes.
    pub fn check_not_capturing(&self, stream: &Stream) -> Result<()> {
        find(&mut self.captures.lock(), stream)?.map_or(Ok(()), |(capture, _)| {
            Err(capture.invalidate(
                Code::CaptureUnsupported,
                "the call cannot be made on a capturing stream",
            ))
        })
    }

    pub fn check_none_capturing(&self, context: &Context) -> Result<()> {
        let is_ours = |member: &Member| member.stream.context.handle == context.handle;
        let conflicts = |capture: &Capture| capture.members.iter().any(is_ours);
        let cause = "a stream of the context is capturing";
        forbid(&mut self.captures.lock(), conflicts, Code::CaptureUnsupported, cause)
    }

    /// The work that an event stands for, for a host thread that wants to look at it.
    pub fn observe_event(&self, event: &Event) -> Result<Option<Arc<Completion>>> {
        let recorded = event.recorded.lock().clone();
        if let Recorded::Captured { graph, .. } = recorded {
            let cause = "the event was last recorded in a capture";
            let is_its = |capture: &Capture| capture.graph.handle == graph;
            forbid(&mut self.captures.lock(), is_its, Code::CapturedEvent, cause)?;
            return Err(Code::CapturedEvent.because(cause));
        }
        self.check_uncapturable_call()?;
        Ok(recorded.work())
    }
}

/// Brings a stream into the capture of `graph`, which it is not part of yet.
fn fork(
    captures: &mut [Capture],
    stream: &Stream,
    graph: Handle,
    frontier: Vec<NodeId>,
) -> Result<()> {
    let has_stream = |capture: &Capture| capture.position(stream).is_some();
    let Some(index) = captures.iter().position(|capture| capture.graph.handle == graph) else {
        let cause = "the event was last recorded in a capture that has ended";
        forbid(captures, has_stream, Code::CapturedEvent, cause)?;
        return Err(Code::CapturedEvent.because(cause));
    };
    if captures.iter().any(has_stream) {
        let is_either = |capture: &Capture| has_stream(capture) || capture.graph.handle == graph;
        return forbid(
            captures,
            is_either,
            Code::CaptureMerge,
            "the wait would merge two captures",
        );
    }
    let capture = &mut captures[index];
    capture.check()?;
    if stream.kind == Kind::Legacy {
        return Err(capture
            .invalidate(Code::CaptureImplicit, "the legacy stream waited for a captured event"));
    }
    capture.members.push(Member::new(stream, frontier));
    Ok(())
}
