//! A value for each rank, in the room that a rank's own links take.

use std::marker::PhantomData;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// It holds runs of equal values, each with its first rank. They stay encoded, since a rank may keep
/// one of these from every other and only ever reads its own value.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerRank<T>(Vec<u8>, PhantomData<T>);

impl<T: Serialize + DeserializeOwned + PartialEq + Default> PerRank<T> {
    pub fn new(values: impl IntoIterator<Item = T>) -> Self {
        let mut runs: Vec<_> = (0_u32..).zip(values).collect();
        runs.dedup_by(|next, run| next.1 == run.1);
        let append = |bytes, run| postcard::to_extend(run, bytes).expect("plain data");
        Self(runs.iter().fold(Vec::new(), append), PhantomData)
    }

    fn starts(&self) -> impl Iterator<Item = (u32, T)> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let start;
            (start, rest) = postcard::take_from_bytes(rest).ok()?;
            Some(start)
        })
    }

    /// With no values at all, each rank has the default.
    pub fn get(&self, rank: u32) -> T {
        self.starts().take_while(|(first, _)| *first <= rank).last().unwrap_or_default().1
    }

    pub fn runs(&self, ranks: u32) -> impl Iterator<Item = (Range<u32>, T)> {
        let ends = self.starts().skip(1).map(move |(first, _)| first.min(ranks)).chain([ranks]);
        self.starts().zip(ends).map(|((first, value), end)| (first..end, value))
    }
}
