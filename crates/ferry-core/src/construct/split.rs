//! An entry whose copies go on while the program computes.
//!
//! A copy from pageable memory keeps a host thread busy on every kind of device, so the copies get a thread of their
//! own. Their mappings stay busy until it is done, which makes every other use of them wait.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use ferry_abi::{Items, Location, MapType};

use super::enter::Uploads;
use crate::{ConstructKind, Directive, Environment, Lane, Result};

/// Below this, starting a thread costs about as much as the copy.
const MIN_SPLIT_BYTES: usize = 1 << 20;

/// A transfer that has been issued.
pub struct Split {
    copier: JoinHandle<Result<()>>,
    process: u32,
}

impl Split {
    pub fn wait(self) -> Result<()> {
        if self.process != std::process::id() {
            // `fork` waited for the copies, and the thread stayed with the parent.
            std::mem::forget(self.copier);
            return Ok(());
        }
        self.copier.join().expect("a copy does not panic")
    }
}

impl Environment {
    /// Like [`enter`](Self::enter), but may return before the copies are done.
    ///
    /// # Safety
    /// The directive must be what a compiler passed for an entry, and the host bytes that it copies must stay valid
    /// until the split has been waited for.
    pub unsafe fn issue(self: &Arc<Self>, items: &mut Items, directive: &Directive) -> Result<Option<Split>> {
        // SAFETY: the caller's promise.
        let construct = &unsafe { directive.decode(ConstructKind::Enter, items) }?;
        let mut lane = self.lane()?;
        // Observers time work inside its construct, and a device address that the program is given may be used at once.
        if self.is_watched() || construct.items.any(MapType::RETURN_PARAM) {
            // SAFETY: the caller's promise.
            let entered = unsafe { self.enter_decoded(&mut lane, construct, directive) };
            self.recycle(lane);
            return entered.map(|()| None);
        }
        // SAFETY: the caller's promise.
        let mapped =
            self.observed(&mut lane, construct, |lane| unsafe { self.map_items(lane, construct, Uploads::Split) });
        if let Err(error) = mapped {
            self.recycle(lane);
            return Err(error);
        }
        let location = construct.location;
        self.splits.fetch_add(1, Relaxed);
        if lane.plan.cost >= MIN_SPLIT_BYTES {
            // The lane follows through a channel, so that it is still here if no thread can be had.
            let (sender, receiver) = mpsc::sync_channel(1);
            let environment = Arc::clone(self);
            let copier = Builder::new().name("ferry-split".into()).spawn(move || {
                ferry_device::cores::unbind_thread();
                // SAFETY: the caller's promise.
                receiver.recv().map_or(Ok(()), |lane| unsafe { environment.finish_split(lane, location) })
            });
            if let Ok(copier) = copier {
                sender.send(lane).expect("the copier waits for its lane");
                return Ok(Some(Split { copier, process: std::process::id() }));
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.finish_split(lane, location) }.map(|()| None)
    }

    unsafe fn finish_split(&self, mut lane: Box<Lane>, location: Location) -> Result<()> {
        // SAFETY: the caller's promise.
        let result = unsafe { self.finish_entry(&mut lane) };
        self.recycle(lane);
        self.splits.fetch_sub(1, Release);
        self.gate.open();
        result.map_err(|error| error.on(self.number).at(location))
    }
}
