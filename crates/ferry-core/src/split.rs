//! An entry whose copies go on while the program computes.
//!
//! A copy from pageable memory keeps a host thread busy on every kind of device, so the copies get a thread of their
//! own. Their mappings stay busy until it is done, which makes every other use of them wait.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use ferry_model::{Construct, ConstructKind, Location};

use crate::environment::{Environment, ThreadQueue};
use crate::error::Result;
use crate::plan::Phase;
use crate::transaction::{Source, Transaction};

/// Below this, starting a thread costs about as much as the copy.
const MIN_SPLIT_BYTES: usize = 1 << 20;

/// A transfer that has been issued.
pub struct Split {
    copier: JoinHandle<Result<()>>,
    process: u32,
}

impl Split {
    /// Runs the copies that an entry has left in `thread`: at once if they are short.
    pub(crate) fn start(
        environment: &Arc<Environment>,
        thread: ThreadQueue,
        location: Location,
    ) -> Result<Option<Self>> {
        environment.splits.fetch_add(1, Relaxed);
        if thread.plan.copies(Phase::Entry).cost >= MIN_SPLIT_BYTES {
            // The queue follows through a channel, so that it is still here if no thread can be had.
            let ((sender, receiver), shared) = (mpsc::sync_channel(1), Arc::clone(environment));
            let copier = Builder::new().name("ferry-split".into()).spawn(move || {
                ferry_device::cores::unbind_thread();
                receiver.recv().map_or(Ok(()), |thread| finish(&shared, thread, location))
            });
            if let Ok(copier) = copier {
                sender.send(thread).expect("the copier waits for its queue");
                return Ok(Some(Self { copier, process: std::process::id() }));
            }
        }
        finish(environment, thread, location).map(|()| None)
    }

    pub fn wait(self) -> Result<()> {
        if self.process != std::process::id() {
            // `fork` waited for the copies, and the thread stayed with the parent.
            std::mem::forget(self.copier);
            return Ok(());
        }
        self.copier.join().expect("a copy does not panic")
    }
}

fn finish(environment: &Environment, mut thread: ThreadQueue, location: Location) -> Result<()> {
    let ThreadQueue { reader, queue, items, plan, .. } = &mut thread;
    let construct = Construct { kind: ConstructKind::Enter, items, location, nowait: false };
    let result =
        Transaction { environment, queue: &mut **queue, plan, construct, source: Source::Split }.finish_entry(reader);
    environment.recycle(thread);
    environment.splits.fetch_sub(1, Release);
    environment.gate.open();
    result.map_err(|error| error.on(environment.number).at(location))
}
