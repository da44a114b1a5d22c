//! Shares registrations, which cost a system call and room in the NIC, between their users.
//!
//! An entry lasts only while someone holds it. Memory must outlive its registration, so an entry
//! cannot come to describe addresses that were freed and mapped anew.

use std::ops::Range;
use std::sync::{Arc, Weak};

pub struct Cache<Kind, T>(Vec<(Range<usize>, Kind, Weak<T>)>);

impl<Kind, T> Default for Cache<Kind, T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Kind: PartialEq, T> Cache<Kind, T> {
    /// A live entry of this kind that covers `range`, or else a new one.
    pub fn share<E>(
        &mut self,
        range: Range<usize>,
        kind: Kind,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        self.0.retain(|(.., entry)| entry.strong_count() > 0);
        let covers = |outer: &Range<usize>| outer.start <= range.start && range.end <= outer.end;
        let mut fitting = self.0.iter().filter(|(outer, its, _)| *its == kind && covers(outer));
        if let Some(shared) = fitting.find_map(|(.., entry)| entry.upgrade()) {
            return Ok(shared);
        }
        let made = Arc::new(make()?);
        self.0.push((range, kind, Arc::downgrade(&made)));
        Ok(made)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(cache: &mut Cache<char, u32>, range: Range<usize>, kind: char, new: u32) -> Arc<u32> {
        cache.share(range, kind, || Ok::<_, ()>(new)).unwrap()
    }

    #[test]
    fn only_a_covering_entry_of_the_same_kind_is_shared() {
        let cache = &mut Cache::default();
        let _held = share(cache, 100..200, 'w', 1);
        assert_eq!(*share(cache, 100..200, 'w', 2), 1);
        assert_eq!(*share(cache, 150..151, 'w', 3), 1);
        assert_eq!(*share(cache, 99..200, 'w', 4), 4);
        assert_eq!(*share(cache, 100..201, 'w', 5), 5);
        assert_eq!(*share(cache, 100..200, 'r', 6), 6);
    }

    #[test]
    fn an_entry_ends_with_its_last_user() {
        let cache = &mut Cache::default();
        let first = share(cache, 0..100, 'w', 1);
        let second = share(cache, 0..10, 'w', 2);
        drop(first);
        assert_eq!(*share(cache, 0..10, 'w', 3), 1);
        drop(second);
        assert_eq!(cache.share(0..10, 'w', || Err("refused")), Err("refused"));
        assert!(cache.0.is_empty());
    }
}
