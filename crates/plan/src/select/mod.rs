//! Picks what runs a call, from facts that all ranks share.
//!
//! Placement, alignment and grouping may differ between the ranks of one call, so they play no part.

mod builtins;
mod form;
mod order;
mod planned;
mod restrictions;
mod rules;
mod switch;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use smallvec::SmallVec;

pub use order::Rounding;
pub use planned::Planned;
pub use restrictions::{BlockLimits, Lists, Restrictions};

use crate::builtin::{Algorithm, Builtin};
use crate::catalog::{Entry, Verified};
use crate::cost::{Fabric, Load};
use crate::geometry::MIN_SLICE_BYTES;
use crate::registry::{HostCounts, Offer, Rule};
use crate::topology::{Cluster, HostLayout};
use crate::{
    Capacity, Collective, Footprint, Form, Geometry, Protocol, ReduceOp, Shape, Shortage, Signature,
};

/// Chunks shorter than this are left unaligned: a second launch would cost more than it saves.
const ALIGN_FROM_BYTES: usize = 1024;
/// The messages that a rooted call in shared memory is cut into, unless they would be too short.
const PIPELINE_DEPTH: usize = 8;
const SHORTEST_PIPELINED_BYTES: usize = 16 << 10;
/// The width of a GPU thread's access.
const GPU_ALIGNMENT: usize = 16;
/// What a warp moves at a time under Simple.
const GPU_TILE_BYTES: usize = 2048;

/// The executor that calls run on.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The host has one link layout, whatever protocol a plan names.
    Host { capacity: Capacity },
    Cuda {
        /// These are in the order of [`Protocol::ALL`].
        capacities: [Capacity; 3],
        /// Built-ins may use this many channels, which is at least 2.
        channels: u32,
        /// Under Simple, a rank has this many to the next, or with several hosts to all. It is no fewer.
        simple_channels: u32,
        /// The payload of a message on the built-ins' channels to the next rank, for each protocol.
        ring_message_bytes: [usize; 3],
        /// The most that [`Verified::code_words`](crate::catalog::Verified::code_words) may be.
        code_words: usize,
        /// Whether all ranks can write to each other's memory, as every form but steps needs.
        fast_kernels: bool,
        /// Whether the NVLink switch has been proved to reduce and broadcast for these ranks.
        multicast: bool,
    },
}

impl Target {
    pub fn is_gpu(&self) -> bool {
        matches!(self, Self::Cuda { .. })
    }

    fn capacity(&self, protocol: Protocol) -> &Capacity {
        match self {
            Self::Host { capacity } => capacity,
            Self::Cuda { capacities, .. } => &capacities[protocol as usize],
        }
    }

    /// What the links of one algorithm hold.
    fn capacity_for(&self, footprint: &Footprint, protocol: Protocol) -> Capacity {
        let mut capacity = *self.capacity(protocol);
        if let Self::Cuda { channels, simple_channels, ring_message_bytes, .. } = *self
            && let Some(used) = footprint.ring_channels
            && used <= if protocol == Protocol::Simple { simple_channels } else { channels }
        {
            capacity.message_bytes = ring_message_bytes[protocol as usize];
        }
        capacity
    }
}

#[derive(Clone, Debug)]
pub enum Origin {
    Plan(Entry),
    Builtin(Builtin),
}

/// A plan or built-in over part of every segment.
#[derive(Clone, Debug)]
pub struct Part {
    pub origin: Origin,
    /// The name of the registry's entry, if one chose it.
    pub label: Option<Arc<str>>,
    pub protocol: Protocol,
    /// The part starts this many bytes into each segment.
    pub offset: usize,
    /// A shot takes only the stride from this. The rest tells the cost model what it stands for.
    pub geometry: Geometry,
    pub form: Form,
}

impl Part {
    /// The part starts at the start of each segment, and runs as steps.
    fn new(origin: Origin, protocol: Protocol, geometry: Geometry) -> Self {
        Self { origin, label: None, protocol, offset: 0, geometry, form: Form::Steps }
    }

    pub fn shape(&self) -> Shape {
        match &self.origin {
            Origin::Plan(entry) => entry.verified.plan.shape,
            Origin::Builtin(builtin) => builtin.shape(),
        }
    }

    /// Gives a plan file's base name, or `builtin:NAME`.
    pub fn name(&self) -> String {
        match (&self.origin, &self.label) {
            (Origin::Plan(entry), _) => entry.name.clone(),
            (Origin::Builtin(_), Some(label)) => format!("builtin:{label}"),
            (Origin::Builtin(builtin), None) => format!("builtin:{}", builtin.algorithm),
        }
    }

    /// Whether the call is a float average, and each result of the part is a mean of all ranks.
    pub fn forms_means(&self, call: &Signature) -> bool {
        call.op == ReduceOp::Avg
            && !call.data_type.is_integer()
            && !matches!(&self.origin, Origin::Plan(entry) if !entry.verified.gives_means())
    }

    /// Gives the bytes of each segment that the part covers.
    pub fn bytes(&self) -> usize {
        match self.form {
            Form::Shot { .. } | Form::Switch => self.geometry.segment_stride - self.offset,
            _ => self.geometry.chunk_bytes * self.shape().chunks_per_segment as usize,
        }
    }
}

/// The main part and, if it leaves some of each segment, a built-in for that *tail*.
pub type Choice = SmallVec<[Part; 2]>;

/// Why a plan does not serve a call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PassedOver {
    #[error("it is for {0}")]
    Collective(Collective),
    #[error("it is for {0} ranks")]
    Ranks(u32),
    #[error("it is for a host count of {0}")]
    Hosts(HostCounts),
    #[error("it is for {0} ranks on every host")]
    RanksPerHost(u32),
    #[error("it was made for {0}")]
    Layout(Arc<HostLayout>),
    #[error("it is for the other kind of communicator")]
    Device,
    #[error("{0} cannot serve this many ranks")]
    Unserved(Algorithm),
    #[error("{0} rules it out")]
    Setting(&'static str),
    #[error("it has {wanted} thread blocks, and NCCL_MAX_NCHANNELS or maxCTAs allows {most}")]
    Limit { wanted: u32, most: u32 },
    #[error("it does not reduce in rank order, as OXCCL_REPRODUCIBLE requires")]
    Order,
    #[error("it rounds its partial results, which OXCCL_REPRODUCIBLE keeps in f32")]
    Rounds,
    #[error("its order of summation is not the one that NCCL_ALGO=Tree fixes for all sizes")]
    Invariance,
    #[error("it sums in a different order on different ranks, so their floats could differ")]
    RanksDiffer,
    #[error("it is for root {0}")]
    Root(u32),
    #[error(
        "its folder or `machine` attribute keeps it for the machine type {wanted}, not {actual}"
    )]
    Machine { wanted: String, actual: String },
    #[error("it serves {} and the call has {bytes}", describe(.range))]
    Size { range: RangeInclusive<u64>, bytes: u64 },
    #[error("it cuts the count into {chunks} chunks, which is more than the call can fill")]
    TooFewElements { chunks: u32 },
    #[error("a custom plan needs a count that its {chunks} chunks divide, and {count} is not one")]
    Undivided { chunks: u32, count: usize },
    #[error("it has {wanted} thread blocks, and only {resident} can be resident")]
    Blocks { wanted: u32, resident: u32 },
    #[error(transparent)]
    Memory(#[from] Shortage),
    #[error("a rank's steps take {wanted} words, and a launch holds only {room}")]
    Code { wanted: usize, room: usize },
}

fn describe(range: &RangeInclusive<u64>) -> String {
    match (range.start(), range.end()) {
        (start, &u64::MAX) => format!("{start} bytes and more"),
        (start, end) => format!("{start} to {end} bytes"),
    }
}

/// Why nothing serves a call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unserved {
    #[error("no custom plan for this number of ranks is loaded")]
    NoCustomPlan,
    #[error("no custom plan serves the call: {0}")]
    Custom(Misses),
    #[error("under OXCCL_STRICT_PLANS a plan must serve the call: {0}")]
    Strict(Misses),
}

/// The plans of a call's collective that do not serve it, by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Misses(pub Vec<(String, PassedOver)>);

impl fmt::Display for Misses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each: Vec<_> = self.0.iter().map(|(name, why)| format!("{name}: {why}")).collect();
        f.write_str(&each.join("; "))
    }
}

/// Everything besides the call that a choice depends on. Ranks agree on it at init.
#[derive(Clone, Debug)]
pub struct Selector {
    pub cluster: Cluster,
    pub fabric: Fabric,
    pub target: Target,
    pub machine: String,
    /// The first of these that fits a call wins.
    pub entries: Vec<Entry>,
    /// If no entry fits, the first of these that fits wins.
    pub rules: Vec<Rule>,
    /// If no rule fits either, one of these may.
    pub planned: Vec<Planned>,
    /// The built-in to use for the collectives that have it.
    pub algorithm: Option<Algorithm>,
    pub restrictions: Restrictions,
    /// Whether built-ins are barred from the collectives that have plans.
    pub strict: bool,
}

impl Selector {
    pub fn ranks(&self) -> u32 {
        self.cluster.ranks()
    }

    /// The microseconds that the cost model expects a part to take, once its call has started.
    pub fn time(&self, part: &Part) -> f64 {
        self.link_time(part).max(self.fabric.copy_time(part.bytes()))
    }

    fn link_time(&self, part: &Part) -> f64 {
        let (load, fabric) = match &part.origin {
            Origin::Plan(entry) => (Load::of(&entry.verified.plan, &self.cluster), self.fabric),
            Origin::Builtin(builtin) if Some(&builtin.cluster) == self.cluster.by_socket() => {
                (builtin.load(), self.fabric.between_sockets())
            }
            Origin::Builtin(builtin) => (builtin.load(), self.fabric),
        };
        load.time(&fabric, part.protocol, &part.geometry)
    }

    pub fn choose(&self, call: &Signature) -> Result<Choice, Unserved> {
        let by_entries = self.entries.iter().map(|entry| self.consider(entry, call));
        let by_rules = self.rules.iter().map(|rule| self.consider_rule(rule, call));
        if let Some(choice) = by_entries.chain(by_rules).find_map(Result::ok) {
            if self.strict && matches!(choice[0].origin, Origin::Builtin(_)) {
                self.check_strictly(call)?;
            }
            return Ok(choice);
        }
        let (misses, call) = (self.misses(call), &call.as_all_ranks_see_it());
        match (call.collective, misses.0.is_empty()) {
            (Collective::Custom, true) => Err(Unserved::NoCustomPlan),
            (Collective::Custom, false) => Err(Unserved::Custom(misses)),
            (_, false) if self.strict => Err(Unserved::Strict(misses)),
            _ => Ok(self
                .planned_choice(call)
                .unwrap_or_else(|| self.complete(self.builtin(call), call))),
        }
    }

    /// Fails if a built-in is about to run although the collective has plan files and none fits.
    fn check_strictly(&self, call: &Signature) -> Result<(), Unserved> {
        let (misses, mut files) = (self.misses(call), self.files(call));
        match misses.0.is_empty() || files.any(|(_, outcome)| outcome.is_ok()) {
            true => Ok(()),
            false => Err(Unserved::Strict(misses)),
        }
    }

    /// Every plan file by name, with how it would serve the call.
    fn files(&self, call: &Signature) -> impl Iterator<Item = (&str, Result<Choice, PassedOver>)> {
        let in_tables = self.rules.iter().filter_map(|rule| match &rule.offer {
            Offer::File(entry) => Some((&*entry.name, self.consider_rule(rule, call))),
            Offer::Builtin(_) => None,
        });
        self.entries.iter().map(|entry| (&*entry.name, self.consider(entry, call))).chain(in_tables)
    }

    /// Chooses a built-in, whatever plans there are. An `algorithm` replaces the one of the settings.
    pub fn choose_builtin(&self, call: &Signature, algorithm: Option<Algorithm>) -> Choice {
        let own = Self { algorithm: algorithm.or(self.algorithm), ..self.clone() };
        let call = &call.as_all_ranks_see_it();
        own.complete(own.builtin(call), call)
    }

    pub fn misses(&self, call: &Signature) -> Misses {
        let misses = self.files(call).filter_map(|(name, outcome)| match outcome {
            Ok(_) | Err(PassedOver::Collective(_)) => None,
            Err(reason) => Some((name.to_owned(), reason)),
        });
        Misses(misses.collect())
    }

    /// Gives the selector for work that a rank does by itself on the same executor.
    pub fn alone(&self) -> Self {
        let (machine, entries, rules, planned) = Default::default();
        Self { cluster: Cluster::one_host(1), machine, entries, rules, planned, ..*self }
    }

    /// How `entry` would serve the call, whatever its priority.
    pub fn consider(&self, entry: &Entry, call: &Signature) -> Result<Choice, PassedOver> {
        let choice = self.consider_named(entry, call)?;
        self.check_ranks_agree(&entry.verified, call)?;
        if !self.restrictions.allows_files(call.collective) {
            return Err(PassedOver::Setting("NCCL_ALGO, which lacks MSCCL,"));
        }
        if !self.restrictions.allows_plans_under(call.collective, entry.protocol) {
            return Err(PassedOver::Setting("NCCL_PROTO"));
        }
        // A custom collective has no other way to run, and a shot does not use the plan's blocks.
        if call.collective != Collective::Custom && !choice[0].form.is_shot() {
            self.check_limit(&entry.verified.footprint)?;
        }
        Ok(choice)
    }

    fn check_limit(&self, footprint: &Footprint) -> Result<(), PassedOver> {
        match self.restrictions.blocks.most.filter(|_| self.target.is_gpu()) {
            Some(most) if footprint.blocks > most => {
                Err(PassedOver::Limit { wanted: footprint.blocks, most })
            }
            _ => Ok(()),
        }
    }

    /// Does as [`Self::consider`] for a plan that the call names, which no setting rules out.
    pub fn consider_named(&self, entry: &Entry, call: &Signature) -> Result<Choice, PassedOver> {
        let (shape, call) = (entry.verified.plan.shape, &call.as_all_ranks_see_it());
        let (chunks, count, bytes) =
            (shape.chunks_per_segment, call.count, call.bytes(self.ranks()));
        if shape.collective != call.collective {
            return Err(PassedOver::Collective(shape.collective));
        }
        if shape.ranks != self.ranks() {
            return Err(PassedOver::Ranks(shape.ranks));
        }
        if shape.root != call.root {
            return Err(PassedOver::Root(shape.root));
        }
        if let Some(wanted) = entry.machine.as_ref().filter(|wanted| **wanted != self.machine) {
            return Err(PassedOver::Machine {
                wanted: wanted.clone(),
                actual: self.machine.clone(),
            });
        }
        if let Some(layout) = entry.layout.as_ref().filter(|layout| !layout.fits(&self.cluster)) {
            return Err(PassedOver::Layout(layout.clone()));
        }
        if !entry.bytes.contains(&bytes) {
            return Err(PassedOver::Size { range: entry.bytes.clone(), bytes });
        }
        if call.collective == Collective::Custom && count % chunks as usize != 0 {
            return Err(PassedOver::Undivided { chunks, count });
        }
        self.check_plan_order(&entry.verified, call)?;
        self.serve(entry.clone(), call)
    }

    /// Fits a plan that suits the call to the executor.
    fn serve(&self, entry: Entry, call: &Signature) -> Result<Choice, PassedOver> {
        let (verified, protocol) = (entry.verified.clone(), entry.protocol);
        let (chunks, segment_stride) =
            (verified.plan.shape.chunks_per_segment, call.segment_bytes());
        let chunk_bytes = segment_stride.div_ceil(chunks as usize);
        let slice_bytes = chunk_bytes.next_multiple_of(MIN_SLICE_BYTES);
        let whole = Geometry { segment_stride, chunk_bytes, slice_bytes };
        let mut part = Part::new(Origin::Plan(entry), protocol, whole);
        // A shot needs none of the plan's chunks, blocks or code.
        if !self.form(&part, call).is_shot() {
            part.geometry = self.fit(call, chunks, &verified.footprint, protocol)?;
            if let Target::Cuda { code_words: room, .. } = self.target
                && let wanted = verified.code_words(part.forms_means(call))
                && wanted > room
            {
                return Err(PassedOver::Code { wanted, room });
            }
        }
        Ok(self.complete(part, call))
    }

    /// Gives the choice with its plan's steps replaced by simpler ones that send the same.
    /// That may take a second proof, so it is only for a choice that will run.
    pub fn coarsen(&self, choice: Choice, call: &Signature) -> Choice {
        let (call, part) = (&call.as_all_ranks_see_it(), &choice[0]);
        let Origin::Plan(entry) = &part.origin else { return choice };
        // Its channels are there for their ports.
        if self.is_planned(entry) {
            return choice;
        }
        let simpler = self.reordered(entry, part, call).or_else(|| self.joined(entry, part, call));
        simpler.and_then(|entry| self.serve(entry, call).ok()).unwrap_or(choice)
    }

    /// Joins a plan's instances where they gain nothing. The first instance keeps its links, so these
    /// exist. Across hosts, instances may be there for more connections.
    fn joined(&self, entry: &Entry, part: &Part, call: &Signature) -> Option<Entry> {
        // A GPU joins them where a built-in would have one instance, and no setting asks for more.
        let is_light = |Verified { plan, footprint, .. }: &Verified| {
            let chunk_bytes = call.segment_bytes() / plan.shape.chunks_per_segment as usize;
            let message_bytes = chunk_bytes * footprint.message_chunks as usize;
            !self.target.is_gpu()
                || message_bytes < 2 * builtins::worthwhile_bytes(entry.protocol)
                    && footprint.blocks >= self.restrictions.blocks.least.unwrap_or(0)
        };
        if part.form.is_shot() || !self.follows_thresholds() || !is_light(&entry.verified) {
            return None;
        }
        let verified = entry.verified.coarsened().filter(|it| is_light(it))?.clone();
        Some(Entry { verified, ..entry.clone() })
    }

    /// Cuts as much of each segment as it can into `chunks` equal chunks.
    fn fit(
        &self,
        call: &Signature,
        chunks: u32,
        footprint: &Footprint,
        protocol: Protocol,
    ) -> Result<Geometry, PassedOver> {
        let capacity = self.target.capacity_for(footprint, protocol);
        let mut chunk_bytes = call.count / chunks as usize * call.data_type.bytes();
        if chunk_bytes == 0 {
            return Err(PassedOver::TooFewElements { chunks });
        }
        if footprint.blocks > capacity.blocks {
            return Err(PassedOver::Blocks { wanted: footprint.blocks, resident: capacity.blocks });
        }
        if self.target.is_gpu()
            && call.collective != Collective::Custom
            && chunks > 1
            && chunk_bytes >= ALIGN_FROM_BYTES
        {
            chunk_bytes -= chunk_bytes % GPU_ALIGNMENT;
        }
        let mut slice_bytes = footprint.slice_bytes(&capacity)?;
        // A GPU's fastest loops need the slices of one message to be whole tiles.
        if self.target.is_gpu() && protocol == Protocol::Simple && slice_bytes > GPU_TILE_BYTES {
            slice_bytes -= slice_bytes % GPU_TILE_BYTES;
        }
        // No longer than a chunk needs, so that a small call's scratch stays in few cache lines.
        slice_bytes = slice_bytes.min(chunk_bytes.next_multiple_of(MIN_SLICE_BYTES));
        // Where data flows one way, the reader would be idle until the first message is written.
        if !self.target.is_gpu() && call.collective.is_rooted() && self.follows_thresholds() {
            let share = (chunk_bytes / PIPELINE_DEPTH).next_power_of_two();
            slice_bytes = slice_bytes.min(share.max(SHORTEST_PIPELINED_BYTES));
        }
        Ok(Geometry { segment_stride: call.segment_bytes(), chunk_bytes, slice_bytes })
    }

    /// Adds the tail, if any is left, and gives each part its form.
    fn complete(&self, main: Part, call: &Signature) -> Choice {
        let with_form = |part: Part, call| match self.form(&part, call) {
            form @ Form::Shot { .. } => Part { form, protocol: Protocol::LL, ..part },
            // A plan has links only under its own protocol, and its steps may yet need them.
            form @ Form::ZeroCopy { stages: true, .. }
                if matches!(part.origin, Origin::Builtin(_)) =>
            {
                Part { form, protocol: Protocol::Simple, ..part }
            }
            form => Part { form, ..part },
        };
        let main = with_form(main, call);
        let (offset, segment_stride) = (main.bytes(), call.segment_bytes());
        let rest = Signature { count: (segment_stride - offset) / call.data_type.bytes(), ..*call };
        let tail = (rest.count > 0).then(|| {
            let part = self.undivided_builtin(&rest);
            let geometry = Geometry { segment_stride, ..part.geometry };
            with_form(Part { offset, geometry, ..part }, &rest)
        });
        [main].into_iter().chain(tail).collect()
    }
}
