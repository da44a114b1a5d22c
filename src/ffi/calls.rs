//! Exports that move data, and the groups around them.

use std::ffi::{c_int, c_void};

use oxccl_plan::Collective;

use super::abi::{cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclSum};
use super::arguments::{self, communicator, non_null};
use super::boundary::exports;
use crate::comm::{PlanChoice, Request, buffer_bytes, group};
use crate::error::Result;
use crate::launch::{Direction, Transfer};

/// The arguments of any collective, unchecked.
pub(super) struct Unchecked {
    pub send: *const c_void,
    pub receive: *mut c_void,
    pub count: usize,
    pub data_type: ncclDataType_t,
    pub operator: ncclRedOp_t,
    pub root: c_int,
    pub plan: PlanChoice,
}

impl Unchecked {
    /// Without an operator, a root or a named plan.
    #[inline]
    pub fn new(
        send: *const c_void,
        receive: *mut c_void,
        count: usize,
        data_type: ncclDataType_t,
    ) -> Self {
        let plan = PlanChoice::Automatic;
        Self { send, receive, count, data_type, operator: ncclSum, root: 0, plan }
    }

    /// The handle is null or a communicator's, and the buffers are valid until the call has run.
    #[inline]
    pub unsafe fn call(
        self,
        collective: Collective,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> Result<()> {
        let Self { count, operator, plan, .. } = self;
        let checked_call = || {
            // SAFETY: the caller vouches for the handle.
            let comm = unsafe { communicator(comm) }?;
            let data_type = arguments::data_type(self.data_type)?;
            let root = arguments::rank("root", self.root, comm.ranks)?;
            let (input, output) = (self.send as usize, self.receive as usize);
            let request =
                Request { collective, input, output, count, data_type, operator, root, plan };
            // SAFETY: the caller vouches for the buffers.
            unsafe { comm.call(&request, stream as usize) }
        };
        checked_call().inspect_err(group::spoil)
    }
}

/// Each is `NAME(send, receive, count, type, [operator], [root], comm, stream)`.
macro_rules! collectives {
    ($($name:ident: $collective:ident($($field:ident: $type:ty),*);)+) => {
        exports! {$(
            fn $name(
                send: *const c_void, receive: *mut c_void, count: usize, data_type: ncclDataType_t,
                $($field: $type,)* comm: ncclComm_t, stream: cudaStream_t,
            ) {
                let arguments = Unchecked { $($field,)* ..Unchecked::new(send, receive, count, data_type) };
                // SAFETY: the contract is the export's.
                unsafe { arguments.call(Collective::$collective, comm, stream) }
            }
        )+}
    };
}

collectives! {
    ncclAllReduce: AllReduce(operator: ncclRedOp_t);
    ncclReduceScatter: ReduceScatter(operator: ncclRedOp_t);
    ncclReduce: Reduce(operator: ncclRedOp_t, root: c_int);
    ncclAllGather: AllGather();
    ncclAlltoAll: AllToAll();
    ncclAllToAll: AllToAll();
    ncclBroadcast: Broadcast(root: c_int);
    ncclGather: Gather(root: c_int);
    ncclScatter: Scatter(root: c_int);
}

unsafe fn transfer(
    direction: Direction,
    buffer: *const c_void,
    count: usize,
    data_type: ncclDataType_t,
    peer: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> Result<()> {
    // SAFETY: the handle is null or a communicator's.
    let comm = unsafe { communicator(comm) }?;
    let bytes = buffer_bytes(count, arguments::data_type(data_type)?, 1)?;
    let peer = arguments::rank("peer", peer, comm.ranks)?;
    if bytes > 0 {
        non_null("the buffer", buffer)?;
    }
    let transfer = Transfer { direction, peer, address: buffer as usize, bytes };
    // SAFETY: the buffer is valid until the transfer has run.
    unsafe { comm.transfer(transfer, stream as usize) }
}

exports! {
    fn ncclBcast(
        buffer: *mut c_void, count: usize, data_type: ncclDataType_t, root: c_int,
        comm: ncclComm_t, stream: cudaStream_t,
    ) {
        let arguments = Unchecked { root, ..Unchecked::new(buffer, buffer, count, data_type) };
        // SAFETY: the contract is the export's.
        unsafe { arguments.call(Collective::Broadcast, comm, stream) }
    }

    fn ncclSend(
        buffer: *const c_void, count: usize, data_type: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t,
    ) {
        // SAFETY: the contract is the export's.
        unsafe { transfer(Direction::Send, buffer, count, data_type, peer, comm, stream) }
            .inspect_err(group::spoil)
    }

    fn ncclRecv(
        buffer: *mut c_void, count: usize, data_type: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t,
    ) {
        // SAFETY: the contract is the export's.
        unsafe { transfer(Direction::Receive, buffer, count, data_type, peer, comm, stream) }
            .inspect_err(group::spoil)
    }

    fn ncclGroupStart() {
        group::start();
        Ok(())
    }

    fn ncclGroupEnd() {
        // SAFETY: each call in the group promised that its buffers outlive it.
        unsafe { group::end() }
    }
}
