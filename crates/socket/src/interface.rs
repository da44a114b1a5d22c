//! The interfaces through which ranks reach other hosts.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use if_addrs::IfAddr;

use crate::{Error, Family, Result, SocketSettings};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
}

/// One address of an interface that is up.
struct Candidate {
    interface: Interface,
    prefix_bits: u8,
}

impl Candidate {
    fn is_on_subnet_of(&self, other: IpAddr) -> bool {
        let common_bits = match (self.interface.address, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_bits >= self.prefix_bits.into()
    }
}

/// The interfaces to use, chosen as NCCL chooses them, each with one address. Never empty.
pub fn interfaces(settings: &SocketSettings) -> Result<Vec<Interface>> {
    let found = if_addrs::get_if_addrs()
        .map_err(|cause| Error::cannot("list the network interfaces (netlink)", cause))?;
    // A link-local IPv6 address means nothing on another host without that host's own scope.
    let is_usable = |found: &if_addrs::Interface| {
        found.oper_status != if_addrs::IfOperStatus::Down
            && (found.ip().is_ipv4() || !found.is_link_local())
    };
    let candidates = found.into_iter().filter(is_usable).map(|found| Candidate {
        prefix_bits: match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        interface: Interface { address: found.ip(), name: found.name },
    });
    // Looking up a name can fail, so it is done only where it can matter.
    let root = if settings.interface_names.is_none() { fixed_root(settings)? } else { None };
    let root = root.map(|root| root.ip());
    choose(&candidates.collect::<Vec<_>>(), settings, root)
}

fn choose(
    all: &[Candidate],
    settings: &SocketSettings,
    root: Option<IpAddr>,
) -> Result<Vec<Interface>> {
    let pick = |wanted: &dyn Fn(&Candidate) -> bool| {
        let mut picked: Vec<Interface> = Vec::new();
        for Candidate { interface, .. } in all.iter().filter(|candidate| wanted(candidate)) {
            if is_of_family(interface.address, settings)
                && picked.iter().all(|earlier| earlier.name != interface.name)
            {
                picked.push(interface.clone());
            }
        }
        Some(picked).filter(|picked| !picked.is_empty())
    };
    let named = |list: &str| pick(&|candidate| is_listed(&candidate.interface.name, list));
    // The first must reach all hosts, so the user says which that is.
    let in_order = |list: &str| {
        let ends = list.match_indices(',').map(|(end, _)| end).chain([list.len()]);
        let mut picked = named(list)?;
        picked.sort_by_key(|it| ends.clone().position(|end| is_listed(&it.name, &list[..end])));
        Some(picked)
    };
    let picked = match &settings.interface_names {
        // What follows a colon may name an alias. If not, it is a port, which NCCL passes over.
        Some(list) => in_order(list).or_else(|| {
            let names = list.split(',').filter_map(|entry| entry.split(':').next());
            in_order(&names.collect::<Vec<_>>().join(","))
        }),
        None => named("ib")
            .or_else(|| pick(&|candidate| root.is_some_and(|root| candidate.is_on_subnet_of(root))))
            .or_else(|| ["^docker,lo,virbr", "docker", "lo", "virbr"].into_iter().find_map(named)),
    };
    picked.ok_or_else(|| no_interface(all, settings))
}

fn no_interface(all: &[Candidate], settings: &SocketSettings) -> Error {
    let names = settings.interface_names.as_ref();
    let names = names.map(|list| format!(" that matches NCCL_SOCKET_IFNAME={list}"));
    let family = match settings.socket_family {
        Some(Family::V4) => "an IPv4 address (NCCL_SOCKET_FAMILY)",
        Some(Family::V6) => "an IPv6 address (NCCL_SOCKET_FAMILY)",
        None => "an address",
    };
    let shown = |Candidate { interface: Interface { name, address }, .. }: &Candidate| {
        format!("{name} {address}")
    };
    let message = format!(
        "no network interface{} is up and has {family}; this host has [{}]",
        names.unwrap_or_default(),
        all.iter().map(shown).collect::<Vec<_>>().join(", ")
    );
    Error::Setting(message)
}

/// `list` has the form of `NCCL_SOCKET_IFNAME`.
fn is_listed(name: &str, list: &str) -> bool {
    let (list, excluded) = list.strip_prefix('^').map_or((list, false), |rest| (rest, true));
    let (list, whole) = list.strip_prefix('=').map_or((list, false), |rest| (rest, true));
    let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.any(|entry| if whole { name == entry } else { name.starts_with(entry) }) != excluded
}

fn is_of_family(address: IpAddr, settings: &SocketSettings) -> bool {
    settings.socket_family.is_none_or(|family| address.is_ipv4() == (family == Family::V4))
}

/// Where `NCCL_COMM_ID` says that rank 0 listens. A name is looked up.
pub fn fixed_root(settings: &SocketSettings) -> Result<Option<SocketAddr>> {
    let Some(root) = &settings.root else { return Ok(None) };
    let found = root
        .to_socket_addrs()
        .map_err(|cause| Error::cannot(format_args!("look up NCCL_COMM_ID={root}"), cause))?;
    // All hosts must pick the same of a name's addresses, in whatever order they are told them.
    match found.min_by_key(|address| (!is_of_family(address.ip(), settings), *address)) {
        None => Err(Error::Setting(format!("NCCL_COMM_ID={root} has no address"))),
        address => Ok(address),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: [(&str, &str, u8); 7] = [
        ("lo", "127.0.0.1", 8),
        ("docker0", "172.17.0.1", 16),
        ("eth1", "10.0.1.5", 24),
        ("eth10", "10.0.2.5", 24),
        ("ib0", "10.9.0.5", 16),
        ("lo", "::1", 128),
        ("eth1", "fd00::5", 64),
    ];

    /// What is chosen on the machine, less the interfaces in `absent`.
    fn chosen(absent: &str, settings: &SocketSettings, root: Option<&str>) -> String {
        let present = MACHINE.iter().filter(|(name, ..)| !is_listed(name, absent));
        let all = present.map(|&(name, address, prefix_bits)| Candidate {
            interface: Interface { name: name.into(), address: address.parse().unwrap() },
            prefix_bits,
        });
        match choose(&all.collect::<Vec<_>>(), settings, root.map(|root| root.parse().unwrap())) {
            Ok(found) => found.iter().map(|found| format!("{} ", found.address)).collect(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn without_names_the_order_is_nccls() {
        let unset = SocketSettings::default();
        assert_eq!(chosen("", &unset, Some("10.0.2.9")), "10.9.0.5 ");
        assert_eq!(chosen("ib", &unset, Some("10.0.2.9")), "10.0.2.5 ");
        assert_eq!(chosen("ib", &unset, Some("fd00::9")), "fd00::5 ");
        assert_eq!(chosen("ib", &unset, Some("10.7.7.7")), "10.0.1.5 10.0.2.5 ");
        assert_eq!(chosen("ib,eth", &unset, None), "172.17.0.1 ");
        assert_eq!(chosen("ib,eth,docker", &unset, None), "127.0.0.1 ");
    }

    #[test]
    fn names_and_families_narrow_the_choice() {
        let named = |list: &str, socket_family| {
            let interface_names = Some(list.into());
            chosen(
                "",
                &SocketSettings { interface_names, socket_family, ..SocketSettings::default() },
                None,
            )
        };
        assert_eq!(named("eth1", None), "10.0.1.5 10.0.2.5 ");
        assert_eq!(named("=eth1:1", None), "10.0.1.5 ");
        assert_eq!(named("=eth1,lo", None), "10.0.1.5 127.0.0.1 ");
        assert_eq!(named("^eth1,lo,docker", None), "10.9.0.5 ");
        assert_eq!(named("^=eth1,lo,docker0,ib0", None), "10.0.2.5 ");
        assert_eq!(named("eth", Some(Family::V6)), "fd00::5 ");
        let refusal = named("ens3", None);
        assert!(refusal.contains("NCCL_SOCKET_IFNAME=ens3") && refusal.contains("eth1 10.0.1.5"));
    }
}
