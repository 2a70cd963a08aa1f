//! Isolated devices: each is a child process, reached through shared memory.

mod child;
mod host;
pub(crate) mod ring;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

pub use child::{ask_host, serve_isolated};
use ferry_device::{Backend, Device, DeviceInfo, Result};
use ferry_model::Image;
use ring::{Doorbell, Rings};

use crate::Lost;
use crate::channel::MAX_CHANNELS;
use crate::client::{Fit, RemoteDevice};
use crate::process::{self, CrashRecord, Shared};

/// Takes the notes that a child sends with [`ask_host`], on a thread of its own.
pub trait Listener: Send + Sync {
    /// `device` counts within the back end. The child waits for the answer.
    fn note(&self, device: usize, note: &[u8]) -> Vec<u8>;
}

#[derive(Clone)]
pub struct IsolatedOptions {
    /// What the child is to serve: see [`serve_isolated`].
    pub service: &'static str,
    pub listener: Option<Arc<dyn Listener>>,
    pub lost: Lost,
}

pub struct IsolatedBackend {
    local: Box<dyn Backend>,
    options: IsolatedOptions,
}

impl IsolatedBackend {
    /// `local` describes the devices, and runs nothing. A child is started on its device's first use.
    pub fn new(local: Box<dyn Backend>, options: IsolatedOptions) -> Self {
        Self { local, options }
    }
}

impl Backend for IsolatedBackend {
    fn claims(&self, image: &Image<'_>) -> bool {
        self.local.claims(image)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let library = process::own_library();
        let isolate = |(index, local): (usize, Arc<dyn Device>)| -> Arc<dyn Device> {
            let (name, uid) = (format!("isolated {}", local.info().name), format!("isolated-{}", local.info().uid));
            let link = host::ChildLink::new(index, library.clone(), self.options.clone());
            let info = DeviceInfo { name, uid, ..local.info().clone() };
            Arc::new(RemoteDevice::new(Box::new(link), info, local.details(), Fit::Like(local)))
        };
        Ok(self.local.devices()?.into_iter().enumerate().map(isolate).collect())
    }
}

/// All that a program shares with one child.
#[repr(C)]
struct Region {
    /// How many of `channels` the program uses.
    opened: AtomicU32,
    /// Set when the program's end is no surprise, and when the child is to end now.
    announced: AtomicU32,
    closing: AtomicU32,
    /// Wakes the child's first thread for any of those.
    doorbell: Doorbell,
    crash_record: CrashRecord,
    notes: Rings,
    channels: [Rings; MAX_CHANNELS],
}

// SAFETY: it holds nothing but atomic integers and bytes.
unsafe impl Shared for Region {}

fn name_of(index: usize) -> String {
    format!("isolated device {index}")
}
