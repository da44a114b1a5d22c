//! A machine as tables.

use oxccl_plan::topology::{Distance, Machine, Nic, Path, Place, Wiring};

use crate::columns::{align, heading};

const LEGEND: &str = "NVn: n NVLinks. Otherwise over PCIe, through PIX: one switch, PXB: several, \
                      PHB: a processor, SYS: two.\n";

pub fn describe(machine: &Machine) -> String {
    let mut sections = vec![summary(machine) + "\n"];
    if !machine.gpus.is_empty() {
        sections.push(gpus(machine));
    }
    if !machine.nics.is_empty() {
        sections.push(nics(machine));
    }
    if machine.gpus.len() > 1 {
        sections.extend([links(machine) + LEGEND, rings(machine)]);
    }
    sections.join("\n")
}

pub fn summary(machine: &Machine) -> String {
    let (gpus, nics) = (counted(machine.gpus.len(), "GPU"), counted(machine.nics.len(), "NIC"));
    format!("{} machine: {gpus}, {nics}", machine.kind())
}

pub fn speed(nic: &Nic) -> Option<String> {
    nic.megabits.map(|megabits| format!("{} Gbit/s", f64::from(megabits) / 1000.0))
}

pub fn address(nic: &Nic) -> String {
    or_dash(nic.bus_id.map(|bus_id| bus_id.to_string()))
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}

fn numa_node(place: &Place) -> String {
    or_dash(place.numa_node.map(|node| node.to_string()))
}

fn gpus(machine: &Machine) -> String {
    let mut rows = vec![heading(&["GPU", "Bus id", "NUMA", "Nearest NIC", "Model"])];
    for (number, gpu) in machine.gpus.iter().enumerate() {
        let nic = machine.nic_of(gpu);
        let nic = nic.map(|(nic, distance)| format!("{} ({distance})", machine.nics[nic].name));
        let (bus_id, node) = (gpu.bus_id.to_string(), numa_node(&gpu.place));
        rows.push(vec![number.to_string(), bus_id, node, or_dash(nic), gpu.name.clone()]);
    }
    align(&rows)
}

fn nics(machine: &Machine) -> String {
    let mut rows = vec![heading(&["NIC", "Bus id", "NUMA", "Speed"])];
    rows.extend(machine.nics.iter().map(|nic| {
        vec![nic.name.clone(), address(nic), numa_node(&nic.place), or_dash(speed(nic))]
    }));
    align(&rows)
}

fn links(machine: &Machine) -> String {
    let cell = |path: Path| match path {
        Path { distance: Distance::Local, .. } => "-".into(),
        Path { nvlinks: 0, distance } => distance.to_string(),
        Path { nvlinks, .. } => format!("NV{nvlinks}"),
    };
    let numbers = || (0..machine.gpus.len()).map(|number| number.to_string());
    let mut rows = vec![["GPU".to_owned()].into_iter().chain(numbers()).collect()];
    for (number, paths) in numbers().zip(machine.paths()) {
        rows.push([number].into_iter().chain(paths.into_iter().map(cell)).collect());
    }
    align(&rows)
}

fn rings(machine: &Machine) -> String {
    let Some(wiring) = Wiring::new(machine.paths()) else {
        return "All pairs are joined alike, so rings follow the order of the ranks.\n".into();
    };
    let line = |(number, ring): (usize, &Vec<u32>)| {
        let gpus: String = ring.iter().map(|gpu| format!(" {gpu}")).collect();
        format!("Ring {number}:{gpus}\n")
    };
    wiring.rings().iter().enumerate().map(line).collect()
}

pub fn counted(count: usize, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}
