//! What settings rule out.

use serde::{Deserialize, Serialize};

use crate::builtin::{Algorithm, Family};
use crate::{Collective, Protocol};

/// The names are in the order of [`Protocol::ALL`].
const PROTOCOLS: &[&str] = &["Simple", "LL", "LL128"];
const ALGORITHMS: &[&str] = &[
    "Ring",
    "Tree",
    "MSCCL",
    "CollNetDirect",
    "CollNetChain",
    "NVLS",
    "NVLSTree",
    "PAT",
    "CollNet",
];
const RING: u16 = 1;
const TREE: u16 = 1 << 1;
const PLANS: u16 = 1 << 2;
const SWITCH: u16 = 1 << 5;
/// oxccl's own other built-ins stand in for these, and for NVLS where that cannot run.
const OTHERS: u16 = !(RING | TREE | PLANS);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Subject {
    Protocols,
    Algorithms,
}

impl Subject {
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Protocols => PROTOCOLS,
            Self::Algorithms => ALGORITHMS,
        }
    }
}

/// For each collective, which of some names are allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lists {
    subject: Subject,
    /// Each collective has a word, with a bit for each name.
    allowed: [u16; Collective::ALL.len()],
}

impl Lists {
    /// Parses a value of `NCCL_PROTO`.
    pub fn of_protocols(text: &str) -> Result<Self, String> {
        Self::all(Subject::Protocols).narrowed(text)
    }

    /// Parses a value of `NCCL_ALGO`.
    pub fn of_algorithms(text: &str) -> Result<Self, String> {
        Self::all(Subject::Algorithms).narrowed(text)
    }

    fn all(subject: Subject) -> Self {
        Self { subject, allowed: [(1 << subject.names().len()) - 1; _] }
    }

    /// Applies `LIST;COLLECTIVE:LIST;...`, where a list that starts with `^` names what to leave out.
    fn narrowed(mut self, text: &str) -> Result<Self, String> {
        let entries = text.split(';').map(str::trim).filter(|entry| !entry.is_empty());
        for (number, entry) in entries.enumerate() {
            // NCCL passes over empty fields, and any after the second.
            let mut fields = entry.split(':').filter(|field| !field.is_empty());
            match (fields.next(), fields.next()) {
                (Some(collective), Some(list)) => {
                    let collective = collective.parse::<Collective>().map_err(|e| e.to_string())?;
                    self.allowed[collective as usize] = self.read(list)?;
                }
                (Some(list), None) if number == 0 => self.allowed = [self.read(list)?; _],
                _ => return Err(format!("{entry:?} needs a collective before it")),
            }
        }
        Ok(self)
    }

    fn read(&self, list: &str) -> Result<u16, String> {
        let (excluded, names) = (list.trim().strip_prefix('^'), self.subject.names());
        let mut named = 0;
        for name in excluded.unwrap_or(list).split(',').map(str::trim).filter(|n| !n.is_empty()) {
            let found = names.iter().position(|known| known.eq_ignore_ascii_case(name));
            let unknown = || format!("{name:?} is not one of {}", names.join(", "));
            named |= 1 << found.ok_or_else(unknown)?;
        }
        Ok(if excluded.is_some() { Self::all(self.subject).allowed[0] & !named } else { named })
    }

    fn has(&self, collective: Collective, any_of: u16) -> bool {
        self.allowed[collective as usize] & any_of != 0
    }

    /// Gives what both allow.
    pub fn and(self, other: Self) -> Self {
        Self { allowed: std::array::from_fn(|at| self.allowed[at] & other.allowed[at]), ..self }
    }

    /// Whether `collective` needs a choice, and has none left.
    pub fn bars(&self, collective: Collective) -> bool {
        has_choices(collective) && !self.has(collective, u16::MAX)
    }

    pub fn is_alike(&self, other: &Self, collective: Collective) -> bool {
        self.allowed[collective as usize] == other.allowed[collective as usize]
    }

    /// Gives the names that `collective` may use, with commas between.
    pub fn list(&self, collective: Collective) -> String {
        let names = (0..).zip(self.subject.names());
        let allowed = names.filter(|(bit, _)| self.has(collective, 1 << bit));
        allowed.map(|(_, name)| *name).collect::<Vec<_>>().join(",")
    }
}

/// How many thread blocks a collective should have on a GPU. A block is what NCCL calls a channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockLimits {
    pub least: Option<u32>,
    pub most: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restrictions {
    pub algorithms: Lists,
    pub protocols: Lists,
    pub blocks: BlockLimits,
    /// Whether a reduction that rounds must do so in rank order.
    pub reproducible: bool,
}

impl Default for Restrictions {
    fn default() -> Self {
        Self {
            algorithms: Lists::all(Subject::Algorithms),
            protocols: Lists::all(Subject::Protocols),
            blocks: BlockLimits::default(),
            reproducible: false,
        }
    }
}

/// NCCL runs the other collectives as sends and receives, with no algorithm or protocol to choose.
fn has_choices(collective: Collective) -> bool {
    use Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
    matches!(collective, AllReduce | AllGather | ReduceScatter | Broadcast | Reduce)
}

impl Restrictions {
    /// Gives what keeps to both. A maximum of blocks beats the other's minimum.
    pub fn and(self, other: Self) -> Self {
        let most = self.blocks.most.into_iter().chain(other.blocks.most).min();
        let least = self.blocks.least.max(other.blocks.least);
        Self {
            algorithms: self.algorithms.and(other.algorithms),
            protocols: self.protocols.and(other.protocols),
            blocks: BlockLimits { least: least.map(|it| it.min(most.unwrap_or(it))), most },
            reproducible: self.reproducible || other.reproducible,
        }
    }

    /// `as_plan` is for a built-in that the registry or a table offers.
    pub(super) fn allows(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        as_plan: bool,
    ) -> bool {
        let names = match algorithm.descriptor().family {
            Family::Ring => RING,
            Family::Tree => TREE,
            Family::Switch => SWITCH,
            Family::Other if as_plan => OTHERS | PLANS,
            Family::Other => OTHERS,
        };
        !has_choices(collective) || self.algorithms.has(collective, names)
    }

    /// Whether the list has NVLS, and nothing else that NCCL would run on one host.
    pub(super) fn demands_switch(&self, collective: Collective) -> bool {
        let has = |names| self.algorithms.has(collective, names);
        has(SWITCH) && !has(RING | TREE)
    }

    pub(super) fn allows_planned(&self, collective: Collective) -> bool {
        !has_choices(collective) || self.algorithms.has(collective, OTHERS | PLANS)
    }

    pub(super) fn allows_files(&self, collective: Collective) -> bool {
        !has_choices(collective) || self.algorithms.has(collective, PLANS)
    }

    /// The protocols that built-ins may use. Where the setting leaves none, that is all of them.
    pub fn protocols(&self, collective: Collective) -> impl Iterator<Item = Protocol> + Clone {
        let is_empty = !self.protocols.has(collective, u16::MAX);
        let allowed =
            move |&protocol: &_| is_empty || self.protocols.has(collective, 1 << protocol as u16);
        Protocol::ALL.into_iter().filter(allowed)
    }

    pub(super) fn allows_plans_under(&self, collective: Collective, protocol: Protocol) -> bool {
        !has_choices(collective) || self.protocols(collective).any(|allowed| allowed == protocol)
    }

    /// Whether a sum's bits must depend on neither the call's size nor its place in the buffer.
    ///
    /// vLLM and SGLang ask NCCL for that by leaving an all-reduce only `Tree`, and they rely on it in a
    /// reduce too. A reduce-scatter would lose its ring, so it follows only if they also fix the channels.
    pub(super) fn is_batch_invariant(&self, collective: Collective) -> bool {
        let BlockLimits { least, most } = self.blocks;
        self.algorithms.allowed[Collective::AllReduce as usize] == TREE
            && (collective != Collective::ReduceScatter || most == Some(least.unwrap_or(1)))
    }

    /// Whether some built-in may be barred.
    pub(super) fn narrows(&self, collective: Collective) -> bool {
        let has = |names| self.algorithms.has(collective, names);
        self.blocks.most.is_some() || !(has(RING) && has(TREE) && has(OTHERS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_as_in_nccl() {
        for (text, all_reduce, all_gather) in [
            ("ll, Simple,", "Simple,LL", "Simple,LL"),
            ("^LL128:", "Simple,LL", "Simple,LL"),
            ("LL,Simple;allreduce:^LL", "Simple,LL128", "Simple,LL"),
            ("^LL128; AllGather:LL128;", "Simple,LL", "LL128"),
            ("allreduce:LL;allreduce::Simple:x", "Simple", "Simple,LL,LL128"),
            ("^LL,LL128,Simple;allgather:LL", "", "LL"),
        ] {
            let lists = Lists::of_protocols(text).unwrap();
            let found = [Collective::AllReduce, Collective::AllGather].map(|it| lists.list(it));
            assert_eq!(found, [all_reduce, all_gather], "{text}");
        }
        for (text, cause) in [
            ("broadcast:", "\"broadcast\" is not one of"),
            ("allreduce:LL;Simple", "\"Simple\" needs a collective before it"),
            ("fast", "\"fast\" is not one of Simple, LL, LL128"),
            ("allsum:LL", "unknown collective \"allsum\""),
        ] {
            assert!(Lists::of_protocols(text).unwrap_err().starts_with(cause), "{text}");
        }
    }
}
