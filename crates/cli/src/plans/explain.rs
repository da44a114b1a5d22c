//! `oxccl plans explain`.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use oxccl::inspect::plans::{self, Loaded};
use oxccl::inspect::topology::Survey;
use oxccl::inspect::{LoadedFabric, Settings};
use oxccl::inspect::{comm, cuda, host};
use oxccl_plan::registry::{Offer, Rule};
use oxccl_plan::select::{Part, PassedOver, Selector, Target};
use oxccl_plan::topology::Cluster;
use oxccl_plan::{Collective, Shape};
use oxccl_plan::{DataType, Signature};

use crate::Outcome;
use crate::size::parse_bytes;

/// Tell which plan or built-in a call gets, and why each other plan is passed over
///
/// Reads the environment as the library does: MSCCL_XML_FILES, MSCCL_CONFIG, MSCCL_ALGO_DIR,
/// OXCCL_PLANS, OXCCL_FABRIC, OXCCL_MACHINE, OXCCL_STRICT_PLANS and so on. Under OXCCL_REPRODUCIBLE, the call is
/// taken to be a sum of floats. Exits with 1 if the call would fail.
#[derive(clap::Args)]
pub struct Explain {
    /// allreduce, allgather, reducescatter, alltoall, broadcast, reduce, gather, scatter or custom
    collective: Collective,
    /// Ranks in the communicator
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    ranks: u32,
    /// Hosts, which have equal shares of the ranks; OXCCL_FABRIC gives its own
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    hosts: u32,
    /// Size of the call's largest buffer, such as 4096, 64K or 1M
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    bytes: u64,
    /// Size of one element: 1, 2, 4 or 8
    #[arg(long, value_name = "BYTES", default_value_t = 4, value_parser = parse_element_bytes)]
    element_bytes: usize,
    /// Root of a broadcast, reduce, gather or scatter
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    root: u32,
}

fn parse_element_bytes(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|bytes| [1, 2, 4, 8].contains(bytes)).ok_or("expected 1, 2, 4 or 8")
}

pub fn run(args: &Explain) -> Outcome {
    let settings = Settings::from_env()?;
    let call = args.call()?;
    let loaded = plans::load(&settings.plan_sources, args.ranks);
    let fabric = settings.fabric_file.as_deref().map(LoadedFabric::read).transpose()?;
    let ports = fabric.as_ref().map(|fabric| Arc::new(fabric.file.graph()));
    let cluster = match ports.as_ref().map(|ports| ports.cluster()) {
        None => Cluster::regular(args.hosts, args.ranks / args.hosts),
        Some(cluster) if cluster.ranks() == args.ranks => cluster.clone(),
        Some(cluster) => {
            Err(format!("OXCCL_FABRIC describes {} ranks, not {}", cluster.ranks(), args.ranks))?
        }
    };
    let (target, mut survey) = match cuda::Device::find(settings.device, None)? {
        Some(device) => {
            let survey = cuda::preview_survey(cluster, &settings)?;
            (cuda::preview(device, &survey, &settings)?, survey)
        }
        None => {
            let capacity = host::capacity_for(&settings, args.ranks, cluster.host_count());
            (Target::Host { capacity }, Survey::preview(cluster, &settings, Vec::new()))
        }
    };
    if let Some((ports, fabric)) = ports.zip(fabric) {
        survey.add_network(&ports, &fabric.file.net);
    }
    let mut selector = comm::selector(&survey, target, &settings, &loaded);
    let planning = comm::plan(&survey, &selector);
    selector.planned = planning.iter().flat_map(|planning| planning.plans.clone()).collect();

    let mut out = io::stdout().lock();
    writeln!(out, "call: {}", describe_call(&call, &selector))?;
    match planning {
        Ok(planning) => {
            let mut verdicts = planning.verdicts.iter();
            match verdicts.find(|it| (it.collective, it.root) == (call.collective, call.root)) {
                Some(verdict) => writeln!(out, "planning: {verdict}")?,
                None => writeln!(out, "planning: this call is not planned for")?,
            }
        }
        Err(comm::Unplanned::Regular) => {}
        Err(why) => writeln!(out, "planning: {why}")?,
    }
    let choice = if selector.strict && !loaded.rejected.is_empty() {
        Err("under OXCCL_STRICT_PLANS, a bad file fails init".into())
    } else {
        selector
            .choose(&call)
            .map(|choice| selector.coarsen(choice, &call))
            .map_err(|unserved| unserved.to_string())
    };
    match &choice {
        Ok(parts) => {
            for part in parts {
                writeln!(out, "{}", describe_part(part))?;
                if selector.target.is_gpu() {
                    writeln!(out, "kernel: {}", part.form)?;
                }
            }
        }
        Err(cause) => writeln!(out, "fails: {cause}")?,
    }
    for (name, reason) in passed_over(&call, &selector, &loaded) {
        writeln!(out, "passed over: {name}: {reason}")?;
    }
    Ok(if choice.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Explain {
    /// Rounds the size down to whole elements.
    fn call(&self) -> Result<Signature, String> {
        let Self { collective, ranks, hosts, bytes, element_bytes, root } = *self;
        if !ranks.is_multiple_of(hosts) {
            return Err(format!("{hosts} hosts cannot share {ranks} ranks equally"));
        }
        if root != 0 && !collective.is_rooted() {
            return Err(format!("{collective} has no root"));
        }
        if root >= ranks {
            return Err(format!("--root {root} is not one of {ranks} ranks"));
        }
        let segments = Shape { collective, ranks, root, chunks_per_segment: 1 }.widest_segments();
        let smallest = segments as usize * element_bytes;
        let data_type = match element_bytes {
            1 => DataType::F8E4M3,
            2 => DataType::Bf16,
            4 => DataType::F32,
            _ => DataType::F64,
        };
        match bytes as usize / smallest {
            0 => Err(format!("the smallest {collective} that moves anything has {smallest} bytes")),
            count => Ok(Signature { root, ..Signature::new(collective, count, data_type) }),
        }
    }
}

/// Every file and rule but the first that serves the call, with the reason.
fn passed_over(call: &Signature, selector: &Selector, loaded: &Loaded) -> Vec<(String, String)> {
    let mut reasons = Vec::new();
    let mut winner = None;
    let entries =
        selector.entries.iter().map(|entry| (entry.name.clone(), selector.consider(entry, call)));
    // The registry has many entries, for other machines and collectives.
    let rules = selector.rules.iter().filter(|Rule { scope, offer, .. }| {
        let is_for_machine = scope.machine.as_ref().is_none_or(|name| *name == selector.machine);
        matches!(offer, Offer::File(_)) || is_for_machine && offer.collective() == call.collective
    });
    let rules = rules.map(|rule| (rule.to_string(), selector.consider_rule(rule, call)));
    let planned = selector.planned.iter().filter(|it| {
        let shape = it.entry.verified.plan.shape;
        (shape.collective, shape.root) == (call.collective, call.root)
    });
    let planned = planned.map(|it| (it.entry.name.clone(), selector.consider_planned(it, call)));
    for (name, outcome) in entries.chain(rules).chain(planned) {
        match (outcome, &winner) {
            (Ok(_), None) => winner = Some(name),
            (Ok(_), Some(first)) => reasons.push((name, format!("{first} comes first"))),
            (Err(reason), _) => reasons.push((name, reason.to_string())),
        }
    }
    reasons.extend(selector.displaced(call, None).map(|(name, why)| (name, why.to_string())));
    let other_counts = loaded.other_rank_counts.iter();
    let other_counts = other_counts.map(|(path, n)| (path, PassedOver::Ranks(*n).to_string()));
    let rejected = loaded.rejected.iter().map(|file| (&file.path, file.reason.to_string()));
    reasons
        .extend(other_counts.chain(rejected).map(|(path, why)| (path.display().to_string(), why)));
    reasons
}

fn describe_call(call: &Signature, selector: &Selector) -> String {
    let Signature { collective, count, root, .. } = *call;
    let (Selector { machine, target, .. }, ranks) = (selector, selector.ranks());
    let root = if collective.is_rooted() { format!(", root {root}") } else { String::new() };
    let memory = match target {
        Target::Host { .. } => "host memory",
        Target::Cuda { .. } => "GPUs",
    };
    let hosts = match selector.cluster.host_count() {
        1 => String::new(),
        hosts => format!(" of {hosts} hosts"),
    };
    let bytes = call.bytes(ranks);
    format!(
        "{collective} of {bytes} bytes (count {count}{root}) on {ranks} ranks{hosts}, {memory}, \
         {machine} machine"
    )
}

fn describe_part(part: &Part) -> String {
    let (name, protocol) = (part.name(), part.protocol);
    match part.offset {
        0 => format!("runs: {name}, {protocol}"),
        _ => format!("then: {name}, {protocol}, for a remainder of {} bytes", part.bytes()),
    }
}
