//! The program's side of a child: starting it, watching it, and ending it.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use ferry_device::{DeviceError, Result};
use ferry_sys::threads::spawn_in_background;

use super::ring::{Peer, RingChannel};
use super::{IsolatedOptions, Listener, Region, name_of};
use crate::channel::{Channel, Link};
use crate::client::{Shutdown, after_close, close_at_exit};
use crate::{Lost, process, unpoisoned, wire};

/// How long a construct has to report a child's death, with its place in the source, before the watcher does.
const GRACE: Duration = Duration::from_secs(1);
/// How long a child's destructors may take.
const CLOSING_TIME: Duration = Duration::from_secs(10);

pub struct ChildLink {
    index: usize,
    name: String,
    library: Result<PathBuf>,
    options: IsolatedOptions,
    child: OnceLock<Result<Arc<Child>>>,
}

struct Child {
    region: &'static Region,
    id: OnceLock<u32>,
    /// `None` for a child that was told to end.
    death: OnceLock<Option<DeviceError>>,
    /// Disconnected when `death` is set.
    alive: Mutex<mpsc::Receiver<()>>,
    lost: Lost,
}

impl ChildLink {
    pub fn new(index: usize, library: Result<PathBuf>, options: IsolatedOptions) -> Self {
        Self { index, name: name_of(index), library, options, child: OnceLock::new() }
    }

    fn command(&self, region: process::SharedId) -> Result<Command> {
        let mut command = process::run_library(self.library.as_ref().map_err(Clone::clone)?);
        command.args(["isolated", wire::version(), self.options.service]);
        command.args([self.index, std::process::id() as usize, process::stack_top()].map(|it| it.to_string()));
        // In a group of its own, it does not get the Ctrl-C that the program may want to handle.
        region.pass_to(process::for_serving(&mut command)).process_group(0);
        Ok(command)
    }

    fn start(&self) -> Result<Arc<Child>> {
        let cannot = |error: std::io::Error| DeviceError::new(format!("cannot start {}: {error}", self.name));
        let (region, id) = process::create_shared::<Region>().map_err(cannot)?;
        let mut command = self.command(id)?;
        let ((alive, watching), (outcome, started)) = (mpsc::channel(), mpsc::channel());
        let lost = self.options.lost;
        let child =
            Arc::new(Child { region, id: OnceLock::new(), death: OnceLock::new(), alive: Mutex::new(watching), lost });
        let (watched, name) = (Arc::clone(&child), self.name.clone());
        // The kernel tells a child of the end of the thread that started it, so that thread has to stay.
        let watcher = move || {
            ferry_device::cores::unbind_thread();
            let spawned = command.spawn();
            match spawned {
                Ok(process) => {
                    watched.id.get_or_init(|| process.id());
                    _ = outcome.send(Ok(()));
                    watched.watch(&name, process, alive);
                }
                Err(error) => _ = outcome.send(Err(error)),
            }
        };
        spawn_in_background("ferry-watcher", watcher).map_err(cannot)?;
        started.recv().map_err(std::io::Error::other).flatten().map_err(cannot)?;
        close_at_exit(Arc::clone(&child) as _);
        if let Some(listener) = self.options.listener.clone() {
            let (child, index) = (Arc::clone(&child), self.index);
            spawn_in_background("ferry-listener", move || _ = listen(child, index, &*listener)).map_err(cannot)?;
        }
        Ok(child)
    }
}

impl Link for ChildLink {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_quick(&self) -> bool {
        true
    }

    fn open(&self) -> Result<Box<dyn Channel>> {
        let child = self.child.get_or_init(|| self.start()).clone()?;
        let region = child.region;
        let rings = region.channels.get(region.opened.fetch_add(1, SeqCst) as usize);
        region.doorbell.ring();
        Ok(Box::new(RingChannel::for_host(rings.ok_or_else(|| wire::malformed("too many channels"))?, child)))
    }
}

fn listen(child: Arc<Child>, index: usize, listener: &dyn Listener) -> Result<()> {
    let (mut channel, mut note) = (RingChannel::for_host(&child.region.notes, child), Vec::new());
    loop {
        channel.receive(&mut note)?;
        channel.send(&listener.note(index, &note))?;
    }
}

impl Child {
    fn watch(&self, name: &str, mut process: std::process::Child, alive: mpsc::Sender<()>) {
        let (status, region) = (process.wait().ok(), self.region);
        let is_expected = region.closing.load(SeqCst) != 0;
        let death = self.death.get_or_init(|| (!is_expected).then(|| region.crash_record.cause_of_death(name, status)));
        std::sync::atomic::fence(SeqCst);
        drop(alive);
        let opened = region.channels.iter().take(region.opened.load(SeqCst) as usize);
        opened.chain([&region.notes]).for_each(|rings| rings.wake_host());
        if let Some(error) = death {
            std::thread::sleep(GRACE);
            (self.lost)(error);
        }
    }
}

impl Peer for Arc<Child> {
    fn is_gone(&self) -> bool {
        std::sync::atomic::fence(SeqCst);
        self.death.get().is_some()
    }

    fn why_gone(&self) -> DeviceError {
        self.death.get().cloned().flatten().unwrap_or_else(after_close)
    }
}

impl Shutdown for Child {
    fn announce(&self) {
        self.region.announced.store(1, SeqCst);
    }

    fn close(&self) {
        self.announce();
        self.region.closing.store(1, SeqCst);
        self.region.doorbell.ring();
        let alive = unpoisoned(self.alive.lock());
        if let (Err(mpsc::RecvTimeoutError::Timeout), Some(&id)) = (alive.recv_timeout(CLOSING_TIME), self.id.get()) {
            // SAFETY: the watcher has not collected the child, so the number is still its own.
            unsafe { libc::kill(id as libc::pid_t, libc::SIGKILL) };
            let _ = alive.recv();
        }
        if let Some(Some(error)) = self.death.get() {
            (self.lost)(error);
        }
    }
}
