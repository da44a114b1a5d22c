//! The function tables. A signature is named for the version that brought it. Any entry may be
//! null in a table that someone else wrote; those after `close_listen`, and `reg_mr_dma_buf`, often
//! are.

use core::ffi::{c_char, c_int, c_void};

use crate::properties::*;
use crate::{CommConfig, DeviceHandle, Logger, Profiler, Status};

/// A context, comm, registration or request: only the plugin knows what it points to.
pub type Opaque = *mut c_void;

macro_rules! signatures {
    ($($(#[$doc:meta])* $name:ident $(<$generic:ident>)? ($($argument:ident: $type:ty),*);)+) => {$(
        $(#[$doc])*
        pub type $name $(<$generic>)? = unsafe extern "C" fn($($argument: $type),*) -> Status;
    )+};
}

signatures! {
    InitV6(log: Option<Logger>);
    InitV10(log: Option<Logger>, profile: Option<Profiler>);
    InitV11(context: *mut Opaque, comm_id: u64, config: *mut CommConfig, log: Option<Logger>,
        profile: Option<Profiler>);
    Devices(count: *mut c_int);
    GetProperties<Properties>(device: c_int, properties: *mut Properties);
    ListenV6(device: c_int, handle: *mut c_void, listener: *mut Opaque);
    ListenV11(context: Opaque, device: c_int, handle: *mut c_void, listener: *mut Opaque);
    ConnectV6(device: c_int, handle: *mut c_void, comm: *mut Opaque);
    ConnectV7(device: c_int, handle: *mut c_void, comm: *mut Opaque,
        on_gpu: *mut *mut DeviceHandle);
    ConnectV10(device: c_int, config: *mut CommConfig, handle: *mut c_void, comm: *mut Opaque,
        on_gpu: *mut *mut DeviceHandle);
    ConnectV11(context: Opaque, device: c_int, handle: *mut c_void, comm: *mut Opaque,
        on_gpu: *mut *mut DeviceHandle);
    AcceptV6(listener: Opaque, comm: *mut Opaque);
    AcceptV7(listener: Opaque, comm: *mut Opaque, on_gpu: *mut *mut DeviceHandle);
    /// `Size` is `c_int` up to version 7.
    RegMr<Size>(comm: Opaque, data: *mut c_void, size: Size, kind: c_int, memory: *mut Opaque);
    RegMrDmaBuf(comm: Opaque, data: *mut c_void, size: usize, kind: c_int, offset: u64, fd: c_int,
        memory: *mut Opaque);
    DeregMr(comm: Opaque, memory: Opaque);
    /// `Size` is `c_int` up to version 8, here and in [`IrecvV6`].
    IsendV6<Size>(comm: Opaque, data: *mut c_void, size: Size, tag: c_int, memory: Opaque,
        request: *mut Opaque);
    IsendV10(comm: Opaque, data: *mut c_void, size: usize, tag: c_int, memory: Opaque,
        profiled: Opaque, request: *mut Opaque);
    /// `*request` must be null on entry: from version 9, a 1 there waives the completion.
    IrecvV6<Size>(comm: Opaque, count: c_int, data: *mut *mut c_void, sizes: *mut Size,
        tags: *mut c_int, memories: *mut Opaque, request: *mut Opaque);
    IrecvV10(comm: Opaque, count: c_int, data: *mut *mut c_void, sizes: *mut usize,
        tags: *mut c_int, memories: *mut Opaque, profiled: *mut Opaque, request: *mut Opaque);
    Iflush(comm: Opaque, count: c_int, data: *mut *mut c_void, sizes: *mut c_int,
        memories: *mut Opaque, request: *mut Opaque);
    Test(request: Opaque, done: *mut c_int, sizes: *mut c_int);
    Close(object: Opaque);
    GetDeviceMr(comm: Opaque, memory: Opaque, on_gpu: *mut Opaque);
    IrecvConsumed(comm: Opaque, count: c_int, request: Opaque);
    MakeVDevice<Members>(device: *mut c_int, members: *mut Members);
    SetNetAttr(context: Opaque, hints: *mut c_void);
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NetV6 {
    pub name: *const c_char,
    pub init: Option<InitV6>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV6>>,
    pub listen: Option<ListenV6>,
    pub connect: Option<ConnectV6>,
    pub accept: Option<AcceptV6>,
    pub reg_mr: Option<RegMr<c_int>>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<IsendV6<c_int>>,
    pub irecv: Option<IrecvV6<c_int>>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NetV7 {
    pub name: *const c_char,
    pub init: Option<InitV6>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV7>>,
    pub listen: Option<ListenV6>,
    pub connect: Option<ConnectV7>,
    pub accept: Option<AcceptV7>,
    pub reg_mr: Option<RegMr<c_int>>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<IsendV6<c_int>>,
    pub irecv: Option<IrecvV6<c_int>>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
    pub get_device_mr: Option<GetDeviceMr>,
    pub irecv_consumed: Option<IrecvConsumed>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NetV8 {
    pub name: *const c_char,
    pub init: Option<InitV6>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV8>>,
    pub listen: Option<ListenV6>,
    pub connect: Option<ConnectV7>,
    pub accept: Option<AcceptV7>,
    pub reg_mr: Option<RegMr<usize>>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<IsendV6<c_int>>,
    pub irecv: Option<IrecvV6<c_int>>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
    pub get_device_mr: Option<GetDeviceMr>,
    pub irecv_consumed: Option<IrecvConsumed>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NetV9 {
    pub name: *const c_char,
    pub init: Option<InitV6>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV9>>,
    pub listen: Option<ListenV6>,
    pub connect: Option<ConnectV7>,
    pub accept: Option<AcceptV7>,
    pub reg_mr: Option<RegMr<usize>>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<IsendV6<usize>>,
    pub irecv: Option<IrecvV6<usize>>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
    pub get_device_mr: Option<GetDeviceMr>,
    pub irecv_consumed: Option<IrecvConsumed>,
    pub make_v_device: Option<MakeVDevice<Members<4>>>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NetV10 {
    pub name: *const c_char,
    pub init: Option<InitV10>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV9>>,
    pub listen: Option<ListenV6>,
    pub connect: Option<ConnectV10>,
    pub accept: Option<AcceptV7>,
    pub reg_mr: Option<RegMr<usize>>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<IsendV10>,
    pub irecv: Option<IrecvV10>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
    pub get_device_mr: Option<GetDeviceMr>,
    pub irecv_consumed: Option<IrecvConsumed>,
    pub make_v_device: Option<MakeVDevice<Members<4>>>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NetV11 {
    pub name: *const c_char,
    pub init: Option<InitV11>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV11>>,
    pub listen: Option<ListenV11>,
    pub connect: Option<ConnectV11>,
    pub accept: Option<AcceptV7>,
    pub reg_mr: Option<RegMr<usize>>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<IsendV10>,
    pub irecv: Option<IrecvV10>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
    pub get_device_mr: Option<GetDeviceMr>,
    pub irecv_consumed: Option<IrecvConsumed>,
    pub make_v_device: Option<MakeVDevice<Members<4>>>,
    pub finalize: Option<Close>,
    pub set_net_attr: Option<SetNetAttr>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NetV12 {
    pub name: *const c_char,
    pub init: Option<InitV11>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV12>>,
    pub listen: Option<ListenV11>,
    pub connect: Option<ConnectV11>,
    pub accept: Option<AcceptV7>,
    pub reg_mr: Option<RegMr<usize>>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<IsendV10>,
    pub irecv: Option<IrecvV10>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
    pub get_device_mr: Option<GetDeviceMr>,
    pub irecv_consumed: Option<IrecvConsumed>,
    pub make_v_device: Option<MakeVDevice<Members<8>>>,
    pub finalize: Option<Close>,
    pub set_net_attr: Option<SetNetAttr>,
}

macro_rules! tables {
    ($($table:ident: $entries:literal),+) => {$(
        const _: () = assert!(size_of::<$table>() == $entries * size_of::<Opaque>());
        // SAFETY: a table is constant, and reading through its `name` takes `unsafe` anyway.
        unsafe impl Sync for $table {}
        // SAFETY: as above.
        unsafe impl Send for $table {}
    )+};
}
tables!(NetV6: 17, NetV7: 19, NetV8: 19, NetV9: 20, NetV10: 20, NetV11: 22, NetV12: 22);
