//! Proves and times the links between a job's hosts, for `oxccl check`.
//!
//! All ranks hear every result, so all choose the same next round and write the same file.

mod connect;
mod flow;
mod rounds;
mod summary;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oxccl_plan::topology::{FabricFile, PortGraph, PortPair};

use self::connect::Connector;
use self::flow::Rate;
use self::rounds::Sharing;
pub use self::summary::{Fault, Finding};
use super::choice;
use crate::base::error::{Result, fail};
use crate::base::log;
use crate::base::settings::Settings;
use crate::control::Peers;

/// How long a link may take to connect, or stall, unless `OXCCL_TIMEOUT` says otherwise.
const TIMEOUT: Duration = Duration::from_secs(5);
/// So many rounds are proved at once, so that their broken links wait together.
const ROUNDS_PROVED_AT_ONCE: usize = 8;
/// Links whose timing is in doubt get so many more tries, in at most so many rounds each.
const RETRIES: usize = 2;
const ROUNDS_PER_RETRY: usize = 4;

pub struct Report {
    pub file: FabricFile,
    pub links: usize,
    /// Whether there are so many hosts that each was tried with only some of the others.
    pub is_sample: bool,
    pub findings: Vec<Finding>,
}

/// What is known of the links so far.
struct Results<'a> {
    graph: &'a PortGraph,
    /// Each port's stated Mbit/s, or 0.
    stated: Vec<u32>,
    is_tcp: bool,
    /// Why each link that failed did so.
    broken: BTreeMap<PortPair, String>,
    proved: BTreeSet<PortPair>,
    /// The best timing of each link.
    rates: BTreeMap<PortPair, Rate>,
    /// The Mbit/s that a port took in from several others at once.
    intakes: BTreeMap<u32, u32>,
}

/// Collective. Checks the net that a communicator of these ranks would try first.
pub fn check(peers: &mut Peers, settings: &Settings) -> Result<Report> {
    log::scoped(|| run(peers, settings)).inspect_err(|error| peers.report(error))
}

fn run(peers: &mut Peers, settings: &Settings) -> Result<Report> {
    let timeout = settings.timeout.unwrap_or(TIMEOUT);
    let (mut paths, statements) = choice::agree(peers, settings, None, timeout)?;
    let path = paths.swap_remove(0);
    let (graph, net) = (path.graph.clone(), path.net.name().to_owned());
    let (ports, names) = (statements.ports(&net), statements.host_names());
    let names = distinct(&names, ports.qualified(&names))?;
    let mut results = Results {
        graph: &graph,
        stated: (0..graph.ports().len() as u32).map(|port| ports.nic(port).megabits).collect(),
        is_tcp: net == super::tcp::NAME,
        broken: BTreeMap::new(),
        proved: BTreeSet::new(),
        rates: BTreeMap::new(),
        intakes: BTreeMap::new(),
    };
    let mut connector = Connector::new(peers, path, timeout);
    let candidates = rounds::candidates(&graph);
    let all = [&candidates.rails[..], &candidates.crossings].concat();
    for batch in rounds::arrange(&graph, &all, Sharing::Duplex).chunks(ROUNDS_PROVED_AT_ONCE) {
        results.prove(&mut connector, &batch.concat())?;
    }
    results.excuse(&candidates);
    results.time_all(&mut connector, &candidates)?;
    let (file, findings) = results.summarise(net, &names);
    let links = results.rates.keys().chain(results.broken.keys()).collect::<BTreeSet<_>>().len();
    Ok(Report { file, links, is_sample: candidates.is_sample, findings })
}

/// The hosts' names, with an address where several have one name.
fn distinct(names: &[&str], qualified: Vec<String>) -> Result<Vec<String>> {
    let is_shared = |name: &str| names.iter().filter(|&&other| other == name).count() > 1;
    let pick = |(&name, long): (&&str, String)| if is_shared(name) { long } else { name.into() };
    let (names, mut seen) =
        (Vec::from_iter(names.iter().zip(qualified).map(pick)), BTreeSet::new());
    if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
        fail!(InvalidUsage, "several hosts are named {name}; give each its own NCCL_HOSTID");
    }
    Ok(names)
}

impl Results<'_> {
    fn prove(&mut self, connector: &mut Connector, links: &[PortPair]) -> Result<()> {
        let connected = connector.connect(links)?;
        self.proved.extend(links.iter().filter(|link| !connected.broken.contains_key(link)));
        self.broken.extend(connected.broken.clone());
        connector.close(connected);
        Ok(())
    }

    /// Rails need not reach each other, so a crossing that fails between two networks is no fault.
    fn excuse(&mut self, candidates: &rounds::Candidates) {
        let networks = self.networks();
        let apart = |it: &&PortPair| networks[it.from as usize] != networks[it.to as usize];
        candidates.crossings.iter().filter(apart).for_each(|link| _ = self.broken.remove(link));
    }

    fn time_all(
        &mut self,
        connector: &mut Connector,
        candidates: &rounds::Candidates,
    ) -> Result<()> {
        let working = |links: &[PortPair]| {
            Vec::from_iter(links.iter().copied().filter(|link| self.proved.contains(link)))
        };
        let mut links = working(&candidates.rails);
        let timed: BTreeSet<_> = links.iter().flat_map(|link| [link.from, link.to]).collect();
        let is_needed = |it: &PortPair| !timed.contains(&it.from) || !timed.contains(&it.to);
        links.extend(working(&candidates.crossings).into_iter().filter(is_needed));
        for round in rounds::side_by_side(self.graph, &links) {
            self.time(connector, &round)?;
        }
        for _ in 0..RETRIES {
            let rounds = rounds::arrange(self.graph, &self.doubtful(), Sharing::OneWay);
            rounds.iter().take(ROUNDS_PER_RETRY).try_for_each(|it| self.time(connector, it))?;
        }
        let rounds = rounds::arrange(self.graph, &self.held_back_by_hosts(), Sharing::None);
        rounds
            .iter()
            .take(RETRIES * ROUNDS_PER_RETRY)
            .try_for_each(|it| self.time(connector, it))?;
        for round in rounds::fans(&self.links_into_fastest_ports()) {
            for (port, rate) in self.carry(connector, &round)? {
                self.intakes.insert(port, rate.best);
            }
        }
        Ok(())
    }

    /// No two of the `links` end at one port.
    fn time(&mut self, connector: &mut Connector, links: &[PortPair]) -> Result<()> {
        let rates = self.carry(connector, links)?;
        for (&link, &rate) in links.iter().filter_map(|it| Some((it, rates.get(&it.to)?))) {
            let known = self.rates.entry(link).or_insert(rate);
            *known = Rate { best: known.best.max(rate.best), mean: known.mean.max(rate.mean) };
        }
        Ok(())
    }

    /// Fills all `links` at once, and gives the rate into each port.
    fn carry(
        &mut self,
        connector: &mut Connector,
        links: &[PortPair],
    ) -> Result<BTreeMap<u32, Rate>> {
        let links =
            Vec::from_iter(links.iter().copied().filter(|it| !self.broken.contains_key(it)));
        let mut connected = connector.connect(&links)?;
        let own = flow::carry(&mut connected.ends, self.is_tcp, connector.timeout());
        let mut rates = BTreeMap::new();
        for (their_rates, broken) in connector.peers.all_gather(&own)? {
            rates.extend(their_rates);
            connected.broken.extend(broken);
        }
        self.broken.extend(connected.broken.clone());
        connector.close(connected);
        Ok(rates)
    }
}
