//! The channels to one device. A request borrows the one that was used last, whose server thread may still be awake.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, Once};

use ferry_device::{DeviceError, Result};

use crate::channel::{Channel, Link, MAX_CHANNELS};
use crate::unpoisoned;

/// Differs between a process and those that it forks, and is never zero.
static GENERATION: AtomicU32 = AtomicU32::new(1);

pub struct Connection {
    pub link: Box<dyn Link>,
    /// The generation of the process that opened the first channel.
    owner: AtomicU32,
    channels: Mutex<Channels>,
    returned: Condvar,
}

#[derive(Default)]
struct Channels {
    idle: Vec<Box<dyn Channel>>,
    opened: usize,
    /// Why a channel failed. The device's state is unknown after that, so nothing more is sent.
    broken: Option<DeviceError>,
}

impl Connection {
    pub fn new(link: Box<dyn Link>) -> Self {
        Self { link, owner: AtomicU32::new(0), channels: Mutex::default(), returned: Condvar::new() }
    }

    #[inline]
    pub fn borrow(&self) -> Result<Box<dyn Channel>> {
        if self.owner.load(Relaxed) != GENERATION.load(Relaxed) {
            self.adopt()?;
        }
        let exhausted = |all: &mut Channels| all.idle.is_empty() && all.opened == MAX_CHANNELS && all.broken.is_none();
        let mut channels = unpoisoned(self.returned.wait_while(unpoisoned(self.channels.lock()), exhausted));
        if let Some(error) = &channels.broken {
            return Err(error.clone());
        }
        match channels.idle.pop() {
            Some(channel) => Ok(channel),
            None => self.link.open().inspect(|_| channels.opened += 1),
        }
    }

    /// All threads borrow in one order, in case these are the last channels.
    pub fn borrow_both(connections: [&Self; 2]) -> Result<[Box<dyn Channel>; 2]> {
        let [first, second] = connections;
        if std::ptr::from_ref(first) > std::ptr::from_ref(second) {
            return Self::borrow_both([second, first]).map(|[second, first]| [first, second]);
        }
        let held = first.borrow()?;
        match second.borrow() {
            Ok(other) => Ok([held, other]),
            Err(error) => {
                first.give_back(held);
                Err(error)
            }
        }
    }

    #[inline]
    pub fn give_back(&self, channel: Box<dyn Channel>) {
        let mut channels = unpoisoned(self.channels.lock());
        channels.idle.push(channel);
        if channels.opened == MAX_CHANNELS {
            self.returned.notify_one();
        }
    }

    #[cold]
    pub fn give_up(&self, error: &DeviceError) {
        unpoisoned(self.channels.lock()).broken.get_or_insert_with(|| error.clone());
        self.returned.notify_all();
    }

    pub fn is_used(&self) -> bool {
        self.owner.load(Relaxed) != 0
    }

    pub fn is_inherited(&self) -> bool {
        self.is_used() && self.owner.load(Relaxed) != GENERATION.load(Relaxed)
    }

    #[cold]
    fn adopt(&self) -> Result<()> {
        extern "C" fn in_forked_child() {
            GENERATION.fetch_add(1, Relaxed);
        }
        static WATCH_FORKS: Once = Once::new();
        // SAFETY: the handler only counts, and the library is never unloaded.
        WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) });
        let generation = GENERATION.load(Relaxed);
        match self.owner.compare_exchange(0, generation, Relaxed, Relaxed) {
            Err(owner) if owner != generation => Err(forked(self.link.name())),
            _ => Ok(()),
        }
    }
}

pub fn forked(server: &str) -> DeviceError {
    let help = "as with a GPU, fork before the first use of a device, or use `--device cpu`";
    DeviceError::with_help(format!("{server} belongs to the process that this one was forked from"), help)
}
