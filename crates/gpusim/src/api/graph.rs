//! Stream capture, graphs and user objects.

use std::sync::Arc;

use super::stream::HostFunction;
use super::{Array, Buffer, Out, unsupported};
use crate::driver::capture::{Mode, Status, THREAD_MODE};
use crate::driver::graph::{NodeId, Operation};
use crate::driver::user_object::{References, UserObject};
use crate::driver::{Handle, driver};
use crate::error::{Code, Result, require};

fn capture_mode(number: u32) -> Result<Mode> {
    let modes = [Mode::Global, Mode::ThreadLocal, Mode::Relaxed];
    modes
        .get(number as usize)
        .copied()
        .ok_or_else(|| Code::InvalidValue.because("not a capture mode"))
}

fn reference_count(count: u32) -> Result<u64> {
    require(count as i32 > 0, "the count must be from 1 to INT_MAX").map(|()| count.into())
}

fn check_finished(graph: Handle) -> Result<()> {
    match driver()?.is_being_captured(graph) {
        true => Err(Code::IllegalState.because("the graph is still being captured")),
        false => Ok(()),
    }
}

/// A `CUgraphEdgeData` for each of some edges, or null.
pub(super) type EdgeData = Array<u64>;

fn check_plain(edges: EdgeData, count: usize) -> Result<()> {
    match edges.0.is_null() || edges.get(count)?.iter().all(|&data| data == 0) {
        true => Ok(()),
        false => unsupported("an edge that is not a full dependency"),
    }
}

exports! {
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        let driver = driver()?;
        driver.begin_capture(&driver.stream(stream)?, capture_mode(mode)?)
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let driver = driver()?;
        let ended = driver.end_capture(&driver.stream(stream)?);
        graph.set(*ended.as_ref().unwrap_or(&Handle::NULL))?;
        ended.map(drop)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        let mode = mode.ok_or_else(|| Code::InvalidValue.because("the mode is null"))?;
        *mode = THREAD_MODE.replace(capture_mode(*mode)?) as u32;
        Ok(())
    }

    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) {
        cuStreamGetCaptureInfo_v2(stream, status, Out(None), Out(None), Out(None), Out(None)).check()
    }

    fn cuStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
        dependencies: Out<*const NodeId>, count: Out<usize>,
    ) {
        cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, Out(None), count).check()
    }

    fn cuStreamGetCaptureInfo_v3(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
        dependencies: Out<*const NodeId>, edge_data: Out<*const u64>, count: Out<usize>,
    ) {
        require(edge_data.0.is_none() || dependencies.0.is_some(), "edge data needs the dependencies")?;
        let driver = driver()?;
        status.set(match driver.capture_status(&driver.stream(stream)?)? {
            Status::None => 0,
            Status::Active { graph: handle, frontier, edges, len } => {
                id.set_if_wanted(handle.0 as u64);
                graph.set_if_wanted(handle);
                dependencies.set_if_wanted(frontier);
                edge_data.set_if_wanted(edges);
                count.set_if_wanted(len);
                1
            }
            Status::Invalidated => 2,
        })
    }

    fn cuGraphGetNodes(graph: Handle, nodes: Buffer<NodeId>, count: Option<&mut usize>) {
        let count = count.ok_or_else(|| Code::InvalidValue.because("the count is null"))?;
        let all = driver()?.graphs.get(graph)?.nodes();
        *count = nodes.fill(*count, &all).unwrap_or(all.len());
        Ok(())
    }

    fn cuStreamUpdateCaptureDependencies(stream: Handle, nodes: Array<NodeId>, count: usize, flags: u32) {
        const SET: u32 = 1;
        require(flags <= SET, "unknown flags")?;
        let driver = driver()?;
        driver.update_capture_dependencies(&driver.stream(stream)?, nodes.get(count)?, flags == SET)
    }

    fn cuStreamUpdateCaptureDependencies_v2(stream: Handle, nodes: Array<NodeId>, edges: EdgeData, count: usize, flags: u32) {
        check_plain(edges, count)?;
        cuStreamUpdateCaptureDependencies(stream, nodes, count, flags).check()
    }

    fn cuGraphAddDependencies_v2(graph: Handle, from: Array<NodeId>, to: Array<NodeId>, edges: EdgeData, count: usize) {
        check_plain(edges, count)?;
        let graph = driver()?.graphs.get(graph)?;
        from.get(count)?.iter().zip(to.get(count)?).try_for_each(|(&from, &to)| graph.add_edge(from, to))
    }

    fn cuGraphAddEventRecordNode(node: Out<NodeId>, graph: Handle, after: Array<NodeId>, count: usize, event: Handle) {
        let (graph, event) = (driver()?.graphs.get(graph)?, driver()?.events.get(event)?);
        node.set(graph.add_event_node(Operation::Record, &event, after.get(count)?)?)
    }

    fn cuGraphAddEventWaitNode(node: Out<NodeId>, graph: Handle, after: Array<NodeId>, count: usize, event: Handle) {
        let (graph, event) = (driver()?.graphs.get(graph)?, driver()?.events.get(event)?);
        node.set(graph.add_event_node(Operation::Wait, &event, after.get(count)?)?)
    }

    fn cuGraphNodeGetType(node: NodeId, kind: Out<u32>) {
        let driver = driver()?;
        kind.set(driver.graphs.get(node.graph())?.node_type(driver, node)?)
    }

    fn cuGraphNodeGetDependencies(node: NodeId, nodes: Buffer<NodeId>, count: Option<&mut usize>) {
        let count = count.ok_or_else(|| Code::InvalidValue.because("the count is null"))?;
        let all = driver()?.graphs.get(node.graph())?.dependencies(node)?;
        *count = nodes.fill(*count, &all).unwrap_or(all.len());
        Ok(())
    }

    fn cuGraphDestroy(graph: Handle) {
        check_finished(graph)?;
        driver()?.graphs.remove(graph).map(drop)
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) {
        const AUTO_FREE_ON_LAUNCH: u64 = 1;
        const USE_NODE_PRIORITY: u64 = 8;
        if flags & !(AUTO_FREE_ON_LAUNCH | USE_NODE_PRIORITY) != 0 {
            return unsupported(&format!("instantiation with the flags {flags:#x}"));
        }
        check_finished(graph)?;
        let driver = driver()?;
        let graph = driver.graphs.get(graph)?;
        executable.set(driver.executables.add(|_| graph.instantiate()).0)
    }

    fn cuGraphUpload(executable: Handle, stream: Handle) {
        let driver = driver()?;
        driver.executables.get(executable)?;
        driver.check_not_capturing(&driver.stream(stream)?)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        let driver = driver()?;
        driver.launch_graph(&driver.executables.get(executable)?, &driver.stream(stream)?)
    }

    fn cuGraphExecDestroy(executable: Handle) {
        driver()?.executables.remove(executable).map(drop)
    }

    fn cuUserObjectCreate(object: Out<Handle>, argument: usize, destructor: HostFunction, count: u32, flags: u32) {
        require(flags == 1, "the flags must be CU_USER_OBJECT_NO_DESTRUCTOR_SYNC")?;
        let destructor = destructor.ok_or_else(|| Code::InvalidValue.because("the destructor is null"))?;
        let count = reference_count(count)?;
        object.set(driver()?.user_objects.add(|handle| UserObject::new(handle, destructor, argument, count)).0)
    }

    fn cuUserObjectRetain(object: Handle, count: u32) {
        driver()?.user_objects.get(object)?.retain(reference_count(count)?);
        Ok(())
    }

    fn cuUserObjectRelease(object: Handle, count: u32) {
        driver()?.user_objects.get(object)?.release(reference_count(count)?)
    }

    fn cuGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) {
        const MOVE: u32 = 1;
        require(flags <= MOVE, "unknown flags")?;
        let (driver, count) = (driver()?, reference_count(count)?);
        let (graph, object) = (driver.graphs.get(graph)?, driver.user_objects.get(object)?);
        let references = References::new(object.clone(), count);
        if flags == MOVE {
            object.release(count)?;
        }
        graph.objects.lock().push(references);
        Ok(())
    }

    fn cuGraphReleaseUserObject(graph: Handle, object: Handle, count: u32) {
        let (driver, count) = (driver()?, reference_count(count)?);
        let (graph, object) = (driver.graphs.get(graph)?, driver.user_objects.get(object)?);
        let mut objects = graph.objects.lock();
        let is_its = |references: &References| Arc::ptr_eq(&references.object, &object);
        let held: u64 = objects.iter().filter(|references| is_its(references)).map(References::count).sum();
        require(held >= count, "the graph does not hold that many references")?;
        let rest = (held > count).then(|| References::new(object.clone(), held - count));
        objects.retain(|references| !is_its(references));
        objects.extend(rest);
        Ok(())
    }
}
