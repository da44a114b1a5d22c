//! A fabric file as text.

use std::collections::{BTreeMap, BTreeSet};

use oxccl_plan::topology::{FabricFile, FabricLink};

use super::text::counted;
use crate::columns::{align, heading};
use crate::printable;

pub fn describe(file: &FabricFile) -> String {
    let link = |FabricLink { from, to, megabits }: &FabricLink| match megabits {
        0 => format!("broken: {}\n", link_name(from, to)),
        _ => format!("slow: {}: {megabits} Mbit/s\n", link_name(from, to)),
    };
    let gap = if file.links.is_empty() { "" } else { "\n" };
    describe_ports(file) + gap + &file.links.iter().map(link).collect::<String>()
}

pub fn describe_ports(file: &FabricFile) -> String {
    let ports =
        file.hosts.iter().flat_map(|host| host.ports.iter().map(move |it| (&host.name, it)));
    let mut hosts_on = BTreeMap::<_, Vec<_>>::new();
    for (host, port) in ports.clone().filter(|(_, port)| port.megabits > 0) {
        hosts_on.entry(port.network).or_default().push(host);
    }
    let mut rows = vec![heading(&["Host", "Port", "Mbit/s", "Network", "Leads to"])];
    rows.extend(ports.map(|(host, port)| {
        let on_network = hosts_on.get(&port.network).filter(|_| port.megabits > 0);
        let others =
            BTreeSet::from_iter(on_network.into_iter().flatten().filter(|&&it| it != host));
        let far_end = match others.first() {
            None => "no other host".into(),
            Some(other) if others.len() == 1 => (**other).clone(),
            Some(_) => format!("a switch with {} other hosts", others.len()),
        };
        vec![
            host.clone(),
            port.name.clone(),
            port.megabits.to_string(),
            port.network.to_string(),
            far_end,
        ]
    }));
    let hosts = counted(file.hosts.len(), "host");
    format!("{hosts} over {}\n\n{}", printable(&file.net), align(&rows))
}

pub fn link_name(from: &(String, String), to: &(String, String)) -> String {
    printable(&format!("{} {} -> {} {}", from.0, from.1, to.0, to.1))
}
