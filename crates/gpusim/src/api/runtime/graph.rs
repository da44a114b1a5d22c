//! Stream capture, graphs and user objects.

use super::bind;
use crate::api::graph::*;
use crate::api::stream::HostFunction;
use crate::api::{Array, Buffer, Out};
use crate::driver::Handle;
use crate::driver::graph::NodeId;

forward! {
    after bind;
    cudaStreamBeginCapture(stream: Handle, mode: u32) => cuStreamBeginCapture_v2(stream, mode);
    cudaStreamEndCapture(stream: Handle, graph: Out<Handle>) => cuStreamEndCapture(stream, graph);
    cudaStreamIsCapturing(stream: Handle, status: Out<u32>) => cuStreamIsCapturing(stream, status);
    cudaStreamGetCaptureInfo(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
        dependencies: Out<*const NodeId>, edge_data: Out<*const u64>, count: Out<usize>
    ) => cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, edge_data, count);
    cudaStreamUpdateCaptureDependencies(
        stream: Handle, nodes: Array<NodeId>, edges: EdgeData, count: usize, flags: u32
    ) => cuStreamUpdateCaptureDependencies_v2(stream, nodes, edges, count, flags);
    cudaGraphAddDependencies(
        graph: Handle, from: Array<NodeId>, to: Array<NodeId>, edges: EdgeData, count: usize
    ) => cuGraphAddDependencies_v2(graph, from, to, edges, count);
    cudaGraphAddEventRecordNode(
        node: Out<NodeId>, graph: Handle, after: Array<NodeId>, count: usize, event: Handle
    ) => cuGraphAddEventRecordNode(node, graph, after, count, event);
    cudaGraphGetNodes(graph: Handle, nodes: Buffer<NodeId>, count: Option<&mut usize>) => cuGraphGetNodes(graph, nodes, count);
    cudaGraphDestroy(graph: Handle) => cuGraphDestroy(graph);
    cudaGraphInstantiate(executable: Out<Handle>, graph: Handle, flags: u64) => cuGraphInstantiateWithFlags(executable, graph, flags);
    cudaGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) => cuGraphInstantiateWithFlags(executable, graph, flags);
    cudaGraphUpload(executable: Handle, stream: Handle) => cuGraphUpload(executable, stream);
    cudaGraphLaunch(executable: Handle, stream: Handle) => cuGraphLaunch(executable, stream);
    cudaGraphExecDestroy(executable: Handle) => cuGraphExecDestroy(executable);
    cudaUserObjectCreate(object: Out<Handle>, argument: usize, destructor: HostFunction, count: u32, flags: u32) => cuUserObjectCreate(object, argument, destructor, count, flags);
    cudaUserObjectRetain(object: Handle, count: u32) => cuUserObjectRetain(object, count);
    cudaUserObjectRelease(object: Handle, count: u32) => cuUserObjectRelease(object, count);
    cudaGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) => cuGraphRetainUserObject(graph, object, count, flags);
    cudaGraphReleaseUserObject(graph: Handle, object: Handle, count: u32) => cuGraphReleaseUserObject(graph, object, count);
}

runtime! {
    fn cudaThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        cuThreadExchangeStreamCaptureMode(mode).check()
    }
}
