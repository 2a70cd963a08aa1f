//! Runs constructs: takes the locks, has a [`Plan`](crate::plan) decided, and hands its work to the lane's queue.
//!
//! Start with [`target`], which is an [`enter`], a kernel and an [`exit`]. Each of them keeps two promises:
//!
//! - Other threads see a mapping absent or complete. Cheap copies run under the table's lock; for others the mappings
//!   are marked, and [`transfer`] runs the copies with no lock held.
//! - A construct that fails leaves the table as it was.
//!
//! Every public method takes a [`Directive`](crate::Directive), and `items` as scratch space to decode it into.
//!
//! # Safety
//! The unsafe methods here all rely on one promise: the directive is what a compiler passed for a construct of that
//! kind. So its arrays are valid, as are the host bytes that its items copy, and its items are its kernel's arguments.

mod enter;
mod exit;
mod split;
mod target;
mod transfer;
mod update;

pub use split::Split;
pub use target::Region;

use crate::plan::Stop;
use crate::{Construct, Environment, Event, Lane, Result};

impl Environment {
    /// Runs `body` between the events that open and close a construct, and says where an error happened.
    #[inline(always)]
    fn observed<T>(
        &self,
        lane: &mut Lane,
        construct: &Construct<'_>,
        body: impl FnOnce(&mut Lane) -> Result<T>,
    ) -> Result<T> {
        let listening = self.audience.is_listening();
        (lane.plan.rules.listening, lane.plan.rules.unified) = (listening, self.shares_host_memory());
        if listening {
            self.audience.tell(self.number, construct.location, Event::Begin(construct.kind, construct));
        }
        let result = body(lane);
        if listening {
            self.audience.tell(self.number, construct.location, Event::End(construct.kind, self));
        }
        result.map_err(|error| error.on(self.number).at(construct.location))
    }

    /// Repeats `attempt` until no other thread is in its way.
    #[inline(always)]
    fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, Stop>) -> Result<T> {
        loop {
            let epoch = self.gate.epoch();
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Stop::Busy) => self.wait_for_others(epoch),
                Err(Stop::Again) => {}
                Err(Stop::Failed(error)) => return Err(error),
            }
        }
    }
}
