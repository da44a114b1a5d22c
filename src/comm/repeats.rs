//! Small calls on the host that were made before, with all that was worked out for them.
//!
//! Such a call takes a few hundred instructions, so even finding its recipe would show in its time.

use std::ffi::CStr;

use oxccl_plan::Protocol;

use super::Request;
use super::request::Spacing;
use crate::control::Call;
use crate::host::Shortcut;

/// An iterative solver makes a handful of different calls in turn.
const PLACES: usize = 16;

#[derive(Clone, Copy)]
pub struct Repeat {
    /// Any other buffers will do that have this `spacing`.
    pub request: Request,
    pub spacing: Spacing,
    pub call: Call,
    pub name: &'static CStr,
    pub protocol: Protocol,
    pub computes_floats: bool,
    pub shortcut: Shortcut,
}

/// A newer call takes the place of an older one.
#[derive(Default)]
pub struct Repeats(Box<[Option<Repeat>; PLACES]>);

impl Repeats {
    #[inline(always)]
    pub fn find(&self, request: &Request) -> Option<&Repeat> {
        let repeat = self.0[place(request)].as_ref()?;
        let Request { collective, input, output, count, data_type, operator, root, plan } =
            *request;
        let known = &repeat.request;
        let is_same = (known.count, known.collective, known.data_type)
            == (count, collective, data_type)
            && (known.operator, known.root, known.plan) == (operator, root, plan);
        (is_same && repeat.spacing.admits(input, output) && repeat.shortcut.is_open())
            .then_some(repeat)
    }

    pub fn keep(&mut self, repeat: Repeat) {
        self.0[place(&repeat.request)] = Some(repeat);
    }
}

#[inline(always)]
fn place(request: &Request) -> usize {
    let Request { collective, input, output, count, data_type, operator, root, .. } = *request;
    let kind = collective as u32 | (data_type as u32) << 4 | u32::from(input == output) << 8;
    let mixed = (count as u32 ^ kind << 16 ^ (operator ^ root) << 25).wrapping_mul(0x9e37_79b9);
    (mixed >> (u32::BITS - PLACES.ilog2())) as usize
}
