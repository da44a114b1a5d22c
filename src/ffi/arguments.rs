//! Checks and converts C arguments.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;
use std::sync::Arc;

use oxccl_plan::select::BlockLimits;

use super::abi::{
    self, NCCL_API_MAGIC, NCCL_CONFIG_UNDEF_INT, ncclComm_t, ncclConfig_t, ncclDataType_t,
};
use crate::base::arithmetic::DataType;
pub use crate::base::call::{rank, rank_count};
use crate::base::error::{Error, Result, fail};
use crate::base::rma::RmaLimits;
use crate::base::settings::{NvlsSettings, Preferences};
use crate::comm::table::{self, Found};
use crate::comm::{Communicator, Intent, group};

#[inline(always)]
pub fn communicator(handle: ncclComm_t) -> Result<Found> {
    table::find(handle.addr())
}

/// Fails the open group, if any, and has the other ranks told if the handle is a communicator's.
#[cold]
pub fn refuse(handle: ncclComm_t, intents: &[Intent], reason: &Error) {
    match communicator(handle) {
        Ok(communicator) => communicator.refuse(intents, reason),
        Err(_) => group::poison(reason),
    }
}

/// Runs a step of a call that other ranks take part in, and [refuses](refuse) the call if that fails.
#[inline(always)]
pub fn refusable<T>(
    handle: ncclComm_t,
    intent: Intent,
    step: impl FnOnce() -> Result<T>,
) -> Result<T> {
    step().inspect_err(|reason| refuse(handle, &[intent], reason))
}

/// Until its init has ended, a communicator may not know its rank or size.
pub fn ready_communicator(handle: ncclComm_t) -> Result<Found> {
    let communicator = communicator(handle)?;
    communicator.lineage()?;
    Ok(communicator)
}

pub fn handle(communicator: Arc<Communicator>) -> ncclComm_t {
    std::ptr::without_provenance_mut(table::insert(communicator))
}

#[inline]
pub fn data_type(value: ncclDataType_t) -> Result<DataType> {
    match DataType::ALL.get(value as usize) {
        Some(&data_type) => Ok(data_type),
        None => fail!(InvalidArgument, "{} is not a data type", value.cast_signed()),
    }
}

/// Gives the list called `name`. It is null or has that many entries, and outlives the result.
pub unsafe fn list<'a, T>(name: &str, pointer: *const T, entries: c_int) -> Result<&'a [T]> {
    match usize::try_from(entries) {
        Ok(0) => Ok(&[]),
        // SAFETY: the caller vouches for the entries.
        Ok(entries) => non_null(name, pointer)
            .map(|()| unsafe { std::slice::from_raw_parts(pointer, entries) }),
        Err(_) => fail!(InvalidArgument, "{name} cannot have {entries} entries"),
    }
}

pub fn non_null<T>(name: &str, pointer: *const T) -> Result<()> {
    if pointer.is_null() {
        fail!(InvalidArgument, "{name} is a null pointer");
    }
    Ok(())
}

/// Writes a result through the argument called `name`, which is null or valid.
pub unsafe fn store<T>(name: &str, pointer: *mut T, value: T) -> Result<()> {
    non_null(name, pointer)?;
    // SAFETY: a pointer that is not null is valid.
    unsafe { pointer.write(value) };
    Ok(())
}

/// Gives the size of one of NCCL's growing structs, which all start with that and a magic number.
///
/// # Safety
/// The pointer is to such a struct, or to at least 12 bytes of something else.
pub unsafe fn struct_size<T>(pointer: *const T, initializer: &str) -> Result<usize> {
    // SAFETY: the caller vouches for the bytes.
    let (size, magic) = unsafe {
        (pointer.cast::<usize>().read(), pointer.cast::<usize>().add(1).cast::<u32>().read())
    };
    if magic != NCCL_API_MAGIC || size <= offset_of!(ncclConfig_t, blocking) {
        fail!(InvalidArgument, "the struct was not initialised with {initializer}");
    }
    Ok(size)
}

/// Gives nothing for a string that is null or empty.
pub unsafe fn optional_text(text: *const c_char) -> Option<String> {
    // SAFETY: a pointer that is not null is to a C string.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    (!text.is_empty()).then(|| text.to_string_lossy().into_owned())
}

/// Gives nothing if there is no config.
pub unsafe fn preferences(config: *const ncclConfig_t) -> Result<Option<Preferences>> {
    if config.is_null() {
        return Ok(None);
    }
    // SAFETY: the pointer is to a config.
    let size = unsafe { struct_size(config, "NCCL_CONFIG_INITIALIZER") }?;
    // SAFETY: the fields are read only if its size covers them.
    let (least, most, net) = unsafe {
        match size > offset_of!(ncclConfig_t, netName) {
            true => ((*config).minCTAs, (*config).maxCTAs, (*config).netName),
            false => (NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, std::ptr::null()),
        }
    };
    // SAFETY: as above, and the names are null or C strings.
    let (net, name, traffic_class) = unsafe {
        let has_name = size > offset_of!(ncclConfig_t, commName);
        // The class lies in what was padding before 2.26.
        let has_class = size > offset_of!(ncclConfig_t, trafficClass) && (*config).version >= 22600;
        (
            optional_text(net),
            has_name.then(|| optional_text((*config).commName)).flatten(),
            has_class.then(|| (*config).trafficClass).filter(|&class| class >= 0),
        )
    };
    let [least, most] =
        [least, most].map(|value| (value != NCCL_CONFIG_UNDEF_INT).then_some(value));
    if least.into_iter().chain(most).any(|value| value < 1) || most.is_some() && least > most {
        fail!(InvalidArgument, "the config's minCTAs and maxCTAs must be at least 1, and in order");
    }
    let [least, most] = [least, most].map(|value| value.map(c_int::cast_unsigned));
    let has_mode = size > offset_of!(ncclConfig_t, graphUsageMode);
    // SAFETY: the field is read only if the size covers it.
    let graph_mixing = match has_mode.then(|| unsafe { (*config).graphUsageMode }) {
        None | Some(NCCL_CONFIG_UNDEF_INT) => None,
        Some(mode @ 0..=2) => Some(mode == 2),
        Some(mode) => {
            fail!(InvalidArgument, "the config's graphUsageMode is {mode}, not 0, 1 or 2")
        }
    };
    let count = |name, value: Option<c_int>| match value {
        None | Some(NCCL_CONFIG_UNDEF_INT) => Ok(None),
        Some(count @ 0..) => Ok(Some(count.cast_unsigned())),
        Some(count) => fail!(InvalidArgument, "the config's {name} is {count}, which is negative"),
    };
    // SAFETY: a field is read only if the size covers it, and the version has it.
    let (contexts, indexes, nvls) = unsafe {
        let has = |offset, version| size > offset && (*config).version >= version;
        (
            has(offset_of!(ncclConfig_t, numRmaCtx), 22900).then(|| (*config).numRmaCtx),
            has(offset_of!(ncclConfig_t, numRmaSig), 23100).then(|| (*config).numRmaSig),
            has(offset_of!(ncclConfig_t, nvlsHostMode), 23200).then(|| (*config).nvlsHostMode),
        )
    };
    let nvls = count("nvlsHostMode", nvls)?.unwrap_or(0).cast_signed();
    Ok(Some(Preferences {
        rma: RmaLimits {
            contexts: count("numRmaCtx", contexts)?,
            indexes: count("numRmaSig", indexes)?,
        },
        ctas: BlockLimits { least, most },
        net,
        nvls: NvlsSettings {
            is_disabled: nvls & abi::ncclNvlsHostModeDisableTransport != 0,
            is_required: false,
            skips_windows: nvls & abi::ncclNvlsHostModeDisableSymmetricMultimem != 0,
        },
        graph_mixing,
        name,
        traffic_class,
    }))
}

/// Reads the one field that every layout has.
pub unsafe fn is_blocking(config: *const ncclConfig_t) -> Result<Option<bool>> {
    if config.is_null() {
        return Ok(None);
    }
    // SAFETY: the pointer is to a config, and any size that passes covers the field.
    match unsafe { struct_size(config, "NCCL_CONFIG_INITIALIZER").map(|_| (*config).blocking) }? {
        NCCL_CONFIG_UNDEF_INT => Ok(None),
        flag @ (0 | 1) => Ok(Some(flag == 1)),
        other => {
            fail!(InvalidArgument, "the config's blocking field is {other}; it must be 0 or 1")
        }
    }
}
