//! `oxccl check`: proves and times the links between a job's hosts.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use oxccl::inspect::Settings;
use oxccl::inspect::control::{JoinRequest, LaunchInfo, Peers};
use oxccl::inspect::transport::{self, Fault, Finding, Report};

use crate::destination::Destination;
use crate::topo::fabric::{describe_ports, link_name};
use crate::{Outcome, printable};

/// Prove and time the network links between the hosts of a job
///
/// Start it on every host, under mpirun, srun or torchrun, with the settings that the job will have.
/// It names the links that are slow or broken, and exits with 1 if one is broken or far below its
/// stated speed.
#[derive(clap::Args)]
pub struct Args {
    /// On every rank, write what was found to this file, for OXCCL_FABRIC
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Outcome {
    let launch = LaunchInfo::from_launcher()?.unwrap_or_else(|| LaunchInfo::among_siblings(0, 1));
    let joining = Settings::for_joining()?;
    let request = JoinRequest::new(launch.unique_id(&joining)?, launch.rank, launch.ranks);
    let mut peers = Peers::join(request, &joining, Arc::default(), || Ok(()))?;
    let destination = args.output.as_deref().map(|path| Destination::new(path, &[])).transpose();
    let destination = together(&mut peers, destination)?;
    let settings = together(&mut peers, Settings::from_env().map_err(|it| it.to_string()))?;

    let report = transport::check(&mut peers, &settings)?;
    let written = destination.map(|it| it.write(&report.file.to_json())).transpose();
    let shown = if launch.rank == 0 {
        io::stdout().write_all(describe(&report).as_bytes())
    } else {
        Ok(())
    };
    // A launcher ends the other ranks as soon as one fails, so all have written before any does.
    together(&mut peers, written)?;
    shown?;
    Ok(if report.findings.iter().any(fails) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Collective. Fails on all ranks if it does on one.
fn together<T>(peers: &mut Peers, own: Result<T, String>) -> Result<T, Box<dyn std::error::Error>> {
    let all = peers.all_gather(&own.as_ref().err().cloned())?;
    match all.iter().enumerate().find_map(|(rank, it)| Some((rank, it.as_ref()?))) {
        Some((rank, cause)) if own.is_ok() => Err(format!("rank {rank} failed: {cause}").into()),
        _ => Ok(own?),
    }
}

fn fails(finding: &Finding) -> bool {
    !matches!(finding.fault, Fault::BelowItsPorts { .. })
}

fn describe(Report { file, links, is_sample, findings }: &Report) -> String {
    let mut text = describe_ports(file) + "\n";
    for Finding { from, to, fault } in findings {
        let link = link_name(from, to);
        text += &printable(&match fault {
            Fault::Broken(cause) => format!("broken: {link}: {cause}"),
            Fault::FarBelowStated { measured, stated } => {
                format!("slow: {link}: {measured} Mbit/s, far below the stated {stated}")
            }
            Fault::BelowItsPorts { measured, ports } => {
                format!("slow: {link}: {measured} Mbit/s, where its ports carry {ports}")
            }
        });
        text += "\n";
    }
    let broken = findings.iter().filter(|it| matches!(it.fault, Fault::Broken(_))).count();
    let sample = if *is_sample { ", from each host to some of the others" } else { "" };
    text + &match file.hosts.len() {
        1 => "There is one host, and so no network link to check.\n".into(),
        _ => format!(
            "Checked {links} links{sample}: {broken} broken, {} slow.\n",
            findings.len() - broken
        ),
    }
}
