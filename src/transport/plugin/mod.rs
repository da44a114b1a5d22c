//! Nets that come as NCCL plugins: ours for InfiniBand, and those of vendors.
//!
//! A vendor's plugin stays started until the process ends, so its `finalize` is never called.

mod ends;
mod environment;
mod logger;
mod table;
mod unloaded;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, OsStr};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use oxccl_net_abi::CommConfig;
use oxccl_plan::Link;
use parking_lot::Mutex;

use self::table::Table;
pub use self::unloaded::report_unloaded;
use super::attachment;
use super::net::{Handle, Net, Nic, NicPair, Pending, RecvComm, SendComm};
use crate::base::error::{Code, Error, Result, fail};

const INFINIBAND_FILE: &str = "liboxccl_net_ib.so";

/// The key is the library's handle. A library has a plugin for each traffic class that has been asked
/// for. As in NCCL, a vendor's that has failed to start is not tried again.
static STARTED: Mutex<BTreeMap<usize, Result<Vec<Arc<Plugin>>>>> = Mutex::new(BTreeMap::new());

/// A library that may be a plugin. It is never unloaded, as it may have threads.
pub struct Loaded {
    handle: usize,
    is_vendors: bool,
}

impl Loaded {
    /// An entry of `NCCL_NET_PLUGIN`.
    pub fn named(entry: &str) -> Result<Self> {
        let short_for = (!entry.contains('/')).then(|| format!("libnccl-net-{entry}.so").into());
        let files: Vec<PathBuf> = [entry.into()].into_iter().chain(short_for).collect();
        // A plugin may read its variables as early as in its constructors.
        if files.iter().any(|file| can_be_found(file)) {
            environment::export_configuration_files();
        }
        Ok(Self { handle: open_first_of(files)?, is_vendors: true })
    }

    /// Ours lies beside this library, or in `lib` if this is the command in `bin`.
    pub fn infiniband() -> Result<Self> {
        let folders = own_folder().map(|folder| [folder.join("../lib"), folder]);
        let beside = folders.into_iter().flatten().rev().map(|folder| folder.join(INFINIBAND_FILE));
        let files = beside.filter(|file| file.exists()).chain([INFINIBAND_FILE.into()]);
        Ok(Self { handle: open_first_of(files)?, is_vendors: false })
    }

    pub fn start(self, traffic_class: Option<i32>) -> Result<Arc<Plugin>> {
        let config = traffic_class
            .map_or_else(CommConfig::default, |traffic_class| CommConfig { traffic_class });
        let mut started = STARTED.lock();
        let plugins = match started.entry(self.handle) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => match self.start_first(config) {
                // A port may yet come up.
                Err(cause) if !self.is_vendors => return Err(cause),
                first => place.insert(first.map(|plugin| vec![plugin])),
            },
        };
        let plugins = plugins.as_mut().map_err(|cause| cause.clone())?;
        if let Some(plugin) = plugins.iter().find(|plugin| plugin.table.config == config) {
            return Ok(plugin.clone());
        }
        let Plugin { table, ref nics, is_vendors } = *plugins[0];
        let table = Box::leak(table.with(config)?.into());
        let plugin = Arc::new(Plugin { table, nics: nics.clone(), is_vendors });
        plugins.push(plugin.clone());
        Ok(plugin)
    }

    fn start_first(&self, config: CommConfig) -> Result<Arc<Plugin>> {
        // SAFETY: the handle is that of an open library, which this leaves open.
        let library = ManuallyDrop::new(unsafe { Library::from_raw(self.handle as _) }.into());
        let table = Table::start(&library, config)?;
        let (mut nics, addresses) = (table.nics()?, oxccl_socket::local_addresses());
        for nic in &mut nics {
            nic.attachment = attachment::of_verbs_device(&nic.name, &addresses);
        }
        if nics.is_empty() {
            fail!(System, "it found no device");
        }
        tracing::info!("started the net plugin {}, version {}", table.name, table.version);
        unloaded::report_tuner(&library, &table.name);
        Ok(Arc::new(Plugin { table: Box::leak(table.into()), nics, is_vendors: self.is_vendors }))
    }
}

fn open_first_of(files: impl IntoIterator<Item = PathBuf>) -> Result<usize> {
    let mut causes = Vec::new();
    for file in files {
        // SAFETY: the user or the installation named this library as a plugin.
        match unsafe { Library::open(Some(&file), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => return Ok(library.into_raw() as usize),
            Err(cause) => {
                causes.push(std::error::Error::source(&cause).unwrap_or(&cause).to_string());
            }
        }
    }
    Err(Error::new(Code::System, causes.join("; ")))
}

/// Told not to load a library, the loader still looks for it, and gives a reason only if there is none.
fn can_be_found(file: &Path) -> bool {
    // SAFETY: this runs none of the library's code.
    let opened = unsafe { Library::open(Some(file), RTLD_NOW | libc::RTLD_NOLOAD) };
    !matches!(opened, Err(libloading::Error::DlOpen { .. }))
}

/// Gives the folder of the file that holds this code, with links followed.
fn own_folder() -> Option<PathBuf> {
    // SAFETY: zeroes are a valid `Dl_info`, and a name that `dladdr` gives is a terminated string.
    let name = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(own_folder as *const _, &mut found);
        found.dli_fname.as_ref().map(|name| CStr::from_ptr(name))?
    };
    // A program is named as it was started, perhaps through `PATH`.
    let file = Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize();
    Some(file.or_else(|_| std::env::current_exe()).ok()?.parent()?.into())
}

pub struct Plugin {
    table: &'static Table,
    nics: Vec<Nic>,
    is_vendors: bool,
}

impl Net for Plugin {
    fn name(&self) -> &str {
        &self.table.name
    }

    fn nics(&self) -> &[Nic] {
        &self.nics
    }

    fn advice(&self) -> &str {
        match self.name() {
            "IB" => {
                "NCCL_IB_HCA and NCCL_IB_GID_INDEX choose the port, and NCCL_NET=Socket uses TCP"
            }
            _ => "NCCL_NET_PLUGIN chooses the plugin, and NCCL_NET=Socket uses TCP",
        }
    }

    fn is_vendors(&self) -> bool {
        self.is_vendors
    }

    fn listen(&self, nics: NicPair, _: Link) -> Result<(Handle, Pending<dyn RecvComm>)> {
        ends::listen(self.table, nics.own as _)
    }

    fn connect(&self, nics: NicPair, _: Link, handle: &Handle) -> Result<Pending<dyn SendComm>> {
        Ok(ends::connect(self.table, nics.own as _, *handle))
    }
}
