//! The library's environment variables, but for those of `crates/socket`.
//! `docs/reference/settings.md` describes them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use oxccl_plan::builtin::Algorithm;
use oxccl_plan::select::{BlockLimits, Lists, Restrictions};
use oxccl_plan::topology::Distance;
use oxccl_socket::env::{
    self, bytes, count, number, parse_seconds, parse_switch, parsed, raw, switch, text, tolerated,
};
use oxccl_socket::{Key, SocketSettings};

use crate::base::error::Result;
use crate::base::fabric::LoadedFabric;
use crate::base::log;
use crate::base::process::system;
use crate::base::rma::{MAX_COUNTERS, RmaLimits};

const TIMEOUT: &str = "OXCCL_TIMEOUT";
const PEER_LEVEL: &str = "NCCL_P2P_LEVEL";
const GPU_DIRECT_LEVEL: &str = "NCCL_NET_GDR_LEVEL";
const DEFAULT_INIT_TIMEOUT: Duration = Duration::from_secs(1800);
const LEAST_BUFFER_BYTES: usize = 8 << 10;
const MOST_BUFFER_BYTES: usize = 1 << 30;

/// Where a communicator's buffers live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Host,
    Cuda,
}

/// Where plans come from, in order of priority: `config`, `xml_files`, `algo_dir`, `tables`.
#[derive(Clone, Debug, Default)]
pub struct PlanSources {
    /// `MSCCL_XML_FILES`: paths separated by colons.
    pub xml_files: Option<OsString>,
    /// `MSCCL_CONFIG`: a file of `<load>` entries.
    pub config: Option<PathBuf>,
    /// `MSCCL_ALGO_DIR`: plans, and subdirectories of plans for the machine type that names them.
    pub algo_dir: Option<PathBuf>,
    /// `OXCCL_PLANS`: what to add to the built-in registry.
    pub tables: Option<OsString>,
}

/// `NCCL_NVLS_ENABLE`, and the config's `nvlsHostMode`.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct NvlsSettings {
    pub is_disabled: bool,
    /// Init fails, rather than fall back, if a switch that has multicast cannot be used.
    pub is_required: bool,
    pub skips_windows: bool,
}

/// Read afresh for each communicator. A variable that is empty counts as unset.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// `OXCCL_DEVICE`
    pub device: Option<DeviceKind>,
    /// `OXCCL_MACHINE`: replaces the detected machine type.
    pub machine: Option<String>,
    /// `OXCCL_ALGO`: the built-in to use for the collectives that have it.
    pub algorithm: Option<Algorithm>,
    /// `OXCCL_STRICT_PLANS`
    pub strict_plans: bool,
    /// `OXCCL_REPRODUCIBLE`: a reduction's bits depend only on its inputs.
    pub reproducible: bool,
    /// `OXCCL_TRACE`: the file that calls are recorded in.
    pub trace: Option<String>,
    /// `OXCCL_TIMEOUT`: for init and for a stalled call.
    pub timeout: Option<Duration>,
    /// `NCCL_ALGO`
    pub algorithms: Option<Lists>,
    /// `NCCL_PROTO`
    pub protocols: Option<Lists>,
    /// `NCCL_MIN_NCHANNELS` and `NCCL_MAX_NCHANNELS`, or their older names.
    pub channels: BlockLimits,
    /// `NCCL_MIN_CTAS` and `NCCL_MAX_CTAS`.
    pub ctas: BlockLimits,
    /// `NCCL_BUFFSIZE`: the size of one link's buffer.
    pub buffer_bytes: Option<usize>,
    /// `NCCL_P2P_DISABLE`, or the lowest `NCCL_P2P_LEVEL`.
    pub peer_access_disabled: bool,
    /// `NCCL_P2P_LEVEL`: the furthest apart that GPUs without an NVLink may be for peer access.
    pub peer_access_level: Option<Distance>,
    /// `NCCL_SHM_DISABLE`
    pub shared_memory_disabled: bool,
    /// `NCCL_NET`: the only net to use.
    pub net: Option<String>,
    /// `NCCL_NET_PLUGIN`
    pub net_plugins: Option<String>,
    /// `NCCL_TUNER_PLUGIN`
    pub tuner_plugin: Option<String>,
    /// `NCCL_PROFILER_PLUGIN`
    pub profiler_plugin: Option<String>,
    /// `NCCL_ENV_PLUGIN`
    pub env_plugin: Option<String>,
    /// `NCCL_IB_DISABLE`
    pub infiniband_disabled: bool,
    /// `NCCL_SOCKET_NTHREADS` times `NCCL_NSOCKS_PERTHREAD`
    pub socket_streams: Option<usize>,
    /// `NCCL_NET_GDR_LEVEL`: the furthest that a NIC may be from a GPU whose memory it uses.
    pub gpu_direct_level: Option<Distance>,
    /// `NCCL_NET_GDR_READ`: whether a NIC also sends from GPU memory.
    pub gpu_direct_reads: Option<bool>,
    /// `NCCL_NET_GDR_C2C=0`, or an `NCCL_NET_GDR_LEVEL` that is not `P2C`, which overrides that.
    pub c2c_direct_disabled: bool,
    /// `NCCL_NET_FORCE_FLUSH`
    pub forces_flush: bool,
    /// `NCCL_DMABUF_ENABLE=0`
    pub dma_buf_disabled: bool,
    /// `NCCL_CUMEM_ENABLE=0`
    pub virtual_memory_disabled: bool,
    /// `NCCL_WIN_ENABLE=0`
    pub windows_disabled: bool,
    pub nvls: NvlsSettings,
    /// `NCCL_GRAPH_MIXING_SUPPORT`: whether graphs get event nodes that order their replays.
    pub graph_mixing: Option<bool>,
    /// `CUDA_DEVICE_MAX_CONNECTIONS`, which is the driver's to act on or to reject.
    pub hardware_queues: Option<usize>,
    /// `MSCCL_XML_FILES`, `MSCCL_CONFIG`, `MSCCL_ALGO_DIR` and `OXCCL_PLANS`
    pub plan_sources: PlanSources,
    /// `NCCL_NUM_RMA_CTX`
    pub rma: RmaLimits,
    /// `NCCL_TOPO_FILE`
    pub topology_file: Option<PathBuf>,
    /// `OXCCL_FABRIC`
    pub fabric_file: Option<PathBuf>,
    /// What that file holds, once the ranks have agreed on it.
    pub fabric: Option<Arc<LoadedFabric>>,
    /// `NCCL_HOSTID`: replaces the host's name.
    pub host_id: Option<String>,
    /// Where to listen and connect, and how long a host may be silent.
    pub sockets: SocketSettings,
    /// `OXCCL_SECRET`: what ranks that meet at `NCCL_COMM_ID` prove to each other.
    pub secret: Option<Key>,
    /// The config's `commName`.
    pub name: Option<String>,
    /// The config's `trafficClass`, whose meaning is the net's.
    pub traffic_class: Option<i32>,
}

/// What an `ncclConfig_t` asks for. Variables override it.
#[derive(Clone, Debug, Default)]
pub struct Preferences {
    /// `minCTAs` and `maxCTAs`
    pub ctas: BlockLimits,
    /// `netName`
    pub net: Option<String>,
    /// `numRmaCtx` and `numRmaSig`
    pub rma: RmaLimits,
    /// `nvlsHostMode`
    pub nvls: NvlsSettings,
    /// Whether `graphUsageMode` is 2.
    pub graph_mixing: Option<bool>,
    /// `commName`
    pub name: Option<String>,
    /// `trafficClass`
    pub traffic_class: Option<i32>,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let settings = Self::read();
        warn_of_values();
        settings
    }

    fn read() -> Result<Self> {
        Ok(Self {
            device: parsed("OXCCL_DEVICE", parse_device)?,
            machine: text("OXCCL_MACHINE").map(|name| name.to_ascii_lowercase()),
            algorithm: parsed("OXCCL_ALGO", str::parse)?,
            strict_plans: parsed("OXCCL_STRICT_PLANS", parse_switch)?.unwrap_or(false),
            reproducible: parsed("OXCCL_REPRODUCIBLE", parse_switch)?.unwrap_or(false),
            trace: text("OXCCL_TRACE"),
            timeout: parsed(TIMEOUT, parse_seconds)?,
            algorithms: parsed("NCCL_ALGO", Lists::of_algorithms)?,
            protocols: parsed("NCCL_PROTO", Lists::of_protocols)?,
            channels: BlockLimits {
                least: blocks("NCCL_MIN_NCHANNELS").or(blocks("NCCL_MIN_NRINGS")),
                most: blocks("NCCL_MAX_NCHANNELS").or(blocks("NCCL_MAX_NRINGS")),
            },
            ctas: BlockLimits { least: blocks("NCCL_MIN_CTAS"), most: blocks("NCCL_MAX_CTAS") },
            buffer_bytes: bytes("NCCL_BUFFSIZE")
                .map(|bytes| bytes.clamp(LEAST_BUFFER_BYTES, MOST_BUFFER_BYTES)),
            peer_access_disabled: peer_access_disabled(),
            peer_access_level: level(PEER_LEVEL),
            shared_memory_disabled: switch("NCCL_SHM_DISABLE").unwrap_or(false),
            net: text("NCCL_NET"),
            net_plugins: net_plugins(),
            tuner_plugin: text("NCCL_TUNER_PLUGIN"),
            profiler_plugin: text("NCCL_PROFILER_PLUGIN"),
            env_plugin: text("NCCL_ENV_PLUGIN"),
            infiniband_disabled: switch("NCCL_IB_DISABLE").unwrap_or(false),
            socket_streams: socket_streams(),
            gpu_direct_level: level(GPU_DIRECT_LEVEL),
            gpu_direct_reads: switch("NCCL_NET_GDR_READ"),
            c2c_direct_disabled: c2c_direct_disabled(),
            forces_flush: switch("NCCL_NET_FORCE_FLUSH").unwrap_or(false),
            dma_buf_disabled: switch("NCCL_DMABUF_ENABLE") == Some(false),
            virtual_memory_disabled: switch("NCCL_CUMEM_ENABLE") == Some(false),
            windows_disabled: switch("NCCL_WIN_ENABLE") == Some(false),
            nvls: nvls(),
            graph_mixing: flag("NCCL_GRAPH_MIXING_SUPPORT"),
            hardware_queues: text("CUDA_DEVICE_MAX_CONNECTIONS").and_then(|n| n.parse().ok()),
            rma: RmaLimits {
                contexts: number("NCCL_NUM_RMA_CTX", 0..=MAX_COUNTERS),
                indexes: None,
            },
            topology_file: raw("NCCL_TOPO_FILE").map(PathBuf::from),
            fabric_file: raw("OXCCL_FABRIC").map(PathBuf::from),
            plan_sources: PlanSources {
                xml_files: raw("MSCCL_XML_FILES"),
                config: raw("MSCCL_CONFIG").map(PathBuf::from),
                algo_dir: raw("MSCCL_ALGO_DIR").map(PathBuf::from),
                tables: raw("OXCCL_PLANS"),
            },
            ..Self::read_for_joining()?
        })
    }

    pub fn fill_in(&mut self, preferences: &Preferences) {
        let Preferences { ctas, net, graph_mixing, name, traffic_class, rma, nvls } = preferences;
        if !self.nvls.is_required {
            self.nvls.is_disabled |= nvls.is_disabled;
        }
        self.nvls.skips_windows = nvls.skips_windows;
        self.rma = RmaLimits { contexts: self.rma.contexts.or(rma.contexts), ..*rma };
        (self.name, self.traffic_class) = (name.clone(), *traffic_class);
        self.graph_mixing = self.graph_mixing.or(*graph_mixing);
        self.ctas.least = self.ctas.least.or(ctas.least);
        self.ctas.most = self.ctas.most.or(ctas.most);
        self.net = self.net.take().or_else(|| net.clone());
    }

    pub fn host_name(&self) -> String {
        self.host_id.clone().unwrap_or_else(system::host_name)
    }

    pub fn restrictions(&self) -> Restrictions {
        let (Self { channels, ctas, .. }, none) = (self, Restrictions::default());
        // As in NCCL, `maxCTAs` bounds `minCTAs`, and otherwise a minimum beats a maximum.
        let least_ctas = ctas.least.map(|least| least.min(ctas.most.unwrap_or(least)));
        let least = channels.least.max(least_ctas);
        let most = channels.most.into_iter().chain(ctas.most).min();
        Restrictions {
            algorithms: self.algorithms.unwrap_or(none.algorithms),
            protocols: self.protocols.unwrap_or(none.protocols),
            blocks: BlockLimits { least, most: most.map(|most| most.max(least.unwrap_or(1))) },
            reproducible: self.reproducible,
        }
    }

    /// Replaces the variables that make up [`Self::restrictions`].
    pub fn restrict(&mut self, restrictions: Restrictions) {
        let Restrictions { algorithms, protocols, blocks, reproducible } = restrictions;
        // A list that allows everything stays unset, since a set one turns off implicit zero-copy.
        let none = Restrictions::default();
        self.algorithms = (algorithms != none.algorithms).then_some(algorithms);
        self.protocols = (protocols != none.protocols).then_some(protocols);
        (self.channels, self.ctas) = (blocks, BlockLimits::default());
        self.reproducible = reproducible;
    }

    /// Reads only those without which a rank cannot reach the others, not even to tell them of a bad one.
    pub fn for_joining() -> Result<Self> {
        Self::read_for_joining().inspect(|_| warn_of_values())
    }

    fn read_for_joining() -> Result<Self> {
        Ok(Self {
            host_id: text("NCCL_HOSTID"),
            sockets: SocketSettings::from_env()?,
            secret: text("OXCCL_SECRET").map(|secret| Key::from_phrase(&secret)),
            // A bad one is reported with the other settings.
            timeout: parsed(TIMEOUT, parse_seconds).unwrap_or_default(),
            ..Self::default()
        })
    }

    /// Holds even where another setting is bad, since that is reported only after joining.
    pub fn init_timeout() -> Duration {
        parsed(TIMEOUT, parse_seconds).ok().flatten().unwrap_or(DEFAULT_INIT_TIMEOUT)
    }
}

/// These are apart from [`Settings`], because reporting a bad setting needs the log.
#[derive(Debug)]
pub struct LogSettings {
    /// `NCCL_DEBUG`, in upper case.
    pub level: Option<String>,
    /// `NCCL_DEBUG_FILE`
    pub file: Option<String>,
}

impl LogSettings {
    pub fn from_env() -> Self {
        Self {
            level: text("NCCL_DEBUG").map(|level| level.to_ascii_uppercase()),
            file: text("NCCL_DEBUG_FILE"),
        }
    }
}

/// Gives the names of all variables that the library reads, in order.
pub fn names() -> BTreeSet<String> {
    BTreeSet::from_iter(env::names_read_by(|| {
        LogSettings::from_env();
        blocking();
        drop(Settings::read());
    }))
}

/// `NCCL_COMM_BLOCKING`, which is needed before the other settings and overrides a config.
pub fn blocking() -> Option<bool> {
    flag("NCCL_COMM_BLOCKING")
}

/// Logs what could not be read as it stood.
fn warn_of_values() {
    let ignored = env::ignored().iter().map(|ignored| format!("ignoring {ignored}"));
    for warning in ignored.chain(env::take_warnings()) {
        log::scoped(|| log::warn_once(warning));
    }
}

/// A switch of which NCCL takes only 0 and 1.
fn flag(name: &str) -> Option<bool> {
    number(name, 0..=1u8).map(|number| number == 1)
}

fn nvls() -> NvlsSettings {
    let level = number("NCCL_NVLS_ENABLE", 0..=2u8);
    NvlsSettings {
        is_disabled: level == Some(0),
        is_required: level == Some(1),
        skips_windows: false,
    }
}

/// NCCL gives each of its threads some sockets.
fn socket_streams() -> Option<usize> {
    let factors = [count("NCCL_SOCKET_NTHREADS"), count("NCCL_NSOCKS_PERTHREAD")];
    factors.into_iter().flatten().reduce(usize::saturating_mul)
}

/// An empty value lists no plugin, which is not the same as none.
fn net_plugins() -> Option<String> {
    const NAME: &str = "NCCL_NET_PLUGIN";
    text(NAME).or_else(|| std::env::var_os(NAME).map(|_| String::new()))
}

fn peer_access_disabled() -> bool {
    // As distances, `LOC` and `NVL` are the same, but only the first rules out NVLink too.
    let is_lowest = |level: String| {
        level.eq_ignore_ascii_case("LOC") || matches!(env::split_integer(&level), Some((0, _)))
    };
    switch("NCCL_P2P_DISABLE").unwrap_or(false) || text(PEER_LEVEL).is_some_and(is_lowest)
}

fn c2c_direct_disabled() -> bool {
    // As distances these two are `PXB`, but they also admit a NIC on a processor with C2C.
    let admits = |name: String| ["P2C", "PXN"].contains(&name.to_ascii_uppercase().as_str());
    match level(GPU_DIRECT_LEVEL) {
        Some(_) => !text(GPU_DIRECT_LEVEL).is_some_and(admits),
        None => switch("NCCL_NET_GDR_C2C") == Some(false),
    }
}

/// A level is a name or a number.
fn level(name: &str) -> Option<Distance> {
    match env::split_integer(&text(name)?) {
        Some(_) => count(name)?.to_string().parse().ok(),
        None => tolerated(name, str::parse),
    }
}

fn parse_device(text: &str) -> Result<DeviceKind, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "host" => Ok(DeviceKind::Host),
        "cuda" => Ok(DeviceKind::Cuda),
        _ => Err("expected host or cuda"),
    }
}

/// A number below 1 counts as unset.
fn blocks(name: &str) -> Option<u32> {
    count(name).filter(|&number| number > 0).map(|number| number.try_into().unwrap_or(u32::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_on_channels_and_ctas_combine_as_in_nccl() {
        let limits = |(least, most): (u32, u32)| BlockLimits {
            least: Some(least).filter(|&least| least > 0),
            most: Some(most).filter(|&most| most > 0),
        };
        for (channels, ctas, both) in [
            ((0, 8), (0, 4), (0, 4)),
            ((2, 0), (3, 0), (3, 0)),
            ((0, 0), (8, 4), (4, 4)),
            ((8, 4), (0, 0), (8, 8)),
        ] {
            let (channels, ctas) = (limits(channels), limits(ctas));
            let settings = Settings { channels, ctas, ..Settings::default() };
            assert_eq!(settings.restrictions().blocks, limits(both));
        }
    }

    #[test]
    fn numbers_are_range_checked() {
        assert_eq!(parse_switch("0x1"), Ok(true));
        assert!(parse_switch("1x").is_err());
        assert_eq!(parse_seconds("0.5"), Ok(Duration::from_millis(500)));
        for bad in ["0", "-1", "nan", "inf", "soon"] {
            assert!(parse_seconds(bad).is_err(), "{bad}");
        }
    }
}
