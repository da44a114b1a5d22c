//! A plugin's functions, with the differences between the versions of their table taken out.
//!
//! Every `unsafe` method asks the same: its handles came from this plugin and are live, and its
//! memory is as `oxccl_net_abi` describes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use libloading::Library;
use oxccl_net_abi::*;

use super::logger::{checked, logger};
use crate::base::error::{Code, Error, Result, fail};
use crate::transport::net::{Handle, Memory, Nic, Span};

#[derive(Clone, Copy)]
enum Init {
    V6(InitV6),
    V10(InitV10),
    V11(InitV11),
}

#[derive(Clone, Copy)]
enum Listen {
    V6(ListenV6),
    V11(ListenV11),
}

#[derive(Clone, Copy)]
enum Connect {
    V6(ConnectV6),
    V7(ConnectV7),
    V10(ConnectV10),
    V11(ConnectV11),
}

#[derive(Clone, Copy)]
enum Accept {
    V6(AcceptV6),
    V7(AcceptV7),
}

#[derive(Clone, Copy)]
enum Register {
    V6(RegMr<c_int>),
    V8(RegMr<usize>),
}

#[derive(Clone, Copy)]
enum Post {
    V6(IsendV6<c_int>, IrecvV6<c_int>),
    V9(IsendV6<usize>, IrecvV6<usize>),
    V10(IsendV10, IrecvV10),
}

#[derive(Clone)]
pub struct Table {
    pub name: String,
    pub version: u32,
    pub config: CommConfig,
    init: Init,
    context: Opaque,
    devices: Devices,
    describe: Arc<dyn Fn(c_int) -> Result<Nic> + Send + Sync>,
    listen: Listen,
    connect: Connect,
    accept: Accept,
    register: Register,
    register_dma_buf: Option<RegMrDmaBuf>,
    post: Post,
    pub deregister: DeregMr,
    pub flush: Option<Iflush>,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
}

// SAFETY: NCCL calls a plugin from many threads at once, each with comms of its own.
unsafe impl Send for Table {}
// SAFETY: a table is only read, and NCCL shares it between those threads too.
unsafe impl Sync for Table {}

/// # Safety
/// The pointer is null or a terminated string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

impl Init {
    /// Gives the plugin's context, which is null before version 11.
    fn call(self, config: CommConfig) -> Result<Opaque> {
        // A plugin may keep the pointer.
        let config = || std::ptr::from_mut(Box::leak(Box::new(config)));
        let log = Some(logger());
        // SAFETY: the logger and the configuration last for ever.
        let context = object("init", |context| unsafe {
            match self {
                Self::V6(init) => init(log),
                Self::V10(init) => init(log, None),
                Self::V11(init) => init(context, 0, config(), log, None),
            }
        });
        Ok(context?.unwrap_or_default())
    }
}

fn needed<T>(entry: Option<T>) -> Result<T> {
    entry.ok_or_else(|| Error::new(Code::System, "its table of functions is incomplete"))
}

/// Returns from the caller if the library has this version.
macro_rules! try_version {
    ($library:ident, $config:ident, $version:literal, $type:ty, $init:ident $listen:ident $connect:ident
        $accept:ident $register:ident $post:ident $(, $device_type:ident $(, $force_flush:ident)?)?) => {
        // SAFETY: the symbol of this name is a table of this type.
        if let Ok(symbol) = unsafe { $library.get::<*const $type>(concat!("ncclNetPlugin_v", $version)) } {
            // SAFETY: the symbol points to a live table.
            let init = Init::$init(needed(unsafe { **symbol }.init)?);
            let context = init.call($config)?;
            // SAFETY: the table is still live. NVIDIA's RDMA plugin fills in the rest, and its
            // name, only now.
            let table = unsafe { **symbol };
            let (get_properties, has_dma_buf) = (needed(table.get_properties)?, table.reg_mr_dma_buf.is_some());
            let describe = move |device| {
                let mut found = Default::default();
                // SAFETY: the plugin fills in the struct of its version.
                checked("getProperties", || unsafe { get_properties(device, &raw mut found) })?;
                $(if found.$device_type != DEVICE_HOST {
                    fail!(InvalidUsage, "it needs code of its own in NCCL's kernels");
                })?
                // SAFETY: both are strings of the plugin's, or null.
                let [name, pci_path] = [found.name, found.pci_path].map(|at| unsafe { text(at) });
                Ok(Nic {
                    name: name.unwrap_or_else(|| format!("device {device}")),
                    pci_path: pci_path.map(Into::into),
                    megabits_per_second: found.speed.try_into().unwrap_or(0),
                    takes_cuda: found.ptr_support & PTR_CUDA != 0,
                    takes_dma_buf: has_dma_buf && found.ptr_support & PTR_DMABUF != 0,
                    forces_flush: false $($(|| found.$force_flush != 0)?)?,
                    ..Nic::default()
                })
            };
            return Ok(Self {
                // SAFETY: a table's name is a string.
                name: needed(unsafe { text(table.name) })?,
                version: $version,
                config: $config,
                init,
                context,
                devices: needed(table.devices)?,
                describe: Arc::new(describe),
                listen: Listen::$listen(needed(table.listen)?),
                connect: Connect::$connect(needed(table.connect)?),
                accept: Accept::$accept(needed(table.accept)?),
                register: Register::$register(needed(table.reg_mr)?),
                register_dma_buf: table.reg_mr_dma_buf,
                post: Post::$post(needed(table.isend)?, needed(table.irecv)?),
                deregister: needed(table.dereg_mr)?,
                flush: table.iflush,
                test: needed(table.test)?,
                close_send: needed(table.close_send)?,
                close_recv: needed(table.close_recv)?,
                close_listen: needed(table.close_listen)?,
            });
        }
    };
}

/// Makes a call that gives an object, or null to ask for another call.
fn object(name: &str, call: impl FnOnce(*mut Opaque) -> Status) -> Result<Option<Opaque>> {
    let mut made: Opaque = null_mut();
    checked(name, || call(&raw mut made))?;
    Ok((!made.is_null()).then_some(made))
}

/// Converts a size for the versions that take it as an `int`.
pub fn narrow(bytes: usize) -> c_int {
    bytes.try_into().expect("a link's buffer is under 2 GiB")
}

impl Table {
    /// Starts the plugin, in the newest version that it has. It is never unloaded.
    pub fn start(library: &Library, config: CommConfig) -> Result<Self> {
        // The columns: init, listen, connect, accept, regMr, isend and irecv; then later properties.
        try_version!(library, config, 12, NetV12, V11 V11 V11 V7 V8 V10, device_type, force_flush);
        try_version!(library, config, 11, NetV11, V11 V11 V11 V7 V8 V10, device_type, force_flush);
        try_version!(library, config, 10, NetV10, V10 V6 V10 V7 V8 V10, device_type, force_flush);
        try_version!(library, config, 9, NetV9, V6 V6 V7 V7 V8 V9, device_type, force_flush);
        try_version!(library, config, 8, NetV8, V6 V6 V7 V7 V8 V6, device_type);
        try_version!(library, config, 7, NetV7, V6 V6 V7 V7 V6 V6, device_type);
        try_version!(library, config, 6, NetV6, V6 V6 V6 V6 V6 V6);
        fail!(System, "it has no symbol ncclNetPlugin_v6 to ncclNetPlugin_v12")
    }

    /// The same plugin for communicators of another configuration, which from version 11 on takes
    /// another context.
    pub fn with(&self, config: CommConfig) -> Result<Self> {
        let context = match self.init {
            Init::V11(_) => self.init.call(config)?,
            _ => self.context,
        };
        Ok(Self { config, context, ..self.clone() })
    }

    pub fn nics(&self) -> Result<Vec<Nic>> {
        let mut count = 0;
        // SAFETY: the plugin has started.
        checked("devices", || unsafe { (self.devices)(&raw mut count) })?;
        (0..count).map(&*self.describe).collect()
    }

    pub fn listen(&self, device: c_int, handle: &mut Handle) -> Result<Opaque> {
        let handle = handle.as_mut_ptr().cast();
        // SAFETY: the handle is as large as a plugin may assume.
        let listener = object("listen", |listener| unsafe {
            match self.listen {
                Listen::V6(listen) => listen(device, handle, listener),
                Listen::V11(listen) => listen(self.context, device, handle, listener),
            }
        });
        Ok(listener?.unwrap_or_default())
    }

    pub unsafe fn connect(&self, device: c_int, handle: &mut Handle) -> Result<Option<Opaque>> {
        let (handle, on_gpu) = (handle.as_mut_ptr().cast(), &mut null_mut());
        // SAFETY: the caller vouches for the handle.
        object("connect", |comm| unsafe {
            match self.connect {
                Connect::V6(connect) => connect(device, handle, comm),
                Connect::V7(connect) => connect(device, handle, comm, on_gpu),
                Connect::V10(connect) => {
                    connect(device, &mut { self.config }, handle, comm, on_gpu)
                }
                Connect::V11(connect) => connect(self.context, device, handle, comm, on_gpu),
            }
        })
    }

    pub unsafe fn accept(&self, listener: Opaque) -> Result<Option<Opaque>> {
        // SAFETY: the caller vouches for the listener.
        object("accept", |comm| unsafe {
            match self.accept {
                Accept::V6(accept) => accept(listener, comm),
                Accept::V7(accept) => accept(listener, comm, &mut null_mut()),
            }
        })
    }

    pub unsafe fn register(
        &self,
        comm: Opaque,
        data: *mut c_void,
        bytes: usize,
        memory: Memory<'_>,
    ) -> Result<Opaque> {
        let kind = if matches!(memory, Memory::Host) { PTR_HOST } else { PTR_CUDA };
        // SAFETY: the caller vouches for the comm and the memory.
        let region = object("regMr", |region| unsafe {
            match (memory, &self.register) {
                (Memory::DmaBuf { file, offset }, _) => {
                    self.register_dma_buf.map_or(INVALID_USAGE, |register| {
                        register(comm, data, bytes, kind, offset, file.as_raw_fd(), region)
                    })
                }
                (_, Register::V6(register)) => register(comm, data, narrow(bytes), kind, region),
                (_, Register::V8(register)) => register(comm, data, bytes, kind, region),
            }
        });
        // Null is a good handle for a plugin that needs none.
        Ok(region?.unwrap_or_default())
    }

    pub unsafe fn send(&self, comm: Opaque, span: Span) -> Result<Option<Opaque>> {
        let (data, bytes, region) = (span.start().cast(), span.bytes, span.region.0 as Opaque);
        // SAFETY: the caller vouches for the comm and the span.
        object("isend", |request| unsafe {
            match self.post {
                Post::V6(send, _) => send(comm, data, narrow(bytes), 0, region, request),
                Post::V9(send, _) => send(comm, data, bytes, 0, region, request),
                Post::V10(send, _) => send(comm, data, bytes, 0, region, null_mut(), request),
            }
        })
    }

    pub unsafe fn receive(&self, comm: Opaque, span: Span) -> Result<Option<Opaque>> {
        let (data, region) = (&mut span.start().cast(), &mut (span.region.0 as Opaque));
        let (mut bytes, tag) = (span.bytes, &mut 0);
        // SAFETY: the caller vouches for the comm and the span, which is the only one in each list.
        object("irecv", |request| unsafe {
            match self.post {
                Post::V6(_, receive) => {
                    receive(comm, 1, data, &mut narrow(bytes), tag, region, request)
                }
                Post::V9(_, receive) => receive(comm, 1, data, &mut bytes, tag, region, request),
                Post::V10(_, receive) => {
                    receive(comm, 1, data, &mut bytes, tag, region, &mut null_mut(), request)
                }
            }
        })
    }
}
