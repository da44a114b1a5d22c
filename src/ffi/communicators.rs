//! Exports that create, query and end communicators, and their operators.

use std::ffi::{c_char, c_int, c_void};

use super::abi::{
    self, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t,
    ncclScalarResidence_t, ncclUniqueId,
};
use super::arguments::{self, check_config, communicator, handle, non_null, rank_count, store};
use super::boundary::{exports, remember};
use crate::arithmetic::Scale;
use crate::comm::Init;
use crate::comm::group::{self, Closing};
use crate::control::UniqueId;
use crate::error::{Result, fail};

/// Stores a handle for each rank in `handles`, which has room for them, or nulls on failure.
unsafe fn create(handles: *mut ncclComm_t, inits: Vec<Init>) -> Result<()> {
    let created: Vec<_> = inits.iter().map(|init| handle(init.communicator)).collect();
    let outcome = group::init(inits);
    for (place, created) in created.into_iter().enumerate() {
        let created = if outcome.is_ok() { created } else { std::ptr::null_mut() };
        // SAFETY: the caller vouches for the room.
        unsafe { handles.add(place).write(created) };
    }
    outcome
}

unsafe fn init_rank(
    comm: *mut ncclComm_t,
    ranks: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: *const ncclConfig_t,
) -> Result<()> {
    // SAFETY: `comm` and `config` are null or valid.
    unsafe {
        store("comm", comm, std::ptr::null_mut())?;
        check_config(config)?;
        let ranks = rank_count(ranks)?;
        let rank = arguments::rank("rank", rank, ranks)?;
        let id = UniqueId::from_bytes(&id.internal.map(|byte| byte.to_ne_bytes()[0]))?;
        create(comm, vec![Init::new(id, rank, ranks, None)])
    }
}

unsafe fn init_all(comms: *mut ncclComm_t, ranks: c_int, devices: *const c_int) -> Result<()> {
    non_null("comms", comms)?;
    let (ranks, id) = (rank_count(ranks)?, UniqueId::generate()?);
    let init = |rank: u32| {
        // SAFETY: the array, if there is one, has an element for each rank.
        let listed = (!devices.is_null()).then(|| unsafe { devices.add(rank as usize).read() });
        Init::new(id, rank, ranks, listed.or(Some(rank.cast_signed())))
    };
    // SAFETY: the array has an element for each rank.
    unsafe { create(comms, (0..ranks).map(init).collect()) }
}

/// As in NCCL, closing a null communicator does nothing.
unsafe fn close(comm: ncclComm_t, closing: Closing) -> Result<()> {
    // SAFETY: the handle is a communicator's.
    if comm.is_null() { Ok(()) } else { group::close(unsafe { communicator(comm) }?, closing) }
}

exports! {
    fn ncclGetUniqueId(id: *mut ncclUniqueId) {
        let internal = UniqueId::generate()?.to_bytes().map(|byte| c_char::from_ne_bytes([byte]));
        // SAFETY: the pointer is null or valid.
        unsafe { store("uniqueId", id, ncclUniqueId { internal }) }
    }

    fn ncclCommInitRank(comm: *mut ncclComm_t, ranks: c_int, id: ncclUniqueId, rank: c_int) {
        // SAFETY: the pointer is null or valid.
        unsafe { init_rank(comm, ranks, id, rank, std::ptr::null()) }.inspect_err(group::spoil)
    }

    fn ncclCommInitRankConfig(
        comm: *mut ncclComm_t, ranks: c_int, id: ncclUniqueId, rank: c_int,
        config: *mut ncclConfig_t,
    ) {
        // SAFETY: the pointers are null or valid.
        unsafe { init_rank(comm, ranks, id, rank, config) }.inspect_err(group::spoil)
    }

    fn ncclCommInitAll(comms: *mut ncclComm_t, ranks: c_int, devices: *const c_int) {
        // SAFETY: the arrays are null or have an element for each rank.
        unsafe { init_all(comms, ranks, devices) }.inspect_err(group::spoil)
    }

    fn ncclCommFinalize(comm: ncclComm_t) {
        // SAFETY: the handle is null or a communicator's.
        unsafe { close(comm, Closing::Finalize) }
    }

    fn ncclCommDestroy(comm: ncclComm_t) {
        // SAFETY: the handle is null or a communicator's.
        unsafe { close(comm, Closing::Destroy) }
    }

    fn ncclCommAbort(comm: ncclComm_t) {
        // SAFETY: the handle is a communicator's.
        if comm.is_null() { Ok(()) } else { unsafe { communicator(comm) }?.abort() }
    }

    fn ncclCommCount(comm: ncclComm_t, count: *mut c_int) {
        // SAFETY: both are null or valid.
        unsafe { store("count", count, communicator(comm)?.ranks.cast_signed()) }
    }

    fn ncclCommUserRank(comm: ncclComm_t, rank: *mut c_int) {
        // SAFETY: both are null or valid.
        unsafe { store("rank", rank, communicator(comm)?.rank.cast_signed()) }
    }

    fn ncclCommCuDevice(comm: ncclComm_t, device: *mut c_int) {
        // SAFETY: both are null or valid.
        unsafe { store("device", device, communicator(comm)?.device.unwrap_or(-1)) }
    }

    fn ncclCommGetAsyncError(comm: ncclComm_t, state: *mut ncclResult_t) {
        // SAFETY: both are null or valid.
        unsafe {
            let failure = communicator(comm)?.failure().inspect(|error| remember(error.to_string()));
            let code = failure.map_or(abi::ncclSuccess, |error| error.code() as ncclResult_t);
            store("asyncError", state, code)
        }
    }

    fn ncclRedOpCreatePreMulSum(
        operator: *mut ncclRedOp_t, scalar: *mut c_void, data_type: ncclDataType_t,
        residence: ncclScalarResidence_t, comm: ncclComm_t,
    ) {
        // SAFETY: the handle is null or a communicator's.
        let (comm, data_type) = (unsafe { communicator(comm) }?, arguments::data_type(data_type)?);
        non_null("op", operator)?;
        non_null("scalar", scalar)?;
        let scale = match residence {
            abi::ncclScalarDevice => Scale::MultiplyAt(scalar as usize),
            // SAFETY: the scalar is one element in host memory.
            abi::ncclScalarHostImmediate => Scale::Multiply(unsafe { data_type.read(scalar as usize) }),
            other => fail!(InvalidArgument, "{} is not a scalar residence", other.cast_signed()),
        };
        // SAFETY: the pointer is valid.
        unsafe { store("op", operator, comm.create_operator(data_type, scale)?) }
    }

    fn ncclRedOpDestroy(operator: ncclRedOp_t, comm: ncclComm_t) {
        // SAFETY: the handle is null or a communicator's.
        unsafe { communicator(comm) }?.destroy_operator(operator)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn oxcclLastAlgorithm(comm: ncclComm_t) -> *const c_char {
    // SAFETY: the handle is null or a communicator's.
    unsafe { communicator(comm) }.map_or(c"".as_ptr(), |comm| comm.last_algorithm())
}
