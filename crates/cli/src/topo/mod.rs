//! `oxccl topo`: a machine's GPUs, NICs and links.

pub mod fabric;
mod picture;
mod text;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use oxccl::inspect::Settings;
use oxccl::inspect::topology::{self, Loaded};
use oxccl_plan::topology::{FabricFile, Machine};

use crate::Outcome;
use crate::destination::Destination;

/// Show the GPUs, NICs and links of a machine, and the rings that follow them
///
/// GPUs are numbered by their bus ids. This machine is found as the library finds it: from NVML,
/// the driver, sysfs and NCCL_TOPO_FILE.
#[derive(clap::Args)]
pub struct Args {
    /// A topology file, a fabric file of `oxccl check`, or one of ndv2, ndv4 and ndv5 [default: this machine]
    machine: Option<PathBuf>,
    /// Of a file with several trays, take this one, counting from 0 [default: all, or 0 for
    /// --order, --xml and the picture]
    #[arg(long, value_name = "N")]
    tray: Option<usize>,
    /// Print the CUDA_VISIBLE_DEVICES that numbers the GPUs as the reference machine does, with
    /// GPU 0 nearest the NIC
    #[arg(long, group = "form")]
    order: bool,
    /// Print a topology file, as NCCL_TOPO_FILE takes it
    #[arg(long, group = "form")]
    xml: bool,
    /// Draw the machine as well
    #[arg(short, long, value_name = "FILE.svg")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Outcome {
    let trays = match &args.machine {
        None => vec![oxccl::inspect::cuda::hardware(&Settings::from_env()?)?.machine],
        Some(name) => match reference(name) {
            Some(one) => vec![one],
            None => match topology::load(name)? {
                Loaded::Trays(trays) => trays,
                Loaded::Fabric(file) => return show_fabric(&file, args),
            },
        },
    };
    let (tray, last) = (args.tray.unwrap_or(0), trays.len() - 1);
    let machine = trays.get(tray).ok_or(format!("there is no tray {tray}; the last is {last}"))?;
    let shows_all = args.tray.is_none() && last > 0;
    if shows_all && (args.order || args.xml || args.output.is_some()) {
        eprintln!("oxccl: taking tray 0 of {}; --tray picks another", trays.len());
    }
    if let Some(path) = &args.output {
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
            return Err(format!("{} does not end in .svg", path.display()).into());
        }
        Destination::new(path, args.machine.as_deref().as_slice())?
            .write(&picture::draw(machine))?;
    }
    let text = match args {
        Args { order: true, .. } => order(machine)?,
        Args { xml: true, .. } => machine.to_xml(),
        _ if shows_all => {
            let section = |(number, tray)| format!("Tray {number}: {}", text::describe(tray));
            trays.iter().enumerate().map(section).collect::<Vec<_>>().join("\n")
        }
        _ => text::describe(machine),
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn show_fabric(file: &FabricFile, args: &Args) -> Outcome {
    if args.order || args.xml || args.tray.is_some() || args.output.is_some() {
        return Err(
            "a fabric file has no GPUs, so --order, --xml, --tray and -o do not apply".into()
        );
    }
    io::stdout().write_all(fabric::describe(file).as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// A file of that name is `./ndv2`.
fn reference(name: &Path) -> Option<Machine> {
    Machine::reference(&name.to_str()?.to_ascii_lowercase())
}

fn order(machine: &Machine) -> Result<String, &'static str> {
    let Some(first) = machine.gpus.first() else { return Err("there are no GPUs to order") };
    let orders = machine.orders();
    let listed =
        |order: &Vec<usize>| order.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    if let [_, others @ ..] = &orders[..]
        && !others.is_empty()
    {
        let others = others.iter().map(listed).collect::<Vec<_>>().join(" or ");
        eprintln!(
            "oxccl: the links also fit {others}; the PCIe tree does not show which GPU is nearest \
             a NIC, but NCCL_TOPO_FILE can"
        );
    }
    if machine.gpus.iter().any(|gpu| gpu.name != first.name) {
        eprintln!("oxccl: the GPUs differ in model, so also set CUDA_DEVICE_ORDER=PCI_BUS_ID");
    }
    Ok(format!("CUDA_VISIBLE_DEVICES={}\n", listed(&orders[0])))
}
