//! A device's asynchronous events. Whichever link looks next reads them for all.

use std::collections::HashMap;

use parking_lot::MutexGuard;

use super::Device;
use super::library::text;
use super::sys::*;
use crate::log;

#[derive(Default)]
pub(super) struct Events {
    fatal: Option<String>,
    /// What broke each queue that is broken, by its address.
    broken: HashMap<usize, String>,
    port_changes: u64,
}

impl Device {
    /// Grows whenever a port's state or addresses may have changed.
    pub fn port_changes(&self) -> u64 {
        self.events_so_far().port_changes
    }

    /// The event that broke the device or one of these queues, if any did.
    pub(super) fn breakage(&self, queues: [usize; 2]) -> Option<String> {
        let events = self.events_so_far();
        events.fatal.as_ref().or(queues.iter().find_map(|queue| events.broken.get(queue))).cloned()
    }

    /// Runs `destroy` such that no event of `queue` is blamed on a later one at its address.
    pub(super) fn forget(&self, queue: usize, destroy: impl FnOnce()) {
        let mut events = self.events.lock();
        destroy();
        events.broken.remove(&queue);
    }

    fn events_so_far(&self) -> MutexGuard<'_, Events> {
        let mut events = self.events.lock();
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (self.verbs.ibv_get_async_event)(self.context.as_ptr(), &mut event) } == 0 {
            self.record(&event, &mut events);
            // SAFETY: the event was just read.
            unsafe { (self.verbs.ibv_ack_async_event)(&mut event) };
        }
        events
    }

    fn record(&self, event: &ibv_async_event, events: &mut Events) {
        // SAFETY: every type has a name. The union was zeroed, so either reading is a valid number.
        let (what, queue, port) = unsafe {
            let what = text((self.verbs.ibv_event_type_str)(event.event_type));
            (what, event.element.qp as usize, event.element.port_num)
        };
        let device = &self.name;
        match event.event_type {
            IBV_EVENT_DEVICE_FATAL => events.fatal = Some(what),
            IBV_EVENT_CQ_ERR
            | IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR => {
                events.broken.entry(queue).or_insert(what);
            }
            // A port may return before the retries run out, so this alone fails nothing.
            IBV_EVENT_PORT_ERR => {
                events.port_changes += 1;
                log::warn(format_args!("{device} port {port} went down"));
            }
            IBV_EVENT_PORT_ACTIVE
            | IBV_EVENT_GID_CHANGE
            | IBV_EVENT_LID_CHANGE
            | IBV_EVENT_PKEY_CHANGE
            | IBV_EVENT_SM_CHANGE
            | IBV_EVENT_CLIENT_REREGISTER => {
                events.port_changes += 1;
                log::info(format_args!("{device} port {port} reports: {what}"));
            }
            _ => {}
        }
    }
}
