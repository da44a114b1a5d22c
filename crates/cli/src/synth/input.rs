//! The topology and the collective, from their names or from files.

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use oxccl_synth::{Cluster, Gateway, Kind, MAX_FILE_BYTES, Network, Pattern, Topology};

pub const LOCAL: &str = "local";

#[derive(clap::Args)]
#[command(next_help_heading = "Several hosts")]
pub struct ClusterArgs {
    /// So many hosts of this topology. The solver's local solutions are stitched, unless an option of
    /// the search other than --chunks asks to solve the whole
    #[arg(long, value_name = "N")]
    pub hosts: Option<usize>,
    /// What joins the hosts [default: relay]
    #[arg(long, requires = "hosts", ignore_case = true)]
    network: Option<NetworkKind>,
    /// For each network card of a relay, the local rank that sends and the one that receives
    /// [default: one for each GPU of ndv4 and ndv5; otherwise 0:1]
    #[arg(long, requires = "hosts", value_name = "SENDER:RECEIVER", value_delimiter = ',', value_parser = parse_gateway)]
    gateways: Vec<Gateway>,
    /// Chunks a round on a network link or port [default: 1]
    #[arg(long, requires = "hosts", value_name = "B", value_parser = clap::value_parser!(u32).range(1..))]
    network_bandwidth: Option<u32>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "lower")]
enum NetworkKind {
    /// Only gateways reach other hosts
    Relay,
    /// A link between any two ranks of different hosts
    FullyConnected,
    /// The same, through one port on each host
    HubAndSpoke,
}

impl ClusterArgs {
    pub fn around(&self, host: &Topology) -> Result<Option<Cluster>, Box<dyn Error>> {
        let network = match (self.network.unwrap_or(NetworkKind::Relay), &self.gateways[..]) {
            (NetworkKind::Relay, []) => None,
            (NetworkKind::Relay, gateways) => Some(Network::Relay(gateways.to_vec())),
            (NetworkKind::FullyConnected, []) => Some(Network::FullyConnected),
            (NetworkKind::HubAndSpoke, []) => Some(Network::HubAndSpoke),
            _ => return Err("only a relay network has gateways".into()),
        };
        let join = |hosts| match (&network, self.network_bandwidth) {
            (Some(network), bandwidth) => {
                Cluster::new(host.clone(), hosts, network, bandwidth.unwrap_or(1))
            }
            (None, bandwidth) => Cluster::usual(host.clone(), hosts, bandwidth),
        };
        Ok(self.hosts.filter(|&hosts| hosts != 1).map(join).transpose()?)
    }
}

pub fn topology(argument: &Path, ranks: Option<usize>) -> Result<Topology, Box<dyn Error>> {
    if argument.as_os_str().eq_ignore_ascii_case(LOCAL) {
        return local(ranks);
    }
    if let Some(named) = Topology::named(&argument.to_string_lossy(), ranks)? {
        return Ok(named);
    }
    let names = Topology::NAMES.join(", ");
    let file = read(argument, "topology", &format!("{names}, {LOCAL}"))?;
    let topology =
        Topology::read(&file, &stem(argument)).map_err(|cause| in_file(argument, cause))?;
    match ranks.is_none_or(|ranks| ranks == topology.ranks()) {
        true => Ok(topology),
        false => Err(in_file(argument, format!("it has {} ranks: leave out -n", topology.ranks()))),
    }
}

/// The first `ranks` GPUs. Ranks on host memory each copy to one peer at a time, as through a hub.
fn local(ranks: Option<usize>) -> Result<Topology, Box<dyn Error>> {
    let gpus = oxccl::inspect::cuda::hardware(&oxccl::inspect::Settings::from_env()?)?.machine.gpus;
    let count = ranks.unwrap_or(gpus.len());
    match gpus.get(..count) {
        _ if gpus.is_empty() && ranks.is_none() => {
            Err("this machine has no GPU; for ranks on host memory, give -n".into())
        }
        _ if gpus.is_empty() => {
            Ok(Topology::named("hubandspoke", ranks)?.expect("it has that name"))
        }
        Some(gpus) => Ok(Topology::of_gpus(LOCAL, gpus)?),
        None => Err(format!("-n is {count}, but this machine has {} GPUs", gpus.len()).into()),
    }
}

pub fn pattern(argument: &Path, ranks: usize, roots: &[usize]) -> Result<Pattern, Box<dyn Error>> {
    if let Ok(kind) = argument.to_string_lossy().parse() {
        return Ok(Pattern::new(kind, ranks, roots)?);
    }
    let file = read(argument, "collective", &Kind::ALL.map(Kind::name).join(", "))?;
    if !roots.is_empty() {
        return Err("a collective from a file has no root".into());
    }
    Pattern::read(&file, &stem(argument), ranks).map_err(|cause| in_file(argument, cause))
}

/// `SENDER:RECEIVER`, or one rank for both.
fn parse_gateway(text: &str) -> Result<Gateway, &'static str> {
    let (sender, receiver) = text.split_once(':').unwrap_or((text, text));
    let rank = |text: &str| text.trim().parse().map_err(|_| "expected a rank, or SENDER:RECEIVER");
    Ok(Gateway { sender: rank(sender)?, receiver: rank(receiver)? })
}

/// Reads just enough to tell that a file is too large.
fn read(path: &Path, what: &str, names: &str) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut bytes = Vec::new();
    match File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
    {
        Ok(_) => Ok(bytes),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            Err(format!("unknown {what} {path:?}; expected a file or one of {names}").into())
        }
        Err(error) => Err(in_file(path, error)),
    }
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn in_file(path: &Path, cause: impl std::fmt::Display) -> Box<dyn Error> {
    format!("{}: {cause}", path.display()).into()
}
