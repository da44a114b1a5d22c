//! Which nets a communicator uses, and in what order: vendors' plugins, InfiniBand, TCP.

use std::sync::Arc;
use std::time::Duration;

use oxccl_plan::topology::{
    Cluster, Distance, PortGraph, Routing, StatedNic, StatedPorts, Statement,
};

use super::net::{Net, Nic};
use super::path::Path;
use super::plugin::Loaded;
use super::tcp::{self, Interfaces, Tcp};
use crate::base::error::{Code, Error, Result, fail};
use crate::base::fabric::LoadedFabric;
use crate::base::log;
use crate::base::settings::Settings;
use crate::control::Peers;

const INFINIBAND: &str = "IB";
/// What is tried without `NCCL_NET_PLUGIN`.
const USUAL_PLUGIN: &str = "libnccl-net.so";

struct Candidate {
    name: String,
    net: Result<Arc<dyn Net>>,
    /// Whether the user has reason to think that it works.
    is_expected: bool,
}

fn is_allowed(name: &str, settings: &Settings) -> bool {
    settings.net.as_ref().is_none_or(|forced| forced.eq_ignore_ascii_case(name))
}

fn forces_tcp(settings: &Settings) -> bool {
    settings.net.is_some() && is_allowed(tcp::NAME, settings)
}

fn start(entry: &str, loaded: Result<Loaded>, is_expected: bool, settings: &Settings) -> Candidate {
    let plugin = loaded.and_then(|loaded| loaded.start(settings.traffic_class));
    let net = plugin.map(|plugin| plugin as Arc<dyn Net>);
    // Only a plugin that has started knows its name.
    Candidate { name: net.as_ref().map_or(entry, |net| net.name()).into(), net, is_expected }
}

fn vendors(settings: &Settings) -> Vec<Candidate> {
    if forces_tcp(settings) {
        return Vec::new();
    }
    let entries = settings.net_plugins.as_deref().unwrap_or(USUAL_PLUGIN).split(',').map(str::trim);
    let entries = entries.filter(|entry| !entry.is_empty() && !entry.eq_ignore_ascii_case("none"));
    let started = entries.filter_map(|entry| match Loaded::named(entry) {
        Err(_) if settings.net_plugins.is_none() => None,
        loaded => Some(start(entry, loaded, true, settings)),
    });
    started.collect()
}

/// Starts vendors' plugins ahead of their use, and says whether there are any. One may set variables
/// as it starts, so settings that were read before are then out of date.
pub fn start_vendors(settings: &Settings) -> bool {
    !vendors(settings).is_empty()
}

/// Starts the plugins that `NCCL_NET` allows.
fn plugins(settings: &Settings) -> Vec<Candidate> {
    let mut started = vendors(settings);
    if is_allowed(INFINIBAND, settings) {
        let (loaded, is_expected) = match settings.infiniband_disabled {
            true => (Err(Error::new(Code::InvalidUsage, "NCCL_IB_DISABLE is set")), false),
            false => (Loaded::infiniband(), has_rdma_devices()),
        };
        started.push(start(INFINIBAND, loaded, is_expected, settings));
    }
    started.retain(|found| found.net.is_err() || is_allowed(&found.name, settings));
    started
}

fn has_rdma_devices() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// Each net that this process would try, with its NICs or why it cannot be used.
pub fn survey(settings: &Settings) -> Vec<(String, Result<Vec<Nic>>)> {
    let nics = |Candidate { name, net, .. }| (name, net.map(|net| net.nics().to_vec()));
    let interfaces = || Interfaces::find(settings).map(|it| it.nics);
    let tcp = is_allowed(tcp::NAME, settings).then(|| (tcp::NAME.into(), interfaces()));
    plugins(settings).into_iter().map(nics).chain(tcp).collect()
}

/// Which of some NICs are nearest to a rank's GPU, with its own first, and how near they are.
pub type Nearest<'a> = &'a dyn Fn(&[Nic]) -> (Vec<usize>, Distance);

/// What a rank tells the others of a net: its name, and its NICs or why it cannot be used.
type NetStatus = (String, Result<Statement, String>);

fn state(nics: &[Nic], nearest: Option<Nearest>) -> Statement {
    let describe = |nic: &Nic| StatedNic {
        name: nic.name.clone(),
        megabits: nic.megabits_per_second,
        attachment: nic.attachment,
        is_optional: nic.is_optional,
        distance: nearest.map_or(Distance::Local, |it| it(std::slice::from_ref(nic)).1),
    };
    Statement { nics: nics.iter().map(describe).collect(), paired: nearest.map(|it| it(nics).0[0]) }
}

/// What all ranks have told each other.
pub struct Statements {
    cluster: Cluster,
    /// Each rank's host name comes from the first rank of its host alone.
    host_names: Vec<Option<String>>,
    nets: Vec<Vec<NetStatus>>,
}

impl Statements {
    pub fn host_names(&self) -> Vec<&str> {
        self.host_names.iter().flatten().map(String::as_str).collect()
    }

    /// All ranks have this net.
    pub fn ports(&self, net: &str) -> StatedPorts<'_> {
        let statements = self.nets.iter().filter_map(|statuses| {
            statuses.iter().find_map(|(name, it)| it.as_ref().ok().filter(|_| name == net))
        });
        StatedPorts::new(&self.cluster, statements.collect())
    }

    fn graph(&self, net: &str, settings: &Settings) -> Result<PortGraph> {
        let routing = if net == tcp::NAME { Routing::ByRail } else { Routing::Any };
        let ports = self.ports(net);
        match settings.fabric.as_ref().filter(|it| it.file.net.eq_ignore_ascii_case(net)) {
            Some(it) => ports.graph_of(&it.file, &self.host_names()).map_err(|why| it.refusal(why)),
            None => Ok(ports.graph(routing, true)),
        }
    }

    /// Collective. Optional interfaces may lead nowhere, so links fall back to a path without them.
    fn open_tcp(
        &self,
        peers: &mut Peers,
        interfaces: Interfaces,
        settings: &Settings,
        timeout: Duration,
    ) -> Result<Vec<Path>> {
        let (rank, ports) = (peers.rank(), self.ports(tcp::NAME));
        let graph = self.graph(tcp::NAME, settings)?;
        let is_used = |port: u32| !ports.nic(port).is_optional || graph.leads_out(port);
        let wanted = |nic: usize| is_used(graph.nics_of(rank)[nic]);
        let subnet_megabits = |nic: usize| {
            let port = graph.nics_of(rank)[nic];
            let (own, attachment) = (graph.port(port), ports.nic(port).attachment);
            let mut reached = (0..).zip(graph.ports()).filter(|(_, it)| it.network == own.network);
            let is_local =
                reached.all(|(other, _)| attachment.shares_subnet(ports.nic(other).attachment));
            (is_local && graph.leads_out(port)).then_some(own.megabits)
        };
        let net =
            Arc::new(Tcp::open(peers, interfaces, wanted, subnet_megabits, settings, timeout)?);
        let has_optional =
            (0..graph.ports().len() as u32).any(|it| is_used(it) && ports.nic(it).is_optional);
        let fallback = has_optional.then(|| ports.graph(Routing::ByRail, false));
        Ok([graph].into_iter().chain(fallback).map(|it| Path::new(net.clone(), it, rank)).collect())
    }
}

/// Collective: the nets that all ranks have, in rank 0's order. Never empty.
pub fn agree(
    peers: &mut Peers,
    settings: &Settings,
    nearest: Option<Nearest>,
    timeout: Duration,
) -> Result<(Vec<Path>, Statements)> {
    let mut own = plugins(settings);
    let interfaces =
        is_allowed(tcp::NAME, settings).then(|| Interfaces::find(settings)).transpose()?;
    let status = |Candidate { name, net, .. }: &Candidate| {
        (name.clone(), net.as_ref().map(|net| state(net.nics(), nearest)).map_err(Error::to_string))
    };
    let tcp = interfaces.as_ref().map(|it| (tcp::NAME.into(), Ok(state(&it.nics, nearest))));
    let leads = peers.local_ranks()[0] == peers.rank();
    let statuses: Vec<NetStatus> = own.iter().map(status).chain(tcp).collect();
    let gathered = peers.all_gather(&(leads.then(|| settings.host_name()), statuses))?;
    let (host_names, nets) = gathered.into_iter().unzip();
    let statements = Statements { cluster: peers.hosts().clone(), host_names, nets };
    let all = &statements.nets;

    own.sort_by_key(|own| all[0].iter().position(|(name, _)| *name == own.name));
    let (mut paths, mut passed_over) = (Vec::new(), Vec::new());
    for Candidate { name, net, is_expected } in own {
        match (net, obstacle(&name, all)) {
            (Ok(net), None) => {
                paths.push(Path::new(net, statements.graph(&name, settings)?, peers.rank()));
            }
            // Behind a net that works, it is no loss.
            (..) if !paths.is_empty() => {}
            (Ok(_), Some(why)) => passed_over.push((format!("{name} cannot be used: {why}"), true)),
            (Err(why), _) => {
                passed_over.push((format!("{name} cannot be used: {why}"), is_expected))
            }
        }
    }
    match (obstacle(tcp::NAME, all), interfaces) {
        (None, Some(found)) => paths.extend(statements.open_tcp(peers, found, settings, timeout)?),
        (Some(why), _) if settings.net.is_none() => {
            passed_over.push((format!("{} cannot be used: {why}", tcp::NAME), true));
        }
        _ => {}
    }
    let Some(first) = paths.first().map(|path| &path.net) else {
        let reasons: String = passed_over.iter().map(|(reason, _)| format!("; {reason}")).collect();
        let forced =
            settings.net.as_ref().map(|name| format!(" named {name} (NCCL_NET or netName)"));
        fail!(InvalidUsage, "the ranks share no network{}{reasons}", forced.unwrap_or_default());
    };
    // One warning for each host is enough.
    for (reason, is_surprise) in passed_over {
        match is_surprise && leads {
            true => tracing::warn!("{reason}; falling back to {}", first.name()),
            false => tracing::info!("{reason}; falling back to {}", first.name()),
        }
    }
    if let Some(fabric) = settings.fabric.as_ref().filter(|_| leads) {
        warn_of_gaps(fabric, &paths[0], peers.rank());
    }
    Ok((paths, statements))
}

/// Names the net, or the rank's ports, for which the file gives no speed.
fn warn_of_gaps(fabric: &LoadedFabric, Path { net, graph, .. }: &Path, rank: u32) {
    let warn = |gap: String| log::warn_once(fabric.refusal(gap).to_string());
    if !graph.is_measured() {
        warn(format!("it describes {}, but links take {}", fabric.file.net, net.name()));
    }
    for &port in graph.nics_of(rank).iter().filter(|&&port| graph.is_left_out(port)) {
        warn(format!(
            "it lacks {} or has it as broken, so that is not used",
            graph.port(port).name
        ));
    }
}

/// Why some rank cannot use the net of this name.
fn obstacle(net: &str, all: &[Vec<NetStatus>]) -> Option<String> {
    all.iter().enumerate().find_map(|(rank, statuses)| {
        let mut named = statuses.iter().filter(|(name, _)| name == net);
        match named.clone().all(|(_, why)| why.is_err()).then(|| named.next())? {
            Some((_, Err(why))) => Some(format!("on rank {rank}, {why}")),
            _ => Some(format!("rank {rank} lacks it, or its NCCL_NET names another")),
        }
    })
}
