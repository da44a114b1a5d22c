//! All that actors say to each other. A change here needs a new version in the challenge's magic.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::per_rank::PerRank;
use crate::base::error::{Code, Error};
use crate::control::address::{Contact, Roster};
use crate::control::children::Attendance;
use crate::control::history::Entry;
use crate::control::refusals::{Gap, Series};
use crate::control::status::Place;
use crate::control::{RankStatus, Status};

/// Descriptors, each with the rank that it belongs to. They cross only connections within a host.
pub type Files = Vec<(u32, Arc<OwnedFd>)>;

#[derive(Clone, Serialize, Deserialize)]
pub enum Message {
    /// A joining rank sends this to the root.
    CheckIn(CheckIn),
    /// A rank that cannot even check in sends this instead.
    RefusedInit(RefusedInit),
    /// A joining rank that waits sends this, to see that the root is still there.
    Ping,
    /// The root or a parent in the tree tells the addressee that it is `rank`.
    Welcome {
        rank: u32,
        roster: Arc<Roster>,
    },
    /// Init has failed. From the root, or to it from the rank that it welcomed.
    Refusal(Error),
    /// Answers whatever has no other answer.
    Received,

    /// Opens a connection between members that is not one of the tree's.
    Hello {
        rank: u32,
    },
    /// The contributions of a subtree to an exchange.
    Up(Vec<(u32, Vec<u8>)>, #[serde(skip)] Files),
    Down(Gathered),
    News(Vec<News>),
    /// The last on its connection. Only a rank that stays answers one, and with no news.
    Goodbye(Vec<News>),
    /// The number and digest of the sender's last call.
    Compare(u64, u64),
    /// Answers `Compare`. If that digest was wrong, it has those of the sender's calls from
    /// `first`; else it is zero and empty.
    Digests {
        first: u64,
        digests: Vec<u64>,
    },

    /// Carries mailbox messages, on a connection of its own.
    Mail {
        from: u32,
        batch: Vec<Mail>,
        /// Each has its message's place in the batch instead of a rank.
        #[serde(skip)]
        files: Files,
    },

    /// It has a connection of its own.
    Errand(Errand),

    /// `oxccl status` asks a process about all its communicators but these.
    StatusRequest {
        known: Vec<u64>,
    },
    Statuses(Vec<Status>),
}

impl Message {
    pub fn files(&mut self) -> Option<&mut Files> {
        match self {
            Self::Up(_, files) | Self::Down(Gathered { files, .. }) | Self::Mail { files, .. } => {
                Some(files)
            }
            _ => None,
        }
    }

    /// What can be told from the message alone. An actor checks ranks against its roster.
    pub fn makes_sense(&self) -> bool {
        // A caller would take this code for no failure, and wait on.
        let is_failure = |error: &Error| error.code() != Code::InProgress;
        match self {
            Self::CheckIn(check_in) => check_in.error.iter().all(is_failure),
            Self::Refusal(error) => is_failure(error),
            Self::News(news) | Self::Goodbye(news) => news.iter().all(|news| match news {
                News::Failure(failure) => is_failure(&failure.error),
                News::Refused(word) => word.forfeit.iter().all(is_failure),
                _ => true,
            }),
            Self::Errand(errand) => errand.status.iter().all(|status| status.makes_sense()),
            Self::Statuses(statuses) => statuses.iter().all(Status::makes_sense),
            _ => true,
        }
    }
}

/// Fetches the status of another communicator, by way of the ranks that lead there.
#[derive(Clone, Serialize, Deserialize)]
pub struct Errand {
    /// The next is the last.
    pub ahead: Vec<Place>,
    pub behind: Vec<Place>,
    /// It is there on the way back.
    pub status: Option<Box<Status>>,
}

/// One message of a [`Mailbox`](crate::control::Mailbox).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mail {
    pub topic: String,
    pub bytes: Vec<u8>,
    #[serde(skip)]
    pub files: Vec<Arc<OwnedFd>>,
}

/// Copies of a descriptor cannot be told from others.
impl PartialEq for Mail {
    fn eq(&self, other: &Self) -> bool {
        (&self.topic, &self.bytes) == (&other.topic, &other.bytes)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CheckIn {
    pub rank: u32,
    pub ranks: u32,
    pub contact: Contact,
    pub split: SplitKey,
    pub timeout: Duration,
    /// Why this rank cannot take part.
    pub error: Option<Error>,
    /// It names the thread that called init, among those of all hosts.
    pub thread: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RefusedInit {
    /// As the caller gave it, so it may be no rank.
    pub rank: u32,
    pub thread: u64,
    pub reason: String,
}

/// The ranks of one colour form a communicator, in the order of their keys and then their ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SplitKey {
    pub color: Option<i32>,
    pub key: i32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Gathered {
    /// The values are in the order of the ranks.
    pub values: Arc<[Vec<u8>]>,
    /// Only this host's ranks have their descriptors here.
    #[serde(skip)]
    pub files: Files,
}

/// What every member passes on to all its neighbours, the first time it hears it.
#[derive(Clone, Serialize, Deserialize)]
pub enum News {
    Gone(u32, Departure),
    Failure(Arc<Failure>),
    /// Whoever has not answered its question does so.
    Answer(Arc<Answer>),
    /// The rank is still a member, but will make no more calls.
    Retired(u32, Arc<Record>),
    Refused(Arc<Refused>),
    Claim(Claim),
    /// Some rank's call does not move. Each round has a higher number.
    Stall(u64),
}

/// What ranks do together after init on the control plane, and so without a call's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Meeting {
    Window,
    DeviceCommunicator,
    Suspend,
    Resume,
    Plan,
    Split,
}

impl fmt::Display for Meeting {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Window => "registers a window",
            Self::DeviceCommunicator => "creates a device communicator",
            Self::Suspend => "suspends the communicator",
            Self::Resume => "resumes the communicator",
            Self::Split => "splits the communicator",
            Self::Plan => "runs a loaded plan for the first time",
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Departure {
    /// It is no longer there, and none of the ranks that saw it go has said how.
    Vanished,
    Left(Arc<Record>),
    /// It holds the sentence that tells how the rank died.
    Dead(Arc<str>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Manner {
    Closed,
    Exited,
    Revoked,
    Finalized,
}

/// What a rank had finished when it left or retired. Whoever needs more from it waits in vain.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub manner: Manner,
    pub exchanges: u64,
    /// How many calls it had finished.
    pub calls: u64,
    pub last_call: Option<Entry>,
    /// The sends to and receives from each rank that it had finished.
    pub transfers: PerRank<[u64; 2]>,
    /// The signals for each rank that had left it.
    pub signals: PerRank<u64>,
    /// The latest children that it had joined.
    pub children: VecDeque<u64>,
    /// The timeout that its process had just had, on another communicator.
    pub timeout: Option<Arc<str>>,
}

/// A rank's open refusals. This replaces its word with a lower serial number.
#[derive(Serialize, Deserialize)]
pub struct Refused {
    pub rank: u32,
    pub serial: u64,
    /// Whether it has any.
    pub is_open: bool,
    pub collectives: Option<Gap>,
    /// Those in its sends to, its receives from, and its signals to each rank.
    pub transfers: PerRank<[Option<Gap>; 3]>,
    pub children: Attendance,
    /// Why it can join no more children: other ranks have given one up for lack of it.
    pub forfeit: Option<Error>,
}

impl Refused {
    pub fn says_the_same(&self, other: &Self) -> bool {
        (self.collectives, &self.transfers, &self.children, self.forfeit.is_some())
            == (other.collectives, &other.transfers, &other.children, other.forfeit.is_some())
    }
}

/// The claimant has waited long enough for a rank to repeat a refused call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Claim {
    pub refused: u32,
    /// That of the refused rank's word.
    pub serial: u64,
    pub claimant: u32,
    /// The refused rank's series, or none for a child.
    pub series: Option<Series>,
    /// How many calls that belong to that series the claimant had started.
    pub started: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub error: Error,
    /// If the origin only gave up on set-up: how many exchanges it had completed.
    pub after_exchanges: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub round: u64,
    /// The call to compare, if any.
    pub call: Option<u64>,
}

impl Question {
    /// Of two that were asked at once, the one about the earlier call prevails.
    pub fn supersedes(self, other: Self) -> bool {
        let weight = |question: Self| (question.round, question.call.map(std::cmp::Reverse));
        weight(self) > weight(other)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub question: Question,
    pub position: RankStatus,
    /// The receives from, the sends to and the signals to each rank that it has started.
    pub offered: PerRank<[u64; 3]>,
    /// How many of those of each rank its unfinished work takes, or zero.
    pub awaited: PerRank<[u64; 3]>,
    /// The rank's entry for the call that was asked about.
    pub entry: Option<Entry>,
    /// Whether the rank has a stall to warn of.
    pub wants_warning: bool,
    /// Whether it has a timeout to explain.
    pub has_timed_out: bool,
    pub children: Attendance,
    /// The peer of the request that it is stalled on, or none for any.
    pub request: Option<Option<u32>>,
    /// The child of the blocking split that it waits in.
    pub split: Option<u64>,
}
