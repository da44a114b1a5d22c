//! What kernels have done since some moment: instructions, fences, bytes, and chains across links.
//!
//! A chain goes on through all that a warp does after a load, through barriers and global memory, and
//! into the GPU's later kernels. It is not followed through flags in shared memory, copies or the host.
//! Loading what a peer had before counting began is no crossing.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{Home, Span};

const WORD: u64 = 4;
const PAGE_WORDS: u64 = 1024;

/// One GPU's loads from one span, or its stores to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moved {
    pub bytes: u64,
    /// Those of them that lanes moved 16 or more at a time.
    pub wide_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub len: u64,
    pub home: Home,
    pub loaded: Moved,
    pub stored: Moved,
}

/// What one GPU's link has carried for accesses to multicast addresses, whichever GPU made them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switched {
    pub sent: Moved,
    pub received: Moved,
}

/// The work of one GPU's kernels. A warp's instructions and crossings are added when it exits.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// One for each PTX instruction that a warp issues, leaving out the repeats of a wait.
    pub instructions: u64,
    /// Fences and releases of system scope, one for each warp.
    pub system_fences: u64,
    /// The longest chain of loads, each of what another GPU stored after the load before it.
    pub crossings: u32,
    /// By the start of the span.
    pub traffic: BTreeMap<u64, Traffic>,
}

/// Who last stored a word, and the crossings that led up to that.
#[derive(Clone, Copy)]
struct Origin {
    gpu: u32,
    crossings: u32,
}

type Page = [Option<Origin>; PAGE_WORDS as usize];

#[derive(Default)]
pub struct Tally {
    pub gpus: BTreeMap<u32, Counts>,
    pub switched: BTreeMap<u32, Switched>,
    origins: FxHashMap<u64, Box<Page>>,
}

/// One lane's access, which lies in `span`.
#[derive(Clone, Copy)]
pub(crate) struct Touch<'s> {
    pub span: &'s Span,
    pub address: u64,
    pub size: u64,
}

impl Touch<'_> {
    /// The page, and the words in it. An aligned access never leaves a page.
    fn place(self) -> (u64, std::ops::Range<usize>) {
        let name = match self.span.home {
            Home::Device { position, .. } => position.wrapping_add(self.address - self.span.start),
            Home::Host | Home::Block => self.address,
        };
        let first = (name / WORD % PAGE_WORDS) as usize;
        (name / WORD / PAGE_WORDS, first..first + self.size.div_ceil(WORD) as usize)
    }

    fn add_to(self, moved: &mut Moved) {
        moved.bytes += self.size;
        moved.wide_bytes += if self.size >= 16 { self.size } else { 0 };
    }
}

/// A tally as the blocks of one launch add to it.
pub(crate) struct Counter<'t> {
    pub tally: &'t mut Tally,
    pub gpu: u32,
    /// The crossings that the launch itself waited for.
    pub crossings_before: u32,
}

impl Counter<'_> {
    pub fn counts(&mut self) -> &mut Counts {
        self.tally.gpus.entry(self.gpu).or_default()
    }

    fn traffic(&mut self, &Span { start, len, home, .. }: &Span) -> &mut Traffic {
        let none = Moved::default();
        self.counts().traffic.entry(start).or_insert(Traffic {
            len,
            home,
            loaded: none,
            stored: none,
        })
    }

    /// Returns the crossings that the loaded value has behind it.
    pub fn load(&mut self, touch: Touch) -> u32 {
        touch.add_to(&mut self.traffic(touch.span).loaded);
        self.crossings_behind(touch)
    }

    fn crossings_behind(&self, touch: Touch) -> u32 {
        let (page, words) = touch.place();
        let origins = self.tally.origins.get(&page).map_or(&[][..], |page| &page[words]);
        let behind = |origin: &Origin| origin.crossings + u32::from(origin.gpu != self.gpu);
        origins.iter().flatten().map(behind).max().unwrap_or(0)
    }

    pub fn store(&mut self, touch: Touch, crossings: u32) {
        touch.add_to(&mut self.traffic(touch.span).stored);
        self.set_origin(touch, crossings);
    }

    fn link_of(&mut self, touch: Touch) -> &mut Switched {
        let Home::Device { gpu, .. } = touch.span.home else {
            unreachable!("only GPUs are in teams")
        };
        self.tally.switched.entry(gpu).or_default()
    }

    /// Every member sends its value to the switch, and this GPU receives one. Returns as [`Self::load`].
    pub fn reduce_in_switch<'s>(&mut self, members: impl Iterator<Item = Touch<'s>>) -> u32 {
        let mut crossings = 0;
        for (index, touch) in members.enumerate() {
            if index == 0 {
                touch.add_to(&mut self.tally.switched.entry(self.gpu).or_default().received);
            }
            touch.add_to(&mut self.link_of(touch).sent);
            crossings = self.crossings_behind(touch).max(crossings);
        }
        crossings
    }

    /// This GPU sends one value to the switch, and every member receives it, this GPU too.
    pub fn multicast<'s>(&mut self, members: impl Iterator<Item = Touch<'s>>, crossings: u32) {
        for (index, touch) in members.enumerate() {
            if index == 0 {
                touch.add_to(&mut self.tally.switched.entry(self.gpu).or_default().sent);
            }
            touch.add_to(&mut self.link_of(touch).received);
            self.set_origin(touch, crossings);
        }
    }

    fn set_origin(&mut self, touch: Touch, crossings: u32) {
        let (page, words) = touch.place();
        let page = self.tally.origins.entry(page).or_insert_with(|| Box::new([None; _]));
        page[words].fill(Some(Origin { gpu: self.gpu, crossings }));
    }
}
