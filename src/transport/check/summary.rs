//! What the results say of ports, networks and links.

use std::collections::BTreeMap;

use oxccl_plan::topology::{FabricFile, FabricHost, FabricLink, FabricPort, PortPair, SPARE_RATIO};

use super::Results;

/// Shares of a rate, in percent. A timing below `STEADY` of what it might be is repeated. A link below
/// `SLOW` of its ports is listed. Ports within `ALIKE` of each other get one speed, which keeps plans simple.
const STEADY: u64 = 88;
const SLOW: u64 = 70;
const ALIKE: u64 = 93;
/// A link fails the check below this share of its stated speed.
const FAR_BELOW: u64 = 50;
/// One thread's TCP is not expected to carry more Mbit/s than this, whatever the port.
const TCP_MEGABITS: u32 = 5000;
/// Above this many Mbit/s, a link may have been held back by its hosts' other links.
const DEMANDING_MEGABITS: u32 = 1000;

fn is_below(rate: u32, percent: u64, of: u32) -> bool {
    u64::from(rate) * 100 < u64::from(of) * percent
}

/// Rates are in Mbit/s.
pub enum Fault {
    Broken(String),
    FarBelowStated { measured: u32, stated: u32 },
    BelowItsPorts { measured: u32, ports: u32 },
}

pub struct Finding {
    /// A host and one of its ports.
    pub from: (String, String),
    pub to: (String, String),
    pub fault: Fault,
}

impl Results<'_> {
    /// A link is of no use if the way back, which its acknowledgements take, is broken.
    fn working(&self) -> impl Iterator<Item = (PortPair, u32)> {
        let is_sound =
            |link: PortPair| [link, link.reversed()].iter().all(|it| !self.broken.contains_key(it));
        self.rates.iter().filter(move |it| is_sound(*it.0)).map(|(&link, rate)| (link, rate.best))
    }

    /// Each port's network: the ports that proved links join, numbered in order.
    pub(super) fn networks(&self) -> Vec<u32> {
        let mut parents: Vec<_> = (0..self.graph.ports().len()).collect();
        let root = |parents: &mut [usize], port: u32| {
            let mut at = port as usize;
            while parents[at] != at {
                parents[at] = parents[parents[at]];
                at = parents[at];
            }
            at
        };
        for link in &self.proved {
            let [from, to] = [link.from, link.to].map(|port| root(&mut parents, port));
            parents[from.max(to)] = from.min(to);
        }
        let mut numbers = BTreeMap::new();
        let number = |port| {
            let next = numbers.len() as u32;
            *numbers.entry(root(&mut parents, port)).or_insert(next)
        };
        (0..self.graph.ports().len() as u32).map(number).collect()
    }

    /// The most that each port has carried on one link.
    fn fastest_links(&self) -> Vec<u32> {
        let mut speeds = vec![0; self.graph.ports().len()];
        for (link, rate) in self.working() {
            for port in [link.from, link.to] {
                speeds[port as usize] = rate.max(speeds[port as usize]);
            }
        }
        speeds
    }

    /// The links that were held up, or are slower than their ports, with the worst first.
    pub(super) fn doubtful(&self) -> Vec<PortPair> {
        let speeds = self.fastest_links();
        // A port's speed is settled once one of its links has carried that steadily.
        let mut steady = vec![0; speeds.len()];
        for (link, rate) in &self.rates {
            [link.from, link.to]
                .iter()
                .for_each(|&it| steady[it as usize] = rate.mean.max(steady[it as usize]));
        }
        let share = |(link, rate): (PortPair, u32)| {
            let ends = [link.from, link.to].map(|port| port as usize);
            let percent = |rate: u32, of: u32| u64::from(rate) * 100 / u64::from(of.max(1));
            let of_ports = percent(rate, speeds[ends[0]].min(speeds[ends[1]]));
            (
                ends.map(|it| percent(steady[it], speeds[it])).into_iter().fold(of_ports, u64::min),
                link,
            )
        };
        let mut shares: Vec<_> = self.working().map(share).filter(|it| it.0 < STEADY).collect();
        shares.sort_unstable();
        shares.into_iter().map(|(_, link)| link).collect()
    }

    pub(super) fn held_back_by_hosts(&self) -> Vec<PortPair> {
        let slow = self.working().filter(|&(link, rate)| self.missed_speed(link, rate).is_some());
        slow.filter(|it| it.1 >= DEMANDING_MEGABITS).map(|it| it.0).collect()
    }

    /// The links into the ports that may be faster than every other on their network, and matter.
    pub(super) fn links_into_fastest_ports(&self) -> Vec<PortPair> {
        let (speeds, networks, mut most) = (self.fastest_links(), self.networks(), BTreeMap::new());
        for (&network, &speed) in networks.iter().zip(&speeds) {
            most.entry(network).and_modify(|it: &mut u32| *it = speed.max(*it)).or_insert(speed);
        }
        let mut of_host = vec![0; self.graph.cluster().host_count() as usize];
        for (port, &speed) in self.graph.ports().iter().zip(&speeds) {
            of_host[port.host as usize] = speed.max(of_host[port.host as usize]);
        }
        let may_be_faster = |port: usize| {
            let fastest = of_host[self.graph.port(port as u32).host as usize];
            let is_spare = u64::from(speeds[port]) * SPARE_RATIO <= fastest.into();
            let is_full = self.stated[port] > 0 && !is_below(speeds[port], SLOW, self.stated[port]);
            !is_spare && !is_full && !is_below(speeds[port], STEADY, most[&networks[port]])
        };
        self.working().map(|it| it.0).filter(|link| may_be_faster(link.to as usize)).collect()
    }

    /// The link's stated speed, if it has one and `rate` is far below that.
    fn missed_speed(&self, link: PortPair, rate: u32) -> Option<u32> {
        let stated = self.stated[link.from as usize].min(self.stated[link.to as usize]);
        let expected = if self.is_tcp { stated.min(TCP_MEGABITS) } else { stated };
        is_below(rate, FAR_BELOW, expected).then_some(stated)
    }

    pub(super) fn summarise(&self, net: String, names: &[String]) -> (FabricFile, Vec<Finding>) {
        let (graph, networks, by_link) = (self.graph, self.networks(), self.fastest_links());
        let speed = |(port, &speed): (u32, &u32)| match self.intakes.get(&port) {
            Some(&intake) if is_below(speed, STEADY, intake) => intake,
            _ if !graph.leads_out(port) => graph.port(port).megabits,
            _ => speed,
        };
        let speeds = levelled((0..).zip(&by_link).map(speed).collect());
        let hosts = names.iter().zip(graph.cluster().hosts());
        let hosts = hosts.map(|(name, it)| FabricHost {
            name: name.clone(),
            ranks: it.size(),
            ports: Vec::new(),
        });
        let mut hosts: Vec<_> = hosts.collect();
        for ((port, &network), &megabits) in graph.ports().iter().zip(&networks).zip(&speeds) {
            hosts[port.host as usize].ports.push(FabricPort {
                name: port.name.clone(),
                network,
                megabits,
            });
        }

        let name = |port| {
            let port = graph.port(port);
            (names[port.host as usize].clone(), port.name.clone())
        };
        let of_ports = |link: PortPair| match [link.from, link.to].map(|port| port as usize) {
            [from, to] if networks[from] == networks[to] => speeds[from].min(speeds[to]),
            _ => 0,
        };
        let unusable = self.broken.keys().flat_map(|&link| [(link, 0), (link.reversed(), 0)]);
        let mut limits = BTreeMap::from_iter(unusable.chain(self.working()));
        limits.retain(|&link, &mut rate| is_below(rate, SLOW, of_ports(link)));
        let limit = |(link, &megabits): (&PortPair, _)| FabricLink {
            from: name(link.from),
            to: name(link.to),
            megabits,
        };
        let links = limits.iter().map(limit).collect();

        let broken = self.broken.iter().map(|(&link, cause)| (link, Fault::Broken(cause.clone())));
        let slow =
            self.working().filter_map(|(link, measured)| match self.missed_speed(link, measured) {
                Some(stated) => Some((link, Fault::FarBelowStated { measured, stated })),
                None => limits
                    .get(&link)
                    .map(|_| (link, Fault::BelowItsPorts { measured, ports: of_ports(link) })),
            });
        let finding = |(link, fault): (PortPair, _)| Finding {
            from: name(link.from),
            to: name(link.to),
            fault,
        };
        let findings = broken.chain(slow).map(finding).collect();
        (FabricFile::new(net, hosts, links), findings)
    }
}

/// Gives speeds that are nearly alike their median, rounded to within 2.5%.
fn levelled(speeds: Vec<u32>) -> Vec<u32> {
    let mut sorted = speeds.clone();
    sorted.sort_unstable();
    let (mut levels, mut rest) = (BTreeMap::new(), &sorted[..]);
    while let Some(&top) = rest.last() {
        let alike;
        (rest, alike) = rest.split_at(rest.partition_point(|&it| is_below(it, ALIKE, top)));
        let median = alike[alike.len() / 2];
        let step = 10_u32.pow((median / 20).max(1).ilog10());
        levels.extend(
            alike.iter().map(|&speed| (speed, median.saturating_add(step / 2) / step * step)),
        );
    }
    speeds.iter().map(|speed| levels[speed]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn speeds_that_differ_by_noise_become_one() {
        let speeds = super::levelled(vec![382, 19, 391, 0, 96, 377, 94, 287]);
        assert_eq!(speeds, [380, 19, 380, 0, 96, 380, 96, 290]);
    }
}
