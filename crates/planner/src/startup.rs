//! Plans the collectives whose built-ins are far from a machine's bound, as the library does at init.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use oxccl_plan::builtin::Builtin;
use oxccl_plan::catalog::{Entry, Verified};
use oxccl_plan::select::{Origin, Planned, Selector, Target};
use oxccl_plan::topology::PortPair;
use oxccl_plan::{Collective, DataType, Link, MAX_CHANNELS, Operand, Plan, Protocol, Signature};

use crate::bound::bound_within;
use crate::{Bound, Connection, Limits, Machine, Paths, Rate, plan, rate};

/// A larger communicator keeps the built-ins.
pub const MAX_PLANNED_RANKS: u32 = 64;
/// Each root needs plans of its own, so above this many ranks rooted calls keep the built-ins.
const MAX_ROOTED_RANKS: u32 = 8;
/// A built-in that reaches this share of the bound stays, in thousandths.
const GOOD_ENOUGH: u64 = 900;
/// The search for all of a communicator's plans looks at about so many routes.
const WORK: u64 = 40_000_000;
/// The search for the bound of an all-to-all looks at about so many links.
const BOUND_WORK: usize = 1 << 20;
/// Built-ins are judged on a call of this size.
const LARGE_BYTES: usize = 1 << 30;
/// A planned link between hosts has ports of its own, so it keeps off the channels that built-ins use.
const FIRST_PINNED_CHANNEL: u32 = 64;
const MAX_CACHED_MACHINES: usize = 8;
/// What `oxcclLastAlgorithm` calls a planned schedule.
const NAME: &str = "builtin:planned";

/// What was planned for a communicator, and why.
#[derive(Clone, Debug, Default)]
pub struct Planning {
    pub plans: Vec<Planned>,
    /// The ports of the plans' links between hosts.
    pub pins: BTreeMap<Connection, PortPair>,
    pub verdicts: Vec<Verdict>,
}

/// How the built-in of one collective compares with the bound, and what replaces it.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub collective: Collective,
    pub root: u32,
    bound: Bound,
    builtin: String,
    builtin_rate: Rate,
    outcome: Outcome,
}

#[derive(Clone, Debug)]
enum Outcome {
    GoodEnough,
    NoGain,
    Planned { rate: Rate, chunks: u32, depth: u32, from_bytes: u64 },
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, root, bound, builtin, .. } = self;
        let percent = |rate: Rate| rate.per_mille_of(bound.rate) / 10;
        let root =
            if collective.is_rooted() { format!(" with root {root}") } else { String::new() };
        let (megabits, cut, share) = (bound.rate.to_f64(), &bound.cut, percent(self.builtin_rate));
        write!(f, "{collective}{root} is limited to {megabits:.0} Mbit/s by {cut}; ")?;
        write!(f, "{builtin} reaches {share}% of that, ")?;
        match self.outcome {
            Outcome::GoodEnough => write!(f, "and stays"),
            Outcome::NoGain => write!(f, "and stays, since no plan that fits is faster"),
            Outcome::Planned { rate, chunks, depth, from_bytes } => write!(
                f,
                "so from {from_bytes} bytes on a plan runs that reaches {}%, with {chunks} chunks and {depth} hops",
                percent(rate)
            ),
        }
    }
}

/// A plan that the verifier has passed.
struct Proved {
    verified: Arc<Verified>,
    rate: Rate,
    depth: u32,
    pins: BTreeMap<Connection, PortPair>,
}

impl Planning {
    /// Equal arguments give equal results on every rank.
    pub fn new(machine: &Machine, selector: &Selector) -> Self {
        use Collective::{AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter};
        let roots = if selector.ranks() <= MAX_ROOTED_RANKS { selector.ranks() } else { 0 };
        let rooted = (0..roots).flat_map(|root| [(Broadcast, root), (Reduce, root)]);
        let calls = [AllReduce, AllGather, ReduceScatter, AllToAll].map(|it| (it, 0));
        let usual =
            calls.into_iter().chain(rooted).filter_map(|(it, root)| usual(selector, it, root));
        let mut planning = Self::default();
        for (verdict, proved) in study_once(machine, usual.collect(), limits(selector)).iter() {
            planning.verdicts.push(verdict.clone());
            let verdict = planning.verdicts.last_mut().expect("it has just been added");
            let Some(Proved { verified, rate, depth, pins }) = proved else { continue };
            let entry = Entry {
                name: NAME.into(),
                verified: verified.clone(),
                protocol: Protocol::Simple,
                bytes: 0..=u64::MAX,
                machine: None,
                layout: None,
            };
            let mut planned = Planned { entry, depth: *depth };
            let [ours, theirs] =
                [*rate, verdict.builtin_rate].map(|megabits| megabits.to_f64() / 8.0);
            let Some(from_bytes) = selector.break_even(&planned, ours, theirs) else { continue };
            planned.entry.bytes = from_bytes..=u64::MAX;
            let chunks = verified.plan.shape.chunks_per_segment;
            verdict.outcome = Outcome::Planned { rate: *rate, chunks, depth: *depth, from_bytes };
            planning.plans.push(planned);
            planning.pins.extend(pins);
        }
        planning
    }
}

/// A built-in, and the name under which it runs.
type Named = (Builtin, String);

/// What would serve a large call.
fn usual(selector: &Selector, collective: Collective, root: u32) -> Option<Named> {
    let count = LARGE_BYTES / DataType::I32.bytes() / selector.ranks() as usize;
    let call = Signature { root, ..Signature::new(collective, count, DataType::I32) };
    let part = selector.choose_builtin(&call, None).remove(0);
    let Origin::Builtin(builtin) = &part.origin else { return None };
    Some((builtin.clone(), part.name()))
}

/// Gives nothing where the links that are worth using do not join all ranks. Built-ins have many
/// connections in common, so they share their `paths`.
fn judge(machine: &Machine, (builtin, name): &Named, paths: &mut Paths) -> Option<Verdict> {
    let (collective, root, steps) = (builtin.collective, builtin.root, builtin.plan());
    let bound = bound_within(&machine.graph, collective, root, BOUND_WORK).ok()?;
    for (sender, program) in (0..).zip(&steps.programs) {
        for Link { peer, channel } in program.steps().flat_map(|(_, step)| step.outgoing()) {
            let connection = Connection { sender, receiver: peer, channel };
            if let std::collections::btree_map::Entry::Vacant(place) = paths.entry(connection) {
                place.insert(machine.usual_path(connection)?);
            }
        }
    }
    let builtin_rate = rate(&machine.whole, &steps, paths).ok()?;
    let is_slow = builtin_rate.per_mille_of(bound.rate) < GOOD_ENOUGH;
    let outcome = if is_slow { Outcome::NoGain } else { Outcome::GoodEnough };
    Some(Verdict { collective, root, bound, builtin: name.clone(), builtin_rate, outcome })
}

fn limits(selector: &Selector) -> Limits {
    let usual = Limits { tolerance_per_mille: 48, work: WORK, ..Limits::default() };
    match selector.target {
        Target::Host { .. } => Limits { blocks: 64, channels: 8, ..usual },
        // Within a host, these channels have their memory already.
        Target::Cuda { capacities, channels, .. } => {
            let most = selector.restrictions.blocks.most.unwrap_or(usual.blocks);
            Limits {
                blocks: capacities[Protocol::Simple as usize].blocks.min(most),
                channels,
                ..usual
            }
        }
    }
}

/// The verdict on each built-in, with a plan for each that is slow.
type Study = Arc<[(Verdict, Option<Proved>)]>;

/// The ranks of a process, and its later communicators on the same machine, share the work.
fn study_once(machine: &Machine, builtins: Vec<Named>, limits: Limits) -> Study {
    type Key = (Machine, Vec<Named>, Limits);
    static KNOWN: LazyLock<Mutex<HashMap<Key, Study>>> = LazyLock::new(Mutex::default);
    let key = (machine.clone(), builtins, limits);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if known.len() == MAX_CACHED_MACHINES && !known.contains_key(&key) {
        known.clear();
    }
    known.entry(key).or_insert_with_key(|(_, builtins, _)| study(machine, builtins, limits)).clone()
}

fn study(machine: &Machine, builtins: &[Named], limits: Limits) -> Study {
    let (mut paths, mut channels) = (Paths::new(), Channels::default());
    let verdicts: Vec<_> =
        builtins.iter().filter_map(|it| judge(machine, it, &mut paths)).collect();
    let is_slow = |verdict: &&Verdict| matches!(verdict.outcome, Outcome::NoGain);
    let plans = verdicts.iter().filter(is_slow).count().max(1);
    let limits = Limits { work: limits.work / plans as u64, ..limits };
    let mut prove = |verdict: &Verdict| {
        let mut planned = plan(&machine.graph, &verdict.bound, &limits);
        let pins = channels.renumber(machine, &mut planned.plan, &planned.paths)?;
        let placements = planned.placements();
        let verified =
            Verified::new(planned.plan, placements).expect("the planner is sound").into();
        Some(Proved { verified, rate: planned.rate, depth: planned.depth, pins })
    };
    verdicts.iter().map(|it| (it.clone(), Some(it).filter(is_slow).and_then(&mut prove))).collect()
}

/// The ports of each channel between two ranks of different hosts, from the lower rank to the higher.
/// All plans share these channels, and both directions do.
#[derive(Default)]
struct Channels(HashMap<(u32, u32), Vec<PortPair>>);

impl Channels {
    /// Moves each link between hosts to a channel with the ports of its path. Gives `None` if
    /// there are too few channels.
    fn renumber(
        &mut self,
        machine: &Machine,
        plan: &mut Plan,
        paths: &Paths,
    ) -> Option<BTreeMap<Connection, PortPair>> {
        let (mut pins, mut moved) = (BTreeMap::new(), HashMap::new());
        for (&old @ Connection { sender, receiver, .. }, path) in paths {
            let Some(pair) = machine.ports_on(old, path) else { continue };
            let upwards =
                if sender < receiver { pair } else { PortPair { from: pair.to, to: pair.from } };
            let known = self.0.entry((sender.min(receiver), sender.max(receiver))).or_default();
            let numbered =
                |place: usize| Connection { channel: FIRST_PINNED_CHANNEL + place as u32, ..old };
            let is_free =
                |&place: &usize| known[place] == upwards && !pins.contains_key(&numbered(place));
            let place = (0..known.len()).find(is_free).unwrap_or(known.len());
            known.resize(known.len().max(place + 1), upwards);
            let new = Some(numbered(place)).filter(|new| new.channel < MAX_CHANNELS)?;
            pins.insert(new, pair);
            moved.insert(old, new.channel);
        }
        for (rank, program) in (0..).zip(&mut plan.programs) {
            for step in program.blocks.iter_mut().flat_map(|block| &mut block.steps) {
                let incoming = step.sources.iter_mut().map(|operand| (operand, false));
                for (operand, sends) in
                    incoming.chain(step.destinations.iter_mut().map(|it| (it, true)))
                {
                    let Operand::Link(Link { peer, channel }) = operand else { continue };
                    let (sender, receiver) = if sends { (rank, *peer) } else { (*peer, rank) };
                    let old = Connection { sender, receiver, channel: *channel };
                    *channel = moved.get(&old).copied().unwrap_or(old.channel);
                }
            }
        }
        Some(pins)
    }
}
