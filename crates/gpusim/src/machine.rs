//! The simulated hardware.

use clap::{Args, Parser, ValueEnum, value_parser};

use crate::Release;

pub(crate) const MAX_GPUS: usize = 64;

/// How the GPUs are joined to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Links {
    /// Peer access and atomics, over a switch
    Nvlink,
    /// Peer access without atomics
    Pcie,
    /// As pcie by every query, but mapping a peer's memory fails
    Refused,
    /// As pcie by every query, but a kernel's stores to a peer's memory vanish
    Lossy,
    /// No peer access
    None,
}

/// How the switch does multicast. Each fault is the last GPU's alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    Sound,
    /// Binding memory fails
    Unbindable,
    /// Reducing loads leave one GPU out
    WrongSums,
    /// Multicast stores do not arrive
    Lossy,
}

#[derive(Clone, Debug, Args)]
pub struct Machine {
    /// Number of GPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(..=MAX_GPUS as i64))]
    pub gpus: u32,

    /// Compute capability
    #[arg(long, value_name = "MAJOR.MINOR", default_value = "9.0", value_parser = capability)]
    pub compute_capability: u32,

    /// Multiprocessors per GPU, which limit the resident blocks
    #[arg(long, value_name = "N", default_value_t = 132, value_parser = value_parser!(u32).range(1..=1024))]
    pub sms: u32,

    /// The name that each GPU reports
    #[arg(long, default_value = "gpusim")]
    pub name: String,

    /// How the GPUs are joined to each other
    #[arg(long, value_enum, default_value_t = Links::Nvlink)]
    pub links: Links,

    /// Let the NVLink switch multicast stores and reduce loads
    #[arg(long, value_enum, num_args = 0..=1, require_equals = true, default_missing_value = "sound")]
    pub multicast: Option<Switch>,

    /// Multicast objects to which memory can be bound at one time
    #[arg(long, value_name = "N", default_value_t = 128)]
    pub multicast_groups: u32,

    /// Join each GPU to the processor by NVLink-C2C, as far as NVML tells
    #[arg(long)]
    pub c2c: bool,

    /// Hardware queues per context, which its streams share [default: one for each stream]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub queues: Option<u32>,

    /// Be the driver of this CUDA version, without later calls and PTX
    #[arg(long, value_name = "MAJOR.MINOR")]
    pub driver_version: Option<Release>,

    /// Print where each warp is once a process's kernels have all waited this long
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub stall_report: u64,

    /// Run blocks and warps in a random order, drawn from this seed
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,

    /// Delay, reorder and tear stores, and let loads be stale, where PTX allows it [implies --seed]
    #[arg(long)]
    pub weak_memory: bool,

    /// Give out the addresses of freed memory again, as CUDA does
    #[arg(long)]
    pub reuse_addresses: bool,

    /// Replace text in all PTX, to see whether a test notices; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = rewrite)]
    pub rewrite_ptx: Vec<(String, String)>,
}

fn capability(text: &str) -> Result<u32, String> {
    let parts =
        text.split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    match parts {
        Some((major @ 5..=99, minor @ 0..=9_u32)) => Ok(major * 10 + minor),
        _ => Err("expected a version such as 9.0".into()),
    }
}

fn rewrite(text: &str) -> Result<(String, String), String> {
    let (old, new) =
        text.split_once('=').filter(|(old, _)| !old.is_empty()).ok_or("expected OLD=NEW")?;
    Ok((old.into(), new.into()))
}

impl Machine {
    pub(crate) const MEMORY_BYTES: u64 = 80 << 30;

    /// The options that describe this machine, separated by NULs.
    pub(crate) fn encode(&self) -> String {
        let Self {
            gpus,
            compute_capability,
            sms,
            name,
            links,
            multicast,
            multicast_groups,
            c2c,
            queues,
            driver_version,
            stall_report,
            seed,
            weak_memory,
            reuse_addresses,
            rewrite_ptx,
        } = self;
        let (major, minor) = (compute_capability / 10, compute_capability % 10);
        let links = links.to_possible_value().expect("no variant is skipped");
        let links = links.get_name();
        let mut text = format!(
            "--gpus={gpus}\0--compute-capability={major}.{minor}\0--sms={sms}\0--name={name}\0--links={links}\0--stall-report={stall_report}"
        );
        let switch = multicast.and_then(|switch| switch.to_possible_value());
        text.extend(switch.map(|switch| format!("\0--multicast={}", switch.get_name())));
        text += &format!("\0--multicast-groups={multicast_groups}");
        text.extend(c2c.then_some("\0--c2c"));
        text.extend(queues.map(|queues| format!("\0--queues={queues}")));
        text.extend(driver_version.map(|release| format!("\0--driver-version={release}")));
        text.extend(seed.map(|seed| format!("\0--seed={seed}")));
        text.extend(weak_memory.then_some("\0--weak-memory"));
        text.extend(reuse_addresses.then_some("\0--reuse-addresses"));
        text.extend(rewrite_ptx.iter().map(|(old, new)| format!("\0--rewrite-ptx={old}={new}")));
        text
    }

    pub(crate) fn decode(text: &str) -> Result<Self, clap::Error> {
        #[derive(Parser)]
        #[command(no_binary_name = true)]
        struct Options {
            #[command(flatten)]
            machine: Machine,
        }
        Options::try_parse_from(text.split('\0')).map(|options| options.machine)
    }

    /// The source of a GPU's random choices, if it makes any.
    pub(crate) fn randomness(&self, gpu: Gpu) -> Option<fastrand::Rng> {
        let seed = self.seed.or(self.weak_memory.then_some(0))?;
        Some(fastrand::Rng::with_seed(seed.rotate_left(8) ^ u64::from(gpu.0)).fork())
    }

    pub(crate) fn has_multicast(&self) -> bool {
        self.multicast.is_some() && self.links == Links::Nvlink && self.compute_capability >= 90
    }

    /// Whether two different GPUs can map each other's memory.
    pub(crate) fn can_map(&self, a: Gpu, b: Gpu) -> bool {
        self.are_peers(a, b) && self.links != Links::Refused
    }

    /// Whether they say that they can.
    pub(crate) fn are_peers(&self, a: Gpu, b: Gpu) -> bool {
        a != b && self.links != Links::None
    }

    pub(crate) fn all_gpus(&self) -> impl Iterator<Item = Gpu> + use<> {
        (0..self.gpus).map(Gpu)
    }

    /// The GPUs that a value of `CUDA_VISIBLE_DEVICES` selects: those before its first bad entry,
    /// or none if it names one twice.
    pub(crate) fn visible(&self, list: &str) -> Vec<Gpu> {
        let find = |entry: &str| {
            let named = |gpu: &Gpu| {
                entry.parse() == Ok(gpu.0)
                    || entry.starts_with("GPU-") && gpu.uuid_text().starts_with(entry)
            };
            let mut matches = self.all_gpus().filter(named);
            matches.next().filter(|_| matches.next().is_none())
        };
        let gpus: Vec<_> = list.split(',').map(str::trim).map_while(find).collect();
        let repeats = (0..gpus.len()).any(|at| gpus[..at].contains(&gpus[at]));
        if repeats { Vec::new() } else { gpus }
    }
}

/// A GPU's place in the machine, which is the same in all processes. Its CUDA ordinal is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gpu(pub u32);

impl Gpu {
    pub fn uuid(self) -> [u8; 16] {
        let mut uuid = *b"?gpusim-device-?";
        (uuid[0], uuid[15]) = (self.0 as u8, self.0 as u8);
        uuid
    }

    pub fn uuid_text(self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid()));
        format!(
            "GPU-{}-{}-{}-{}-{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..]
        )
    }

    pub fn pci_bus(self) -> u32 {
        0x1a + 2 * self.0
    }

    pub fn pci_bus_id(self) -> String {
        format!("0000:{:02X}:00.0", self.pci_bus())
    }

    /// Accepts `[domain:]bus:device[.function]`, in either case and with any padding.
    pub fn has_pci_bus_id(self, id: &str) -> bool {
        let fields = id
            .strip_suffix(".0")
            .unwrap_or(id)
            .split(':')
            .map(|field| u32::from_str_radix(field, 16).ok());
        matches!(fields.collect::<Vec<_>>()[..], [Some(0), Some(bus), Some(0)] | [Some(bus), Some(0)] if bus == self.pci_bus())
    }
}
