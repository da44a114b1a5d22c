//! Streams and events.

use super::bind;
use crate::api::Out;
use crate::api::stream::*;
use crate::driver::Handle;

forward! {
    after bind;
    cudaStreamCreate(stream: Out<Handle>) => cuStreamCreate(stream, 0);
    cudaStreamCreateWithFlags(stream: Out<Handle>, flags: u32) => cuStreamCreate(stream, flags);
    cudaStreamCreateWithPriority(stream: Out<Handle>, flags: u32, priority: i32) => cuStreamCreateWithPriority(stream, flags, priority);
    cudaStreamDestroy(stream: Handle) => cuStreamDestroy_v2(stream);
    cudaStreamGetFlags(stream: Handle, flags: Out<u32>) => cuStreamGetFlags(stream, flags);
    cudaStreamQuery(stream: Handle) => cuStreamQuery(stream);
    cudaStreamSynchronize(stream: Handle) => cuStreamSynchronize(stream);
    cudaStreamWaitEvent(stream: Handle, event: Handle, flags: u32) => cuStreamWaitEvent(stream, event, flags);
    cudaLaunchHostFunc(stream: Handle, function: HostFunction, argument: usize) => cuLaunchHostFunc(stream, function, argument);
    cudaEventCreate(event: Out<Handle>) => cuEventCreate(event, 0);
    cudaEventCreateWithFlags(event: Out<Handle>, flags: u32) => cuEventCreate(event, flags);
    cudaEventDestroy(event: Handle) => cuEventDestroy_v2(event);
    cudaEventRecord(event: Handle, stream: Handle) => cuEventRecord(event, stream);
    cudaEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) => cuEventRecordWithFlags(event, stream, flags);
    cudaEventQuery(event: Handle) => cuEventQuery(event);
    cudaEventSynchronize(event: Handle) => cuEventSynchronize(event);
    cudaEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) => cuEventElapsedTime_v2(milliseconds, start, end);
}
