//! The C API, written out apart from the library's own bindings so that a slip in either shows.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

pub type Code = c_int;
pub type Comm = *mut c_void;
pub type Stream = *mut c_void;
pub type Address = *mut u8;
type Config = *const c_void;
type Sizes = *const usize;
type Ranks = *const c_int;
pub type OnProgress = Option<extern "C" fn(usize, usize, usize, usize, *mut c_void)>;

pub const SUCCESS: Code = 0;
pub const CUDA_ERROR: Code = 1;
pub const SYSTEM_ERROR: Code = 2;
pub const INVALID_ARGUMENT: Code = 4;
pub const INVALID_USAGE: Code = 5;
pub const REMOTE_ERROR: Code = 6;
pub const IN_PROGRESS: Code = 7;
pub const TIMEOUT: Code = 8;

pub const BIT_AND: c_int = 0x4000_0000;
pub const BIT_OR: c_int = BIT_AND + 1;
pub const BIT_XOR: c_int = BIT_AND + 2;

pub const DEVICE_HOST: c_int = -1;
pub const DEVICE_DEFAULT: c_int = -2;

pub const SCALAR_ON_DEVICE: c_int = 0;
pub const SCALAR_ON_HOST: c_int = 1;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// It has a size, a rank and a stride.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(C)]
pub struct Team(pub [c_int; 3]);

crate::c_functions!(Nccl {
    fn ncclGetVersion(*mut c_int) -> Code;
    fn ncclGetErrorString(Code) -> *const c_char;
    fn ncclGetLastError(Comm) -> *const c_char;
    fn ncclResetDebugInit() -> ();
    fn ncclSetEncryption(Config) -> Code;
    fn ncclParamBind(*mut *mut c_void, *const c_char) -> Code;
    fn ncclParamGetU8(*mut c_void, *mut u8) -> Code;
    fn ncclParamGetI32(*mut c_void, *mut i32) -> Code;
    fn ncclParamGetStr(*mut c_void, *mut *const c_char) -> Code;
    fn ncclParamGet(*mut c_void, Address, c_int, *mut c_int) -> Code;
    fn ncclParamGetParameter(*const c_char, *mut *const c_char, *mut c_int) -> Code;
    fn ncclParamGetAllParameterKeys(*mut *const *const c_char, *mut c_int) -> Code;
    fn ncclParamDumpAll() -> ();
    fn ncclMemAlloc(*mut Address, usize) -> Code;
    fn ncclMemFree(Address) -> Code;
    fn ncclGetUniqueId(*mut UniqueId) -> Code;
    fn ncclCommInitRank(*mut Comm, c_int, UniqueId, c_int) -> Code;
    fn ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *const c_void) -> Code;
    fn ncclCommInitAll(*mut Comm, c_int, *const c_int) -> Code;
    fn ncclCommInitRankScalable(*mut Comm, c_int, c_int, c_int, *const UniqueId, Config) -> Code;
    fn ncclCommSplit(Comm, c_int, c_int, *mut Comm, Config) -> Code;
    fn ncclCommShrink(Comm, *const c_int, c_int, *mut Comm, Config, c_int) -> Code;
    fn ncclCommGetUniqueId(Comm, *mut UniqueId) -> Code;
    fn ncclCommGrow(Comm, c_int, *const UniqueId, c_int, *mut Comm, Config) -> Code;
    fn ncclCommRevoke(Comm, c_int) -> Code;
    fn ncclCommQueryProperties(Comm, *mut c_void) -> Code;
    fn ncclCommRegister(Comm, Address, usize, *mut Address) -> Code;
    fn ncclCommDeregister(Comm, Address) -> Code;
    fn ncclCommWindowRegister(Comm, Address, usize, *mut Address, c_int) -> Code;
    fn ncclCommWindowDeregister(Comm, Address) -> Code;
    fn ncclWinGetUserPtr(Comm, Address, *mut Address) -> Code;
    fn ncclGetPeerDevicePointer(Address, usize, c_int, *mut Address) -> Code;
    fn ncclTeamWorld(Comm) -> Team;
    fn ncclTeamLsa(Comm) -> Team;
    fn ncclTeamRail(Comm) -> Team;
    fn ncclTeamRankToWorld(Comm, Team, c_int) -> c_int;
    fn ncclDevCommCreate(Comm, *const u32, *mut u32) -> Code;
    fn ncclDevCommDestroy(Comm, *const u32) -> Code;
    fn ncclCommSuspend(Comm, c_int) -> Code;
    fn ncclCommResume(Comm) -> Code;
    fn ncclCommMemStats(Comm, c_int, *mut u64) -> Code;
    fn ncclCommFinalize(Comm) -> Code;
    fn ncclCommDestroy(Comm) -> Code;
    fn ncclCommAbort(Comm) -> Code;
    fn ncclCommCount(Comm, *mut c_int) -> Code;
    fn ncclCommUserRank(Comm, *mut c_int) -> Code;
    fn ncclCommCuDevice(Comm, *mut c_int) -> Code;
    fn ncclCommGetAsyncError(Comm, *mut Code) -> Code;
    fn ncclGroupStart() -> Code;
    fn ncclGroupEnd() -> Code;
    fn ncclGroupSimulateEnd(*mut c_void) -> Code;
    fn ncclRedOpCreatePreMulSum(*mut c_int, *const u8, c_int, c_int, Comm) -> Code;
    fn ncclRedOpDestroy(c_int, Comm) -> Code;
    fn ncclAllReduce(Address, Address, usize, c_int, c_int, Comm, Stream) -> Code;
    fn ncclReduceScatter(Address, Address, usize, c_int, c_int, Comm, Stream) -> Code;
    fn ncclReduce(Address, Address, usize, c_int, c_int, c_int, Comm, Stream) -> Code;
    fn ncclAllGather(Address, Address, usize, c_int, Comm, Stream) -> Code;
    fn ncclAlltoAll(Address, Address, usize, c_int, Comm, Stream) -> Code;
    fn ncclAllToAll(Address, Address, usize, c_int, Comm, Stream) -> Code;
    fn ncclBroadcast(Address, Address, usize, c_int, c_int, Comm, Stream) -> Code;
    fn ncclBcast(Address, usize, c_int, c_int, Comm, Stream) -> Code;
    fn ncclGather(Address, Address, usize, c_int, c_int, Comm, Stream) -> Code;
    fn ncclScatter(Address, Address, usize, c_int, c_int, Comm, Stream) -> Code;
    fn ncclAllReduceConfig(Address, Address, usize, c_int, c_int, Comm, Stream, Config) -> Code;
    fn ncclAllToAllv(Address, Sizes, Sizes, Address, Sizes, Sizes, c_int, Comm, Stream) -> Code;
    fn ncclSend(Address, usize, c_int, c_int, Comm, Stream) -> Code;
    fn ncclRecv(Address, usize, c_int, c_int, Comm, Stream) -> Code;
    fn ncclPutSignal(Address, usize, c_int, c_int, Address, usize, c_int, c_int, u32, Comm, Stream) -> Code;
    fn ncclSignal(c_int, c_int, c_int, u32, Comm, Stream) -> Code;
    fn ncclWaitSignal(c_int, *const [c_int; 4], Comm, Stream) -> Code;
    fn ncclCustomCollective(Address, Address, usize, c_int, c_int, c_int, Comm, Stream) -> Code;
    fn mscclLoadAlgo(*const c_char, *mut c_int, c_int) -> Code;
    fn mscclRunAlgo(
        Address, Sizes, Sizes, Address, Sizes, Sizes,
        usize, c_int, c_int, c_int, c_int, c_int, Comm, Stream
    ) -> Code;
    fn mscclUnloadAlgo(c_int) -> Code;
    fn oxcclLastAlgorithm(Comm) -> *const c_char;
    fn oxcclCommInitRank(*mut Comm, c_int, UniqueId, c_int, c_int, Config) -> Code;
    fn oxcclCommInitFromEnv(*mut Comm, c_int, Config) -> Code;
    fn oxcclGetLaunchInfo(*mut c_int, *mut c_int, *mut c_int) -> Code;
    fn oxcclCommSynchronize(Comm) -> Code;
    fn oxcclCommHasLeft(Comm, i32, *mut i32) -> Code;
    fn oxcclCommSetLabel(Comm, u32) -> Code;
    fn oxcclSetInterruptCheck(Option<extern "C" fn(usize) -> c_int>, usize) -> Code;
    fn oxcclNeighborExchange(
        c_int, Ranks, *const Address, Sizes, c_int, Ranks, *const Address, Sizes, c_int, Comm, Stream
    ) -> Code;
    fn oxcclHaloExchange(Address, Address, Sizes, c_int, Ranks, Ranks, Sizes, Sizes, Comm, Stream) -> Code;
    fn oxcclAlltoAllByDim(Address, Address, c_int, Sizes, c_int, c_int, c_int, Comm, Stream) -> Code;
    fn oxcclPostSend(*const u8, usize, u32, c_int, i64, Comm, *mut u64) -> Code;
    fn oxcclPostRecv(*mut u8, usize, u32, c_int, i64, Comm, *mut u64) -> Code;
    fn oxcclRequestWait(Comm, *mut u64, f64, *mut c_int, *mut usize) -> Code;
    fn oxcclBarrier(Comm, Stream) -> Code;
    fn oxcclTreeBroadcast(Address, Address, usize, c_int, c_int, c_int, Comm, Stream) -> Code;
    fn oxcclTreeReduce(Address, Address, usize, c_int, c_int, c_int, c_int, Comm, Stream) -> Code;
    fn oxcclChunkedAllReduce(
        Address, Address, c_int, Sizes, c_int, c_int, usize, OnProgress, *mut c_void, Comm, Stream
    ) -> Code;
    fn oxcclChunkedBroadcast(
        Address, Address, c_int, Sizes, c_int, c_int, usize, OnProgress, *mut c_void, Comm, Stream
    ) -> Code;
});

pub fn nccl() -> &'static Nccl {
    static NCCL: LazyLock<Nccl> = LazyLock::new(|| Nccl::load(&crate::built("liboxccl.so")));
    &NCCL
}

/// Calls a function of the library and gives what it returns.
///
/// This is a C client: the caller answers for the pointers, and a wrong one fails the test's job.
#[macro_export]
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: the macro's caller answers for the pointers.
        unsafe { ($crate::nccl().$function)($($argument),*) }
    };
}

/// A [`call!`] that must succeed.
#[macro_export]
macro_rules! ok {
    ($function:ident $arguments:tt) => {
        $crate::api::assert_success($crate::call!($function $arguments), stringify!($function))
    };
}

#[track_caller]
pub fn assert_success(code: Code, what: impl std::fmt::Debug) {
    assert!(code == SUCCESS, "{what:?} failed with code {code}: {}", last_error());
}

/// Asserts that a call failed with `expected`, and with a sentence that has all of `words`.
#[track_caller]
pub fn assert_failure(code: Code, expected: Code, words: &[&str]) {
    let sentence = last_error();
    assert_eq!(code, expected, "the last error is {sentence:?}");
    for word in words {
        let found = sentence.to_lowercase().contains(&word.to_lowercase());
        assert!(found, "{sentence:?} does not mention {word:?}");
    }
}

/// Copies a string that the library returned.
///
/// # Safety
/// `string` is null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    assert!(!string.is_null(), "the library returned a null string");
    // SAFETY: the caller promises a C string.
    unsafe { CStr::from_ptr(string) }.to_str().unwrap().to_owned()
}

pub fn last_error() -> String {
    // SAFETY: the function accepts null, and returns a C string.
    unsafe { text((nccl().ncclGetLastError)(std::ptr::null_mut())) }
}

pub fn unique_id() -> UniqueId {
    let mut id = UniqueId([0; 128]);
    ok!(ncclGetUniqueId(&mut id));
    id
}

/// Makes the calls of `body` as one group, which must succeed.
#[track_caller]
pub fn group<T>(body: impl FnOnce() -> T) -> T {
    ok!(ncclGroupStart());
    let result = body();
    ok!(ncclGroupEnd());
    result
}
