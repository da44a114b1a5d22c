//! The state of the simulated driver in one process.

pub mod capture;
pub mod context;
pub mod counts;
pub mod device;
mod engine;
mod fatbin;
pub mod graph;
pub mod green;
mod grid;
mod handles;
mod hardware_queues;
pub mod memory;
pub mod module;
pub mod stream;
pub mod user_object;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

pub use engine::Task;
pub use fatbin::Image;
pub use handles::Handle;
use handles::Handles;
use once_cell::sync::OnceCell;
use parking_lot::{Mutex, RwLock};

use self::context::Context;
use crate::error::{Code, Result};
use crate::machine::Gpu;
use crate::{Machine, Session};

pub struct Driver {
    session: &'static Session,
    /// The primary context of each visible device, by ordinal.
    primaries: Vec<Arc<Context>>,
    pub contexts: Handles<Context>,
    pub green_contexts: Handles<green::GreenContext>,
    /// Each holds a number of multiprocessors.
    pub resource_descriptors: Handles<u32>,
    pub streams: Handles<stream::Stream>,
    pub events: Handles<stream::Event>,
    pub modules: Handles<module::LoadedModule>,
    pub functions: Handles<module::Function>,
    /// Each holds the ordinal of its device.
    pub pools: Handles<i32>,
    pub graphs: Handles<graph::Graph>,
    pub executables: Handles<graph::Executable>,
    pub user_objects: Handles<user_object::UserObject>,
    captures: Mutex<Vec<capture::Capture>>,
    /// Physical memory made by `cuMemCreate`.
    pub physical: memory::Retained,
    pub multicast: Handles<memory::Multicast>,
    /// The engine holds a read lock while a block runs, so memory never goes away under a kernel.
    pub memory: RwLock<memory::AddressSpace>,
    inbox: engine::Inbox,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();
/// Set in the only thread of a new child, so accesses are relaxed.
static FORKED: AtomicBool = AtomicBool::new(false);
/// Set by an exit handler. Relaxed: the flag is the whole message.
static EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub fn session() -> Result<&'static Session> {
    static SESSION: OnceCell<Session> = OnceCell::new();
    SESSION
        .get_or_try_init(Session::join)
        .map_err(|error| Code::NoDevice.because(error.to_string()))
}

/// The driver, if this thread may use it.
pub fn driver() -> Result<&'static Driver> {
    if FORKED.load(Ordering::Relaxed) {
        return Err(
            Code::NotInitialized.because("CUDA was initialised before this process was forked")
        );
    }
    if EXITING.load(Ordering::Relaxed) {
        return Err(Code::Deinitialized.into());
    }
    if IN_HOST_FUNCTION.get() {
        return Err(Code::NotPermitted.because("a host function must not call CUDA"));
    }
    DRIVER.get().ok_or(Code::NotInitialized.into())
}

pub fn initialise() -> Result<&'static Driver> {
    if DRIVER.get().is_none() {
        let session = session()?;
        let gpus = match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => session.machine.visible(&list),
            Err(_) => session.machine.all_gpus().collect(),
        };
        if gpus.is_empty() {
            return Err(Code::NoDevice.into());
        }
        DRIVER.get_or_init(|| Driver::new(session, &gpus));
    }
    driver()
}

impl Driver {
    fn new(session: &'static Session, gpus: &[Gpu]) -> Self {
        extern "C" fn mark_forked() {
            FORKED.store(true, Ordering::Relaxed);
        }
        /// Exit handlers and destructors that were set up before the driver started run after this.
        extern "C" fn mark_exiting() {
            EXITING.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handlers are async-signal-safe, and this object is never unloaded.
        unsafe {
            libc::pthread_atfork(None, None, Some(mark_forked));
            libc::atexit(mark_exiting);
        }
        let contexts = Handles::new("context");
        let primary =
            |(ordinal, &gpu)| contexts.add(|handle| Context::new(handle, gpu, ordinal as i32)).1;
        Self {
            session,
            primaries: gpus.iter().enumerate().map(primary).collect(),
            contexts,
            green_contexts: Handles::new("green context"),
            resource_descriptors: Handles::new("resource descriptor"),
            streams: Handles::new("stream"),
            events: Handles::new("event"),
            modules: Handles::new("module"),
            functions: Handles::new("function"),
            pools: Handles::new("memory pool"),
            graphs: Handles::new("graph"),
            executables: Handles::new("executable graph"),
            user_objects: Handles::new("user object"),
            captures: Mutex::default(),
            physical: memory::Retained::default(),
            multicast: Handles::new("multicast object"),
            memory: RwLock::new(memory::AddressSpace::new(&session.machine)),
            inbox: engine::Inbox::default(),
        }
    }

    pub fn machine(&self) -> &'static Machine {
        &self.session.machine
    }

    pub fn device_count(&self) -> i32 {
        self.primaries.len() as i32
    }

    pub fn primary(&self, ordinal: i32) -> Result<&Arc<Context>> {
        self.primaries
            .get(ordinal as usize)
            .ok_or_else(|| Code::InvalidDevice.because(format!("there is no device {ordinal}")))
    }

    pub fn gpu(&self, ordinal: i32) -> Result<Gpu> {
        Ok(self.primary(ordinal)?.gpu)
    }

    pub fn ordinal(&self, matches: impl Fn(Gpu) -> bool) -> Option<i32> {
        self.primaries.iter().find(|context| matches(context.gpu)).map(|context| context.ordinal)
    }
}
